// Tensor cores: `ldmatrix`, `mma.sync` and `wgmma`.
//
// In every shape and type, lane 4g + t holds word t of each 16 bytes along k, for row g of A and
// column g of B. An instruction's f32 sums are exact, and then truncated as tensor cores do.
#include <cmath>
#include <cstring>

#include "decoder.hpp"
#include "floats.hpp"

constexpr int GROUP = 8;
constexpr int GROUP_LANES = LANES / GROUP;
constexpr int MAX_K = 64;
// The pieces of 16 bytes along k.
constexpr int WGMMA_PARTS = 2;

// Each takes element `index` from a word.
struct S4 {
    static constexpr int PER_WORD = 8;
    static int of(uint32_t word, int index) {
        return int32_t(word << (28 - 4 * index)) >> 28;
    }
};

struct S8 {
    static constexpr int PER_WORD = 4;
    static int of(uint32_t word, int index) {
        return int8_t(word >> 8 * index);
    }
};

template <float (*Widen)(uint32_t)> struct Half {
    static constexpr int PER_WORD = 2;
    static double of(uint32_t word, int index) {
        return Widen(word >> 16 * index);
    }
};

struct Tf32 {
    static constexpr int PER_WORD = 1;
    static double of(uint32_t word, int) {
        return std::bit_cast<float>(word & 0xffffe000);
    }
};

static void accumulate(uint32_t &sum, int product) {
    sum += product;
}

static void accumulate(uint32_t &sum, double product) {
    const double exact = std::bit_cast<float>(sum) + product;
    const float nearest = exact;
    sum = std::bit_cast<uint32_t>(nearest) -
          (std::abs(nearest) > std::abs(exact) && !std::isinf(nearest));
}

// Eight rows of A or columns of B, by k.
template <class Element> struct Fragment {
    using Value = decltype(Element::of(0, 0));
    Value values[MAX_K][GROUP];

    // `words` has one for each lane.
    void set(int part, const uint32_t *words) {
        for (int t = 0; t < GROUP_LANES; t++) {
            for (int e = 0; e < Element::PER_WORD; e++) {
                Value *column = values[(part * GROUP_LANES + t) * Element::PER_WORD + e];
                for (int g = 0; g < GROUP; g++) {
                    column[g] = Element::of(words[g * GROUP_LANES + t], e);
                }
            }
        }
    }

    // Adds these rows times those columns to two registers.
    void multiply(const Fragment &b, int parts, uint32_t *even, uint32_t *odd) const {
        Value sums[GROUP][GROUP] = {};
        for (int k = 0; k < parts * GROUP_LANES * Element::PER_WORD; k++) {
            for (int row = 0; row < GROUP; row++) {
                for (int column = 0; column < GROUP; column++) {
                    sums[row][column] += values[k][row] * b.values[k][column];
                }
            }
        }
        for (int lane = 0; lane < LANES; lane++) {
            accumulate(even[lane], sums[lane / GROUP_LANES][lane % GROUP_LANES * 2]);
            accumulate(odd[lane], sums[lane / GROUP_LANES][lane % GROUP_LANES * 2 + 1]);
        }
    }
};

static void require_whole(Mask lanes) {
    if (lanes != ALL_LANES) {
        throw Fault("only some lanes of the warp take part");
    }
}

template <class Element> static Action decode_mma_sync(Decoder &d) {
    return [out = d.elements(0), a = d.elements(1), b = d.elements(2),
            in = d.elements(3)](Warp &warp, Mask lanes) {
        require_whole(lanes);
        const size_t halves = out.size() / 2;
        Fragment<Element> rows[2], columns;
        for (size_t r = 0; r < a.size(); r++) {
            rows[r % halves].set(r / halves, warp.at<uint32_t>(a[r]));
        }
        for (size_t r = 0; r < b.size(); r++) {
            columns.set(r, warp.at<uint32_t>(b[r]));
        }
        uint32_t sums[4][LANES];
        for (size_t r = 0; r < in.size(); r++) {
            memcpy(sums[r], warp.at<uint32_t>(in[r]), sizeof *sums);
        }
        for (size_t h = 0; h < halves; h++) {
            rows[h].multiply(columns, b.size(), sums[2 * h], sums[2 * h + 1]);
        }
        for (size_t r = 0; r < out.size(); r++) {
            memcpy(warp.at<uint32_t>(out[r]), sums[r], sizeof *sums);
        }
    };
}

// An operand of `wgmma` in shared memory. It has rows of 128 bytes, whose pieces of 16 are
// swizzled. They run along k, or along n if it is transposed. Without the swizzle, a row is a
// piece.
class SharedMatrix {
  public:
    SharedMatrix(uint64_t descriptor, bool transposed)
        : start_((descriptor & FIELD) * PIECE_BYTES),
          stride_((descriptor >> 32 & FIELD) * PIECE_BYTES),
          panel_stride_((descriptor >> 16 & FIELD) * PIECE_BYTES), transposed_(transposed),
          swizzled_(descriptor >> 62 != 0) {
        if (swizzled_ ? descriptor >> 62 != SWIZZLE_128 : transposed) {
            throw Fault("an operand must have the swizzle of 128 bytes, or be K-major without one");
        }
    }

