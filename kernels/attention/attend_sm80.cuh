// Attention on `mma.sync` tensor cores with online softmax and split-KV, from sm_80 on.
//
// A warp holds the queries and the sums of 16 rows in registers, for up to 128 columns. The warps
// of a team divide a wider head among them and add up their partial scores. A block is one team in
// decode and up to eight warps in a prompt, and they share each tile of the cache. Decode wastes
// most rows of its MMAs, but memory binds it, and one loop is what gives both the same bits. A
// short context waits for that loop's instructions, so a block of up to 8 rows leaves out the rest.
//
// In absorbed attention the keys are the rotary part and the values are the latent rows, which add
// to the scores too. That form of an f32 cache has a kernel of its own, in `attend_sliced.cuh`.
//
// A tile's weighted sums start from zero and are added in f32, because tensor cores truncate their
// sums and a long chain would drift.
#pragma once

#include "arch/named_barrier.cuh"
#include "attention/kv_pipeline.cuh"
#include "attention/tile_products.cuh"

extern __shared__ uint4 attend_shared[];

// `Halves` is how many runs of 8 rows a warp has.
template <class Element, int KeyWidth, int ValueWidth, Role Part, int Halves = 2>
class AttendSm80 {
    using Mma = Operands<Element>;
    using Pipeline = KvPipeline<Element, KeyWidth, ValueWidth, Part>;
    using Stage = typename Pipeline::Stage;
    using Keys = typename Pipeline::Keys;
    using Values = typename Pipeline::Values;
    using Products =
        std::conditional_t<Pipeline::kOnWgmma, WarpgroupProducts<Element>, WarpProducts<Element>>;

    // Only the absorbed form has tiles of different widths.
    static constexpr bool kAbsorbed = KeyWidth != ValueWidth;
    static constexpr int kTeamWarps = ceil_div(ValueWidth, ATTEND_WARP_COLS);
    static constexpr int kTokens = Pipeline::kTokens;
    static constexpr int kValueOctets = Values::kOctets / kTeamWarps;
    // MMA results of 8 tokens.
    static constexpr int kScoreTiles = kTokens / 8;
    static constexpr bool kScaledTokens = Mma::kPlanes > 1;
    // Softmax weights are at most 1. For an f16 cache, this brings them to the top of its range.
    static constexpr float kWeightFactor =
        kScaledTokens || Mma::kBf16 ? 1 : 1 << HalfScale::kAmaxBits;

    // With an f32 cache they are scaled for each tile, and may be larger: scores may lead the row's
    // reference by this many bits. So its sums are seldom rescaled.
    static constexpr float kMaxLead = 8;

    // Of a result tile, a lane has two tokens of its upper row and then two of its lower one.
    using Scores = float[kScoreTiles][4];
    using WarpScores = float4[kScoreTiles][kLanes];

    // The warp's columns of the queries that meet one tile.
    template <class Tile>
    struct Queries {
        static constexpr int kOctets = Tile::kOctets / kTeamWarps;

        typename Mma::A steps[kOctets / 2] = {};
        // For each of the lane's rows, from a sum of products to a score.
        float factors[2] = {};
    };

    // The same as they are loaded: a pair of columns from each octet, for each of the lane's rows.
    template <class Tile>
    struct QueryPairs {
        float2 rows[Halves][Queries<Tile>::kOctets];
    };

    struct LoadedQueries {
        QueryPairs<Keys> keys;
        // Only in absorbed attention.
        QueryPairs<Values> values;
    };

    // A row's splits so far.
    struct Merged {
        float4 sums[kValueOctets / 2];
        SoftmaxStats stats;
    };

    struct SharedMerged {
        Merged rows[2];
        // Puts neighbouring threads in different banks.
        float4 spare;
    };
    static_assert(sizeof(SharedMerged) * ATTEND_THREADS <= SPECIALIZED_SUMS_BYTES);

  public:
    // The row whose run a thread gets from `Work`.
    static DEVICE uint32_t own_row() { return team() * TILE_ROWS + lane_id() % TILE_ROWS; }

    static DEVICE bool is_idle(const AttentionParams& p, const Work& work) {
        return p.pieces_per_row > 0 && work.any.end == 0;
    }

