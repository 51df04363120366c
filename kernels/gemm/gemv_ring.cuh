// The fused GEMV's main loop on Hopper: each warp has a ring of bulk copies (TMA) in shared memory.
//
// Weights in flight then hold no registers, so a block takes half an SM and the next kernel's can
// start beside it. That one fills its rings, about 10 MB in all, while this one finishes, and the
// memory bus stays busy from one kernel to the next. The host's `Rings` sizes them to that end.
//
// A slot of a ring is a round of tiles and then their scale records. A warp's requests run ahead of
// it, from one unit into the next. What they need is the same in all lanes, and so stays in uniform
// registers.
#pragma once

#include "arch/sm90.cuh"
#include "gemm/fused_share.cuh"

template <class Format, class Mma>
class GemvRing {
    using Planes = FusedPlanes<Format>;
    using Sums = GemvSums<Format, Mma, Planes>;
    using Loaded = Tile<Format, 1>;

    static constexpr int kTiles = RING_ROUND_TILES / (Format::kBits < 8 ? 1 : 2);
    static constexpr int kCodeBytes = kTiles * Format::kTileBytes;
    // Segments are then whole records, and a record is a round.
    static constexpr bool kWholeRounds = Format::kSubScaleBits > 0;
    static_assert(!kWholeRounds || Format::kGroupCols == kTiles * TILE_COLS);
    static constexpr int kZeroBytes = kTiles * Planes::kTileBytes;

  public:
    DEVICE explicit GemvRing(const FusedShare& share) : share_(share) {
        if (elect_lane()) {
#pragma unroll
            for (uint32_t slot = 0; slot < RING_MAX_SLOTS; ++slot) {
                barrier(slot).init(1);
            }
            fence_async_units();
        }
        if (threadIdx.x < kZeroBytes / sizeof(uint4)) {
            as<uint4>(zeros())[threadIdx.x] = {};
        }
        __syncwarp();
        aim(warp_);
    }

    // Requests the first weights.
    DEVICE void start(Sides<const uint8_t*> weights) {
        weights_ = weights;
        request_slots(0, share_.p.early_slots);
    }

    DEVICE void prefetch() const {
        if (index_ < share_.units()) {
            const uint32_t left = (unit_.end - unit_.first) * Format::kTileBytes;
            prefetch_to_l2(next_codes(), min(left, kFusedPrefetchBytes), CachePolicy(true));
        }
    }

    DEVICE void run() {
        request_slots(share_.p.early_slots, share_.p.ring_slots);
        uint32_t slot = 0;
        uint32_t parity = 0;
#pragma unroll 1
        for (uint32_t index = warp_; index < share_.units(); index = share_.next_unit(index)) {
            const FusedUnit unit = share_.unit(index);
            Sums sums;
#pragma unroll 1
            for (uint32_t tile = unit.first; tile < unit.end; tile += kTiles) {
                barrier(slot).wait(parity);
                add_round(sums, unit, tile, slot);
                fence_async_units();
                __syncwarp();
                request(slot);
                if (++slot == share_.p.ring_slots) {
                    slot = 0;
                    parity ^= 1;
                }
            }
            uint64_t partial = 0;
            sums.flush(partial);
            share_.store_partial(index, partial);
        }
    }

  private:
    DEVICE Barrier& barrier(uint32_t slot) const {
        __shared__ Barrier barriers[FUSED_GEMV_WARPS][RING_MAX_SLOTS];
        return barriers[warp_][slot];
    }

    // As activations for a round. They lie where the other main loop may read ahead.
    DEVICE uint8_t* zeros() const {
        static_assert(kZeroBytes <= (READ_AHEAD_STAGES - 1) * Planes::kStageBytes);
        return share_.shared() + share_.p.partials_offset - kZeroBytes;
    }

    DEVICE uint8_t* base(uint32_t slot) const {
        const FusedGemvParams& p = share_.p;
        return share_.shared() + p.rings_offset + (slot * FUSED_GEMV_WARPS + warp_) * p.slot_bytes;
    }

    DEVICE uint32_t record_of(uint32_t side, uint32_t tile) const {
        constexpr uint32_t kTileShift = 6;
        static_assert(TILE_COLS == 1 << kTileShift);
        return tile >> (Format::group_shift(share_.matrices[side].layout) - kTileShift);
    }

    // Makes a unit the next to be requested.
    DEVICE void aim(uint32_t index) {
        index_ = index;
        unit_ = share_.unit(index);
        const Layout& layout = share_.matrices[unit_.side].layout;
        codes_ = codes_offset(layout, unit_.row_tile, Format::kBits);
        records_ = records_offset(layout, unit_.row_tile);
    }

