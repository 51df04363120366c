// The state of a running block, and a kernel as a list of actions on a warp.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

constexpr int LANES = 32;
using Mask = uint32_t;
constexpr Mask ALL_LANES = ~0u;

// Fills memory that a kernel must not rely on. It is a NaN as f32, f16 and bf16.
constexpr uint32_t POISON = 0x7ffe7ffe;
void poison(void *start, size_t bytes);

// Shared memory starts here, as on a GPU, so that a null pointer is outside it.
constexpr uint32_t SHARED_START = 1024;

// An address in the shared memory of a cluster has 1 more than its block's rank in the top byte.
constexpr int RANK_SHIFT = 24;

// A generic address has its space in the top byte.
enum class Space : uint64_t { GLOBAL, SHARED, LOCAL, PARAM, GENERIC };
constexpr int SPACE_SHIFT = 56;

// What a GPU would trap on or hang in, or what PTX leaves undefined.
using Fault = std::runtime_error;

// A value for each lane, in the warp's registers or among the kernel's constants. Those of 64 bits
// are wide, and all others, predicates too, take 32.
struct Operand {
    uint32_t offset = 0;
    bool is_constant = false;
    bool is_wide = false;
};

template <class T> using Slot = std::conditional_t<sizeof(T) < 4, uint32_t, T>;

struct Copy {
    uint8_t *target;
    const uint8_t *source;
    uint32_t bytes;
    uint32_t source_bytes;

    void complete() const;
};

struct Mbarrier {
    uint32_t arrivals = 0;
    int64_t missing_arrivals = 0;
    int64_t missing_bytes = 0;
    uint32_t phase = 0;
    std::vector<Copy> copies;
};

struct Warp;

struct NamedBarrier {
    std::vector<Warp *> waiting;
    bool any = false;
    // Where each waiting warp wants the result of a reduction.
    std::vector<uint32_t *> results;
};

struct Range {
    uint64_t start = 0;
    uint64_t end = 0;
};

// The latest load from 16 bytes of shared memory, and the proxy fences that its warp had run by
// then.
struct SharedLoad {
    const Warp *warp = nullptr;
    uint64_t fences = 0;
};
constexpr size_t BULK_UNIT = 16;

struct Block {
    // All blocks of its cluster, by rank.
    std::span<Block> cluster;
    std::vector<uint8_t> params;
    std::vector<uint8_t> shared;
    std::vector<SharedLoad> shared_loads;
    size_t local_bytes = 0;
    // The memory that holds an address, or nothing.
    std::function<Range(uint64_t)> find_global;
    std::vector<Range> known_globals;

    std::map<uint32_t, Mbarrier> mbarriers;
    std::array<NamedBarrier, 16> barriers;
    size_t live_warps = 0;
    // Set by whatever could end another warp's polling.
    bool made_progress = false;

    // Lets the waiting warps go on, if `threads` are there or all that have not exited.
    void release_if_complete(NamedBarrier &barrier, uint32_t threads);
};

// Lanes that are at the same instruction.
struct Path {
    size_t pc;
    Mask lanes;
    bool awaits_lanes;
};

struct Warp {
    Block *block = nullptr;
    size_t index = 0;
    std::array<uint8_t *, 2> banks{};
    uint8_t *local = nullptr;
    std::vector<Path> paths;
    Mask live = 0;
    bool at_barrier = false;
    // At the cluster's barrier, which kernels use once.
    bool arrived_in_cluster = false;
    bool awaits_cluster = false;
    uint64_t proxy_fences = 0;
    // Set by an action that lets the other warps run first.
    bool yields = false;
    // For each lane its committed groups of `cp.async`, and last the open one.
    std::array<std::deque<std::vector<Copy>>, LANES> copy_groups;

    template <class T> Slot<T> *at(Operand operand) const {
        return reinterpret_cast<Slot<T> *>(banks[operand.is_constant] + operand.offset);
    }

    uint64_t get(Operand operand, int lane) const {
        return operand.is_wide ? at<uint64_t>(operand)[lane] : at<uint32_t>(operand)[lane];
    }

    void set(Operand operand, int lane, uint64_t value) const {
        if (operand.is_wide) {
            at<uint64_t>(operand)[lane] = value;
        } else {
            at<uint32_t>(operand)[lane] = value;
        }
    }

    // Checks an access.
    uint8_t *memory(Space space, uint64_t address, size_t bytes, size_t alignment, int lane) const;
};

template <class Body> void for_lanes(Mask lanes, Body body) {
    for (; lanes != 0; lanes &= lanes - 1) {
        body(__builtin_ctz(lanes));
    }
}

using Action = std::function<void(Warp &, Mask)>;

struct Instruction {
    // A collective first waits for the lanes in `members`. A call jumps, and keeps its place in the
    // operand `link` for the return.
    enum Flow { NEXT, COLLECTIVE, JUMP, RETURN, EXIT } flow = NEXT;
    bool is_guarded = false;
    bool guard_is_negated = false;
    Operand guard;
    Operand members;
    Operand link;
    size_t target = 0;
    Action action;
};

struct Kernel {
    std::string name;
    std::vector<Instruction> code;
    std::vector<std::string> texts;
    std::vector<uint64_t> constants;
    std::map<std::string, Operand> special_registers;
    // The module's variables that it uses.
    std::vector<Range> globals;
    size_t register_bytes = 0;
    size_t local_bytes = 0;
    size_t param_bytes = 0;
    size_t dynamic_shared_start = 0;
    uint32_t max_threads = 0;
    uint32_t cluster_blocks = 1;
};

struct Grid {
    uint32_t blocks;
    uint32_t threads;
    uint32_t shared_bytes;
};

// Runs the clusters in order, each to its end. Throws a `Fault` that names the place.
void run(const Kernel &kernel, Grid grid, const std::vector<uint8_t> &params,
         std::function<Range(uint64_t)> find_global);
