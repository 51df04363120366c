//! Quantizing activations, and GEMMs.

use super::{DeviceTables, Divisor, Layout, WARP_THREADS};

/// Columns in a pipeline stage. Quantized activations are padded with zeros to a multiple of it.
pub const STAGE_COLS: u32 = 128;
/// Activation rows in a token group: the N of one MMA.
pub const GROUP_TOKENS: u32 = 8;
/// Bytes that quantized activations keep for each value: as limbs, whatever the precision...
pub const MAX_LIMBS: u32 = 3;
/// ...as two halves...
pub const HALF_PLANES: u32 = 4;
/// ...and as one.
pub const ROUNDED_PLANES: u32 = 2;
/// The room for run sums: of a token group in a stage, and of a single token in a tile.
pub const RUN_SUM_BYTES: u32 = 896;
pub const TOKEN_RUN_SUM_BYTES: u32 = 16;
/// Jobs in one launch: gate and up of a whole group.
pub const MAX_JOBS: usize = 128;
/// Jobs that travel in a parameter block, each kilobyte of which costs the host about 0.3 µs.
pub const INLINE_JOBS: usize = 16;
/// Runs of input rows in one launch: one for each gate and up.
pub const MAX_RUNS: usize = MAX_JOBS / 2;
/// Longer jobs are cut, so that the activations of the blocks that run together stay in L2.
pub const MAX_JOB_TOKENS: usize = 512;
/// A row's columns are summed in at most this many segments.
pub const MAX_SEGMENTS: u32 = 8;
/// The most segments that a block takes when a tile's columns are split over blocks.
pub const SPLIT_SEGMENTS: u32 = 2;

/// Floats that a thread of the quantize kernel keeps in registers.
pub const QUANTIZE_THREAD_COLS: u32 = 16;
pub const QUANTIZE_MAX_THREADS: u32 = 1024;

/// A row may have this many outliers, and one more for every `OUTLIER_SHARE` columns.
pub const OUTLIER_COUNT: u32 = 32;
pub const OUTLIER_SHARE: u32 = 8;
/// The entries of a list before its first outlier, and the outliers that an epilogue loads at once.
pub const OUTLIER_HEADER: u32 = 2;
pub const OUTLIER_ROUND: u32 = 4;

/// The most matrices in a [`L2Prefetch`], the blocks that ask for them, and the bytes in a request.
pub const L2_PREFETCH_MATRICES: usize = 16;
pub const L2_PREFETCH_BLOCKS: u32 = 32;
pub const L2_PREFETCH_PIECE_BYTES: u32 = 2048;

pub const GEMV_WARPS: u32 = 8;
pub const GEMV_THREADS: u32 = GEMV_WARPS * WARP_THREADS;
/// Blocks of the GEMV that an SM has registers for, in most formats.
pub const GEMV_BLOCKS: u32 = 4;
/// The GEMV may read this many stages of a token group past the last activations.
pub const READ_AHEAD_STAGES: u32 = 4;

/// Warps, and shared memory, for each SM: one wide block's, or divided among narrow ones.
pub const MMA_WARPS: u32 = 8;
pub const MMA_THREADS: u32 = MMA_WARPS * WARP_THREADS;
pub const MMA_NARROW_BLOCKS: u32 = 2;
/// A wide block loads whole rounds of this many tiles, even past the end of a row.
pub const MMA_WIDE_ROUND_TILES: u32 = 4;
pub const MMA_WARP_TILES: u32 = 2;
pub const MMA_BLOCK_TOKENS: u32 = 32;
/// Within the 99 KiB of consumer cards.
pub const MMA_SHARED_BYTES: u32 = 96 * 1024;

pub const WARPGROUP_WARPS: u32 = 4;
/// The most warps that multiply, one row tile each. A further warpgroup is their producer.
pub const WGMMA_WARPS: u32 = 12;
pub const WGMMA_THREADS: u32 = 512;
/// Its blocks run in clusters of so many.
pub const CLUSTER_BLOCKS: u32 = 2;
/// The most tokens in a tile: of limbs, and of rounded halves.
pub const WGMMA_BLOCK_TOKENS: u32 = 64;
pub const WGMMA_ROUNDING_TOKENS: u32 = 128;
pub const WGMMA_SHARED_BYTES: u32 = 224 * 1024;
/// Operands in shared memory lie in atoms of 8 lines by 128 swizzled bytes, on multiples of their size.
pub const WGMMA_ATOM_BYTES: u32 = 8 * 128;

/// The terms that the f32 kernels and MLA's projections sum from zero.
pub const CHUNK_TERMS: i32 = 32;
pub const F32_GEMV_WARPS: u32 = 8;
pub const F32_GEMV_THREADS: u32 = F32_GEMV_WARPS * WARP_THREADS;
/// Weight rows, and the most tokens, in a block of the f32 GEMV.
pub const F32_GEMV_ROWS: u32 = 8;
pub const F32_GEMV_TOKENS: u32 = 32;
pub const F32_TILE_THREADS: u32 = 256;
pub const F32_TILE_OUTPUTS: u32 = 128;
pub const F32_TILE_TOKENS: u32 = 64;