    DEVICE const uint8_t* next_codes() const {
        return weights_[unit_.side] + codes_ + unit_.first * Format::kTileBytes;
    }

    DEVICE void request(uint32_t slot) {
        if (index_ >= share_.units()) {
            return;
        }
        const uint32_t first = unit_.first;
        const uint32_t tiles = kWholeRounds ? kTiles : min(kTiles, unit_.end - first);
        const uint32_t record = record_of(unit_.side, first);
        const uint32_t records =
            kWholeRounds ? 1 : record_of(unit_.side, first + tiles - 1) + 1 - record;
        const uint32_t code_bytes = tiles * Format::kTileBytes;
        const uint32_t record_bytes = kGrouped<Format> ? records * Format::kRecordBytes : 0;
        if (elect_lane()) {
            const CachePolicy policy(true);
            const uint8_t* weights = weights_[unit_.side];
            Barrier& filled = barrier(slot);
            filled.arrive_expecting(code_bytes + record_bytes);
            filled.copy(base(slot), next_codes(), code_bytes, policy);
            if (kGrouped<Format>) {
                filled.copy(base(slot) + kCodeBytes,
                            weights + records_ + record * Format::kRecordBytes, record_bytes,
                            policy);
            }
        }
        unit_.first += kTiles;
        if (unit_.first >= unit_.end) {
            aim(share_.next_unit(index_));
        }
    }

    DEVICE void request_slots(uint32_t first, uint32_t end) {
#pragma unroll 1
        for (uint32_t slot = first; slot < end; ++slot) {
            request(slot);
        }
    }

    DEVICE void add_round(Sums& sums, const FusedUnit& unit, uint32_t first, uint32_t slot) const {
        using LaneCodes = Codes<Format::kBits>;
        using Scales = TileScales<Format, 1>;
        const uint8_t* codes = base(slot) + LaneCodes::lane_offset();
        const uint8_t* records = base(slot) + kCodeBytes + Scales::row_offset(lane_row());
        const uint8_t* lines = share_.shared() + first * Planes::kTileBytes + Sums::lane_offset();
        const auto load = [&](uint32_t i) {
            const uint32_t record =
                kWholeRounds ? 0 : record_of(unit.side, first + i) - record_of(unit.side, first);
            Loaded tile = {LaneCodes::read(codes + i * Format::kTileBytes, PlainLoad{})};
            if (kGrouped<Format>) {
                tile.scales = Scales::read(records + record * Format::kRecordBytes, lane_row(), i,
                                           PlainLoad{});
            }
            return tile;
        };
        const auto run_sums = [&](uint32_t i) {
            return *as<typename Planes::Sums>(share_.shared() + (first + i) * Planes::kTileBytes +
                                              Planes::kSumsOffset);
        };
        const auto add = [&](uint32_t i) {
            const Loaded tile = load(i);
            sums.add_limbs(tile.template operands<Mma>(),
                           *as<uint4>(lines + i * Planes::kTileBytes), tile.factors(holds_top()),
                           run_sums(i));
        };
        if (!kWholeRounds && __builtin_expect(first + kTiles > unit.end, false)) {
#pragma unroll 1
            for (uint32_t i = 0; first + i < unit.end; ++i) {
                add(i);
            }
        } else if constexpr (kGrouped<Format> && !Format::kScalesInCodes) {
            const bool feeds_second = quad_id() >= 4;
            const uint8_t* halves[2] = {feeds_second ? zeros() : lines,
                                        feeds_second ? lines : zeros()};
            sums.template add_round<kTiles>(
                [&](int i) { return load(i).template operands<Mma>(); },
                [&](int i) {
                    return *as<uint4>(halves[i / (kTiles / 2)] + i * Planes::kTileBytes);
                },
                [&](int i) { return load(i + holds_second() * kTiles / 2).factors(holds_top()); },
                [&](int i) { return run_sums(i + holds_second() * kTiles / 2); });
        } else {
#pragma unroll
            for (int i = 0; i < kTiles; ++i) {
                add(i);
            }
        }
    }

    const FusedShare& share_;
    const uint32_t warp_ = warp_id();
    Sides<const uint8_t*> weights_;
    // What is left to request of the unit with this index, and the offsets of its row tile.
    uint32_t index_;
    FusedUnit unit_;
    uint64_t codes_;
    uint64_t records_;
};
