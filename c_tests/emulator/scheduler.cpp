// Runs a launch, one cluster at a time. In most kernels that is one block.
//
// A warp runs for as long as it can, and the order of the warps turns round from cluster to
// cluster. So a missing barrier is likely to show. Diverged lanes go on from the lowest
// instruction.
#include <algorithm>
#include <cstring>
#include <utility>

#include "machine.hpp"

// Rounds of nothing but polling, after which a block counts as hung.
constexpr int MAX_IDLE_ROUNDS = 10000;

// Takes the next lanes to run out of the warp's paths.
static Path take_path(Warp &warp) {
    auto next = std::ranges::min_element(
        warp.paths, {}, [](const Path &path) { return std::pair(path.awaits_lanes, path.pc); });
    const Path path = *next;
    warp.paths.erase(next);
    return path;
}

static void add_path(Warp &warp, Path path) {
    auto same = std::ranges::find(warp.paths, path.pc, &Path::pc);
    if (path.lanes != 0 && same != warp.paths.end()) {
        *same = {path.pc, path.lanes | same->lanes, false};
    } else if (path.lanes != 0) {
        warp.paths.push_back(path);
    }
}

static Mask guarded(const Warp &warp, const Instruction &instruction, Mask lanes) {
    if (!instruction.is_guarded) {
        return lanes;
    }
    const uint32_t *guard = warp.at<uint32_t>(instruction.guard);
    Mask holds = 0;
    for (int lane = 0; lane < LANES; lane++) {
        holds |= (guard[lane] & 1) << lane;
    }
    return lanes & (instruction.guard_is_negated ? ~holds : holds);
}

static bool lacks_members(const Warp &warp, const Instruction &instruction, Mask here) {
    Mask members = 0;
    if (here != warp.live) {
        for_lanes(here, [&](int lane) { members |= warp.get(instruction.members, lane); });
    }
    return members & warp.live & ~here;
}

// Runs lanes until they branch, yield, wait, or reach others.
static void run_path(const Kernel &kernel, Warp &warp, Path &path) {
    size_t meeting = SIZE_MAX;
    for (const Path &other : warp.paths) {
        meeting = other.pc > path.pc ? std::min(meeting, other.pc) : meeting;
    }
    for (; path.pc != meeting && !warp.yields; path.pc++) {
        const Instruction &instruction = kernel.code[path.pc];
        const Mask lanes = guarded(warp, instruction, path.lanes);
        if (lanes == 0) {
            continue;
        }
        if (instruction.flow == Instruction::COLLECTIVE &&
            lacks_members(warp, instruction, path.lanes)) {
            if (path.awaits_lanes) {
                throw Fault("the lanes that it waits for never come");
            }
            path.awaits_lanes = true;
            return;
        }
        path.awaits_lanes = false;
        if (instruction.action) {
            instruction.action(warp, lanes);
        }
        if (instruction.flow == Instruction::JUMP) {
            add_path(warp, {instruction.target, lanes, false});
        } else if (instruction.flow == Instruction::RETURN) {
            for_lanes(lanes, [&](int lane) {
                add_path(warp, {warp.get(instruction.link, lane), 1u << lane, false});
            });
        } else if (instruction.flow == Instruction::EXIT) {
            warp.live &= ~lanes;
            std::ranges::for_each(warp.paths, [](Path &other) { other.awaits_lanes = false; });
        } else {
            continue;
        }
        path = {path.pc + 1, path.lanes & ~lanes, false};
        return;
    }
}

static void run_warp(const Kernel &kernel, Warp &warp) {
    for (warp.yields = false; !warp.yields && warp.live != 0;) {
        Path path = take_path(warp);
        try {
            run_path(kernel, warp, path);
        } catch (const std::exception &error) {
            throw Fault("warp " + std::to_string(warp.index) + " at `" + kernel.texts[path.pc] +
                        "`: " + error.what());
        }
        add_path(warp, path);
    }
    if (warp.live == 0) {
        Block &block = *warp.block;
        block.live_warps--;
        block.made_progress = true;
        for (NamedBarrier &barrier : block.barriers) {
            block.release_if_complete(barrier, UINT32_MAX);
        }
    }
}

