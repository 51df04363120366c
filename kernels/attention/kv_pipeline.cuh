// Brings a block's tokens to shared memory a tile at a time, through a ring of `cp.async` stages.
//
// Producing a tile is waiting for it, preparing it for the MMAs, and starting the copy of a later
// one. If a block has more warps than its rows need, it is warp specialized: the spare ones
// produce, a tile ahead of the others. Otherwise all do. There is one barrier a tile. The host
// chooses the warps and the stages, which change no result.
//
// Lane `i` of a warp looks up the page of token `i`, one tile ahead of the copy, so no copy waits
// for the page table.
#pragma once

#include "arch/named_barrier.cuh"
#include "arch/sm90.cuh"
#include "attention/kv_tile.cuh"
#include "attention/split_kv.cuh"

// What a warp does, where the code is compiled for it.
enum class Role { kAny, kProducer, kConsumer };

template <class Element, int KeyWidth, int ValueWidth, Role Part, bool MayBeWide = true>
class KvPipeline {
    static constexpr int kTokenBytes = (KeyWidth + ValueWidth) * sizeof(typename Element::Bits);

  public:
    static constexpr int kTokens =
        kTokenBytes > LONG_TILE_TOKEN_BYTES ? SHORT_TILE_TOKENS : SPLIT_STEP_TOKENS;
    static_assert(kTokens <= kLanes);
    // A specialized block takes `wgmma` where a warp holds whole heads, and for the absorbed form,
    // which alone has tiles of different widths.
    static constexpr bool kLatentOnWgmma =
        Part != Role::kAny && KeyWidth != ValueWidth && !Operands<Element>::kBf16;
    static constexpr bool kOnWgmma =
        kLatentOnWgmma || (Part != Role::kAny && ValueWidth <= ATTEND_WARP_COLS);
    // See `LatentProducts::rope_scores`.
    static constexpr bool kUnsplitKeys = kLatentOnWgmma && Operands<Element>::kPlanes > 1;
    static constexpr TileForm kForm = kLatentOnWgmma ? TileForm::kLatent
                                      : kOnWgmma     ? TileForm::kSwizzled
                                                     : TileForm::kPadded;
    using Keys = KvTile<Element, KeyWidth, kTokens, kForm>;
    using Values = KvTile<Element, ValueWidth, kTokens, kForm>;

    // A value that is not finite becomes zeros, and its key gets a factor of NaN. An MMA would
    // spread it to rows that give it a weight of zero. This way it reaches only the queries that
    // see it.
    struct Stage {
        Keys keys;
        Values values;
    };
    static_assert(sizeof(Stage) ==
                  kTokens * kTokenBytes +
                      (kOnWgmma ? WGMMA_STAGE_PADDING_BYTES : kTokens * STAGE_TOKEN_PADDING_BYTES));

    static DEVICE Stage* stages_in(uint4* shared) {
        return kOnWgmma ? as<Stage>(first_atom(shared)) : as<Stage>(shared);
    }

    // The tiles begin at multiples of their length.
    const uint32_t first_token;
    const uint32_t end_token;

    // Starts the first copies. The first `row_warps` warps consume.
    DEVICE KvPipeline(const AttentionParams& p, const Work& work, Stage* stages, uint32_t warp,
                      uint32_t row_warps)
        : first_token(min(work.any.begin, work.any.end) / kTokens * kTokens),
          end_token(ceil_div(work.any.end, kTokens) * kTokens),
          p_(p),
          work_(work),
          stages_(stages) {
        const uint32_t warps = Part == Role::kAny ? blockDim.x / kLanes : kSpecializedWarps;
        const uint32_t others = row_warps < warps ? row_warps : 0;
        produces_ = Part == Role::kAny ? warp >= others : Part == Role::kProducer;
        first_turn_ = (warp - others) * kWarpTokens;
        turn_step_ = (warps - others) * kWarpTokens;
        lags_ = Part == Role::kConsumer && is_staggered() && warp >= row_warps / 2;
        loads_late_ = Part == Role::kAny && !kSingleStage && MayBeWide && warp >= SM_SCHEDULERS;
        if (produces_) {
#pragma unroll 1
            for (uint32_t tile = 0; !kSingleStage && tile < tiles_in_flight(); ++tile) {
                load();
            }
        }
    }

    // Whether the keys of this tile of a 16-bit cache have factors. An f32 cache's always do.
    DEVICE bool is_screened(uint32_t token) const {
        return !kSplits && work_.has_several_queries() && !work_.all.covers(token, kTokens);
    }

    // Called by the whole block, which is then done with the tile before.
    DEVICE const Stage& next(uint32_t token) {
        ready_ = following(ready_);
        if constexpr (kSingleStage) {
            sync_block();
        }
        if (produces_) {
            if constexpr (kSingleStage) {
                load();
            }
            await_oldest();
            prepare(stages_[ready_], token);
            if constexpr (kOnWgmma) {
                fence_async_units();
            }
        }
        if (!lags_ || token == first_token) {
            sync_block();
        }
        if (!kSingleStage && produces_ && !loads_late_) {
            load();
        }
        return stages_[ready_];
    }

