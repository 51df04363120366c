// A warp's queries, and their scores with a tile of the cache.
//
// In absorbed attention the keys are the rotary part, and the values are the latent rows, which add
// to the scores too. Each part of a query has a scale of its own.
#pragma once

#include "arch/named_barrier.cuh"
#include "attention/query_lines.cuh"

template <class Team>
class Scorer {
    using Mma = typename Team::Mma;
    using Products = typename Team::Products;
    using Scores = typename Team::Scores;
    using Stage = typename Team::Pipeline::Stage;
    using Keys = typename Team::Pipeline::Keys;
    using Values = typename Team::Pipeline::Values;

    static constexpr int kHalves = Team::kHalves;
    static constexpr bool kLatentOnWgmma = Team::Pipeline::kLatentOnWgmma;
    static constexpr bool kUnsplitKeys = Team::Pipeline::kUnsplitKeys;
    static constexpr bool kSharedQueries = kLatentOnWgmma && Mma::kRounds;

    // The warp's columns of the queries that meet one tile.
    template <class Tile>
    struct Queries {
        static constexpr int kOctets = Tile::kOctets / Team::kWarps;

        typename Products::A steps[kOctets / 2] = {};
        // For each of the lane's rows, from a sum of products to a score.
        float factors[2] = {};
    };

    // The same as they are loaded: a pair of columns from each octet, for each of the lane's rows.
    template <class Tile>
    struct QueryPairs {
        float2 rows[kHalves][Queries<Tile>::kOctets];
    };

    struct LatentQueries {
        SharedQueries<Keys> keys;
        SharedQueries<Values> values;
    };
    static_assert(!kLatentOnWgmma || sizeof(LatentQueries) == LATENT_QUERY_BYTES);

  public:
    struct LoadedQueries {
        QueryPairs<Keys> keys;
        // Only in absorbed attention.
        QueryPairs<Values> values;
    };

    static DEVICE LoadedQueries load_queries(const AttentionParams& p, const Work& work) {
        LoadedQueries queries;
        const uint32_t offset = padded_to_vec4s(p.cache.keys.width);
        if constexpr (kLatentOnWgmma) {
            const QueryLines<Team, Keys> keys(work, 0, p.cache.keys.width);
            const QueryLines<Team, Values> values(work, offset, p.cache.values.width);
            keys.transpose(p, queries.keys.rows);
            values.transpose(p, queries.values.rows);
            return queries;
        }
        queries.keys = load_pairs<Keys>(p, work, 0, p.cache.keys.width);
        if constexpr (Team::kAbsorbed) {
            queries.values = load_pairs<Values>(p, work, offset, p.cache.values.width);
        }
        return queries;
    }

    DEVICE Scorer(const AttentionParams& p, const LoadedQueries& queries, uint32_t warp)
        : p_(p), warp_(warp) {
        if constexpr (Team::kAbsorbed) {
            value_queries_ = split_queries(queries.values);
        }
        if constexpr (kUnsplitKeys) {
            rope_ = queries.keys;
            key_queries_.factors[0] = p.scale;
        } else {
            key_queries_ = split_queries(queries.keys);
        }
        if constexpr (kSharedQueries) {
            share(key_queries_, shared().keys);
            share(value_queries_, shared().values);
            fence_async_units();
        }
    }

    // Adds to scores of zero. For a whole team.
    DEVICE void score(Scores& scores, const Stage& stage) {
        if constexpr (kLatentOnWgmma) {
            add_latent_products(scores, stage);
        } else {
            add_products(scores, key_queries_, stage.keys);
            if constexpr (Team::kAbsorbed) {
                add_products(scores, value_queries_, stage.values);
            }
        }
        if constexpr (Team::kWarps > 1) {
            add_across_team(scores);
        }
        if (p_.soft_cap > 0.0f) {
#pragma unroll
            for (int i = 0; i < 4 * Team::kScoreTiles; ++i) {
                scores[i / 4][i % 4] = soft_capped(p_, scores[i / 4][i % 4]);
            }
        }
    }

  private:
    DEVICE LatentQueries& shared() const { return *Team::template after_scores<LatentQueries>(p_); }

    template <class Tile>
    DEVICE uint32_t first_octet() const {
        return Team::member(warp_) * Queries<Tile>::kOctets;
    }

