// Attention on `mma.sync` tensor cores with online softmax and split-KV, from sm_80 on.
//
// A warp holds the queries and the sums of its rows in registers: see `attend_team.cuh`. Decode
// wastes most rows of its MMAs, but memory binds it, and one loop is what gives both the same bits.
// A short context waits for that loop's instructions, so a block of up to 8 rows leaves out the
// rest. Without `wgmma`, the absorbed form of an f32 cache takes `attend_sliced.cuh` instead.
//
// A tile's weighted sums start from zero and are added in f32, because tensor cores truncate their
// sums and a long chain would drift. The rounding kernels chain a whole split, which the host
// bounds.
#pragma once

#include "attention/attend_scores.cuh"

template <class Element, int KeyWidth, int ValueWidth, Role Part, int Halves = 2>
class AttendSm80 {
    using Team = AttendTeam<Element, KeyWidth, ValueWidth, Part, Halves>;
    using Mma = typename Team::Mma;
    using Pipeline = typename Team::Pipeline;
    using Products = typename Team::Products;
    using Scores = typename Team::Scores;
    using Stage = typename Pipeline::Stage;
    using Keys = typename Pipeline::Keys;
    using Values = typename Pipeline::Values;
    using A = typename Products::A;
    using LoadedQueries = typename Scorer<Team>::LoadedQueries;

    static constexpr int kTokens = Pipeline::kTokens;
    static constexpr int kScoreTiles = Team::kScoreTiles;
    static constexpr int kValueOctets = Values::kOctets / Team::kWarps;
    static constexpr bool kScaledTokens = Mma::kPlanes > 1;
    // Softmax weights are at most 1. For an f16 cache, this brings them to the top of its range.
    static constexpr float kWeightFactor =
        kScaledTokens || Mma::kBf16 ? 1 : 1 << HalfScale::kAmaxBits;

    // With an f32 cache they are scaled for each tile, and may be larger: scores may lead the row's
    // reference by this many bits. So its sums are seldom rescaled.
    static constexpr float kMaxLead = 8;

    // A row's splits so far.
    struct Merged {
        float4 sums[kValueOctets / 2];
        SoftmaxStats stats;
    };

    // An odd number of vec4s puts neighbouring threads in different banks.
    using SharedMerged = float4[sizeof(Merged[Halves]) / sizeof(float4) | 1];
    static_assert(Mma::kRounds ||
                  sizeof(SharedMerged) * ATTEND_THREADS <=
                      (Pipeline::kLatentOnWgmma ? LATENT_SUMS_BYTES : SPECIALIZED_SUMS_BYTES));

  public:
    // The row whose run a thread gets from `Work`.
    static DEVICE uint32_t own_row() {
        return Team::team() * Team::kRows + lane_id() % Team::kRows;
    }

    static DEVICE bool is_idle(const AttentionParams& p, const Work& work) {
        return p.pieces_per_row > 0 && work.any.end == 0;
    }

    // For a whole block. Its queries are requested first, or they would wait behind its cache.
    static DEVICE void run(const AttentionParams& p) {
        LoadedQueries queries;
        const Work work(p, own_row(), kTokens,
                        [&](const Work& rows) { queries = Scorer<Team>::load_queries(p, rows); });
        if (!is_idle(p, work)) {
            Merged merged[Halves];
            AttendSm80(p, work, in_local_memory(merged)).attend(queries);
        }
    }

    // For the consumers of a specialized block.
    static DEVICE void consume(const AttentionParams& p, const Work& work) {
        Merged* merged = as<Merged>(Team::template after_scores<SharedMerged>(p) + threadIdx.x);
        AttendSm80(p, work, merged).attend(Scorer<Team>::load_queries(p, work));
    }

  private:
    DEVICE AttendSm80(const AttentionParams& p, const Work& work, Merged* merged)
        : p_(p), work_(work), merged_(merged) {}

    static DEVICE uint32_t lane_col() { return Team::template lane_col<Values>(); }
    DEVICE uint32_t first_octet() const { return Team::member(warp_) * kValueOctets; }

    DEVICE void attend(const LoadedQueries& queries) {
        const uint32_t row_warps = Part == Role::kAny
                                       ? ceil_div(p_.block_rows.value, TILE_ROWS) * Team::kWarps
                                       : ATTEND_THREADS / kLanes;
        Pipeline pipeline(p_, work_, Pipeline::stages_in(attend_shared), warp_, row_warps);
        Scorer<Team> scorer(p_, queries, warp_);
        const Tokens seen = begin_rows();
        for (uint32_t token = pipeline.first_token; token != pipeline.end_token; token += kTokens) {
            const Stage& stage = pipeline.next(token);
            // The warps of a warpgroup cannot skip a tile one by one.
            const bool is_seen =
                Pipeline::kOnWgmma || (token + kTokens > seen.begin && token < seen.end);
            Scores scores = {};
            if (is_seen) {
                scorer.score(scores, stage);
                if (!work_.all.covers(token, kTokens)) {
                    mask(scores, stage.keys, token, pipeline.is_screened(token));
                }
            }
            pipeline.midway(token);
            if (is_seen) {
                mix(scores, stage.values);
                if (!Mma::kRounds || p_.pieces_per_row > 0) {
                    end_splits(token + kTokens);
                }
            }
            pipeline.end_tile();
        }
        if (p_.pieces_per_row == 0) {
            store_rows();
        }
    }

