// The resident weight formats. The kernels and the host both take their sizes from this list, and
// build.rs compiles a module for each row. dequant.cuh reads Q8 to Q4AnyGroup as one kind.
//
// name            Its struct, and the host's `Coding`
// header          The file of that struct in this folder
// kernels         The host's `GemmKernels`: which ones instances.cu compiles for it
// wgmma           The host's `WgmmaLoop`: how Hopper's GEMM sums it exactly
// bits            Of a weight's code
// group_cols      Columns that share a scale record. 0 if the row does, or the caller chooses
// scale_bytes     Of each row, in a record
// sub_scale_bits  Of each row and tile, in a record
// offset_cols     Columns that share an offset, which is added to their weights, or 0. With 256, a
//                 block's offsets are one scale times an integer minimum for every 32
//
// clang-format off
//     name        header    kernels     wgmma     bits  group_cols  scale_bytes  sub_scale_bits  offset_cols
FORMAT(F32,        f32,      Floats,     None,     32,   0,          0,           0,              0)
FORMAT(Q8,         int,      TwoLimbs,   RowScale, 8,    0,          4,           0,              0)
FORMAT(Q4,         int,      Int4,       RowScale, 4,    0,          4,           0,              0)
FORMAT(Q2,         int,      TwoLimbs,   RowScale, 2,    0,          4,           0,              0)
FORMAT(Q4Group32,  int,      TwoLimbs,   Digits,   4,    64,         8,           0,              0)
FORMAT(Q4Group64,  int,      TwoLimbs,   Limbs,    4,    0,          4,           0,              0)
FORMAT(Q4AnyGroup, int,      Floats,     None,     4,    0,          4,           0,              0)
FORMAT(E8,         e8,       TwoLimbs,   Limbs,    3,    256,        2,           0,              0)
FORMAT(Mxfp4,      mxfp4,    TwoLimbs,   Digits,   4,    64,         2,           0,              0)
FORMAT(Fp8,        fp8,      Halves,     Halves,   8,    128,        0,           0,              0)
FORMAT(F16,        halves,   Halves,     Halves,   16,   64,         0,           0,              0)
FORMAT(Bf16,       halves,   Halves,     None,     16,   64,         0,           0,              0)
FORMAT(Q4_0,       blocks,   ThreeLimbs, Digits,   4,    64,         4,           0,              0)
FORMAT(Q4_1,       blocks,   ThreeLimbs, Digits,   4,    64,         8,           0,              32)
FORMAT(Q5_0,       blocks,   ThreeLimbs, Digits,   5,    64,         4,           0,              0)
FORMAT(Q5_1,       blocks,   ThreeLimbs, Digits,   5,    64,         8,           0,              32)
FORMAT(Q8_0,       blocks,   ThreeLimbs, Limbs,    8,    64,         4,           0,              0)
FORMAT(Q2K,        k_quants, ThreeLimbs, Limbs,    2,    256,        4,           32,             16)
FORMAT(Q3K,        k_quants, ThreeLimbs, Limbs,    3,    256,        2,           24,             0)
FORMAT(Q4K,        k_quants, ThreeLimbs, Digits,   4,    256,        4,           24,             256)
FORMAT(Q5K,        k_quants, ThreeLimbs, Digits,   5,    256,        4,           24,             32)
FORMAT(Q6K,        k_quants, ThreeLimbs, Digits,   6,    256,        2,           32,             0)
FORMAT(Iq4Nl,      iq4,      ThreeLimbs, Limbs,    4,    64,         4,           0,              0)
FORMAT(Iq4Xs,      iq4,      ThreeLimbs, Limbs,    4,    256,        2,           12,             0)
FORMAT(GgufMxfp4,  mxfp4,    ThreeLimbs, Digits,   4,    64,         2,           0,              0)
// clang-format on
