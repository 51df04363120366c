//! Chooses attention's kernel, and the warps and shared memory of its blocks.

use super::plan::Shape;
use crate::backend::attention::CacheType;
use crate::backend::cuda::kernels::*;
use crate::backend::cuda::params::*;
use crate::settings::Tier;

/// For each [`CacheType`]: heads of up to 64, 128, 256 and 512 columns.
type MmaKernels = [[Kernel<AttentionParams>; 4]; 3];

const SM80_KERNELS: MmaKernels = [
    [ATTEND_SM80_F32_64, ATTEND_SM80_F32_128, ATTEND_SM80_F32_256, ATTEND_SM80_F32_512],
    [ATTEND_SM80_F16_64, ATTEND_SM80_F16_128, ATTEND_SM80_F16_256, ATTEND_SM80_F16_512],
    [ATTEND_SM80_BF16_64, ATTEND_SM80_BF16_128, ATTEND_SM80_BF16_256, ATTEND_SM80_BF16_512],
];
const SM90_KERNELS: MmaKernels = [
    [ATTEND_SM90_F32_64, ATTEND_SM90_F32_128, ATTEND_SM90_F32_256, ATTEND_SM90_F32_512],
    [ATTEND_SM90_F16_64, ATTEND_SM90_F16_128, ATTEND_SM90_F16_256, ATTEND_SM90_F16_512],
    [ATTEND_SM90_BF16_64, ATTEND_SM90_BF16_128, ATTEND_SM90_BF16_256, ATTEND_SM90_BF16_512],
];
/// The same for a block of `FEW_ROWS`, with heads of up to 64 and 128 columns.
const FEW_KERNELS: [[Kernel<AttentionParams>; 2]; 3] = [
    [ATTEND_FEW_F32_64, ATTEND_FEW_F32_128],
    [ATTEND_FEW_F16_64, ATTEND_FEW_F16_128],
    [ATTEND_FEW_BF16_64, ATTEND_FEW_BF16_128],
];
/// For an f16 cache under `COLI_CUDA_F16`.
const ROUNDING_KERNELS: [Kernel<AttentionParams>; 2] =
    [ATTEND_SM90_ROUNDING_64, ATTEND_SM90_ROUNDING_128];
const FEW_ROWS: usize = TILE_ROWS as usize / 2;
/// For each [`CacheType`]: values of up to 128 columns, and wider ones.
const SIMT_KERNELS: [[Kernel<AttentionParams>; 2]; 3] = [
    [ATTEND_SIMT_F32_128, ATTEND_SIMT_F32_512],
    [ATTEND_SIMT_F16_128, ATTEND_SIMT_F16_512],
    [ATTEND_SIMT_BF16_128, ATTEND_SIMT_BF16_512],
];
const NARROWEST_TILE_COLS: usize = 64;

/// The most that an SM holds: shared memory, and warps of the tensor-core and of the SIMT kernels.
/// One that holds less runs the same blocks in more rounds.
const SM_SHARED_BYTES: usize = 224 << 10;
const MMA_SM_WARPS: usize = (ATTEND_THREADS / WARP_THREADS) as usize;
const SIMT_SM_WARPS: usize = 12;
const MIN_STAGES: usize = 2;
/// A block takes more stages only within these, on Hopper and elsewhere, so that several share an SM.
const NARROW_SHARED_BYTES: [usize; 2] = [54 << 10, 32 << 10];
/// A narrow block's warps, with all the producers that are of use to it.
const NARROW_WARPS: usize = 4;

/// A kernel, and what one of its blocks is like.
#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub kernel: Kernel<AttentionParams>,
    pub warps: usize,
    pub shared_bytes: usize,
    /// How many run at once on an SM.
    pub resident: usize,
    pub rows: usize,
    /// The rows that each query takes.
    pub query_rows: usize,
    pub on_tensor_cores: bool,
    /// Whether it rounds its operands, under `COLI_CUDA_F16`.
    pub rounds: bool,
    /// 0 if the cache goes straight to registers.
    pub stages: usize,
    /// Blocks that divide the columns of a value.
    pub value_blocks: usize,
}