    DEVICE Merged no_splits(int half) const {
        return {{}, initial_stats(p_, work_.head(Team::lane_row(half)))};
    }

    // Returns the tokens that any of the warp's rows sees.
    DEVICE Tokens begin_rows() {
        Tokens seen;
#pragma unroll
        for (int half = 0; half < Halves; ++half) {
            runs_[half] = work_.own.of_lane(half * 8 + quad_id());
            seen = seen.including(runs_[half].begin, runs_[half].end);
            if (!Mma::kRounds && p_.pieces_per_row == 0) {
                merged_[half] = no_splits(half);
            }
        }
        return seen.across_warp();
    }

    DEVICE void mask(Scores& scores, const Keys& keys, uint32_t first, bool screened) const {
#pragma unroll
        for (int i = 0; i < 4 * kScoreTiles; ++i) {
            const uint32_t token = first + i / 4 * 8 + quad_lane() * 2 + i % 2;
            float& score = scores[i / 4][i % 4];
            score = screened ? __fmul_rn(score, keys.factor(i / 4 * 8, i)) : score;
            score = runs_[i % 4 / 2].sees(token) ? score : -INFINITY;
        }
    }

    // Turns one row's scores into its part of the A operands. Returns how the row's earlier sums
    // blend with the products of those. A lane keeps its own part of the total.
    DEVICE Blend weigh(const Scores& scores, int half, const Values& values,
                       A (&operands)[kScoreTiles / 2]) {
        const auto score = [&](int i) { return scores[i / 2][2 * half + i % 2]; };
        SoftmaxStats& stats = stats_[half];
        float largest = stats.largest;
#pragma unroll
        for (int i = 0; i < 2 * kScoreTiles; ++i) {
            largest = fmaxf(largest, score(i));
        }
        largest = lanes_max<4>(largest);
        if constexpr (kScaledTokens) {
            largest = largest > stats.largest + kMaxLead ? largest : stats.largest;
        }
        float weights[2 * kScoreTiles];
        float total = 0.0f;
        float amax = 0.0f;
#pragma unroll
        for (int i = 0; i < 2 * kScoreTiles; ++i) {
            weights[i] = power_of_two(score(i) - largest);
            total += weights[i];
            if constexpr (kScaledTokens) {
                weights[i] = __fmul_rn(weights[i], values.factor(i / 2 * 8, i));
                amax = fmaxf(amax, weights[i]);
            }
        }
        Blend blend = {power_of_two(stats.largest - largest), 1.0f};
        stats = {largest, fmaf(stats.total, blend.kept, total)};
        float factor = kWeightFactor;
        if constexpr (kScaledTokens) {
            const HalfScale scale = HalfScale{}.including(lanes_max<4>(amax));
            factor = scale.factor();
            blend.added = scale.inverse();
        }
#pragma unroll
        for (int i = 0; i < kScoreTiles; ++i) {
            operands[i / 2].set(i % 2 * 2 + half, weights[2 * i], weights[2 * i + 1], factor);
        }
        return blend;
    }

    DEVICE void mix(const Scores& scores, const Values& values) {
        const bool started[2] = {stats_[0].largest > kNoScore, stats_[1].largest > kNoScore};
        A weights[kScoreTiles / 2] = {};
        const Blend blends[2] = {weigh(scores, 0, values, weights),
                                 Halves > 1 ? weigh(scores, 1, values, weights) : Blend{}};
        const auto rescales = [&](int half) { return started[half] && blends[half].kept != 1.0f; };
        if ((kScaledTokens || Mma::kRounds) && __any_sync(kAllLanes, rescales(0) || rescales(1))) {
#pragma unroll
            for (int i = 0; i < 4 * kValueOctets; ++i) {
                sums_[i / 4][i % 4] *= blends[i % 4 / 2].kept;
            }
        }
        if constexpr (Mma::kRounds) {
            return Products::mix(sums_, weights, values, first_octet());
        }
        // The branch skips padding, and keeps ptxas from starting more chains of MMAs than there
        // are registers for.
        constexpr int kChains = Products::kValueOctets;
#pragma unroll
        for (int first = 0; first < kValueOctets; first += kChains) {
            const uint32_t octet = first_octet() + first;
            if (octet * 8 >= p_.cache.values.width) {
                break;
            }
            float added[kChains][4];
            Products::mix(added, weights, values, octet);
#pragma unroll
            for (int i = 0; i < 4 * kChains; ++i) {
                const Blend blend = blends[i % 4 / 2];
                const float term = added[i / 4][i % 4];
                float& sum = sums_[first + i / 4][i % 4];
                sum = kScaledTokens ? fmaf(term, blend.added, sum) : fmaf(sum, blend.kept, term);
            }
        }
    }

