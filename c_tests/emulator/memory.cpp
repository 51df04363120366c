// Loads, stores, atomics, asynchronous copies and mbarriers.
//
// An asynchronous copy poisons its target when it is issued, and arrives only when it is waited
// for. So a read too early, and a read of the old content too late, both spoil the result.
#include <algorithm>
#include <cstring>
#include <sstream>

#include "decoder.hpp"

void poison(void *start, size_t bytes) {
    std::fill_n(static_cast<uint32_t *>(start), bytes / sizeof POISON, POISON);
}

void Copy::complete() const {
    std::copy_n(source, source_bytes, target);
    std::fill_n(target + source_bytes, bytes - source_bytes, 0);
}

[[noreturn]] static void refuse(const char *why, Space space, uint64_t address, size_t bytes,
                                int lane) {
    static const char *const NAMES[] = {"global", "shared", "local", "parameter"};
    std::ostringstream text;
    text << "lane " << lane << " accesses " << bytes << " bytes of " << NAMES[size_t(space) % 4]
         << " memory at 0x" << std::hex << address << ", " << why;
    throw Fault(text.str());
}

static bool is_global(Block &block, uint64_t address, size_t bytes) {
    std::vector<Range> &known = block.known_globals;
    auto found = std::ranges::find_if(
        known, [&](Range range) { return range.start <= address && address < range.end; });
    const Range range =
        found != known.end() ? *found : known.emplace_back(block.find_global(address));
    // Mappings may follow each other.
    return range.end != 0 && (address + bytes <= range.end ||
                              is_global(block, range.end, address + bytes - range.end));
}

uint8_t *Warp::memory(Space space, uint64_t address, size_t bytes, size_t alignment,
                      int lane) const {
    if (space == Space::GENERIC) {
        space = Space(address >> SPACE_SHIFT);
        address -= uint64_t(space) << SPACE_SHIFT;
    }
    if (address & (alignment - 1)) {
        refuse("which is misaligned", space, address, bytes, lane);
    }
    auto within = [&](size_t start, size_t end) {
        return start <= address && address < end && bytes <= end - address;
    };
    if (space == Space::SHARED && within(SHARED_START, block->shared.size())) {
        return &block->shared[address];
    }
    if (space == Space::PARAM && within(0, block->params.size())) {
        return &block->params[address];
    }
    if (space == Space::LOCAL && within(0, block->local_bytes)) {
        return local + lane * block->local_bytes + address;
    }
    if (space == Space::GLOBAL && is_global(*block, address, bytes)) {
        return reinterpret_cast<uint8_t *>(address);
    }
    refuse("which is out of bounds", space, address, bytes, lane);
}

static void note_load(const Warp &warp, const void *place) {
    Block &block = *warp.block;
    const size_t offset = uintptr_t(place) - uintptr_t(block.shared.data());
    if (offset < block.shared.size()) {
        block.shared_loads[offset / BULK_UNIT] = {&warp, warp.proxy_fences};
    }
}

// A barrier alone does not put a load before a bulk copy to the same place.
static void check_loads_are_fenced(const Block &block, size_t offset, size_t bytes) {
    for (auto load : std::span(block.shared_loads).subspan(offset / BULK_UNIT, bytes / BULK_UNIT)) {
        if (load.warp && load.warp->proxy_fences == load.fences) {
            throw Fault("it overwrites what warp " + std::to_string(load.warp->index) +
                        " has loaded since its last proxy fence");
        }
    }
}

template <class T> static Action decode_transfer(Decoder &d) {
    const bool loads = d.is("ld");
    const std::vector<Operand> values = d.elements(!loads, sizeof(T) == 8);
    const Address address = d.address(loads, d.space());
    const size_t bytes = values.size() * sizeof(T);
    const bool polls = loads && d.has("volatile");
    return [=](Warp &warp, Mask lanes) {
        T *places[LANES];
        for_lanes(lanes, [&](int lane) {
            places[lane] = reinterpret_cast<T *>(address.access(warp, lane, bytes, bytes));
            if (loads) {
                note_load(warp, places[lane]);
            }
        });
        for (size_t v = 0; v < values.size(); v++) {
            auto transfer = [&](auto *slots) {
                if (loads) {
                    for_lanes(lanes, [&](int lane) { slots[lane] = places[lane][v]; });
                } else {
                    for_lanes(lanes, [&](int lane) { places[lane][v] = slots[lane]; });
                }
            };
            values[v].is_wide ? transfer(warp.at<uint64_t>(values[v]))
                              : transfer(warp.at<uint32_t>(values[v]));
        }
        warp.yields = polls;
    };
}