impl Block {
    /// With room for up to `rows` rows, and if it `merges` as it goes, for the sums of earlier splits.
    pub fn new(shape: &Shape, rows: usize, merges: bool, capabilities: &Capabilities) -> Self {
        let hopper = capabilities.tier == Tier::Wgmma;
        let fits = shape.value_width <= MAX_HEAD_WIDTH as usize
            && (!shape.absorbed || shape.key_width <= MMA_MAX_ROPE as usize);
        if !(capabilities.tiled_mma && fits) {
            Self::simt(shape, rows)
        } else if shape.absorbed && hopper && shape.element != CacheType::Bf16 {
            Self::latent_on_wgmma(shape, rows, merges)
        } else if shape.absorbed && shape.element == CacheType::F32 {
            Self::sliced(shape, rows)
        } else {
            Self::tiled(shape, rows, merges, hopper)
        }
    }

    /// For a grid that leaves SMs half empty. One producer is slow to start a block's first copies.
    pub fn add_producers(&mut self) {
        if self.stages > 0 && 2 * self.warps <= NARROW_WARPS {
            self.warps = NARROW_WARPS;
        }
    }

    fn simt(shape: &Shape, rows: usize) -> Self {
        let [narrow, wide] = SIMT_KERNELS[shape.element as usize];
        let most_warps = (SIMT_THREADS / WARP_THREADS) as usize;
        let warps = rows.div_ceil(SIMT_WARP_ROWS as usize).min(most_warps);
        Self {
            kernel: if shape.value_width <= ATTEND_WARP_COLS as usize { narrow } else { wide },
            warps,
            shared_bytes: 0,
            resident: SIMT_SM_WARPS / warps,
            rows: warps * SIMT_WARP_ROWS as usize,
            query_rows: shape.group,
            on_tensor_cores: false,
            rounds: false,
            stages: 0,
            value_blocks: shape.value_width.div_ceil(MAX_HEAD_WIDTH as usize),
        }
    }

    fn sliced(shape: &Shape, rows: usize) -> Self {
        const NARROW_ROWS: usize = TILE_ROWS as usize;
        let (kernel, rows) = match rows.min(shape.group) {
            ..=NARROW_ROWS => (ATTEND_SLICED_16, NARROW_ROWS),
            _ => (ATTEND_SLICED_32, 2 * NARROW_ROWS),
        };
        Self {
            kernel,
            warps: MMA_SM_WARPS,
            shared_bytes: kernel.on(1).shared_bytes as usize,
            resident: 1,
            rows,
            query_rows: shape.group.next_multiple_of(rows),
            on_tensor_cores: true,
            rounds: false,
            stages: 0,
            value_blocks: 1,
        }
    }

    /// For any number of rows, since no other kernel has its bits.
    fn latent_on_wgmma(shape: &Shape, rows: usize, merges: bool) -> Self {
        let rounds = shape.may_round && shape.element == CacheType::F16;
        let (kernel, team_rows) = match shape.element {
            _ if rounds => (ATTEND_SM90_ROUNDING_ABSORBED, TILE_ROWS as usize),
            CacheType::F16 => (ATTEND_SM90_F16_ABSORBED, FEW_ROWS),
            _ => (ATTEND_SM90_F32_ABSORBED, FEW_ROWS),
        };
        let token_bytes = (MMA_MAX_ROPE + MAX_HEAD_WIDTH) as usize * shape.element.bytes();
        let tokens = tile_tokens(token_bytes);
        let stage_bytes = tokens * token_bytes + WGMMA_STAGE_PADDING_BYTES as usize;
        let score_bytes = MMA_SM_WARPS * team_rows * tokens * size_of::<f32>();
        let kept_bytes =
            if rounds { LATENT_QUERY_BYTES } else { u32::from(merges) * LATENT_SUMS_BYTES };
        let other_bytes = score_bytes + (kept_bytes + WGMMA_ATOM_BYTES) as usize;
        let fitting = (SPECIALIZED_SHARED_BYTES as usize - other_bytes) / stage_bytes;
        let stages = fitting.min(MAX_STAGES as usize);
        let teams = rows.div_ceil(team_rows).min(MMA_SM_WARPS / LATENT_TEAM_WARPS as usize);
        Self {
            kernel,
            warps: (SPECIALIZED_THREADS / WARP_THREADS) as usize,
            shared_bytes: stages * stage_bytes + other_bytes,
            resident: 1,
            rows: teams * team_rows,
            query_rows: shape.group,
            on_tensor_cores: true,
            rounds,
            stages,
            value_blocks: 1,
        }
    }