/// Where quantized activations go. `kernels/gemm/activations.cuh` describes the orders.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Floats,
    LaneLimbs,
    SwizzledLimbs,
    LaneHalves,
    SwizzledHalves,
    RoundedHalves,
    Digits,
}

/// How the wgmma GEMM sums a format exactly. `kernels/gemm/sm90_exact_mma.cuh` describes the last three.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WgmmaLoop {
    /// It has none.
    None,
    RowScale,
    Limbs,
    Digits,
    Halves,
}

/// Consecutive input rows that go to consecutive slots.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct QuantizeRun {
    pub first_block: u16,
    pub input_row: u16,
    pub first_group: u16,
}

/// Where one block of the quantize kernel reads and writes.
#[repr(C)]
pub struct RowPlace {
    pub input_row: u32,
    pub slot: u32,
}

/// An activation that is too large for its row's limbs: see `kernels/gemm/outlier_search.cuh`.
#[repr(C)]
pub struct Outlier {
    pub col: u32,
    pub value: f32,
}

/// The first weights of the coming GEMMs, which L2 can fetch while the input is read and rounded.
#[repr(C)]
#[derive(Default)]
pub struct L2Prefetch {
    pub matrices: u32,
    /// Requests for each of them.
    pub pieces: u32,
    pub weights: [*const u8; L2_PREFETCH_MATRICES],
}

/// How an input row becomes limbs.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Rounding {
    /// NULL, or the weights of an RMS norm that comes first.
    pub norm: *const f32,
    pub eps: f32,
    pub keeps_outliers: u32,
    /// The integer that a row's amax becomes...
    pub amax_code: f32,
    /// ...and the shift that brings it to the top limb.
    pub code_shift: u32,
}

#[repr(C)]
pub struct QuantizeParams {
    pub input: *const f32,
    pub input_stride: u64,
    pub rounding: Rounding,
    /// NULL, or rows whose SiLU multiplies the input.
    pub gate: *const f32,
    /// NULL, or a place for each row instead of `runs`. A kernel writes them, and some may have no row.
    pub places: *const RowPlace,
    pub activations: *mut u8,
    /// Each slot's largest magnitude.
    pub amaxes: *mut f32,
    /// A list for each slot.
    pub outliers: *mut Outlier,
    /// Jobs to copy for the GEMMs that follow.
    pub host_jobs: *const GemmJob,
    pub device_jobs: *mut GemmJob,
    pub job_count: u32,
    pub outlier_stride: u32,
    pub cols: u32,
    pub stages: u32,
    pub order: Order,
    /// The lengths of the runs whose sums are wanted, as bits.
    pub offset_cols: u32,
    pub rows: u32,
    /// The log2 of the blocks for each row. Any further blocks copy the jobs and prefetch.
    pub row_block_shift: u32,
    pub l2_prefetch: L2Prefetch,
    pub run_count: u32,
    pub runs: [QuantizeRun; MAX_RUNS],
}

/// One matrix times the slots from token group `first_group` on.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, bytemuck::NoUninit)]
pub struct GemmJob {
    /// Their address.
    pub weights: u64,
    /// Token blocks in all earlier jobs.
    pub first_block: u16,
    pub first_group: u16,
    pub output_row: u16,
    pub tokens: u16,
}

#[repr(C)]
pub struct GemmParams {
    pub layout: Layout,
    pub tables: *const DeviceTables,
    pub activations: *const u8,
    pub amaxes: *const f32,
    pub outliers: *const Outlier,
    /// NULL, or all jobs, if there are too many for `jobs`.
    pub job_table: *const GemmJob,
    pub output: *mut f32,
    /// Where the blocks of a split tile meet, and a zeroed count for each of its warps.
    pub partials: *mut u64,
    pub arrivals: *mut u32,
    /// Turns a sum of top limbs into a sum of `operand * x / amax`.
    pub unit: f32,
    /// Whether only one block reads each weight.
    pub read_once: u32,
    pub outlier_stride: u32,
    pub stages: u32,
    pub segment_stages: u32,
    /// The log2 of the warps that share a row tile in the GEMV.
    pub segment_shift: u32,
    /// Blocks that share a tile.
    pub splits: u32,
    /// The stages of each.
    pub split_stages: u32,
    pub row_blocks: u32,
    /// Those after so many are a warpgroup shorter.
    pub full_row_blocks: u32,
    /// Row blocks times splits.
    pub blocks_per_token_block: Divisor,
    /// The shape of a tile.
    pub block_row_tiles: u32,
    pub block_tokens: u32,
    /// Blocks of work in all jobs.
    pub blocks: u32,
    /// The blocks of the wgmma GEMM that share them.
    pub looping_blocks: u32,
    /// Whether those of a cluster share their activations.
    pub paired: u32,
    /// Weights that each GEMV warp asks L2 for while the previous kernel finishes.
    pub prefetch_bytes: u32,
    /// 0 if a kernel has written the table, with an entry for each token block.
    pub job_count: u32,
    /// The first jobs, and their token blocks.
    pub inline_blocks: u32,
    pub jobs: [GemmJob; INLINE_JOBS],
}