    // Sets aside the split of each row that has one ending by `token`, and starts the next.
    DEVICE void end_splits(uint32_t token) {
        if (!__any_sync(kAllLanes, min(runs_[0].split_end, runs_[1].split_end) <= token)) {
            return;
        }
#pragma unroll
        for (int half = 0; half < Halves; ++half) {
            const SoftmaxStats stats = split_stats(half);
            if (runs_[half].split_end > token) {
                continue;
            }
            if (Mma::kRounds || p_.pieces_per_row > 0) {
                store_piece(half, stats);
            } else {
                merged_[half] = with_split(merged_[half], half, stats);
            }
            runs_[half].next_split();
            stats_[half] = SoftmaxStats::empty();
#pragma unroll
            for (int i = 0; i < 2 * kValueOctets; ++i) {
                sums_[i / 2][2 * half + i % 2] = 0.0f;
            }
        }
    }

    // For a whole warp.
    DEVICE SoftmaxStats split_stats(int half) const {
        return {stats_[half].largest, lanes_sum<4>(stats_[half].total)};
    }

    DEVICE float2 split_sums(int half, int octet) const {
        const auto unscaled = [](float sum) {
            return kWeightFactor == 1 ? sum : __fmul_rn(sum, 1 / kWeightFactor);
        };
        return {unscaled(sums_[octet][2 * half]), unscaled(sums_[octet][2 * half + 1])};
    }

    DEVICE void store_piece(int half, SoftmaxStats stats) const {
        constexpr int kPieceOctets = kValueOctets < PIECE_COLS / 8 ? kValueOctets : PIECE_COLS / 8;
        const uint64_t row = work_.output_row(Team::lane_row(half));
#pragma unroll
        for (int first = 0; first < kValueOctets; first += kPieceOctets) {
            const uint32_t first_col = lane_col() + first * 8;
            float* target = piece_sums(p_, row, runs_[half].split, first_col);
            const int32_t left = p_.output_width - first_col;
#pragma unroll
            for (int octet = 0; octet < kPieceOctets; ++octet) {
                const int32_t col = octet * 8;
                if (col < left) {
                    *as<float2>(target + col) = split_sums(half, first + octet);
                }
            }
        }
        if (lane_col() == 0) {
            piece_stats(p_, row, runs_[half].split) = stats;
        }
    }

    DEVICE Merged with_split(Merged merged, int half, SoftmaxStats stats) const {
        const Blend blend = merged.stats.merge(stats);
#pragma unroll
        for (int i = 0; i < kValueOctets / 2; ++i) {
            const float2 front = split_sums(half, 2 * i);
            const float2 back = split_sums(half, 2 * i + 1);
            merged.sums[i] = zip_vec4(merged.sums[i], {front.x, front.y, back.x, back.y}, blend);
        }
        return merged;
    }

    // A rounded row without pieces is one split, since its bits need not be those of decode.
    DEVICE void store_rows() const {
#pragma unroll(Mma::kRounds ? Halves : 1)
        for (int half = 0; half < Halves; ++half) {
            if constexpr (Mma::kRounds) {
                store_row(half, with_split(no_splits(half), half, split_stats(half)));
            } else {
                store_row(half, merged_[half]);
            }
        }
    }

    DEVICE void store_row(int half, const Merged merged) const {
        const float factor = normalizer(merged.stats);
        const uint32_t width = p_.output_width;
        float* target = p_.output + work_.output_row(Team::lane_row(half)) * width + lane_col();
        const int32_t left = (work_.has_row(Team::lane_row(half)) ? width : 0) - lane_col();
#pragma unroll
        for (int octet = 0; octet < kValueOctets; ++octet) {
            const int32_t col = octet * 8;
            const float2 pair = {place_of(merged.sums[octet / 2], octet % 2 * 2) * factor,
                                 place_of(merged.sums[octet / 2], octet % 2 * 2 + 1) * factor};
            // The absorbed form writes whole vec4s to scratch.
            if (Team::kAbsorbed && col < left) {
                *as<float2>(target + col) = pair;
            }
            if (!Team::kAbsorbed && col < left) {
                target[col] = pair.x;
            }
            if (!Team::kAbsorbed && col + 1 < left) {
                target[col + 1] = pair.y;
            }
        }
    }