static void start_warp(const Kernel &kernel, Grid grid, uint32_t block, uint32_t index,
                       Warp &warp) {
    const uint32_t first = index * LANES;
    warp.live = ALL_LANES >> (LANES - std::min<uint32_t>(LANES, grid.threads - first));
    warp.paths = {{0, warp.live, false}};
    warp.arrived_in_cluster = warp.awaits_cluster = false;
    for (auto &groups : warp.copy_groups) {
        groups.resize(1);
        groups[0].clear();
    }
    for (const auto &[name, operand] : kernel.special_registers) {
        const bool is_thread = name == "%tid.x";
        const uint32_t value = is_thread             ? first
                               : name == "%ntid.x"   ? grid.threads
                               : name == "%ctaid.x"  ? block
                               : name == "%nctaid.x" ? grid.blocks
                               : name == "%ctaid.y"  ? 0
                                                     : throw Fault(name + " is not emulated");
        for_lanes(ALL_LANES, [&](int lane) { warp.set(operand, lane, value + is_thread * lane); });
    }
}

static void run_cluster(const Kernel &kernel, std::vector<Block> &blocks, std::vector<Warp> &warps,
                        bool backwards) {
    for (Block &block : blocks) {
        poison(block.shared.data(), block.shared.size());
        block.shared_loads.assign(block.shared.size() / BULK_UNIT + 1, {});
        block.mbarriers.clear();
        block.live_warps = warps.size() / blocks.size();
    }
    auto has_arrived = [](const Warp &warp) { return warp.arrived_in_cluster || warp.live == 0; };
    for (int idle_rounds = 0; std::ranges::any_of(blocks, &Block::live_warps);) {
        for (size_t turn = 0; turn < warps.size(); turn++) {
            Warp &warp = warps[backwards ? warps.size() - 1 - turn : turn];
            warp.awaits_cluster = warp.awaits_cluster && !std::ranges::all_of(warps, has_arrived);
            if (warp.live != 0 && !warp.at_barrier && !warp.awaits_cluster) {
                run_warp(kernel, warp);
            }
        }
        idle_rounds++;
        for (Block &block : blocks) {
            idle_rounds = std::exchange(block.made_progress, false) ? 0 : idle_rounds;
        }
        if (idle_rounds > MAX_IDLE_ROUNDS) {
            throw Fault("its warps wait for ever");
        }
    }
    for (const Block &block : blocks) {
        if (std::ranges::any_of(block.mbarriers,
                                [](auto &each) { return !each.second.copies.empty(); })) {
            throw Fault("it ends before its bulk copies");
        }
    }
}

void run(const Kernel &kernel, Grid grid, const std::vector<uint8_t> &params,
         std::function<Range(uint64_t)> find_global) {
    // Kept from launch to launch, because fresh pages cost more than most kernels.
    static std::vector<uint8_t> storage;
    static uint64_t clusters_run;

    const size_t local_bytes = (kernel.local_bytes + 15) / 16 * 16;
    std::vector<Block> blocks(kernel.cluster_blocks);
    for (Block &block : blocks) {
        block.cluster = blocks;
        block.params = params;
        block.shared.resize(kernel.dynamic_shared_start + grid.shared_bytes);
        block.local_bytes = local_bytes;
        block.find_global = find_global;
        block.known_globals = kernel.globals;
    }

    const size_t block_warps = (grid.threads + LANES - 1) / LANES;
    std::vector<Warp> warps(blocks.size() * block_warps);
    const size_t warp_bytes = kernel.register_bytes + LANES * local_bytes;
    storage.resize(std::max(storage.size(), warps.size() * warp_bytes));
    for (size_t w = 0; w < warps.size(); w++) {
        warps[w].block = &blocks[w / block_warps];
        warps[w].index = w % block_warps;
        warps[w].banks = {&storage[w * warp_bytes], (uint8_t *)kernel.constants.data()};
        warps[w].local = &storage[w * warp_bytes + kernel.register_bytes];
    }
    for (uint32_t b = 0; b < grid.blocks; b += blocks.size()) {
        try {
            for (size_t w = 0; w < warps.size(); w++) {
                start_warp(kernel, grid, b + w / block_warps, warps[w].index, warps[w]);
            }
            run_cluster(kernel, blocks, warps, clusters_run++ % 2);
        } catch (const Fault &fault) {
            throw Fault("block " + std::to_string(b) + " of " + std::to_string(grid.blocks) + ": " +
                        fault.what());
        }
    }
}
