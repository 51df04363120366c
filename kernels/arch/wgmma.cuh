// Named wrappers for sm_90a's warpgroup MMA. B is in shared memory, and A there or in registers.
#pragma once

#include "arch/memory.cuh"

// Where an operand starts, and how far apart its atoms are.
class SharedOperand {
  public:
    // `stride` leads to the next 8 lines. Where a line runs along N, `panel_stride` leads to the
    // next 64 columns.
    DEVICE SharedOperand(const void* first, uint32_t stride, uint32_t panel_stride = kUnitBytes) {
        constexpr uint64_t kAddressMask = 0x3ffff;
        bits = (shared_address(first) & kAddressMask) / kUnitBytes |
               panel_stride / kUnitBytes << 16 | uint64_t{stride / kUnitBytes} << 32 | kSwizzle128;
    }

    // Without a swizzle, it is matrices of 8 lines by 16 bytes, so far apart along K and along N.
    static DEVICE SharedOperand of_matrices(const void* first, uint32_t k_stride,
                                            uint32_t n_stride) {
        SharedOperand operand(first, n_stride, k_stride);
        operand.bits &= ~kSwizzle128;
        return operand;
    }

    DEVICE SharedOperand operator+(uint32_t bytes) const {
        SharedOperand moved = *this;
        moved.bits += bytes / kUnitBytes;
        return moved;
    }

    uint64_t bits;

  private:
    static constexpr uint32_t kUnitBytes = 16;
    static constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
};

// A swizzled operand of 16-bit values lies in panels of 64 columns, which are `panel_bytes` apart.
constexpr int kPanelOctets = 8;

// From an operand to the one that starts so many runs of 8 columns later.
DEVICE uint32_t octet_offset(uint32_t octet, uint32_t panel_bytes) {
    return octet / kPanelOctets * panel_bytes + octet % kPanelOctets * sizeof(uint4);
}

// The first address of dynamic shared memory at which an atom can start.
DEVICE uint8_t* first_atom(void* shared) {
    return static_cast<uint8_t*>(shared) + -shared_address(shared) % WGMMA_ATOM_BYTES;
}

// Orders earlier register accesses before the warpgroup MMAs that follow. Operands need a `pin`
// before it, and sums one after the wait.
DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most `Pending` committed batches are unfinished.
template <int Pending>
DEVICE void wgmma_await() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

DEVICE void wgmma_finish() {
    wgmma_commit();
    wgmma_await<0>();
}

// Keeps the compiler from moving a use of these registers across the calls above.
DEVICE void pin(int& word) { asm volatile("" : "+r"(word)::"memory"); }
DEVICE void pin(uint32_t& word) { asm volatile("" : "+r"(word)::"memory"); }
DEVICE void pin(float& word) { asm volatile("" : "+f"(word)::"memory"); }

template <class Part, int Count>
DEVICE void pin(Part (&parts)[Count]) {
#pragma unroll
    for (Part& part : parts) {
        pin(part);
    }
}

// The sums are operands 6 and on. Listing the inputs as outputs puts them first, at fixed numbers.
#define WGMMA_LIST_8 "%6, %7, %8, %9, %10, %11, %12, %13"
#define WGMMA_LIST_12 WGMMA_LIST_8 ", %14, %15, %16, %17"
#define WGMMA_LIST_16 WGMMA_LIST_12 ", %18, %19, %20, %21"
#define WGMMA_LIST_24 WGMMA_LIST_16 ", %22, %23, %24, %25, %26, %27, %28, %29"
#define WGMMA_LIST_32 WGMMA_LIST_24 ", %30, %31, %32, %33, %34, %35, %36, %37"
#define WGMMA_LIST_40 WGMMA_LIST_32 ", %38, %39, %40, %41, %42, %43, %44, %45"
#define WGMMA_LIST_48 WGMMA_LIST_40 ", %46, %47, %48, %49, %50, %51, %52, %53"
#define WGMMA_LIST_56 WGMMA_LIST_48 ", %54, %55, %56, %57, %58, %59, %60, %61"
#define WGMMA_LIST_64 WGMMA_LIST_56 ", %62, %63, %64, %65, %66, %67, %68, %69"
#define WGMMA_SUMS_4(kind, i) kind(sums[i]), kind(sums[i + 1]), kind(sums[i + 2]), kind(sums[i + 3])
#define WGMMA_SUMS_8(kind, i) WGMMA_SUMS_4(kind, i), WGMMA_SUMS_4(kind, i + 4)
#define WGMMA_SUMS_12(kind, i) WGMMA_SUMS_8(kind, i), WGMMA_SUMS_4(kind, i + 8)
#define WGMMA_SUMS_16(kind, i) WGMMA_SUMS_8(kind, i), WGMMA_SUMS_8(kind, i + 8)
#define WGMMA_SUMS_24(kind, i) WGMMA_SUMS_16(kind, i), WGMMA_SUMS_8(kind, i + 16)
#define WGMMA_SUMS_32(kind, i) WGMMA_SUMS_16(kind, i), WGMMA_SUMS_16(kind, i + 16)
#define WGMMA_SUMS_48(kind, i) WGMMA_SUMS_32(kind, i), WGMMA_SUMS_16(kind, i + 32)
#define WGMMA_SUMS_64(kind, i) WGMMA_SUMS_32(kind, i), WGMMA_SUMS_32(kind, i + 32)

