// Instructions that lanes or warps execute together: shuffles, votes, reductions and barriers.
#include <algorithm>

#include "decoder.hpp"

void Block::release_if_complete(NamedBarrier &barrier, uint32_t threads) {
    if (barrier.waiting.size() < std::min<size_t>(threads / LANES, live_warps)) {
        return;
    }
    for (Warp *warp : barrier.waiting) {
        warp->at_barrier = false;
    }
    for (uint32_t *result : barrier.results) {
        std::fill_n(result, LANES, barrier.any);
    }
    barrier.waiting.clear();
    barrier.results.clear();
    barrier.any = false;
    made_progress = true;
}

static Action decode_barrier(Decoder &d) {
    if (d.has("warp")) {
        d.make_collective(d.operands[0]);
        return [](Warp &, Mask) {};
    }
    const bool reduces = d.has("red") && d.has("or");
    if (!reduces && !d.has("sync")) {
        return {};
    }
    d.make_collective();
    const Operand result = d.operand(0);
    const Operand number = d.operand(reduces);
    const Operand last = d.value(d.operands.back());
    const Operand threads = !reduces && d.operands.size() > 1 ? last : d.value("-1");
    return [=](Warp &warp, Mask lanes) {
        const int first = __builtin_ctz(lanes);
        NamedBarrier &barrier = warp.block->barriers.at(warp.get(number, first));
        if (reduces) {
            for_lanes(lanes, [&](int lane) { barrier.any |= warp.get(last, lane); });
            barrier.results.push_back(warp.at<uint32_t>(result));
        }
        barrier.waiting.push_back(&warp);
        warp.at_barrier = true;
        warp.yields = true;
        warp.block->release_if_complete(barrier, warp.get(threads, first));
    };
}

static Action decode_cluster_barrier(Decoder &d) {
    d.make_collective();
    return [waits = d.has("wait")](Warp &warp, Mask) {
        if (warp.arrived_in_cluster != waits) {
            throw Fault("a warp must arrive at the cluster's barrier once, and before it waits");
        }
        warp.arrived_in_cluster = true;
        warp.awaits_cluster = warp.yields = waits;
    };
}

static Action decode_shuffle(Decoder &d) {
    return [mode = d.parts[2][0], targets = d.elements(0), source = d.operand(1),
            distance = d.operand(2), bounds = d.operand(3),
            members = d.operand(4)](Warp &warp, Mask lanes) {
        std::array<uint32_t, LANES> values;
        std::copy_n(warp.at<uint32_t>(source), LANES, values.begin());
        for_lanes(lanes, [&](int lane) {
            const int by = warp.get(distance, lane) % LANES;
            const int segment = (warp.get(bounds, lane) >> 8) % LANES;
            const int limit = (lane & segment) | (warp.get(bounds, lane) % LANES & ~segment);
            const int wanted = mode == 'u'   ? lane - by
                               : mode == 'd' ? lane + by
                               : mode == 'b' ? lane ^ by
                                             : (lane & segment) | (by & ~segment);
            const bool in_range = mode == 'u' ? wanted >= limit : wanted <= limit;
            const int from = in_range ? wanted : lane;
            const bool takes_part = (lanes & warp.get(members, lane)) >> from & 1;
            warp.set(targets[0], lane, takes_part ? values[from] : POISON);
            if (targets.size() > 1) {
                warp.set(targets[1], lane, in_range);
            }
        });
    };
}

// Gives each lane `combine(so far, value, lane)` over the members that it names.
template <class F> static Action reduction(Decoder &d, uint32_t initial, F combine) {
    return [=, target = d.operand(0), source = d.operand(1), members = d.operand(2)](Warp &warp,
                                                                                     Mask lanes) {
        while (lanes != 0) {
            const int first = __builtin_ctz(lanes);
            const Mask group = lanes & (warp.get(members, first) | 1u << first);
            uint32_t result = initial;
            for_lanes(group,
                      [&](int lane) { result = combine(result, warp.get(source, lane), lane); });
            for_lanes(group, [&](int lane) { warp.set(target, lane, result); });
            lanes &= ~group;
        }
    };
}

static Action decode_match(Decoder &d) {
    return [target = d.operand(0), source = d.operand(1)](Warp &warp, Mask lanes) {
        std::array<Mask, LANES> equal{};
        for_lanes(lanes, [&](int lane) {
            for_lanes(lanes, [&](int other) {
                equal[lane] |= Mask(warp.get(source, other) == warp.get(source, lane)) << other;
            });
        });
        for_lanes(lanes, [&](int lane) { warp.set(target, lane, equal[lane]); });
    };
}

Action decode_collective(Decoder &d) {
    using u32 = uint32_t;
    if (d.is("bar")) {
        return decode_barrier(d);
    }
    if (d.is("barrier") && d.has("cluster")) {
        return decode_cluster_barrier(d);
    }
    if (!d.is("shfl") && !d.is("vote") && !d.is("redux") && !d.is("elect") && !d.is("match")) {
        return {};
    }
    d.make_collective(d.operands.back());
    if (d.is("elect")) {
        return [elected = d.elements(0).at(1)](Warp &warp, Mask lanes) {
            for_lanes(lanes,
                      [&](int lane) { warp.set(elected, lane, lane == __builtin_ctz(lanes)); });
        };
    }
    if (d.is("match")) return d.has("any") && d.has("b32") ? decode_match(d) : Action();
    if (d.is("shfl")) return decode_shuffle(d);
    if (d.has("ballot"))
        return reduction(d, 0, [](u32 all, u32 bit, int lane) { return all | bit << lane; });
    if (d.has("any")) return reduction(d, 0, [](u32 all, u32 bit, int) { return all | bit; });
    if (d.has("all")) return reduction(d, 1, [](u32 all, u32 bit, int) { return all & bit; });
    if (d.has("add")) return reduction(d, 0, [](u32 all, u32 value, int) { return all + value; });
    if (d.has("max") && d.has("u32"))
        return reduction(d, 0, [](u32 all, u32 value, int) { return std::max(all, value); });
    return {};
}