    // Its `tile`th eight rows or columns.
    template <class Element> void read(Warp &warp, size_t tile, Fragment<Element> &fragment) const {
        for (int part = 0; part < WGMMA_PARTS; part++) {
            const uint32_t first =
                start_ +
                (transposed_
                     ? part * stride_ + tile / GROUP * panel_stride_ + tile % GROUP * PIECE_BYTES
                     : tile * stride_ + part * (swizzled_ ? PIECE_BYTES : panel_stride_));
            uint16_t pieces[GROUP][GROUP];
            for (int g = 0; g < GROUP; g++) {
                uint32_t address = first + g * (swizzled_ ? ROW_BYTES : PIECE_BYTES);
                address ^= swizzled_ ? address / ROW_BYTES % GROUP * PIECE_BYTES : 0;
                memcpy(pieces[g], warp.memory(Space::SHARED, address, PIECE_BYTES, PIECE_BYTES, 0),
                       PIECE_BYTES);
            }
            for (int g = 0; transposed_ && g < GROUP; g++) {
                for (int other = 0; other < g; other++) {
                    std::swap(pieces[g][other], pieces[other][g]);
                }
            }
            uint32_t words[LANES];
            memcpy(words, pieces, sizeof words);
            fragment.set(part, words);
        }
    }

  private:
    static constexpr uint32_t PIECE_BYTES = 16, ROW_BYTES = 128, FIELD = 0x3fff, SWIZZLE_128 = 1;

    uint32_t start_, stride_, panel_stride_;
    bool transposed_, swizzled_;
};

// It completes at once. An A in shared memory is not transposed.
template <class Element> static Action decode_wgmma(Decoder &d) {
    constexpr size_t INTEGER_OPERANDS = 4, WARPGROUP_WARPS = 4;
    const bool floats = d.operands.size() > INTEGER_OPERANDS;
    const bool shared_a = d.operands[1][0] != '{';
    return [sums = d.elements(0), a = d.elements(1, shared_a), b = d.operand(2, true),
            keeps = d.operand(3), transposes = d.operand(d.operands.size() - 1), floats,
            shared_a](Warp &warp, Mask lanes) {
        require_whole(lanes);
        Fragment<Element> rows[2], columns;
        for (int h = 0; shared_a && h < 2; h++) {
            SharedMatrix(warp.get(a[0], 0), false)
                .read(warp, warp.index % WARPGROUP_WARPS * 2 + h, rows[h]);
        }
        for (size_t r = 0; !shared_a && r < a.size(); r++) {
            rows[r % 2].set(r / 2, warp.at<uint32_t>(a[r]));
        }
        for (size_t r = 0; r < sums.size() && !warp.get(keeps, 0); r++) {
            std::fill_n(warp.at<uint32_t>(sums[r]), LANES, 0);
        }
        const SharedMatrix shared_b(warp.get(b, 0), floats && warp.get(transposes, 0));
        for (size_t tile = 0; tile < sums.size() / 4; tile++) {
            shared_b.read(warp, tile, columns);
            for (int h = 0; h < 2; h++) {
                const Operand *pair = &sums[4 * tile + 2 * h];
                rows[h].multiply(columns, WGMMA_PARTS, warp.at<uint32_t>(pair[0]),
                                 warp.at<uint32_t>(pair[1]));
            }
        }
    };
}

static Action decode_ldmatrix(Decoder &d) {
    return [targets = d.elements(0), address = d.address(1, Space::SHARED),
            transposes = d.has("trans")](Warp &warp, Mask lanes) {
        require_whole(lanes);
        uint16_t rows[LANES][GROUP];
        for (size_t row = 0; row < targets.size() * GROUP; row++) {
            memcpy(rows[row], address.access(warp, row, sizeof *rows, sizeof *rows), sizeof *rows);
        }
        for (size_t m = 0; m < targets.size(); m++) {
            auto element = [&](int row, int column) -> uint32_t {
                return transposes ? rows[m * GROUP + column][row] : rows[m * GROUP + row][column];
            };
            for (int lane = 0; lane < LANES; lane++) {
                const int row = lane / GROUP_LANES;
                const int column = lane % GROUP_LANES * 2;
                warp.set(targets[m], lane, element(row, column) | element(row, column + 1) << 16);
            }
        }
    };
}

Action decode_mma(Decoder &d) {
    if (!d.is("mma") && !d.is("wgmma") && !d.is("ldmatrix")) {
        return {};
    }
    d.make_collective();
    if (d.has("commit_group") || d.has("wait_group")) {
        return [](Warp &, Mask) {};
    }
    if (d.is("wgmma")) {
        return d.has("s8")     ? decode_wgmma<S8>(d)
               : d.has("f16")  ? decode_wgmma<Half<from_f16>>(d)
               : d.has("bf16") ? decode_wgmma<Half<from_bf16>>(d)
                               : Action();
    }
    return d.is("ldmatrix") ? decode_ldmatrix(d)
           : d.has("s4")    ? decode_mma_sync<S4>(d)
           : d.has("s8")    ? decode_mma_sync<S8>(d)
           : d.has("f16")   ? decode_mma_sync<Half<from_f16>>(d)
           : d.has("bf16")  ? decode_mma_sync<Half<from_bf16>>(d)
           : d.has("tf32")  ? decode_mma_sync<Tf32>(d)
                            : Action();
}