    // For a whole block. Its queries are requested first, or they would wait behind its cache.
    static DEVICE void run(const AttentionParams& p) {
        LoadedQueries queries;
        const Work work(p, own_row(), kTokens,
                        [&](const Work& rows) { queries = load_queries(p, rows); });
        if (!is_idle(p, work)) {
            Merged merged[Halves];
            AttendSm80(p, work, in_local_memory(merged)).attend(queries);
        }
    }

    // For the consumers of a specialized block. Shared memory has the stages, the teams' partial
    // scores, and then the merged splits.
    static DEVICE void consume(const AttentionParams& p, const Work& work) {
        constexpr int kScoreWarps = kTeamWarps > 1 ? ATTEND_THREADS / kLanes : 0;
        WarpScores* scores = as<WarpScores>(Pipeline::stages_in(attend_shared) + p.stages);
        Merged* merged = as<SharedMerged>(scores + kScoreWarps)[threadIdx.x].rows;
        AttendSm80(p, work, merged).attend(load_queries(p, work));
    }

  private:
    DEVICE AttendSm80(const AttentionParams& p, const Work& work, Merged* merged)
        : p_(p), work_(work), stages_(Pipeline::stages_in(attend_shared)), merged_(merged) {}

    static DEVICE uint32_t team() { return threadIdx.x / (kTeamWarps * kLanes); }
    DEVICE uint32_t member() const { return warp_ % kTeamWarps; }
    static DEVICE uint32_t lane_row(int half) { return team() * TILE_ROWS + half * 8 + quad_id(); }

    // The first of the lane's two columns in the warp's first octet.
    template <class Tile>
    static DEVICE uint32_t lane_col() {
        const uint32_t member = threadIdx.x / kLanes % kTeamWarps;
        return Tile::column(member * Queries<Tile>::kOctets, quad_lane() * 2);
    }

    DEVICE void attend(const LoadedQueries& queries) {
        const uint32_t row_warps = Part == Role::kAny
                                       ? ceil_div(p_.block_rows.value, TILE_ROWS) * kTeamWarps
                                       : ATTEND_THREADS / kLanes;
        Pipeline pipeline(p_, work_, stages_, warp_, row_warps);
        if constexpr (kAbsorbed) {
            value_queries_ = split_queries(queries.values);
        }
        key_queries_ = split_queries(queries.keys);
        const Tokens seen = begin_rows();
        for (uint32_t token = pipeline.first_token; token != pipeline.end_token; token += kTokens) {
            const Stage& stage = pipeline.next(token);
            // The warps of a warpgroup cannot skip a tile one by one.
            const bool is_seen =
                Pipeline::kOnWgmma || (token + kTokens > seen.begin && token < seen.end);
            Scores scores = {};
            if (is_seen) {
                score(scores, stage);
                if (!work_.all.covers(token, kTokens)) {
                    mask(scores, stage.keys, token, pipeline.is_screened(token));
                }
            }
            pipeline.midway(token);
            if (is_seen) {
                mix(scores, stage.values);
                end_splits(token + kTokens);
            }
        }
        if (p_.pieces_per_row == 0) {
            store_rows();
        }
    }

    // Returns the tokens that any of the warp's rows sees.
    DEVICE Tokens begin_rows() {
        Tokens seen;
#pragma unroll
        for (int half = 0; half < Halves; ++half) {
            runs_[half] = work_.own.of_lane(half * 8 + quad_id());
            seen = seen.including(runs_[half].begin, runs_[half].end);
            if (p_.pieces_per_row == 0) {
                merged_[half] = {{}, initial_stats(p_, work_.head(lane_row(half)))};
            }
        }
        return seen.across_warp();
    }

    static DEVICE LoadedQueries load_queries(const AttentionParams& p, const Work& work) {
        LoadedQueries queries;
        queries.keys = load_pairs<Keys>(p, work, 0, p.cache.keys.width);
        if constexpr (kAbsorbed) {
            const uint32_t offset = padded_to_vec4s(p.cache.keys.width);
            queries.values = load_pairs<Values>(p, work, offset, p.cache.values.width);
        }
        return queries;
    }

