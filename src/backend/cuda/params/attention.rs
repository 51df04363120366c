//! Attention, the projections of its absorbed form, and the write to its cache.

use super::{AlarmParams, DeviceTables, Divisor, Layout, PositionRule, ROPE_MAX_PAIRS};

/// The values of [`KvView::element`].
pub const CACHE_F32: u32 = 0;
pub const CACHE_F16: u32 = 1;

/// The keys or the values of a cache. Strides are in bytes.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct CacheArrayParams {
    pub data: *mut u8,
    pub page_stride: u64,
    pub token_stride: u64,
    pub head_stride: u64,
    pub width: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct KvView {
    pub keys: CacheArrayParams,
    pub values: CacheArrayParams,
    /// bf16, unless it is one of the `CACHE_*` constants.
    pub element: u32,
    pub heads: Divisor,
    pub pages: u32,
    pub page_tokens: Divisor,
    /// Whether every head is made of aligned 16-byte pieces.
    pub aligned: u32,
}

/// The widest head of the tensor-core kernels, and the widest rotary part in their absorbed form.
pub const MAX_HEAD_WIDTH: u32 = 512;
pub const MMA_MAX_ROPE: u32 = 64;
/// The most threads, and the most shared memory, in a block of the tensor-core kernels.
pub const ATTEND_THREADS: u32 = 256;
pub const ATTEND_SHARED_BYTES: u32 = 99 * 1024;
/// The same on Hopper, for a block with four more warps that only produce tiles.
pub const SPECIALIZED_THREADS: u32 = 384;
pub const SPECIALIZED_SHARED_BYTES: u32 = 227 * 1024;
/// The part of that for the sums of earlier splits, if the block merges as it goes.
pub const SPECIALIZED_SUMS_BYTES: u32 = 76 * 1024;
/// For absorbed attention over f32: one step of 16 latent rows, split into halves.
pub const SLICED_SHARED_BYTES: u32 = 32 * 1024;
/// The sums of earlier splits for every 16 heads, and what a block needs beside them.
pub const SLICED_SUMS_BYTES: u32 = 32 * 1024;
pub const SUMS_PADDING_BYTES: u32 = 4 * 1024;
/// The columns of a head that a warp holds.
pub const ATTEND_WARP_COLS: u32 = 128;
/// Splits are multiples of this, which is the usual tile too.
pub const SPLIT_STEP_TOKENS: u32 = 32;
/// Tiles are short where a token's key and value take more than `LONG_TILE_TOKEN_BYTES`.
pub const SHORT_TILE_TOKENS: u32 = 16;
pub const LONG_TILE_TOKEN_BYTES: u32 = 1152;
/// What a token takes in a stage beyond its key and value.
pub const STAGE_TOKEN_PADDING_BYTES: u32 = 40;
/// The same for all its tokens, where its two tiles are operands of `wgmma` and so start on atoms.
pub const WGMMA_STAGE_PADDING_BYTES: u32 = 2048;
/// In absorbed attention on `wgmma`: the warps that divide a row's columns, a block's sums of earlier
/// splits, and its queries if they are rounded.
pub const LATENT_TEAM_WARPS: u32 = 2;
pub const LATENT_SUMS_BYTES: u32 = 68 * 1024;
pub const LATENT_QUERY_BYTES: u32 = 64 * (MMA_MAX_ROPE + MAX_HEAD_WIDTH) * 2;
/// A block with more warps than this has two on a scheduler.
pub const SM_SCHEDULERS: u32 = 4;
pub const MAX_STAGES: u32 = 4;
pub const SIMT_THREADS: u32 = 128;
pub const SIMT_WARP_ROWS: u32 = 4;
/// The columns of a piece that lie together, and the threads of the block that merges them.
pub const PIECE_COLS: u32 = 128;

/// Softmaxes of single splits: `o_accum / total` is the attention over that split.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct SoftmaxState {
    /// As `piece_sums` in `split_kv.cuh` lays them out.
    pub o_accum: *mut f32,
    /// For each row, the largest score in bits and the total of `2^(score - largest)`.
    pub stats: *mut f32,
}

