# Builds the examples against an installed coli-cuda:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.13)
project(coli_cuda_examples C CXX)

set(LINKAGE shared CACHE STRING "Which library to link: shared or static")
set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)

find_package(coli_cuda 0.1 REQUIRED)

add_executable(glm_layer glm_layer.c)
target_link_libraries(glm_layer PRIVATE coli_cuda::${LINKAGE} m)

add_executable(transformer_layer transformer_layer.c)
target_link_libraries(transformer_layer PRIVATE coli_cuda::${LINKAGE} m)

add_executable(routed_layer routed_layer.cpp)
target_link_libraries(routed_layer PRIVATE coli_cuda::${LINKAGE})
