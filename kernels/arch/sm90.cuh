// Named wrappers for the sm_90a instructions: mbarriers, bulk copies (TMA), clusters of two blocks
// and `setmaxnreg`.
#pragma once

#include "arch/memory.cuh"

DEVICE uint32_t cluster_rank() { return blockIdx.x % CLUSTER_BLOCKS; }

// For every warp of a cluster, once it has initialised its barriers.
DEVICE void publish_barriers_to_cluster() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

// For a whole warp, before it reaches into the other block.
DEVICE void await_cluster_barriers() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// A shared-memory barrier whose phase ends when all threads, and all expected bytes, have arrived.
class Barrier {
  public:
    DEVICE void init(uint32_t arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
    }

    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
    }

    // At the same barrier of the cluster's other block.
    DEVICE void arrive_at_peer() {
        asm volatile(
            "{\n"
            ".reg .b32 remote;\n"
            "mapa.shared::cluster.u32 remote, %0, %1;\n"
            "mbarrier.arrive.shared::cluster.b64 _, [remote];\n"
            "}"
            :
            : "r"(address()), "r"(cluster_rank() ^ 1)
            : "memory");
    }

    DEVICE void arrive_expecting(uint32_t bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :
                     : "r"(address()), "r"(bytes)
                     : "memory");
    }

    // Waits for the end of the latest phase with this parity. On a fresh barrier, 1 has ended.
    DEVICE void wait(uint32_t parity) {
        uint32_t done;
        do {
            asm volatile(
                "{\n"
                ".reg .pred done;\n"
                "mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;\n"
                "selp.u32 %0, 1, 0, done;\n"
                "}"
                : "=r"(done)
                : "r"(address()), "r"(parity)
                : "memory");
        } while (!done);
    }

    // Starts a copy by the copy engine, whose bytes arrive at this barrier.
    DEVICE void copy(uint8_t* target, const uint8_t* source, uint32_t bytes, CachePolicy policy) {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
            ".L2::cache_hint [%0], [%1], %2, [%3], %4;"
            :
            : "r"(shared_address(target)), "l"(source), "r"(bytes), "r"(address()), "l"(policy.bits)
            : "memory");
    }

    // The same into both blocks of the cluster, with one read of L2.
    DEVICE void multicast(uint8_t* target, const uint8_t* source, uint32_t bytes) {
        constexpr uint16_t kAllBlocks = (1 << CLUSTER_BLOCKS) - 1;
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
            ".multicast::cluster [%0], [%1], %2, [%3], %4;"
            :
            : "r"(shared_address(target)), "l"(source), "r"(bytes), "r"(address()), "h"(kAllBlocks)
            : "memory");
    }

  private:
    DEVICE uint32_t address() const { return shared_address(&state_); }

    uint64_t state_;
};

// Puts this thread's accesses to shared memory before later ones of the copy engine and the tensor
// cores. A load needs that too: it can lag behind a barrier for long enough to meet the next copy.
DEVICE void fence_async_units() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// True in one lane of a whole warp. Unlike a test of the lane, it leaves operands uniform.
DEVICE bool elect_lane() {
    uint32_t elected;
    asm volatile(
        "{\n"
        ".reg .pred elected;\n"
        "elect.sync _|elected, 0xffffffff;\n"
        "selp.u32 %0, 1, 0, elected;\n"
        "}"
        : "=r"(elected));
    return elected;
}

// Moves registers between a block's warpgroups.
template <int Registers>
DEVICE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
DEVICE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}
