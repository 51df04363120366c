//! The constants and parameter blocks that the host shares with the kernels.
//!
//! `build.rs` turns this file into the kernels' `params.h`, so the two sides cannot drift. The
//! pointers are device addresses, which the host never follows.

/// Weight rows in a tile: the M of one MMA.
pub const TILE_ROWS: u32 = 16;
/// Weight columns in a tile: two MMA steps.
pub const TILE_COLS: u32 = 64;
/// Columns in a pipeline stage. Prepared activations are padded with zeros to a multiple of it.
pub const STAGE_COLS: u32 = 128;
/// Activation rows in a token group: the N of one MMA.
pub const GROUP_TOKENS: u32 = 8;
/// Bytes that prepared activations keep for each value: as limbs, whatever the precision...
pub const MAX_LIMBS: u32 = 3;
/// ...and as two halves.
pub const HALF_PLANES: u32 = 4;
/// Jobs in one launch: gate and up of a whole group.
pub const MAX_JOBS: usize = 128;
/// A row's columns are summed in at most this many segments.
pub const MAX_SEGMENTS: u32 = 8;
/// Segments that one block takes when a tile's columns are split over blocks.
pub const SPLIT_SEGMENTS: u32 = 2;

/// Floats that a thread of the prepare kernel keeps in registers.
pub const PREPARE_THREAD_COLS: u32 = 16;
pub const PREPARE_MAX_THREADS: u32 = 1024;

pub const STREAM_WARPS: u32 = 8;
/// Blocks of the streaming kernel that an SM has registers for.
pub const STREAM_BLOCKS: u32 = 4;
/// The streaming kernel may read this many stages of a token group past the last activations.
pub const READ_AHEAD_STAGES: u32 = 4;

pub const MMA_WARPS: u32 = 4;
/// Blocks that share an SM.
pub const MMA_BLOCKS: u32 = 2;
pub const MMA_WARP_TILES: u32 = 2;
pub const MMA_BLOCK_TOKENS: u32 = 32;
/// For each block. Together they keep within the 99 KiB of consumer cards.
pub const MMA_SHARED_BYTES: u32 = 48 * 1024;

/// Warps that multiply, one row tile each. A further warpgroup feeds them.
pub const WGMMA_WARPS: u32 = 12;
pub const WGMMA_THREADS: u32 = 512;
pub const WGMMA_BLOCK_TOKENS: u32 = 64;
pub const WGMMA_SHARED_BYTES: u32 = 224 * 1024;

pub const DENSE_ROW_WARPS: u32 = 4;
/// Weight rows per warp, and tokens per block, of the dense kernel for a few tokens.
pub const DENSE_FEW_ROWS: u32 = 2;
pub const DENSE_FEW_TOKENS: u32 = 4;
pub const DENSE_TILE_THREADS: u32 = 256;
pub const DENSE_TILE_OUTPUTS: u32 = 128;
pub const DENSE_TILE_TOKENS: u32 = 64;

/// Threads, and outputs per block, of the two kernels that fold and unfold one query.
pub const FOLD_THREADS: u32 = 512;
pub const FOLD_BLOCK_OUTPUTS: u32 = 256;
pub const UNFOLD_BLOCK_OUTPUTS: u32 = 32;

pub const ATTEND_THREADS: u32 = 256;
/// One step of 16 tokens, split into halves.
pub const ATTEND_SHARED_BYTES: u32 = 32 * 1024;
/// Further shared memory, where there is room, for the sums of the splits merged so far.
pub const ATTEND_MERGED_BYTES: u32 = 64 * 1024;
/// The widest caches that the tensor-core attention kernel takes.
pub const ATTEND_MAX_LATENT: u32 = 512;
pub const ATTEND_MAX_ROPE: u32 = 64;
/// Heads per block of the attention kernel without tensor cores.
pub const ATTEND_PLAIN_HEADS: u32 = 8;
/// A query's share of a window is cut into at most this many splits...
pub const MAX_SPLITS: u32 = 64;
/// ...of at least this many tokens.
pub const MIN_SPLIT_TOKENS: u32 = 128;
pub const MERGE_THREADS: u32 = 512;

/// Threads per block of the simple one-thread-per-value kernels.
pub const FLAT_THREADS: u32 = 256;
/// Instructions that each warp of a ceiling kernel issues per round.
pub const CEILING_STEPS: u32 = 8;

