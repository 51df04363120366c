// Turns rows as the caller packs them into the resident layout. One thread writes one word, so the
// stores coalesce and the scattered reads stay within the L1 lines of a tile.
#pragma once

#include "weights.cuh"

DEVICE uint64_t flat_thread() { return uint64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// One weight in two's complement, or zero for padding. `row` counts from the source's first.
DEVICE uint32_t source_code(const RepackParams& p, uint64_t row, uint64_t col) {
    const uint32_t bits = p.layout.bits;
    if (p.first_row + row >= p.layout.rows || col >= p.layout.cols) {
        return 0;
    }
    const uint64_t row_bytes = (uint64_t{p.layout.cols} * bits + 7) / 8;
    const uint32_t byte = p.source[row * row_bytes + col * bits / 8];
    const uint32_t code = (byte >> (col * bits % 8)) & ((1u << bits) - 1);
    // The narrow formats arrive in offset binary.
    return bits == 8 ? code : code ^ (1u << (bits - 1));
}

DEVICE void repack_codes(const RepackParams& p, uint64_t index) {
    const uint32_t bits = p.layout.bits;
    const uint32_t tile_words = tile_bytes(bits) / sizeof(uint32_t);
    const uint64_t tile = index / tile_words;
    const uint32_t load = index % tile_words / words_per_load(bits);
    const uint32_t lane = load % kLanes;
    const uint32_t word = load / kLanes * 4 + index % words_per_load(bits);
    const uint64_t first_row = tile / p.layout.col_tiles * TILE_ROWS + lane / 4 * 2;
    const uint64_t first_col = tile % p.layout.col_tiles * TILE_COLS + lane % 4 * 4;
    uint32_t packed = 0;
    for (uint32_t field = 0; field * bits < 8; ++field) {
        const uint32_t fragment = field * bits + word;
#pragma unroll
        for (uint32_t byte = 0; byte < 4; ++byte) {
            const uint64_t col = first_col + fragment / 2 * 16 + byte;
            packed |= source_code(p, first_row + fragment % 2, col) << (byte * 8 + field * bits);
        }
    }
    const uint64_t skipped = uint64_t{p.first_row / TILE_ROWS} * p.layout.col_tiles * tile_words;
    as<uint32_t>(p.weights)[skipped + index] = packed;
}

DEVICE void repack_floats(const RepackParams& p, uint64_t index) {
    const uint64_t stride = uint64_t{ceil_div(p.layout.cols, 4)} * 4;
    const uint64_t col = index % stride;
    const uint64_t source = index / stride * p.layout.cols + col;
    const float value = col < p.layout.cols ? as<float>(p.source)[source] : 0.0f;
    as<float>(p.weights)[p.first_row * stride + index] = value;
}

DEVICE void repack_scales(const RepackParams& p, uint64_t index) {
    const uint64_t groups = p.layout.groups;
    const uint64_t row = index / TILE_ROWS / groups * TILE_ROWS + index % TILE_ROWS;
    const uint64_t source = row * groups + index / TILE_ROWS % groups;
    const float value = p.first_row + row < p.layout.rows ? as<float>(p.source)[source] : 0.0f;
    as<float>(p.weights + p.layout.scales_offset)[p.first_row * groups + index] = value;
}

template <void (*Repack)(const RepackParams&, uint64_t)>
DEVICE void repack(const RepackParams& p) {
    await_earlier_kernels();
    if (flat_thread() < p.words) {
        Repack(p, flat_thread());
    }
}