    const AttentionParams& p_;
    const Work& work_;
    Merged* merged_;
    const uint32_t warp_ = warp_id();
    // The state of the current split, for the lane's upper and lower row.
    Run runs_[2];
    SoftmaxStats stats_[2] = {SoftmaxStats::empty(), SoftmaxStats::empty()};
    float sums_[kValueOctets][4] = {};
};

template <class Element, int KeyWidth, int ValueWidth = KeyWidth>
DEVICE void attend_sm80(const AttentionParams& p) {
    AttendSm80<Element, KeyWidth, ValueWidth, Role::kAny>::run(p);
}

template <class Element, int Width>
DEVICE void attend_few(const AttentionParams& p) {
    AttendSm80<Element, Width, Width, Role::kAny, 1>::run(p);
}

KERNEL(attend_few_f32_64, AttentionParams, ATTEND_THREADS, ATTEND_SHARED_BYTES, 1,
       attend_few<F32Element, 64>)
KERNEL(attend_few_f32_128, AttentionParams, ATTEND_THREADS, ATTEND_SHARED_BYTES, 1,
       attend_few<F32Element, 128>)
KERNEL(attend_few_f16_64, AttentionParams, ATTEND_THREADS, ATTEND_SHARED_BYTES, 1,
       attend_few<F16Element, 64>)
KERNEL(attend_few_f16_128, AttentionParams, ATTEND_THREADS, ATTEND_SHARED_BYTES, 1,
       attend_few<F16Element, 128>)
KERNEL(attend_few_bf16_64, AttentionParams, ATTEND_THREADS, ATTEND_SHARED_BYTES, 1,
       attend_few<Bf16Element, 64>)
KERNEL(attend_few_bf16_128, AttentionParams, ATTEND_THREADS, ATTEND_SHARED_BYTES, 1,
       attend_few<Bf16Element, 128>)
KERNEL(attend_sm80_f32_64, AttentionParams, ATTEND_THREADS, ATTEND_SHARED_BYTES, 1,
       attend_sm80<F32Element, 64>)
KERNEL(attend_sm80_f32_128, AttentionParams, ATTEND_THREADS, ATTEND_SHARED_BYTES, 1,
       attend_sm80<F32Element, 128>)
KERNEL(attend_sm80_f32_256, AttentionParams, ATTEND_THREADS, ATTEND_SHARED_BYTES, 1,
       attend_sm80<F32Element, 256>)
KERNEL(attend_sm80_f32_512, AttentionParams, ATTEND_THREADS, ATTEND_SHARED_BYTES, 1,
       attend_sm80<F32Element, 512>)
KERNEL(attend_sm80_f16_64, AttentionParams, ATTEND_THREADS, ATTEND_SHARED_BYTES, 1,
       attend_sm80<F16Element, 64>)
KERNEL(attend_sm80_f16_128, AttentionParams, ATTEND_THREADS, ATTEND_SHARED_BYTES, 1,
       attend_sm80<F16Element, 128>)
KERNEL(attend_sm80_f16_256, AttentionParams, ATTEND_THREADS, ATTEND_SHARED_BYTES, 1,
       attend_sm80<F16Element, 256>)
KERNEL(attend_sm80_f16_512, AttentionParams, ATTEND_THREADS, ATTEND_SHARED_BYTES, 1,
       attend_sm80<F16Element, 512>)
KERNEL(attend_sm80_f16_absorbed, AttentionParams, ATTEND_THREADS, ATTEND_SHARED_BYTES, 1,
       attend_sm80<F16Element, MMA_MAX_ROPE, MAX_HEAD_WIDTH>)
KERNEL(attend_sm80_bf16_64, AttentionParams, ATTEND_THREADS, ATTEND_SHARED_BYTES, 1,
       attend_sm80<Bf16Element, 64>)
KERNEL(attend_sm80_bf16_128, AttentionParams, ATTEND_THREADS, ATTEND_SHARED_BYTES, 1,
       attend_sm80<Bf16Element, 128>)
KERNEL(attend_sm80_bf16_256, AttentionParams, ATTEND_THREADS, ATTEND_SHARED_BYTES, 1,
       attend_sm80<Bf16Element, 256>)
KERNEL(attend_sm80_bf16_512, AttentionParams, ATTEND_THREADS, ATTEND_SHARED_BYTES, 1,
       attend_sm80<Bf16Element, 512>)
KERNEL(attend_sm80_bf16_absorbed, AttentionParams, ATTEND_THREADS, ATTEND_SHARED_BYTES, 1,
       attend_sm80<Bf16Element, MMA_MAX_ROPE, MAX_HEAD_WIDTH>)
