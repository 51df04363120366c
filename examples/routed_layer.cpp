// Two tokens pass through a small routed layer on the device, and are compared with a plain loop.
// Without a GPU, run it with COLI_CUDA_BACKEND=cpu.
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <vector>

#include "coli_cuda.hpp"

namespace cc = coli_cuda;

constexpr int DEVICE = 0, WIDTH = 64, EXPERTS = 4, TOKENS = 2, TOP_K = 2;

// `factor` times the identity matrix, in int8, so that the plain loop stays short.
static cc::Tensor upload_diagonal(float factor) {
    std::vector<std::int8_t> weights(WIDTH * WIDTH);
    for (int i = 0; i < WIDTH; i++) {
        weights[i * WIDTH + i] = 1;
    }
    return {DEVICE, {cc::Format::q8, WIDTH, WIDTH}, weights, std::vector<float>(WIDTH, factor)};
}

static double run() {
    cc::Runtime runtime{DEVICE};

    // Expert e computes (e + 1) * silu(x) * x.
    cc::Tensor identity = upload_diagonal(1);
    std::vector<cc::Tensor> downs;
    std::vector<cc::Expert> experts;
    for (int e = 0; e < EXPERTS; e++) {
        downs.push_back(upload_diagonal(e + 1));
        experts.emplace_back(identity, identity, downs.back());
    }
    cc::Layer layer(experts);

    std::vector<float> x(TOKENS * WIDTH);
    for (int i = 0; i < TOKENS * WIDTH; i++) {
        x[i] = std::sin(i);
    }
    const int ids[TOKENS * TOP_K] = {0, 3, 2, 1};
    const float weights[TOKENS * TOP_K] = {0.75f, 0.25f, 0.5f, 0.5f};

    cc::Buffer<float> x_dev(DEVICE, x), y_dev(DEVICE, x.size());
    layer.forward(y_dev, x_dev, {ids, weights});
    std::vector<float> y = y_dev.span().download();

    double error = 0;
    for (int i = 0; i < TOKENS * WIDTH; i++) {
        double want = 0;
        for (int k = 0; k < TOP_K; k++) {
            int pick = i / WIDTH * TOP_K + k;
            want += weights[pick] * (ids[pick] + 1) * x[i] / (1 + std::exp(-x[i])) * x[i];
        }
        error += std::abs(y[i] - want) / y.size();
    }
    return error;
}

int main() {
    try {
        double error = run();
        std::cout << "routed layer: mean error " << error << '\n';
        return error < 1e-5 ? EXIT_SUCCESS : EXIT_FAILURE;
    } catch (const cc::Error &error) {
        std::cerr << error.what() << '\n';
        return EXIT_FAILURE;
    }
}