/// For the attend and merge kernels. `kernels/attention/split_kv.cuh` describes how they divide work.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct AttentionParams {
    pub cache: KvView,
    /// These four may be NULL. They cover the whole call.
    pub page_table: *const i32,
    pub query_starts: *const i32,
    pub lengths: *const i32,
    pub sinks: *const f32,
    pub table_stride: u64,
    /// From the launch's first query on, as `output` is. If `absorbed`, a head is the part that
    /// meets the keys, padded to whole `float4`s, and then the part that meets the values.
    pub q: *const f32,
    pub q_token_stride: u64,
    pub q_head_stride: u64,
    pub output: *mut f32,
    pub pieces: SoftmaxState,
    /// Two floats for each block of the merge, while further splits are to come.
    pub carried_stats: *mut f32,
    pub bad_start: AlarmParams,
    pub bad_length: AlarmParams,
    pub bad_page: AlarmParams,
    /// Whether every head of `q` is made of aligned `float4`s.
    pub q_aligned: u32,
    pub absorbed: u32,
    /// The floats in a row of `output`. Any past the width of a value are zeros.
    pub output_width: u32,
    pub sequences: u32,
    pub all_queries: u32,
    /// The queries of each sequence, if there are no `query_starts`.
    pub sequence_queries: Divisor,
    /// The longest that a sequence may be, and its length if there are no `lengths`.
    pub tokens: u32,
    /// Query heads to a key head.
    pub group: u32,
    /// The rows that a query takes: its group, or whole blocks for a kernel that takes one query.
    pub query_rows: Divisor,
    pub causal: u32,
    /// 0 for none.
    pub window: u32,
    /// The caller's scale times log2(e), or divided by the soft cap if there is one.
    pub scale: f32,
    /// The caller's soft cap times log2(e), or 0.
    pub soft_cap: f32,
    /// The host's `SplitRule`.
    pub usual_split_steps: u32,
    pub short_splits: Divisor,
    pub max_splits: Divisor,
    /// The launch's queries. Without `query_starts`, they are whole sequences or a part of one.
    pub first_query: u32,
    pub queries: u32,
    /// The range of each query's splits that the launch takes. The last one ends at `u32::MAX`.
    pub first_split: u32,
    pub last_split: u32,
    /// The pieces that scratch holds for each row, or 0 if a block merges its splits as it goes.
    pub pieces_per_row: u32,
    /// The grid is key heads, then these three, with the last changing most slowly.
    pub value_blocks: Divisor,
    pub row_blocks: Divisor,
    pub runs: Divisor,
    /// The row blocks of each sequence, if there are no `query_starts`.
    pub sequence_blocks: Divisor,
    pub block_rows: Divisor,
    pub stages: u32,
    /// The tokens that a block asks L2 for while the kernel before it runs.
    pub prefetch_tokens: u32,
    /// 1 if the merge rehearses.
    pub rehearsals: u32,
}

/// Threads, and outputs per block, of `absorb_q` and `project_v` for one query.
pub const PROJECTION_THREADS: u32 = 512;
pub const ABSORB_Q_BLOCK_OUTPUTS: u32 = 256;
pub const PROJECT_V_BLOCK_OUTPUTS: u32 = 64;
/// Threads on tensor cores: for one query's `project_v`, and for a batch.
pub const PROJECT_V_MMA_THREADS: u32 = 256;
pub const CODE_TILE_THREADS: u32 = 128;
/// On `wgmma`, a block keeps a panel of weights in shared memory: its outputs, and its most terms.
pub const PANEL_THREADS: u32 = 256;
pub const PANEL_OUTPUTS: u32 = 128;
pub const PANEL_TERMS: u32 = 512;
/// The queries that its warps take at a time.
pub const PANEL_QUERIES: u32 = 128;
/// A bf16 for each weight, a scale for every 32, a ring of inputs for each warp, and room to start on an atom.
pub const PANEL_SHARED_BYTES: u32 = 217 * 1024;

/// For `absorb_q` and `project_v`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct AbsorbParams {
    pub layout: Layout,
    pub tables: *const DeviceTables,
    pub weights: *const u8,
    pub q: *const f32,
    pub q_token_stride: u64,
    pub q_head_stride: u64,
    /// For each query and head, `padded_rope` and then `padded_latent` floats.
    pub absorbed: *mut f32,
    /// For each query and head, `padded_latent` floats.
    pub attended: *const f32,
    pub context: *mut f32,
    pub queries: u32,
    pub heads: u32,
    pub nope_dim: u32,
    pub rope: u32,
    pub value: u32,
    pub latent: u32,
    /// Rounded up to whole `float4`s.
    pub padded_latent: u32,
    pub padded_rope: u32,
    /// Whether the format and the shape suit `kernels/attention/code_chunk.cuh`, and the tier has it.
    pub on_tensor_cores: u32,
    /// Whether `q` is read over the bus.
    pub q_on_host: u32,
    /// The queries that a block of a batch takes.
    pub block_queries: u32,
}

pub const PREPARE_THREADS: u32 = 128;
/// Heads of a token that one warp prepares.
pub const PREPARE_WARP_HEADS: u32 = 4;

/// The queries, the keys or the values of new tokens. Strides are in floats.
#[repr(C)]
pub struct HeadsParams {
    pub data: *mut f32,
    /// The weights of an RMS norm, or NULL.
    pub norm: *const f32,
    pub token_stride: u64,
    pub head_stride: u64,
    /// May be 0.
    pub heads: u32,
    pub width: u32,
    /// The columns that turn: `2 * pairs` from `rotary_start` on.
    pub rotary_start: u32,
    pub pairs: u32,
}

#[repr(C)]
pub struct PrepareParams {
    /// Queries, keys and values.
    pub parts: [HeadsParams; 3],
    pub cache: KvView,
    pub positions: PositionRule,
    /// NULL if a token's slot is its position.
    pub slots: *const i32,
    /// NULL if `frequencies` has them.
    pub frequency_table: *const f32,
    pub bad_slot: AlarmParams,
    pub overflow: AlarmParams,
    pub tokens: u64,
    pub token_warps: u32,
    pub rehearsals: u32,
    pub interleaved: u32,
    pub rotary_factor: f32,
    pub eps: f32,
    pub frequencies: [f32; ROPE_MAX_PAIRS],
}