static Action decode_transfer(Decoder &d) {
    const bool is_signed = d.types.at(0).kind == 's';
    switch (d.types[0].bits) {
    case 8:
        return is_signed ? decode_transfer<int8_t>(d) : decode_transfer<uint8_t>(d);
    case 16:
        return is_signed ? decode_transfer<int16_t>(d) : decode_transfer<uint16_t>(d);
    case 32:
        return is_signed ? decode_transfer<int32_t>(d) : decode_transfer<uint32_t>(d);
    default:
        return decode_transfer<uint64_t>(d);
    }
}

static Action decode_atomic(Decoder &d) {
    const bool adds = d.has("add");
    if (!d.has("u32") || !(adds || d.has("inc"))) {
        return {};
    }
    return [adds, result = d.operand(0), address = d.address(1, d.space()),
            argument = d.operand(2)](Warp &warp, Mask lanes) {
        for_lanes(lanes, [&](int lane) {
            auto *place = reinterpret_cast<uint32_t *>(address.access(warp, lane, 4, 4));
            const uint32_t old = *place;
            const uint32_t value = warp.get(argument, lane);
            *place = adds ? old + value : old >= value ? 0 : old + 1;
            warp.set(result, lane, old);
        });
    };
}

static Block &block_of_rank(const Warp &warp, uint32_t rank) {
    const std::span<Block> cluster = warp.block->cluster;
    if (rank >= cluster.size() || cluster[rank].live_warps == 0) {
        throw Fault("the cluster has no such block, or it has exited");
    }
    return cluster[rank];
}

static uint32_t in_rank(uint32_t address, uint32_t rank) {
    return address | (rank + 1) << RANK_SHIFT;
}

static Mbarrier &mbarrier_at(const Warp &warp, uint32_t address) {
    const uint32_t mapped = address >> RANK_SHIFT;
    Block &block = mapped != 0 ? block_of_rank(warp, mapped - 1) : *warp.block;
    const auto found = block.mbarriers.find(address - (mapped << RANK_SHIFT));
    if (found == block.mbarriers.end()) {
        throw Fault("the mbarrier is not initialised");
    }
    return found->second;
}

static void end_phase_if_complete(Mbarrier &barrier) {
    if (barrier.missing_arrivals == 0 && barrier.missing_bytes == 0) {
        barrier.phase++;
        barrier.missing_arrivals = barrier.arrivals;
    }
}

static void wait_on(Mbarrier &barrier, Warp &warp) {
    for (const Copy &copy : barrier.copies) {
        copy.complete();
        barrier.missing_bytes -= copy.bytes;
        end_phase_if_complete(barrier);
        warp.block->made_progress = true;
    }
    barrier.copies.clear();
}

static Action decode_mbarrier(Decoder &d) {
    const Address address = d.address(!d.has("init"), Space::SHARED);
    const Operand argument =
        d.operands.size() > 2 || d.has("init") ? d.value(d.operands.back()) : d.value("0");
    if (d.has("init")) {
        return [=](Warp &warp, Mask lanes) {
            for_lanes(lanes, [&](int lane) {
                poison(address.access(warp, lane, 8, 8), 8);
                Mbarrier &barrier = warp.block->mbarriers[address.of(warp, lane)] = {};
                barrier.missing_arrivals = barrier.arrivals = warp.get(argument, lane);
            });
        };
    }
    if (d.has("arrive") && d.has("expect_tx") == (d.operands.size() > 2)) {
        return [=](Warp &warp, Mask lanes) {
            for_lanes(lanes, [&](int lane) {
                Mbarrier &barrier = mbarrier_at(warp, address.of(warp, lane));
                barrier.missing_bytes += warp.get(argument, lane);
                if (--barrier.missing_arrivals < 0) {
                    throw Fault("the mbarrier gets too many arrivals");
                }
                end_phase_if_complete(barrier);
                warp.block->made_progress = true;
            });
        };
    }
    if (!d.has("try_wait") || !d.has("parity")) {
        return {};
    }
    return [=, done = d.operand(0)](Warp &warp, Mask lanes) {
        for_lanes(lanes, [&](int lane) {
            Mbarrier &barrier = mbarrier_at(warp, address.of(warp, lane));
            auto has_ended = [&] { return (barrier.phase ^ warp.get(argument, lane)) & 1; };
            if (!has_ended()) {
                wait_on(barrier, warp);
            }
            warp.set(done, lane, has_ended());
            warp.yields |= !has_ended();
        });
    };
}