    template <class Tile>
    static DEVICE QueryPairs<Tile> load_pairs(const AttentionParams& p, const Work& work,
                                              uint32_t offset, uint32_t width) {
        constexpr int kOctets = Queries<Tile>::kOctets;
        QueryPairs<Tile> pairs;
        const float* starts[2];
        int32_t cols[2];
#pragma unroll
        for (int half = 0; half < Halves; ++half) {
            starts[half] = work.q(lane_row(half)) + offset + lane_col<Tile>();
            cols[half] = (work.has_row(lane_row(half)) ? width : 0) - lane_col<Tile>();
        }
        const auto load = [&](bool as_pairs) {
#pragma unroll
            for (int i = 0; i < Halves * kOctets; ++i) {
                const int32_t col = Tile::column(i % kOctets, 0);
                const float* source = starts[i / kOctets] + col;
                const int32_t left = cols[i / kOctets];
                float2& pair = pairs.rows[i / kOctets][i % kOctets];
                if (as_pairs) {
                    pair = col < left ? *as<float2>(source) : float2{};
                } else {
                    pair = {col < left ? source[0] : 0.0f, col + 1 < left ? source[1] : 0.0f};
                }
            }
        };
        if (p.q_aligned) {
            load(true);
        } else {
            load(false);
        }
        return pairs;
    }

    template <class Tile>
    DEVICE Queries<Tile> split_queries(const QueryPairs<Tile>& pairs) const {
        Queries<Tile> queries;
#pragma unroll
        for (int half = 0; half < Halves; ++half) {
            float amax = 0.0f;
#pragma unroll
            for (const float2 pair : pairs.rows[half]) {
                amax = fmaxf(amax, fmaxf(fabsf(pair.x), fabsf(pair.y)));
            }
            const HalfScale scale = HalfScale{}.including(lanes_max<4>(amax));
            queries.factors[half] = Mma::kBf16 ? p_.scale : scale.inverse() * p_.scale;
#pragma unroll
            for (int octet = 0; octet < queries.kOctets; ++octet) {
                const float2 pair = pairs.rows[half][octet];
                queries.steps[octet / 2].set(octet % 2 * 2 + half, pair.x, pair.y, scale.factor());
            }
        }
        return queries;
    }

    DEVICE void score(Scores& scores, const Stage& stage) {
        add_products(scores, key_queries_, stage.keys);
        if constexpr (kAbsorbed) {
            add_products(scores, value_queries_, stage.values);
        }
        if constexpr (kTeamWarps > 1) {
            add_across_team(scores);
        }
        if (p_.soft_cap > 0.0f) {
#pragma unroll
            for (int i = 0; i < 4 * kScoreTiles; ++i) {
                scores[i / 4][i % 4] = soft_capped(p_, scores[i / 4][i % 4]);
            }
        }
    }

    template <class Tile>
    DEVICE void add_products(Scores& scores, Queries<Tile>& queries, const Tile& tile) const {
        Scores major;
        Scores minor;
        Products::score(major, minor, queries.steps, tile, member() * queries.kOctets);
#pragma unroll
        for (int i = 0; i < 4 * kScoreTiles; ++i) {
            const float row_factor = queries.factors[i % 4 / 2];
            const float factor =
                kScaledTokens ? row_factor * tile.factor(i / 4 * 8, i) : row_factor;
            float& score = scores[i / 4][i % 4];
            const float high = major[i / 4][i % 4];
            score = fmaf(Mma::kRounds ? high : high + minor[i / 4][i % 4], factor, score);
        }
    }

