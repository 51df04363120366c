// Turns rows as the caller packs them into the resident layout. One thread writes one word, so the
// stores coalesce and the scattered reads stay within the L1 lines of a tile.
#pragma once

#include "formats/format.cuh"

template <class Format>
DEVICE void repack_codes(const RepackParams& p, uint64_t index) {
    constexpr uint32_t kTileWords = Format::kBits * kLanes;
    const uint64_t tile = index / kTileWords;
    const uint32_t lane = index % kTileWords / Format::kBits;
    const uint32_t word = index % Format::kBits;
    const uint32_t place = lane_place(lane / 4, lane % 4);
    p.target[tile * kTileWords + word_position(Format::kBits, place, word)] =
        Format::template repack<Format>(SourceLane(p, tile, lane), word);
}

// One byte of the sub-scales of the tile that starts at `col`.
template <class Format>
DEVICE uint32_t sub_scale_byte(const RepackParams& p, uint64_t first_row, uint32_t col,
                               uint32_t offset) {
    using Sub = SubScaleLayout<Format>;
    const bool rest = offset >= Sub::kPairs * Sub::kFirstBytes;
    const uint32_t part_bytes = rest ? Sub::kRestBytes : Sub::kFirstBytes;
    const uint32_t within = offset % (Sub::kPairs * Sub::kFirstBytes);
    uint64_t pair = 0;
#pragma unroll 1
    for (uint32_t i = 0; i < 2; ++i) {
        const SourceRow row(p, first_row + within / part_bytes * 2 + i);
        pair |= uint64_t{Format::source_sub_scales(row, col)} << (i * Format::kSubScaleBits);
    }
    return pair >> 8 * ((rest ? Sub::kFirstBytes : 0) + within % part_bytes) & 0xffu;
}

// One byte of the record of a row tile and group.
template <class Format>
DEVICE uint32_t record_byte(const RepackParams& p, uint64_t first_row, uint32_t group,
                            uint32_t offset) {
    using Sub = SubScaleLayout<Format>;
    if constexpr (Format::kSubScaleBits > 0) {
        if (offset >= Sub::kOffset) {
            const uint32_t tile = (offset - Sub::kOffset) / Sub::kTileBytes;
            const uint32_t col = group * Format::kGroupCols + tile * TILE_COLS;
            return sub_scale_byte<Format>(p, first_row, col,
                                          (offset - Sub::kOffset) % Sub::kTileBytes);
        }
    }
    const SourceRow row(p, first_row + offset / Format::kScaleBytes);
    return Format::source_scale(row, group, offset % Format::kScaleBytes);
}

template <class Format>
DEVICE void repack_scales(const RepackParams& p, uint64_t index) {
    constexpr uint32_t kRecordWords = Format::kRecordBytes / sizeof(uint32_t);
    const uint64_t record = index / kRecordWords;
    uint32_t packed = 0;
#pragma unroll 1
    for (uint32_t byte = 0; byte < sizeof(uint32_t); ++byte) {
        packed |=
            record_byte<Format>(p, record / p.layout.groups * TILE_ROWS, record % p.layout.groups,
                                index % kRecordWords * sizeof(uint32_t) + byte)
            << (8 * byte);
    }
    p.target[index] = packed;
}

template <class Format>
DEVICE void repack_word(const RepackParams& p) {
    pdl_wait();
    if (flat_thread() >= p.words) {
        return;
    }
    if constexpr (Format::kBits == 32) {
        Format::repack(p, flat_thread());
    } else if (!p.scales) {
        repack_codes<Format>(p, flat_thread());
    } else if constexpr (Format::kScaleBytes > 0) {
        repack_scales<Format>(p, flat_thread());
    }
}
