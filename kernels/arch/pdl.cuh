// Programmatic dependent launch (PDL).
//
// On sm_90 and later a kernel starts while the one before it still runs. Until it has called
// `pdl_wait` it may read weights and host-written tables. Anything else that it reads is only a
// hint. Every launch makes that call, so that waiting for one kernel means waiting for all before
// it.
//
// A kernel that calls `pdl_trigger` after its own wait lets the next one also read what earlier
// kernels wrote. The merge of attention reads lengths so, the later launches of the fused
// experts read ids, and the siblings of a fused GEMV read its input.
#pragma once

#include "common/entry.cuh"

DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits, and calls `body(true)`. Before that it may call `body(false)`, which must write only to
// shared memory, and whose reads may be stale. In a recorded step a small kernel starts early, and
// each first fetch of an instruction takes a trip to L2. A rehearsal makes those trips meanwhile.
template <class Body>
DEVICE void rehearse_and_run(uint32_t rehearsals, Body body) {
#pragma unroll 1
    for (;; --rehearsals) {
        if (rehearsals == 0) {
            pdl_wait();
        }
        body(rehearsals == 0);
        if (rehearsals == 0) {
            return;
        }
        __syncthreads();
    }
}