    // The barrier of the next tile keeps these writes from overtaking the team's reads.
    DEVICE void add_across_team(Scores& scores) const {
        WarpScores* partial = as<WarpScores>(stages_ + p_.stages) + (warp_ - member());
#pragma unroll
        for (int i = 0; i < kScoreTiles; ++i) {
            partial[member()][i][lane_id()] = {scores[i][0], scores[i][1], scores[i][2],
                                               scores[i][3]};
        }
        sync_group<kTeamWarps * kLanes>(warp_ / kTeamWarps);
        // Every member adds the same pairs, so all get the same sum.
#pragma unroll
        for (int i = 0; i < 4 * kScoreTiles; ++i) {
            const auto other = [&](int distance) {
                const float4 vec4 = partial[member() ^ distance][i / 4][lane_id()];
                return place_of(vec4, i % 4);
            };
            float& score = scores[i / 4][i % 4];
            score = __fadd_rn(score, other(1));
            if constexpr (kTeamWarps == 4) {
                score += other(2) + other(3);
            }
        }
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
                       typename Mma::A (&operands)[kScoreTiles / 2]) {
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
        typename Mma::A weights[kScoreTiles / 2] = {};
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
            return Products::mix(sums_, weights, values, 0);
        }
        // The branch skips padding, and keeps ptxas from starting more chains of MMAs than there
        // are registers for.
        constexpr int kChains = Products::kValueOctets;
#pragma unroll
        for (int first = 0; first < kValueOctets; first += kChains) {
            const uint32_t octet = member() * kValueOctets + first;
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
            const SoftmaxStats stats = {stats_[half].largest, lanes_sum<4>(stats_[half].total)};
            if (runs_[half].split_end > token) {
                continue;
            }
            if (p_.pieces_per_row > 0) {
                store_piece(half, stats);
            } else {
                merge_split(half, stats);
            }
            runs_[half].next_split();
            stats_[half] = SoftmaxStats::empty();
#pragma unroll
            for (int i = 0; i < 2 * kValueOctets; ++i) {
                sums_[i / 2][2 * half + i % 2] = 0.0f;
            }
        }
    }

    DEVICE float2 split_sums(int half, int octet) const {
        const auto unscaled = [](float sum) {
            return kWeightFactor == 1 ? sum : __fmul_rn(sum, 1 / kWeightFactor);
        };
        return {unscaled(sums_[octet][2 * half]), unscaled(sums_[octet][2 * half + 1])};
    }

    DEVICE void store_piece(int half, SoftmaxStats stats) const {
        static_assert(PIECE_COLS == ATTEND_WARP_COLS);
        const uint64_t row = work_.output_row(lane_row(half));
        float* target = piece_sums(p_, row, runs_[half].split, lane_col<Values>());
        const int32_t left = p_.output_width - lane_col<Values>();
#pragma unroll
        for (int octet = 0; octet < kValueOctets; ++octet) {
            const int32_t col = Values::column(octet, 0);
            if (col < left) {
                *as<float2>(target + col) = split_sums(half, octet);
            }
        }
        if (lane_col<Values>() == 0) {
            piece_stats(p_, row, runs_[half].split) = stats;
        }
    }

    DEVICE void merge_split(int half, SoftmaxStats stats) const {
        Merged merged = merged_[half];
        const Blend blend = merged.stats.merge(stats);
#pragma unroll
        for (int i = 0; i < kValueOctets / 2; ++i) {
            const float2 front = split_sums(half, 2 * i);
            const float2 back = split_sums(half, 2 * i + 1);
            merged.sums[i] = zip_vec4(merged.sums[i], {front.x, front.y, back.x, back.y}, blend);
        }
        merged_[half] = merged;
    }

    DEVICE void store_rows() const {
        const uint32_t width = p_.output_width;
#pragma unroll 1
        for (int half = 0; half < Halves && work_.has_row(lane_row(half)); ++half) {
            const Merged merged = merged_[half];
            const float factor = normalizer(merged.stats);
            float* target =
                p_.output + work_.output_row(lane_row(half)) * width + lane_col<Values>();
            const int32_t left = width - lane_col<Values>();
#pragma unroll
            for (int i = 0; i < 2 * kValueOctets; ++i) {
                const int32_t col = Values::column(i / 2, i % 2);
                if (col < left) {
                    target[col] = place_of(merged.sums[i / 4], i % 4) * factor;
                }
            }
        }
    }

    const AttentionParams& p_;
    const Work& work_;
    Stage* stages_;
    Merged* merged_;
    const uint32_t warp_ = warp_id();
    Queries<Keys> key_queries_;
    // Only in absorbed attention.
    Queries<Values> value_queries_;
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