/// Quads of floats that a thread of the map kernel takes.
pub const MAP_THREAD_QUADS: u32 = 2;
/// Floats that a thread keeps in registers when a team of threads shares a row.
pub const TEAM_THREAD_COLS: u32 = 16;
pub const TEAM_MAX_THREADS: u32 = 1024;
pub const ROPE_MAX_PAIRS: usize = 128;
pub const ROTATE_THREADS: u32 = 512;
pub const ROTATE_MAX_PIECE: u32 = 32768;
pub const DELTA_MAX_HEADS: usize = 64;
pub const DELTA_MAX_KEY_WIDTH: u32 = 256;

/// Heads of a token that one thread turns.
pub const ROPE_THREAD_HEADS: u32 = 4;
pub const TOP_K_THREADS: u32 = 512;

pub const NETWORK_THREADS: u32 = 128;
pub const NETWORK_MAX_WIDTH: u32 = 256;
pub const NETWORK_MAX_LAYERS: usize = 16;
/// Points per block of the two network kernels.
pub const NETWORK_FEW_POINTS: u32 = 8;
pub const NETWORK_MANY_POINTS: u32 = 32;

pub const CAUSAL_MAX_WIDTH: u32 = 256;
pub const CAUSAL_PLAIN_THREADS: u32 = 128;
/// Columns of a head that a lane of the plain kernel holds, and the fewest lanes to a head.
pub const CAUSAL_LANE_COLS: u32 = 8;
pub const CAUSAL_MIN_LANES: u32 = 4;
pub const CAUSAL_MMA_THREADS: u32 = 256;
/// The most columns of a head that a warp of the tensor-core kernel holds.
pub const CAUSAL_WARP_COLS: u32 = 128;
pub const CAUSAL_SHARED_BYTES: u32 = 78 * 1024;
pub const CAUSAL_MERGE_WARPS: u32 = 16;
/// Splits that a warp of the merge kernel loads at once.
pub const CAUSAL_MERGE_SPLITS: u32 = 4;

/// The row of a [`CombineTerm`] that adds nothing.
pub const NO_ROW: u32 = 0xffff_ffff;

/// What the resident codes of a matrix mean.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Coding {
    Floats,
    Integers,
    E8,
    Mxfp4,
    Fp8,
}

/// A device's constant tables.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
pub struct DeviceTables {
    pub e8_grid: [u32; 256],
    pub fp8_values: [f32; 256],
    /// Bit `n + i` negates element `i` of a rotated piece of length `n`.
    pub rotation_signs: [u32; 2048],
}

/// The shape of a resident matrix. `kernels/weights.cuh` describes the layout.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    /// Bytes from the first weight to the first scale.
    pub scales_offset: u64,
    pub rows: u32,
    pub cols: u32,
    pub bits: u32,
    /// Tiles that cover a row.
    pub col_tiles: u32,
    /// Columns that share a scale.
    pub group_cols: u32,
    /// Column `c` has scale number `c >> group_shift`. Zero if no shift can say that.
    pub group_shift: u32,
    /// Scales per row.
    pub groups: u32,
    /// Bytes of one group's scales in a row tile. Zero if rows have no scales of their own.
    pub group_bytes: u32,
    pub coding: Coding,
}

#[repr(C)]
pub struct RepackParams {
    pub layout: Layout,
    /// Rows from `first_row` on, as the caller packs them.
    pub source: *const u8,
    pub weights: *mut u8,
    /// A multiple of `TILE_ROWS`.
    pub first_row: u32,
    /// 32-bit words to write.
    pub words: u64,
}

/// Where prepared activations go. `kernels/activations.cuh` describes the orders.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Floats,
    LaneLimbs,
    SwizzledLimbs,
    LaneHalves,
    SwizzledHalves,
}

/// Consecutive input rows that go to consecutive slots.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PrepareRun {
    pub first_block: u16,
    pub input_row: u16,
    pub first_group: u16,
}

#[repr(C)]
pub struct PrepareParams {
    pub input: *const f32,
    /// NULL, or rows whose SiLU multiplies the input.
    pub gate: *const f32,
    /// NULL, or the input row behind each row number.
    pub gather: *const u32,
    pub activations: *mut u8,
    /// Each slot's largest magnitude.
    pub peaks: *mut f32,
    pub cols: u32,
    pub stages: u32,
    pub order: Order,
    /// The integer that a row's peak becomes...
    pub peak_code: f32,
    /// ...and the shift that brings it to the top limb.
    pub code_shift: u32,
    pub run_count: u32,
    pub runs: [PrepareRun; MAX_JOBS],
}

/// One matrix times the slots from token group `first_group` on.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ProductJob {
    pub weights: *const u8,
    /// Token blocks in all earlier jobs.
    pub first_block: u16,
    pub first_group: u16,
    pub output_row: u16,
    pub tokens: u16,
}