    // Called between a tile's scores and its softmax. With a stage to spare, half of the consumers
    // have their barrier here, so that on each scheduler one warp's softmax overlaps another's
    // MMAs.
    DEVICE void midway(uint32_t token) {
        if (lags_ && token + kTokens != end_token) {
            sync_block();
        }
        if (loads_late_ && !kSpareStage) {
            load();
        }
    }

    DEVICE void end_tile() {
        if (loads_late_ && kSpareStage) {
            load();
        }
    }

  private:
    static constexpr int kSpecializedWarps = SPECIALIZED_THREADS / kLanes;
    static constexpr bool kSplits = Operands<Element>::kPlanes > 1;
    // The host gives all others at least two.
    static constexpr bool kSingleStage =
        Part == Role::kAny && 2 * sizeof(Stage) > ATTEND_SHARED_BYTES;
    static constexpr bool kSpareStage =
        ValueWidth <= ATTEND_WARP_COLS && 3 * sizeof(Stage) <= ATTEND_SHARED_BYTES;
    // The tokens that a warp handles in one turn.
    static constexpr int kWarpTokens = kLanes / Keys::kTokenLanes;

    DEVICE bool is_staggered() const {
        return Part != Role::kAny && !kLatentOnWgmma && p_.stages == MAX_STAGES;
    }

    DEVICE uint32_t tiles_in_flight() const { return p_.stages - (is_staggered() ? 2 : 1); }
    DEVICE uint32_t following(uint32_t stage) const {
        return stage + 1 == p_.stages ? 0 : stage + 1;
    }

    // The tokens of a tile that this thread helps with.
    template <int Unrolled = 1, class Body>
    DEVICE void each_token(Body body) const {
        const uint32_t own = lane_id() / Keys::kTokenLanes;
        uint32_t first = first_turn_;
#pragma unroll 1
        while (Unrolled > 1 && first + (Unrolled - 1) * turn_step_ < kTokens) {
#pragma unroll
            for (int turn = 0; turn < Unrolled; ++turn) {
                body(first + own);
                first += turn_step_;
            }
        }
#pragma unroll 1
        for (; first < kTokens; first += turn_step_) {
            body(first + own);
        }
    }

    DEVICE void await_oldest() const {
        static_assert(MAX_STAGES == 4);
        if (tiles_in_flight() <= 1) {
            await_copies<0>();
        } else if (tiles_in_flight() == 2) {
            await_copies<1>();
        } else {
            await_copies<2>();
        }
    }

    DEVICE void prepare(Stage& stage, uint32_t first) const {
        if (!kSplits && !is_screened(first)) {
            return;
        }
        each_token([&](uint32_t token) {
            float factor = 1.0f;
            bool finite;
            if constexpr (kSplits) {
                if constexpr (!kUnsplitKeys) {
                    factor = HalfScale{}.including(stage.keys.split(token)).inverse();
                }
                const float amax = stage.values.split(token);
                stage.values.set_factor(token, HalfScale{}.including(amax).inverse());
                finite = amax < INFINITY;
            } else {
                finite = stage.values.is_finite(token);
            }
            stage.keys.set_factor(token, finite ? factor : NAN);
            if (!finite) {
                stage.values.clear(token);
            }
        });
    }

    DEVICE void load() {
        if (next_token_ != end_token) {
            const Slot slot = work_.checked(next_slot_);
            next_token_ += kTokens;
            next_slot_ = work_.look_up(next_token_ + lane_id() % kTokens);
            if (p_.cache.aligned) {
                load_tokens<true>(stages_[loading_], slot);
            } else {
                load_tokens<false>(stages_[loading_], slot);
            }
            loading_ = following(loading_);
        }
        commit_copies();
    }

    // Lane `i` has the slot of token `i`. A lone producer has many turns, so they are unrolled.
    template <bool Aligned>
    DEVICE void load_tokens(Stage& stage, Slot slot) const {
        constexpr bool kHasLoneProducer =
            Part == Role::kAny && !kSplits && ValueWidth <= ATTEND_WARP_COLS;
        const uint8_t* key = slot.head(p_.cache.keys, work_.kv_head);
        const uint8_t* value = slot.head(p_.cache.values, work_.kv_head);
        const uint32_t present = __ballot_sync(kAllLanes, slot.exists());
        each_token<(Aligned && kHasLoneProducer ? 4 : 1)>([&](uint32_t token) {
            const uint32_t key_width = present >> token & 1 ? p_.cache.keys.width : 0;
            const uint32_t value_width = present >> token & 1 ? p_.cache.values.width : 0;
            stage.keys.template load<Aligned>(token, pointer_of_lane(key, token), key_width);
            stage.values.template load<Aligned>(token, pointer_of_lane(value, token), value_width);
        });
    }

    const AttentionParams& p_;
    const Work& work_;
    Stage* stages_;
    bool produces_;
    bool lags_;
    // Where all warps produce, the second on each scheduler starts its copies later in the tile, so
    // that its MMAs overlap the first one's address arithmetic. With a spare stage that is the end.
    bool loads_late_;
    // The first token of the warp's first turn in a tile, and the tokens to its next turn.
    uint32_t first_turn_;
    uint32_t turn_step_;
    // The stage that was prepared last.
    uint32_t ready_ = p_.stages - 1;
    // Of the next tile to be copied.
    uint32_t loading_ = 0;
    uint32_t next_token_ = first_token;
    Slot next_slot_ = work_.first_slot;
};