    fn tiled(shape: &Shape, rows: usize, merges: bool, hopper: bool) -> Self {
        let cols =
            shape.key_width.max(shape.value_width).next_power_of_two().max(NARROWEST_TILE_COLS);
        let [key_cols, value_cols] = if shape.absorbed {
            [MMA_MAX_ROPE, MAX_HEAD_WIDTH].map(|cols| cols as usize)
        } else {
            [cols; 2]
        };
        let team_warps = value_cols.div_ceil(ATTEND_WARP_COLS as usize);
        let teams = rows.div_ceil(TILE_ROWS as usize).min(MMA_SM_WARPS / team_warps);
        let row_warps = teams * team_warps;
        // An f32 tile is too much work for one producer.
        let least_warps = if shape.element == CacheType::F32 { NARROW_WARPS } else { 2 };
        let widest_narrow =
            if shape.element == CacheType::F32 { least_warps / 2 } else { NARROW_WARPS };
        let specialized = hopper && row_warps > widest_narrow;
        let (warps, wanted_bytes, most_bytes) = if specialized {
            ((SPECIALIZED_THREADS / WARP_THREADS) as usize, usize::MAX, SPECIALIZED_SHARED_BYTES)
        } else {
            let warps = if 2 * row_warps <= least_warps { least_warps } else { row_warps };
            (warps, NARROW_SHARED_BYTES[usize::from(!hopper)], ATTEND_SHARED_BYTES)
        };

        let token_bytes = (key_cols + value_cols) * shape.element.bytes();
        let tokens = tile_tokens(token_bytes);
        let on_wgmma = specialized && team_warps == 1;
        let rounds = on_wgmma && shape.may_round && shape.element == CacheType::F16;
        let (padding, alignment) = match on_wgmma {
            true => (WGMMA_STAGE_PADDING_BYTES as usize, WGMMA_ATOM_BYTES),
            false => (tokens * STAGE_TOKEN_PADDING_BYTES as usize, 0),
        };
        let stage_bytes = tokens * token_bytes + padding;
        let warp_score_bytes = TILE_ROWS as usize * tokens * size_of::<f32>();
        let score_warps = if specialized { MMA_SM_WARPS } else { row_warps };
        let score_bytes = if team_warps > 1 { score_warps * warp_score_bytes } else { 0 };
        let sums_bytes = if specialized && merges { SPECIALIZED_SUMS_BYTES as usize } else { 0 };
        let other_bytes = score_bytes + sums_bytes + alignment as usize;
        let fitting = |bytes: usize| bytes.saturating_sub(other_bytes) / stage_bytes;
        // A wide block's later warps start their copies at the end of a tile, if it has a stage to spare.
        let least = MIN_STAGES + usize::from(warps > SM_SCHEDULERS as usize);
        let wanted = fitting(wanted_bytes).clamp(least, MAX_STAGES as usize);
        let stages = wanted.min(fitting(most_bytes as usize));

        let shared_bytes = stages * stage_bytes + other_bytes;
        let few = rows <= FEW_ROWS && team_warps == 1;
        Self {
            kernel: tiled_kernel(shape, cols, few, specialized, rounds),
            warps,
            shared_bytes,
            resident: (SM_SHARED_BYTES / shared_bytes).min(MMA_SM_WARPS / warps).max(1),
            rows: if few { FEW_ROWS } else { teams * TILE_ROWS as usize },
            query_rows: shape.group,
            on_tensor_cores: true,
            rounds,
            stages,
            value_blocks: 1,
        }
    }
}

fn tile_tokens(token_bytes: usize) -> usize {
    let long = token_bytes <= LONG_TILE_TOKEN_BYTES as usize;
    (if long { SPLIT_STEP_TOKENS } else { SHORT_TILE_TOKENS }) as usize
}

fn tiled_kernel(
    shape: &Shape,
    cols: usize,
    few: bool,
    specialized: bool,
    rounds: bool,
) -> Kernel<AttentionParams> {
    let form = (cols / NARROWEST_TILE_COLS).ilog2() as usize;
    match (shape.absorbed, shape.element, specialized) {
        (false, element, false) if few => FEW_KERNELS[element as usize][form],
        (false, element, false) => SM80_KERNELS[element as usize][form],
        _ if rounds => ROUNDING_KERNELS[form],
        (false, element, true) => SM90_KERNELS[element as usize][form],
        (true, CacheType::F16, _) => ATTEND_SM80_F16_ABSORBED,
        (true, _, false) => ATTEND_SM80_BF16_ABSORBED,
        (true, _, true) => ATTEND_SM90_BF16_ABSORBED,
    }
}