static void issue(const Copy &copy, std::vector<Copy> &pending) {
    poison(copy.target, copy.bytes);
    pending.push_back(copy);
}

static Action decode_copy(Decoder &d) {
    const bool is_bulk = d.has("bulk");
    const Address target = d.address(0, Space::SHARED);
    const Address source = d.address(1, Space::GLOBAL);
    const Operand size = d.operand(2);
    const Operand source_size = is_bulk || d.operands.size() < 4 ? size : d.operand(3);
    const Address barrier = is_bulk ? d.address(3, Space::SHARED) : target;
    const bool multicasts = d.has("multicast::cluster");
    const Operand ranks = multicasts ? d.operand(4) : size;
    return [=](Warp &warp, Mask lanes) {
        for_lanes(lanes, [&](int lane) {
            const uint32_t bytes = warp.get(size, lane);
            const uint32_t read = warp.get(source_size, lane);
            const size_t unit = is_bulk ? BULK_UNIT : bytes;
            if (bytes % unit != 0 || read > bytes) {
                throw Fault("a copy has the wrong size");
            }
            const Copy copy{target.access(warp, lane, bytes, unit),
                            read ? source.access(warp, lane, read, unit) : nullptr, bytes, read};
            if (!is_bulk) {
                return issue(copy, warp.copy_groups[lane].back());
            }
            const Mask own_rank = 1u << (warp.block - warp.block->cluster.data());
            for_lanes(multicasts ? warp.get(ranks, lane) : own_rank, [&](int rank) {
                Block &block = block_of_rank(warp, rank);
                check_loads_are_fenced(block, target.of(warp, lane), bytes);
                issue({&block.shared[target.of(warp, lane)], copy.source, bytes, bytes},
                      mbarrier_at(warp, in_rank(barrier.of(warp, lane), rank)).copies);
            });
        });
    };
}

static Action decode_copy_wait(Decoder &d) {
    return [pending = std::stoul(d.operands[0])](Warp &warp, Mask lanes) {
        for_lanes(lanes, [&](int lane) {
            for (auto &groups = warp.copy_groups[lane]; groups.size() > pending + 1;) {
                std::ranges::for_each(groups.front(), &Copy::complete);
                groups.pop_front();
            }
        });
    };
}

Action decode_memory(Decoder &d) {
    if (d.is("fence") && d.has("proxy")) {
        return [](Warp &warp, Mask) { warp.proxy_fences++; };
    }
    // Hints, and orderings that one thread of execution keeps anyway.
    for (const char *idle :
         {"prefetch", "createpolicy", "fence", "membar", "griddepcontrol", "setmaxnreg"}) {
        if (d.has(idle)) {
            return [](Warp &, Mask) {};
        }
    }
    if (d.is("cp") && d.has("commit_group")) {
        return [](Warp &warp, Mask lanes) {
            for_lanes(lanes, [&](int lane) { warp.copy_groups[lane].emplace_back(); });
        };
    }
    if (d.is("mapa")) {
        return lanewise<uint32_t, uint32_t, uint32_t>(d, in_rank);
    }
    return d.is("ld") || d.is("st") ? decode_transfer(d)
           : d.is("atom")           ? decode_atomic(d)
           : d.is("mbarrier")       ? decode_mbarrier(d)
           : !d.is("cp")            ? Action()
           : d.has("wait_group")    ? decode_copy_wait(d)
                                    : decode_copy(d);
}
