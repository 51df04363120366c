// What a weight format gives the kernels. Each is one struct that starts from `TiledFormat`:
//
//   repack   `source_code`, `source_scale`: what becomes of the caller's bytes, once, at upload
//   unpack   a lane's codes as MMA operands, in the main loop
//   scale    the factor on the sums of those operands
//   offset   if it has `kOffsetCols`: the factor on the sum of the activations of so many columns.
//            With `kBlockOffsets`, the exact kernels take its `minimum` and `minimum_scale` instead
//   dequant  one `place` of a vec4 as a float, once `fetch` has loaded the vec4 around a column:
//            for the f32 kernels and outliers. With one scale for the row, outliers take its `code`
#pragma once

#include "formats/layout.cuh"

// A row as the caller packs it. Past its end, and past the last row, it reads as zeros.
class SourceRow {
  public:
    DEVICE SourceRow(const RepackParams& p, uint64_t row)
        : bytes_(p.source + row * p.row_bytes), size_(row < p.rows ? p.row_bytes : 0) {}

    DEVICE uint32_t operator[](uint64_t offset) const {
        return offset < size_ ? bytes_[offset] : 0;
    }

    // Little-endian, and at any alignment.
    DEVICE uint32_t u16(uint64_t offset) const {
        return (*this)[offset] | (*this)[offset + 1] << 8;
    }
    DEVICE uint32_t u32(uint64_t offset) const { return u16(offset) | u16(offset + 2) << 16; }

    // Field `index` of a run of fields from `offset` on, low bits first.
    DEVICE uint32_t field(uint64_t offset, uint64_t index, uint32_t bits) const {
        return (*this)[offset + index * bits / 8] >> (index * bits % 8) & ((1u << bits) - 1);
    }

    // The same in GGUF's order, where a stripe of bytes holds as many fields in their lowest bits,
    // then as many in the next bits, and so on.
    DEVICE uint32_t striped(uint64_t offset, uint32_t index, uint32_t bits, uint32_t stripe) const {
        const uint32_t bit = index / stripe * bits;
        return (*this)[offset + bit / 8 * stripe + index % stripe] >> bit % 8 & ((1u << bits) - 1);
    }

  private:
    const uint8_t* bytes_;
    uint64_t size_;
};

// The weights of one lane of a tile, counted from the first row that is being repacked.
class SourceLane {
  public:
    DEVICE SourceLane(const RepackParams& p, uint64_t tile, uint32_t lane)
        : lane(lane),
          p_(p),
          first_row_(tile / p.layout.col_tiles * TILE_ROWS + lane / 4 * 2),
          first_col_(tile % p.layout.col_tiles * TILE_COLS + lane % 4 * 4) {}

    DEVICE SourceRow row(uint32_t fragment) const { return {p_, first_row_ + fragment % 2}; }
    DEVICE uint32_t col(uint32_t fragment) const { return first_col_ + fragment / 2 * 16; }

    // The four codes of a fragment, `stride` bits apart, and zeros for padding.
    template <class Format>
    DEVICE uint32_t codes(uint32_t fragment, uint32_t stride) const {
        uint32_t codes = 0;
#pragma unroll
        for (uint32_t i = 0; i < 4; ++i) {
            if (first_row_ + fragment % 2 < p_.rows && col(fragment) + i < p_.layout.cols) {
                codes |= Format::source_code(row(fragment), col(fragment) + i) << (i * stride);
            }
        }
        return codes;
    }

    const uint32_t lane;

  private:
    const RepackParams& p_;
    uint64_t first_row_;
    uint32_t first_col_;
};

template <Coding C>
struct TiledFormat : Listed<C> {
    using Listed<C>::kBits;
    using Listed<C>::kGroupCols;
    using Listed<C>::kScaleBytes;
    using Listed<C>::kSubScaleBits;