#[repr(C)]
pub struct ProductParams {
    pub layout: Layout,
    pub tables: *const DeviceTables,
    pub activations: *const u8,
    pub peaks: *const f32,
    pub output: *mut f32,
    /// Where the blocks of a split tile meet, and a zeroed count for each of its warps.
    pub partials: *mut u64,
    pub arrivals: *mut u32,
    /// Turns a sum of top limbs into a sum of `weight * x / peak`.
    pub unit: f32,
    /// Whether only one block reads each weight.
    pub read_once: u32,
    pub stages: u32,
    pub segment_stages: u32,
    /// The log2 of the warps that share a row tile in the streaming kernel.
    pub segment_shift: u32,
    /// Blocks that share a tile.
    pub splits: u32,
    pub row_blocks: u32,
    /// Blocks of work in all jobs.
    pub blocks: u32,
    /// Weights that each streaming warp asks L2 for while the previous kernel finishes.
    pub prefetch_bytes: u32,
    pub job_count: u32,
    pub jobs: [ProductJob; MAX_JOBS],
}

#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
pub struct CombineTerm {
    pub row: u32,
    pub weight: f32,
}

#[repr(C)]
pub struct CombineParams {
    pub terms: *const CombineTerm,
    pub input: *const f32,
    pub output: *mut f32,
    pub terms_per_row: u32,
    pub width: u32,
}

/// A running softmax for each query and head: `mixed / total` is the attention's result so far.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct SoftmaxState {
    /// Rows of `padded_latent` floats.
    pub mixed: *mut f32,
    /// For each row, the largest score in bits and the total of `2^(score - largest)`.
    pub stats: *mut f32,
}

/// For all five steps of attention. `kernels/attention_state.cuh` describes them.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct AttentionParams {
    pub layout: Layout,
    pub tables: *const DeviceTables,
    pub weights: *const u8,
    pub q: *const f32,
    pub context: *mut f32,
    /// For each query and head, `padded_latent` and then `padded_rope` floats.
    pub folded: *mut f32,
    pub state: SoftmaxState,
    /// `splits` rows for each row of `state`.
    pub pieces: SoftmaxState,
    /// The current window of the cache.
    pub latent_cache: *const f32,
    pub rope_cache: *const f32,
    pub queries: u32,
    pub heads: u32,
    pub plain: u32,
    pub rope: u32,
    pub value: u32,
    pub latent: u32,
    /// Rounded up to whole `float4`s.
    pub padded_latent: u32,
    pub padded_rope: u32,
    /// The caller's scale times log2(e).
    pub scale: f32,
    /// The first query's last token, counted from the window's start, plus one. May be negative.
    pub first_visible: i32,
    pub window_tokens: u32,
    /// Whether `state` holds earlier windows.
    pub resume: u32,
    /// Blocks that share a query's window, or 0 if one block merges its splits as it goes.
    pub splits: u32,
    /// Whether blocks have `ATTEND_MERGED_BYTES`.
    pub merges_in_shared: u32,
}

/// What a target value becomes. `backend::arrays::Function` gives the formulas.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum MapFunction {
    Copy,
    Add,
    SiluMul,
    CappedGate,
    Scale,
    Sigmoid,
}

#[repr(C)]
pub struct MapParams {
    pub target: *mut f32,
    pub source: *const f32,
    /// NULL, or the target row of each source row, which counts if it is below `target_rows`.
    pub indices: *const i32,
    pub target_rows: u64,
    pub target_stride: u64,
    pub source_stride: u64,
    pub rows: u64,
    pub width: u64,
    pub function: MapFunction,
    pub constants: [f32; 2],
}

#[repr(C)]
pub struct NormParams {
    pub target: *mut f32,
    pub source: *const f32,
    /// Either may be NULL.
    pub weight: *const f32,
    pub gate: *const f32,
    pub target_stride: u64,
    pub source_stride: u64,
    pub rows: u64,
    /// The factor on the sum of squares.
    pub share: f64,
    pub width: u32,
    /// The log2 of the threads that share a row.
    pub team_shift: u32,
    pub eps: f32,
    /// Whether the gate is SiLU, and not the sigmoid alone.
    pub silu_gate: u32,
}

#[repr(C)]
pub struct PositionRule {
    /// NULL if positions count up from `first`.
    pub list: *const i32,
    pub first: i32,
    /// The tokens after which they start again, or 0.
    pub period: u32,
}

#[repr(C)]
pub struct RopeParams {
    pub values: *mut f32,
    pub positions: PositionRule,
    pub stride: u64,
    pub rows: u64,
    pub heads: u32,
    pub pairs: u32,
    pub frequencies: [f32; ROPE_MAX_PAIRS],
}

