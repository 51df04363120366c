// Loads a warp's columns of absorbed queries in whole cache lines.
//
// An MMA operand has 8 bytes of each of 8 rows in a lane, which would be a request for every
// sector. With thousands of them in a block, that takes longer than several tiles do. So eight
// lanes load a line, and the warp transposes through its room for partial scores.
#pragma once

#include "attention/attend_team.cuh"

template <class Team, class Tile>
class QueryLines {
    static constexpr int kLineLanes = LINE_BYTES / sizeof(float4);
    static constexpr int kLineOctets = kLineLanes / 2;
    static constexpr int kOctets = Tile::kOctets / Team::kWarps;
    static constexpr int kLines = kOctets / kLineOctets;
    // The rows of one load, and the loads that cover the warp's.
    static constexpr int kLoadRows = kLanes / kLineLanes;
    static constexpr int kLoads = Team::kRows / kLoadRows;

  public:
    // The `width` floats from `offset` on, which are padded with zeros to whole vec4s.
    DEVICE QueryLines(const Work& work, uint32_t offset, uint32_t width) {
        const uint32_t col = Team::member() * kOctets * 8 + lane_id() % kLineLanes * 4;
#pragma unroll
        for (int load = 0; load < kLoads; ++load) {
            const uint32_t row =
                Team::team() * Team::kRows + load * kLoadRows + lane_id() / kLineLanes;
            const float4* source = as<float4>(work.q(row) + offset + col);
            const int32_t left = (work.has_row(row) ? width : 0) - col;
#pragma unroll
            for (int line = 0; line < kLines; ++line) {
                vec4s_[load][line] =
                    line * kLineOctets * 8 < left ? __ldcg(source + line * kLineLanes) : float4{};
            }
        }
    }

    // Gives each of the lane's rows its two columns of every octet.
    DEVICE void transpose(const AttentionParams& p, float2 (&rows)[Team::kHalves][kOctets]) const {
        float4* buffer = *Team::partial_scores(p)[threadIdx.x / kLanes];
        // The swizzle puts the rows' octets in different banks.
        const auto vec4 = [&](uint32_t row, uint32_t index) {
            return buffer + row * kLineLanes + (index ^ 2 * row);
        };
        memset(rows, 0, sizeof rows);
#pragma unroll
        for (int i = 0; i < kLoads * kLines; ++i) {
            const int load = i / kLines;
            *vec4(lane_id() / kLineLanes, lane_id() % kLineLanes) = vec4s_[load][i % kLines];
            __syncwarp();
#pragma unroll
            for (int octet = 0; octet < kLineOctets; ++octet) {
                if (quad_id() / kLoadRows == load % 2) {
                    const float4* source = vec4(quad_id() % kLoadRows, 2 * octet + quad_lane() / 2);
                    rows[load / 2][i % kLines * kLineOctets + octet] =
                        as<float2>(source)[quad_lane() % 2];
                }
            }
            __syncwarp();
        }
    }

  private:
    float4 vec4s_[kLoads][kLines];
};