    static constexpr int kTileBytes = tile_bytes(kBits);
    static constexpr int kRecordBytes =
        TILE_ROWS * (kScaleBytes + kGroupCols / TILE_COLS * kSubScaleBits / 8);
    // The MMA steps of a tile, and a bit for each that a scale follows. With none, one covers the
    // row.
    static constexpr int kSteps = kTileSteps;
    static constexpr uint32_t kScaledSteps = 0b10;
    // An operand times its scale is the weight times this.
    static constexpr int kOperandFactor = 1;
    // Whether a run's codes can add up to 512 in magnitude: see `kTopStart`.
    static constexpr bool kLargeRuns = false;
    // Whether its operands are f16 or bf16, and meet activations that are a high and a low f16.
    static constexpr bool kHalves = false;
    static constexpr bool kBf16 = false;
    // Whether a record is one float for all rows.
    static constexpr bool kSharedScale = false;
    // Whether `sub_scales` takes them from the codes.
    static constexpr bool kScalesInCodes = false;
    // Whether unpacking a tile takes about as long as reading it.
    static constexpr bool kSlowToUnpack = false;
    // Whether scale bytes of zero make a scale of zero.
    static constexpr bool kHasZeroScale = true;
    // Whether it has a `fetch_four_rows`.
    static constexpr bool kFetchesFourRows = false;

    // A word of a lane, with fields where layout.cuh puts them.
    template <class Format>
    static DEVICE uint32_t repack(const SourceLane& source, uint32_t word) {
        uint32_t packed = 0;
        for (uint32_t field = 0; field * kBits < 8; ++field) {
            packed |= source.codes<Format>(field * kBits + word, 8) << (field * kBits);
        }
        return packed;
    }

    // One of a row's scale bytes. By default the caller's scales are an array of their own.
    static DEVICE uint32_t source_scale(const SourceRow& row, uint64_t group, uint32_t byte) {
        return row[group * kScaleBytes + byte];
    }

    // A row's sub-scales for the tile that starts at `col`.
    static DEVICE uint32_t source_sub_scales(const SourceRow&, uint32_t) { return 0; }

    // The log2 of the columns that share a record.
    static DEVICE uint32_t group_shift(const Layout& layout) {
        return kGroupCols > 0 ? 31 - __clz(kGroupCols) : layout.group_shift;
    }

    static DEVICE const uint8_t* records(const Matrix& matrix, uint32_t row_tile) {
        return matrix.records(row_tile);
    }

    // Called by the whole block, before it unpacks.
    static DEVICE void load_tables(const DeviceTables*) {}

    // The sub-scales of the lane's first or second row, given both as stored. For a whole warp.
    static DEVICE uint32_t sub_scales(const Codes<kBits>&, uint2 stored, uint32_t row) {
        return row ? stored.y : stored.x;
    }
};

template <class Format>
constexpr bool kGrouped = Format::kScaledSteps != 0;

// Whether a block's offsets are one scale times integers, and are added as one term. That spares
// the tiled kernels six of every eight operations on them.
template <class Format>
constexpr bool kBlockOffsets = Format::kOffsetCols == kMinimumBlockCols;

// The offsets of a row in one tile.
template <class Format>
constexpr int kOffsetRuns = kBlockOffsets<Format>     ? kTileSteps
                            : Format::kOffsetCols > 0 ? TILE_COLS / Format::kOffsetCols
                                                      : 0;

template <class Format>
__host__ __device__ constexpr bool scale_follows(int step) {
    return Format::kScaledSteps >> step & 1;
}

// Where a record has the sub-scales of a tile. Those of two neighbouring rows are one run of bits,
// which takes two loads if its bytes are no power of two: all first parts come before the rest.
template <class Format>
struct SubScaleLayout {
    static constexpr int kPairs = TILE_ROWS / 2;
    static constexpr int kPairBytes = 2 * Format::kSubScaleBits / 8;
    static constexpr int kRestBytes = kPairBytes % 3 == 0 ? kPairBytes / 3 : 0;
    static constexpr int kFirstBytes = kPairBytes - kRestBytes;
    static constexpr int kTileBytes = kPairs * kPairBytes;
    static constexpr int kOffset = TILE_ROWS * Format::kScaleBytes;
};