    template <class Tile>
    static DEVICE QueryPairs<Tile> load_pairs(const AttentionParams& p, const Work& work,
                                              uint32_t offset, uint32_t width) {
        constexpr int kOctets = Queries<Tile>::kOctets;
        QueryPairs<Tile> pairs;
        const float* starts[2];
        int32_t cols[2];
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
            starts[half] = work.q(Team::lane_row(half)) + offset + Team::template lane_col<Tile>();
            cols[half] =
                (work.has_row(Team::lane_row(half)) ? width : 0) - Team::template lane_col<Tile>();
        }
        const auto load = [&](bool as_pairs) {
#pragma unroll
            for (int i = 0; i < kHalves * kOctets; ++i) {
                const int32_t col = i % kOctets * 8;
                const float* source = starts[i / kOctets] + col;
                const int32_t left = cols[i / kOctets];
                float2& pair = pairs.rows[i / kOctets][i % kOctets];
                if (as_pairs) {
                    // A plain load would be merged with the two below.
                    pair = col < left ? __ldcg(as<float2>(source)) : float2{};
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
        for (int half = 0; half < kHalves; ++half) {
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

    // The first tile's barrier follows.
    template <class Tile>
    DEVICE void share(const Queries<Tile>& queries, SharedQueries<Tile>& shared) const {
#pragma unroll
        for (int step = 0; step < queries.kOctets / 2; ++step) {
            shared.store(first_octet<Tile>() + 2 * step, queries.steps[step].parts[0]);
        }
    }

    template <class Tile>
    DEVICE void add_products(Scores& scores, Queries<Tile>& queries, const Tile& tile) const {
        Scores major;
        Scores minor;
        Products::score(major, minor, queries.steps, tile, first_octet<Tile>());
        add_scaled_scores(scores, major, minor, queries, tile);
    }

    DEVICE void add_latent_products(Scores& scores, const Stage& stage) {
        typename Products::Sums rope;
        typename Products::Sums latent;
        const auto start = [&](auto& rope_queries, auto& latent_queries) {
            wgmma_begin();
            if constexpr (!kUnsplitKeys) {
                Products::start_scores(rope, rope_queries, stage.keys, first_octet<Keys>());
            }
            Products::start_scores(latent, latent_queries, stage.values, first_octet<Values>());
        };
        if constexpr (kSharedQueries) {
            start(shared().keys, shared().values);
        } else {
            start(key_queries_.steps, value_queries_.steps);
        }
        wgmma_commit();
        Scores major;
        Scores minor;
        if constexpr (kUnsplitKeys) {
            Products::rope_scores(major, minor, rope_.rows[0], stage.keys, first_octet<Keys>());
        }
        wgmma_await<0>();
        if constexpr (!kUnsplitKeys) {
            Products::take_scores(major, minor, rope);
        }
        add_scaled_scores(scores, major, minor, key_queries_, stage.keys);
        Products::take_scores(major, minor, latent);
        add_scaled_scores(scores, major, minor, value_queries_, stage.values);
    }

    template <class Tile>
    static DEVICE void add_scaled_scores(Scores& scores, const Scores& major, const Scores& minor,
                                         const Queries<Tile>& queries, const Tile& tile) {
#pragma unroll
        for (int i = 0; i < 4 * Team::kScoreTiles; ++i) {
            const float row_factor = queries.factors[i % 4 / 2];
            const float factor =
                Mma::kPlanes > 1 ? row_factor * tile.factor(i / 4 * 8, i) : row_factor;
            float& score = scores[i / 4][i % 4];
            const float high = major[i / 4][i % 4];
            score = fmaf(Mma::kRounds ? high : high + minor[i / 4][i % 4], factor, score);
        }
    }

    // The barrier of the next tile keeps these writes from overtaking the team's reads.
    DEVICE void add_across_team(Scores& scores) const {
        auto* partial = Team::partial_scores(p_) + Team::team(warp_) * Team::kWarps;
        const auto own = [&](int i) -> float& {
            return scores[i / (2 * kHalves)][i % (2 * kHalves)];
        };
#pragma unroll
        for (int i = 0; i < 4 * Team::kScoreVec4s; i += 4) {
            partial[Team::member(warp_)][i / 4][lane_id()] = {own(i), own(i + 1), own(i + 2),
                                                              own(i + 3)};
        }
        sync_group<Team::kWarps * kLanes>(Team::team(warp_));
        // Every member adds the same pairs, so all get the same sum.
#pragma unroll
        for (int i = 0; i < 4 * Team::kScoreVec4s; i += 4) {
            const auto other = [&](int distance) {
                return partial[Team::member(warp_) ^ distance][i / 4][lane_id()];
            };
            const auto add = [](float a, float b) { return __fadd_rn(a, b); };
            float4 sums = zip_vec4({own(i), own(i + 1), own(i + 2), own(i + 3)}, other(1), add);
            if constexpr (Team::kWarps == 4) {
                sums = zip_vec4(sums, zip_vec4(other(2), other(3), add), add);
            }
#pragma unroll
            for (int place = 0; place < 4; ++place) {
                own(i + place) = place_of(sums, place);
            }
        }
    }

    const AttentionParams& p_;
    const uint32_t warp_;
    Queries<Keys> key_queries_;
    // Only in absorbed attention.
    Queries<Values> value_queries_;
    // Only for unsplit keys.
    QueryPairs<Keys> rope_;
};
