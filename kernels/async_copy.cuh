// Copies from global to shared memory that hold no registers, from sm_80 on.
//
// They take no cache policy: with one, ptxas 13.0 can emit an illegal instruction for sm_90.
#pragma once

#include "common.cuh"

constexpr int kPieceBytes = 16;

// Copies a piece if it is `wanted`, without a branch.
DEVICE void copy_piece_if(bool wanted, void* target, const void* source) {
    asm volatile(
        "{\n"
        ".reg .pred wanted;\n"
        "setp.ne.u32 wanted, %2, 0;\n"
        "@wanted cp.async.cg.shared.global [%0], [%1], 16;\n"
        "}"
        :
        : "r"(shared_address(target)), "l"(source), "r"(uint32_t{wanted})
        : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `Pending` of this thread's committed batches are unfinished.
template <int Pending>
DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}
