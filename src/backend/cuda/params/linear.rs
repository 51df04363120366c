//! A linear layer: in one launch for one token, and otherwise its epilogue.

use super::{DeviceTables, GateParams, Layout, Outlier, Rounding, WARP_THREADS};

pub const FUSED_GEMV_WARPS: u32 = 16;
pub const FUSED_GEMV_THREADS: u32 = FUSED_GEMV_WARPS * WARP_THREADS;
/// With the static part, within Turing's 64 KiB.
pub const FUSED_GEMV_SHARED_BYTES: u32 = 55 * 1024;
/// The most lines of the input, of a vec4 in each lane, that a warp holds.
pub const FUSED_GEMV_WARP_LINES: u32 = 8;
/// On Hopper: the tiles in a slot of a warp's ring, which are half as many from 8 bits on.
pub const RING_ROUND_TILES: u32 = 4;
pub const RING_MAX_SLOTS: u32 = 4;
pub const RING_SHARED_BYTES: u32 = 176 * 1024;
pub const FUSED_GEMV_MATRICES: usize = 4;
/// The fraction bits of a reciprocal.
pub const FUSED_GEMV_INVERSE_BITS: u32 = 16;
/// Outputs that a thread of the separate epilogue takes.
pub const LINEAR_THREAD_COLS: u32 = 4;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct FusedMatrix {
    pub layout: Layout,
    pub weights: *const u8,
    /// May be NULL.
    pub bias: *const f32,
    pub first_block: u32,
    /// The row tiles that a block takes, and the first blocks, which take one more.
    pub block_tiles: u32,
    pub longer_blocks: u32,
    /// Where its outputs start in the row.
    pub output_col: u32,
}

#[repr(C)]
pub struct FusedGemvParams {
    pub tables: *const DeviceTables,
    pub input: *const f32,
    pub output: *mut f32,
    /// NULL, or the outputs of a gate, from an earlier launch, whose up is the matrix.
    pub gates: *const f32,
    /// Room in scratch for a list for each input row.
    pub outliers: *mut Outlier,
    pub rounding: Rounding,
    pub gate: GateParams,
    /// 1 if the matrices are a gate and an up, and otherwise 0.
    pub gated: u32,
    pub accumulates: u32,
    /// 1 if the launch before takes other matrices of the same layer.
    pub follows_sibling: u32,
    /// As in `GemmParams`.
    pub unit: f32,
    pub cols: u32,
    pub outlier_stride: u32,
    /// The lines of the input that each warp rounds.
    pub warp_lines: u32,
    pub segment_tiles: u32,
    pub segments: u32,
    /// Rounded up.
    pub segments_inverse: u32,
    /// Shared memory holds the row's planes, then partial sums, and then any rings.
    pub partials_offset: u32,
    pub rings_offset: u32,
    pub ring_slots: u32,
    /// Those that are requested before the row is rounded.
    pub early_slots: u32,
    /// 0 if weights go straight to registers.
    pub slot_bytes: u32,
    pub matrix_count: u32,
    pub matrices: [FusedMatrix; FUSED_GEMV_MATRICES],
}

#[repr(C)]
pub struct LinearEpilogueParams {
    /// Dense rows of `width`. With `ups`, these are the gates.
    pub values: *const f32,
    /// The three may be NULL.
    pub ups: *const f32,
    pub bias: *const f32,
    pub up_bias: *const f32,
    pub output: *mut f32,
    pub output_stride: u64,
    pub gate: GateParams,
    pub accumulates: u32,
    pub width: u32,
    pub row_blocks: u32,
}
