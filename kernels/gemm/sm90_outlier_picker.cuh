// A short way for the outliers of a wgmma tile, if its scales are per row and no token has more
// than one round of them.
//
// A column of weights is a cache line for every 16 rows. So to gather the outliers of 64 tokens
// from L2 can take longer than their tile does. Here two spare warps pick the codes out of each
// stage as it passes through shared memory, and leave them in the tile's room as bytes. The
// epilogue multiplies those, with the arithmetic of outliers.cuh.
//
// A picking warp has the even tokens or the odd ones, one in each lane. A pass takes four of their
// outliers, each by eight lanes with a pair of rows from every row tile. Where tokens agree in a
// column, as those of trained models do, it is picked for the first and read by all.
#pragma once

#include "arch/opaque.cuh"
#include "gemm/accumulator.cuh"
#include "gemm/outliers.cuh"
#include "gemm/scheduler.cuh"

template <class Format, class Block>
class PickedOutliers {
    static constexpr int kQuads = TILE_ROWS / 2;
    static constexpr int kTilePairs = WGMMA_WARPS / 2;
    static constexpr int kPassOutliers = kLanes / kQuads;
    using Summer = OutlierSummer<Format, 1, 2>;

  public:
    static constexpr int kWarps = WGMMA_BLOCK_TOKENS / kLanes;

    // A word has two rows of two row tiles. A picker's stores then fill whole sectors, and a warp
    // of the epilogue loads whole lines.
    using Room = uint32_t[kTilePairs][kWarps][OUTLIER_ROUND][kLanes][kQuads];

    // In shared memory, by picking warp and lane.
    struct Lists {
        float4 values[kWarps][kLanes];
        // A byte for each place: the lane for which its column is picked.
        uint32_t owners[kWarps][kLanes];
        uint32_t listed_lanes[kWarps];

        DEVICE uint32_t listed_in_either() const { return listed_lanes[0] | listed_lanes[1]; }
    };

    // A pass takes more than half as long as a stage, so all that can is done beforehand.
    class Picker {
      public:
        // Waits for the previous kernel.
        DEVICE Picker(const GemmParams& p, const Work& work, uint32_t warp) : warp_(warp) {
            const uint32_t token = lane_id() * kWarps + warp;
            const auto list = [&](uint32_t token) {
                return outlier_list(p, work.first_slot + min(token, work.tokens - 1));
            };
            pdl_wait();
            const uint32_t listed = list(token)->col;
            const uint32_t longest = max(listed, list(token ^ 1)->col);
            const OutlierRound round = OutlierRound::load(list(token), 0);
            const bool all_short = __all_sync(kAllLanes, longest <= OUTLIER_ROUND);
            const uint32_t count = all_short && token < work.tokens ? listed : 0;
            listed_lanes_ = __ballot_sync(kAllLanes, count > 0);
            values_ = {round.of[0].value, round.of[1].value, round.of[2].value, round.of[3].value};
#pragma unroll
            for (int place = OUTLIER_ROUND - 1; place >= 0; --place) {
                const Pick pick = place < count ? Pick::of(round.of[place].col, place) : Pick{};
                const uint32_t owner = __ffs(__match_any_sync(kAllLanes, pick.bits)) - 1;
                owners_ = owners_ << 8 | owner;
                if (place < count && owner == lane_id() && pick.stage() >= work.first_stage(p)) {
                    push_front(pick);
                }
            }
        }

        DEVICE void publish(Lists& lists) const {
            lists.values[warp_][lane_id()] = values_;
            lists.owners[warp_][lane_id()] = owners_;
            lists.listed_lanes[warp_] = listed_lanes_;
        }

        // For each stage in turn.
        DEVICE void pick(Room& room, const uint8_t* stage_base, uint32_t stage) {
            while (const uint32_t due = __ballot_sync(kAllLanes, queue_[0].stage() == stage)) {
                uint32_t own = 0;
                uint32_t later = due;
#pragma unroll
                for (int i = 0; i < kPassOutliers; ++i) {
                    own = i == lane_id() / kQuads ? later : own;
                    later &= later - 1;
                }
                const uint32_t owner = __ffs(own) - 1;
                const Pick next = {__shfl_sync(kAllLanes, queue_[0].bits, owner)};
                if ((due ^ later) >> lane_id() & 1) {
                    pop_front();
                }
                if (own != 0) {
                    copy_column(room, stage_base, next, owner);
                }
            }
        }

      private:
        // An outlier in one word: its place in the round, its column, and where the first quad's
        // codes for that lie in a row tile's stage. By default its stage never comes.
        struct Pick {
            static constexpr int kOffsetBits = 11;
            static constexpr int kPlaceBits = 2;
            static_assert(Block::kCodeBytes <= 1 << kOffsetBits);