// The scales of one tile for `Rows` neighbouring rows, as they lie in its record.
template <class Format, int Rows>
struct TileScales {
    using Sub = SubScaleLayout<Format>;
    static constexpr int kRowBytes = Format::kSharedScale ? sizeof(float) : Format::kScaleBytes;
    static constexpr int kRowStride = Format::kSharedScale ? 0 : kRowBytes;

    Packed<kRowBytes + (Rows - 1) * kRowStride> stored;
    Packed<Sub::kFirstBytes> sub_first;
    Packed<Sub::kRestBytes> sub_rest;

    static DEVICE uint32_t row_offset(uint32_t row) { return row * kRowStride; }

    // `row` is the first of the rows within the row tile, and `mine` a record plus its
    // `row_offset`. `tile` counts along the whole row.
    template <class Load>
    static DEVICE TileScales read(const uint8_t* mine, uint32_t row, uint32_t tile, Load load) {
        TileScales scales = {decltype(stored)::read(mine, load)};
        if constexpr (Format::kSubScaleBits > 0) {
            const uint32_t start = Sub::kOffset - row_offset(row) +
                                   tile % (Format::kGroupCols / TILE_COLS) * Sub::kTileBytes;
            const uint32_t rest = start + Sub::kPairs * Sub::kFirstBytes;
            scales.sub_first =
                decltype(sub_first)::read(mine + (start + row / 2 * Sub::kFirstBytes), load);
            scales.sub_rest =
                decltype(sub_rest)::read(mine + (rest + row / 2 * Sub::kRestBytes), load);
        }
        return scales;
    }

    // In the low bits, for both rows of the pair.
    DEVICE uint2 sub_scales() const {
        constexpr int kBits = Format::kSubScaleBits;
        const uint32_t first = sub_first.from(0);
        const uint32_t rest = sub_rest.from(0) << (8 * Sub::kFirstBytes - kBits) % 32;
        return {first,
                Sub::kRestBytes > 0 ? first >> kBits % 32 | rest : sub_first.from(kBits / 8)};
    }

    DEVICE RowScales of_row(int row, uint32_t sub_scales) const {
        return {stored.from(row * kRowStride),
                kRowBytes > 4 ? stored.from(row * kRowStride + 4) : 0, sub_scales};
    }
};

// The scales of one weight, straight from global memory, in loads that a lane's two rows can share.
template <class Format>
DEVICE RowScales fetch_scales(const Matrix& matrix, uint32_t row, uint32_t col) {
    using Scales = TileScales<Format, 2>;
    const uint32_t even = row % TILE_ROWS & ~1u;
    const uint64_t group = col >> Format::group_shift(matrix.layout);
    const uint64_t offset = group * Format::kRecordBytes + Scales::row_offset(even);
    const Scales pair = Scales::read(Format::records(matrix, row / TILE_ROWS) + offset, even,
                                     col / TILE_COLS, ReadOnly{});
    return row % 2 ? pair.of_row(1, pair.sub_scales().y) : pair.of_row(0, pair.sub_scales().x);
}

// For a format whose weights are signed bytes times a scale plus an offset, rounded once.
struct AffineWeights {
    struct Raw {
        uint32_t bytes;
        float scale;
        // Minus zero changes no product.
        float offset = -0.0f;
    };

    static DEVICE float dequant(const Matrix&, Raw raw, uint32_t, uint32_t, uint32_t place) {
        return fmaf(static_cast<int8_t>(raw.bytes >> (place * 8)), raw.scale, raw.offset);
    }
};

// A format may have another form for the GEMV.
template <class Usual>
struct GemvVariant {
    using Format = Usual;
};