#[repr(C)]
pub struct RotateParams {
    pub tables: *const DeviceTables,
    pub gate: *mut f32,
    pub up: *const f32,
    pub width: u32,
}

#[repr(C)]
pub struct RouterParams {
    pub input: *const f32,
    pub weights: *const f32,
    pub bias: *const f32,
    pub output: *mut f32,
    pub width: u32,
}

#[repr(C)]
pub struct ConvolveParams {
    pub values: *mut f32,
    pub weights: *const f32,
    pub history: *mut f32,
    pub channels: u32,
    pub taps: u32,
}

#[repr(C)]
pub struct DeltaParams {
    pub input: *const f32,
    pub state: *mut f32,
    pub output: *mut f32,
    pub heads: u32,
    pub key_heads: u32,
    pub key_width: u32,
    pub value_width: u32,
    pub decay: [f32; DELTA_MAX_HEADS],
    pub rate: [f32; DELTA_MAX_HEADS],
}

#[repr(C)]
pub struct RopeHeadsParams {
    pub values: *mut f32,
    pub positions: PositionRule,
    pub tokens: u64,
    pub heads: u32,
    pub width: u32,
    /// The columns that turn, as two runs. The second is no longer, and no pair of neighbours
    /// straddles them.
    pub front_cols: u32,
    pub back_cols: u32,
    pub interleaved: u32,
    pub frequencies: [f32; ROPE_MAX_PAIRS],
}

#[repr(C)]
pub struct SoftmaxParams {
    pub target: *mut f32,
    pub source: *const f32,
    /// Two floats for each block, if rows have more than one.
    pub piece_stats: *mut f32,
    pub rows: u64,
    pub width: u32,
    pub team_shift: u32,
    pub row_blocks: u32,
    /// Whether the target has just one float for a row: its largest share, less `1 / width`.
    pub only_confidence: u32,
}

#[repr(C)]
pub struct SpreadParams {
    pub output: *mut f32,
    pub values: *const f32,
    pub count: u32,
    pub team_shift: u32,
}

#[repr(C)]
pub struct TopKParams {
    pub values: *mut f32,
    pub indices: *mut i32,
    pub source: *const f32,
    /// The keys that the launch before kept, or NULL in the first.
    pub earlier_keys: *const u64,
    pub kept_keys: *mut u64,
    pub rows: u64,
    pub width: u32,
    pub picks: u32,
    /// The picks, rounded up to a power of two.
    pub sorted_keys: u32,
    pub team_shift: u32,
    /// For each row: the keys that this launch reads, its blocks, and the keys that they keep.
    pub candidates: u32,
    pub pieces: u32,
    pub kept: u32,
}

/// `backend::layers::Activation` gives the formulas.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum LayerFunction {
    Identity,
    Tanh,
    Silu,
    Relu,
    SineCosine,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct NetworkLayer {
    pub weights: *const f32,
    /// May be NULL.
    pub bias: *const f32,
    pub outputs: u32,
    pub function: LayerFunction,
    pub scale: f32,
}

#[repr(C)]
pub struct NetworkParams {
    pub output: *mut f32,
    pub input: *const f32,
    pub points: u64,
    pub inputs: u32,
    pub layer_count: u32,
    pub layers: [NetworkLayer; NETWORK_MAX_LAYERS],
}

/// For attention over ordinary heads. `kernels/causal_work.cuh` describes how it is divided.
#[repr(C)]
pub struct CausalParams {
    pub output: *mut f32,
    pub q: *const f32,
    pub keys: *const f32,
    pub values: *const f32,
    /// NULL, or the tokens of each sequence.
    pub lengths: *const i32,
    /// `splits` rows of `width` floats for each row of the output.
    pub pieces: SoftmaxState,
    pub sequence_stride: u64,
    pub head_stride: u64,
    pub token_stride: u64,
    pub sequences: u32,
    pub queries: u32,
    pub tokens: u32,
    pub kv_heads: u32,
    /// Query heads to a key head.
    pub group: u32,
    pub width: u32,
    /// The caller's scale times log2(e).
    pub scale: f32,
    pub splits: u32,
    pub split_tokens: u32,
    /// The log2 of the lanes that share a head in the plain kernel.
    pub team_shift: u32,
    /// Whether every head of the queries and the caches is made of aligned `float4`s.
    pub aligned: u32,
}

#[repr(C)]
pub struct CeilingParams {
    pub memory: *mut u8,
    /// 16-byte words to read, or rounds of instructions to issue.
    pub count: u64,
}