            uint32_t bits = ~0u;

            static DEVICE Pick of(uint32_t col, uint32_t place) {
                const uint32_t offset = Format::pair_offset(0, col % STAGE_COLS);
                return {(col << kPlaceBits | place) << kOffsetBits | offset};
            }

            DEVICE uint32_t offset() const { return bit_field<kOffsetBits>(bits, 0); }
            DEVICE uint32_t place() const { return bit_field<kPlaceBits>(bits >> kOffsetBits, 0); }
            DEVICE uint32_t col() const { return bits >> (kOffsetBits + kPlaceBits); }
            DEVICE uint32_t stage() const { return col() / STAGE_COLS; }
        };

        DEVICE void copy_column(Room& room, const uint8_t* stage_base, Pick pick,
                                uint32_t owner) const {
            const uint32_t quad = lane_id() % kQuads;
            const uint8_t* first = stage_base + (pick.offset() ^ Format::pair_offset(quad, 0));
            uint2 words[WGMMA_WARPS];
#pragma unroll
            for (int tile = 0; tile < WGMMA_WARPS; ++tile) {
                words[tile] = *as<uint2>(first + tile * Block::kCodeBytes);
            }
#pragma unroll
            for (int pair = 0; pair < kTilePairs; ++pair) {
                room[pair][warp_][pick.place()][owner][quad] =
                    Format::offset_bytes(words[2 * pair], words[2 * pair + 1], pick.col());
            }
        }

        DEVICE void push_front(Pick pick) {
#pragma unroll
            for (int i = OUTLIER_ROUND - 1; i > 0; --i) {
                queue_[i] = queue_[i - 1];
            }
            queue_[0] = pick;
        }

        DEVICE void pop_front() {
#pragma unroll
            for (int i = 1; i < OUTLIER_ROUND; ++i) {
                queue_[i - 1] = queue_[i];
            }
            queue_[OUTLIER_ROUND - 1] = {};
        }

        const uint32_t warp_;
        // In the order of their columns.
        Pick queue_[OUTLIER_ROUND];
        float4 values_;
        uint32_t owners_ = 0;
        uint32_t listed_lanes_;
    };

    // Calls `use` with the number of each of a lane's tokens, and its sums for the lane's two rows
    // of the block's `index`th row tile. Token groups without outliers are left out.
    template <int Groups, class Use>
    static DEVICE void each_sum(const Room& room, const Lists& lists, uint32_t index,
                                const RowScalePair& scales, Use use) {
        constexpr int kGroupLanes = GROUP_TOKENS / kWarps;
        const uint32_t lanes = lists.listed_in_either();
        const auto is_listed = [&](int group) { return bit_field<kGroupLanes>(lanes, group) != 0; };
        const auto lane = [](int group) { return group * kGroupLanes + quad_lane(); };
        const uint32_t* own_words = opaque(room[index / 2][0][0][0] + quad_id());
        uint32_t words[Groups][kWarps][OUTLIER_ROUND];
#pragma unroll
        for (int i = 0; i < Groups * kWarps; ++i) {
            const int group = i / kWarps;
            const int warp = i % kWarps;
            const uint32_t owners = lists.owners[warp][lane(group)];
#pragma unroll
            for (int place = 0; place < OUTLIER_ROUND; ++place) {
                const uint32_t* owners_words =
                    own_words + uint64_t{__byte_perm(owners, 0, 0x4440 + place)} * kQuads;
                const int skipped = (warp * OUTLIER_ROUND + place) * kLanes * kQuads;
                words[group][warp][place] = load_global(owners_words + skipped);
            }
        }
#pragma unroll
        for (int group = 0; group < Groups; ++group) {
            if (!is_listed(group)) {
                continue;
            }
#pragma unroll
            for (int warp = 0; warp < kWarps; ++warp) {
                const float4 values = lists.values[warp][lane(group)];
                typename Summer::Column sums;
#pragma unroll
                for (int place = 0; place < OUTLIER_ROUND; ++place) {
                    typename Summer::Column codes;
#pragma unroll
                    for (int row = 0; row < 2; ++row) {
                        codes.of[row] = Format::template byte_code<Summer::kHeadroomBits>(
                            words[group][warp][place], index % 2 * 2 + row);
                    }
                    sums.add(codes, place_of(values, place));
                }
                use(group * kWarps + warp, float2{Summer::add_round(0.0f, sums.of[0], scales[0]),
                                                  Summer::add_round(0.0f, sums.of[1], scales[1])});
            }
        }
    }
};
