// Values whose origin the compiler cannot see, which keeps it from moving their arithmetic into or
// across a main loop.
#pragma once

#include "arch/memory.cuh"

// What derives from this is worked out afterwards, and takes no register before.
DEVICE uint32_t late_lane_id() {
    uint32_t thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread % kLanes;
}

// An address in shared memory that stays in a register. Hopper would otherwise work it out from a
// special register, which is slow to read, in every turn of a loop. For a whole warp.
template <class T>
DEVICE T* held_in_register(T* shared) {
    return static_cast<T*>(__cvta_shared_to_generic(uniform(shared_address(shared))));
}

// A pointer that is worked out once, and not again as a part of each address that it leads to.
template <class T>
DEVICE T* opaque(T* pointer) {
    asm("" : "+l"(pointer));
    return pointer;
}
