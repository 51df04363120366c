// Brings a warp of `mla_absorb_sm90.cuh` its inputs through a `cp.async` ring: 16 queries in each
// turn, a chunk at a time. Queries past the last repeat it.
//
// A load straight into operands would take half lines, and only one chunk ahead. These copies take
// whole ones.
#pragma once

#include "arch/cp_async.cuh"
#include "attention/code_chunk.cuh"

// For each step, a vec4 of the lane's two queries, which are eight apart.
using LaneChunk = float4[kChunkSteps * 2];

class InputStream {
    static constexpr int kLinePieces = LINE_BYTES / kPieceBytes;
    static constexpr int kCopyQueries = kLanes / kLinePieces;
    static constexpr int kSlots = 5;

  public:
    using Ring = float4[kSlots][TILE_ROWS][kLinePieces];

    // The chunks of a query: those of its first `depth` floats, and then of its `width` every
    // `stride`th from `resume` on.
    struct Chunks {
        uint32_t depth;
        uint32_t width;
        uint32_t resume;
        uint32_t stride;

        DEVICE uint32_t after(uint32_t col) const {
            return col >= depth                ? col + stride
                   : col + CHUNK_TERMS < depth ? col + CHUNK_TERMS
                                               : resume;
        }
    };

    DEVICE InputStream(const F32Tile& tile, Chunks chunks, uint32_t first_query, Ring& ring)
        : tile_(tile), chunks_(chunks), ring_(ring), first_query_(first_query) {
#pragma unroll 1
        for (uint32_t slot = 0; slot < kSlots; ++slot) {
            request(slot);
        }
    }

    DEVICE void take(LaneChunk& chunk) {
        await_copies<kSlots - 1>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < kChunkSteps * 2; ++i) {
            chunk[i] = piece(slot_, i % 2 * 8 + quad_id(), lane_term(i / 2) / 4);
        }
        __syncwarp();
        request(slot_);
        slot_ = slot_ + 1 == kSlots ? 0 : slot_ + 1;
    }

  private:
    // Odd queries trade their halves, so that neighbouring quads read different banks.
    DEVICE float4& piece(uint32_t slot, uint32_t query, uint32_t index) const {
        return ring_[slot][query][index ^ query % 2 * kLinePieces / 2];
    }

    DEVICE void request(uint32_t slot) {
        const uint32_t col = col_ + lane_id() % kLinePieces * 4;
        const bool present = col < chunks_.width && first_query_ < tile_.tokens;
#pragma unroll
        for (uint32_t first = 0; first < TILE_ROWS; first += kCopyQueries) {
            const uint32_t own = first + lane_id() / kLinePieces;
            const float* row =
                tile_.input + min(first_query_ + own, tile_.tokens - 1) * tile_.input_stride;
            copy_piece_or_zeros(present, &piece(slot, own, lane_id() % kLinePieces), row + col);
        }
        commit_copies();
        col_ = chunks_.after(col_);
        if (col_ >= chunks_.width) {
            col_ = 0;
            first_query_ += PANEL_QUERIES;
        }
    }

    const F32Tile& tile_;
    const Chunks chunks_;
    Ring& ring_;
    // Of the next request.
    uint32_t first_query_;
    uint32_t col_ = 0;
    // The next to be taken.
    uint32_t slot_ = 0;
};