#define WGMMA_ASM(n, count, types, options, kind)                                    \
    asm volatile(                                                                    \
        "{\n"                                                                        \
        ".reg .pred accumulate;\n"                                                   \
        "setp.ne.u32 accumulate, %5, 0;\n"                                           \
        "wgmma.mma_async.sync.aligned.m64n" #n types " {" WGMMA_LIST_##count         \
        "}, {%0, %1, %2, %3}, %4, accumulate" options ";\n}"                         \
        : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b.bits), "+r"(keeps), \
          WGMMA_SUMS_##count(kind, 0))

// Sums that are only written hold no registers until then.
#define WGMMA_IF_WIDTH(n, count, types, options, kind)     \
    if constexpr (N == n) {                                \
        if (accumulate || in_place) {                      \
            WGMMA_ASM(n, count, types, options, "+" kind); \
        } else {                                           \
            WGMMA_ASM(n, count, types, options, "=" kind); \
        }                                                  \
    }

#define WGMMA(types, options, kind)                                            \
    static_assert(N == 16 || N == 24 || N == 48 || (N % 32 == 0 && N <= 128)); \
    uint32_t keeps = accumulate;                                               \
    WGMMA_IF_WIDTH(16, 8, types, options, kind)                                \
    WGMMA_IF_WIDTH(24, 12, types, options, kind)                               \
    WGMMA_IF_WIDTH(32, 16, types, options, kind)                               \
    WGMMA_IF_WIDTH(48, 24, types, options, kind)                               \
    WGMMA_IF_WIDTH(64, 32, types, options, kind)                               \
    WGMMA_IF_WIDTH(96, 48, types, options, kind)                               \
    WGMMA_IF_WIDTH(128, 64, types, options, kind)

// sums[64 x N] = a[64 x 32] * b[32 x N], plus their old values if `accumulate`. A warp has 16 rows,
// and a lane four sums of every 8 columns, as with `mma.sync`. `in_place` keeps new sums in the
// registers of the old, so that ptxas cannot start the MMA sooner at the price of more.
template <int N>
DEVICE void wgmma_s8(int* sums, uint32_t (&a)[4], SharedOperand b, bool accumulate,
                     bool in_place = false) {
    WGMMA("k32.s32.s8.s8", "", "r")
}

// Whether a line of B runs along the terms of the sums, or along N.
enum class Lines { kAlongK, kAlongN };

// The same for 16 terms of f16 or bf16.
template <int N, Lines B = Lines::kAlongK, bool Bf16 = false>
DEVICE void wgmma_halves(float* sums, uint32_t (&a)[4], SharedOperand b, bool accumulate,
                         bool in_place = false) {
    if constexpr (Bf16 && B == Lines::kAlongN) {
        WGMMA("k16.f32.bf16.bf16", ", 1, 1, 1", "f")
    } else if constexpr (Bf16) {
        WGMMA("k16.f32.bf16.bf16", ", 1, 1, 0", "f")
    } else if constexpr (B == Lines::kAlongN) {
        WGMMA("k16.f32.f16.f16", ", 1, 1, 1", "f")
    } else {
        WGMMA("k16.f32.f16.f16", ", 1, 1, 0", "f")
    }
}

// The same for f16 and 32 columns, with A in shared memory too.
DEVICE void wgmma_shared_halves(float* sums, SharedOperand a, SharedOperand b, bool accumulate) {
#define WGMMA_SHARED(kind)                                                                   \
    asm volatile(                                                                            \
        "{\n"                                                                                \
        ".reg .pred accumulate;\n"                                                           \
        "setp.ne.u32 accumulate, %18, 0;\n"                                                  \
        "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 "                                \
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, %16, %17, " \
        "accumulate, 1, 1, 0, 0;\n}"                                                         \
        : WGMMA_SUMS_16(kind, 0)                                                             \
        : "l"(a.bits), "l"(b.bits), "r"(uint32_t{accumulate}))
    if (accumulate) {
        WGMMA_SHARED("+f");
    } else {
        WGMMA_SHARED("=f");
    }
#undef WGMMA_SHARED
}
