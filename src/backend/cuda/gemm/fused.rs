//! Plans and launches the fused GEMV, which takes a linear layer on one row.

use super::plan::outlier_stride;
use super::rings::{self, Rings};
use crate::address::Address;
use crate::backend::LinearRow;
use crate::backend::cuda::kernels::{
    self, Capabilities, Coding, FormatKernel, GemmKernels, Launch,
};
use crate::backend::cuda::params::*;
use crate::backend::cuda::state::DeviceState;
use crate::error::Result;
use crate::settings::{Precision, Tier};

/// The input is read as whole vec4s.
const VEC4_BYTES: usize = 16;
const STAGE_TILES: u32 = STAGE_COLS / TILE_COLS;

/// A warp rounds this many lines of the input at a time.
const LINE_BATCH: u32 = 2;

/// Only the separate GEMV has room for a copy of the E8 grid in each bank. Past this many weights,
/// that gains more than a second launch costs.
const MAX_E8_WEIGHTS: usize = 1 << 25;

fn e8_weights(FusedMatrix { layout, .. }: &FusedMatrix) -> usize {
    let is_e8 = layout.resident().coding == Coding::E8;
    usize::from(is_e8) * layout.rows as usize * layout.cols as usize
}

fn bytes_of(matrices: &[FusedMatrix]) -> usize {
    matrices.iter().map(|matrix| matrix.layout.bytes()).sum()
}

/// How blocks use their shared memory for matrices of one resident format.
struct Room {
    partials_offset: u32,
    /// Of a row tile's partial sums.
    tile_bytes: u32,
    /// The most row tiles that a block can take.
    tiles: u32,
    has_rings: bool,
}

impl Room {
    /// `None` if the kernel cannot take this matrix, `sides` at a time.
    fn of(layout: &Layout, sides: u32, capabilities: &Capabilities) -> Option<Self> {
        let (planes, has_rings) = match layout.kernels(capabilities) {
            GemmKernels::Floats => return None,
            GemmKernels::Halves => (HALF_PLANES, false),
            _ => (MAX_LIMBS, capabilities.tier == Tier::Wgmma),
        };
        let held = layout.stages() <= FUSED_GEMV_WARPS * FUSED_GEMV_WARP_LINES;
        if !held || !layout.cols.is_multiple_of(4) {
            return None;
        }
        let sums = if layout.resident().offset_cols > 0 { TOKEN_RUN_SUM_BYTES } else { 0 };
        let stage_bytes = STAGE_COLS * planes + STAGE_TILES * sums;
        let partials_offset =
            ((layout.stages() + READ_AHEAD_STAGES) * stage_bytes).next_multiple_of(LINE_BYTES);
        let tile_bytes = sides * layout.segments() * TILE_ROWS * size_of::<u64>() as u32;
        let fitting = FUSED_GEMV_SHARED_BYTES.checked_sub(partials_offset)? / tile_bytes;
        let tiles = fitting.min(FUSED_GEMV_THREADS / TILE_ROWS / sides);
        (tiles > 0).then_some(Self { partials_offset, tile_bytes, tiles, has_rings })
    }
}

/// The blocks for each of some matrices that have `tiles` row tiles, when so many `copies` of them
/// share the GPU. Each multiprocessor gets equally many blocks, of as few tiles as that allows.
fn share_out(tiles: &[u32], copies: u32, most: u32, multiprocessors: u32) -> Vec<u32> {
    let total = copies * tiles.iter().sum::<u32>();
    let room = total.div_ceil(most).next_multiple_of(multiprocessors) / copies;
    let blocks_of = |each: u32| tiles.iter().map(move |tiles| tiles.div_ceil(each));
    let each = (1..most).find(|&each| blocks_of(each).sum::<u32>() <= room).unwrap_or(most);
    let mut spare = room.saturating_sub(blocks_of(each).sum());
    let with_spare = |(blocks, tiles): (u32, &u32)| {
        let more = spare.min(tiles - blocks);
        spare -= more;
        blocks + more
    };
    blocks_of(each).zip(tiles).map(with_spare).collect()
}

/// A launch, but for its kernel and its rings.
pub(super) struct FusedPlan {
    pub params: FusedGemvParams,
    pub blocks: usize,
}

impl DeviceState {
    pub fn fused_linear(&mut self, request: &LinearRow) -> Result<bool> {
        let Some(launches) = self.plan_fused(request, 1) else { return Ok(false) };
        self.staging.before_writing(request.output);
        for plan in launches {
            let kernels = [kernels::GEMV_FUSED, kernels::GEMV_FUSED_SM90];
            self.launch_fused(kernels, plan, |params| params)?;
        }
        Ok(true)
    }

    /// `kernels` are those without and with rings, and `complete` makes their parameter block.
    pub(super) fn launch_fused<P>(
        &self,
        kernels: [FormatKernel<P>; 2],
        FusedPlan { mut params, blocks }: FusedPlan,
        complete: impl FnOnce(FusedGemvParams) -> P,
    ) -> Result<()> {
        let coding = params.matrices[0].layout.resident().coding;
        let [plain, with_rings] = kernels.map(|kernel| kernel.of(coding).on(blocks));
        if params.slot_bytes == 0 {
            let launch = Launch { shared_bytes: params.rings_offset, ..plain };
            return self.launch(launch, &complete(params));
        }
        let rings = Rings::after(self.latest_rings.get(), params.rings_offset, params.slot_bytes);
        (params.ring_slots, params.early_slots) = (rings.slots, rings.early_slots);
        self.launch(Launch { shared_bytes: rings.shared_bytes, ..with_rings }, &complete(params))?;
        self.latest_rings.set(Some(rings));
        Ok(())
    }

    /// Matrices of different resident formats take a launch each, as siblings. So many `copies` of
    /// the layer will share the GPU.
    pub(super) fn plan_fused(&self, request: &LinearRow, copies: usize) -> Option<Vec<FusedPlan>> {
        let capabilities = self.capabilities;
        let aligned = |address: Address| (address.0 as usize).is_multiple_of(VEC4_BYTES);
        let mut output_col = 0;
        let mut matrices: Vec<_> = (request.matrices.iter())
            .map(|(weights, bias)| {
                let layout = Layout::of(weights.spec);
                output_col += layout.rows;
                FusedMatrix {
                    layout,
                    weights: weights.address.as_ptr(),
                    bias: bias.unwrap_or_default().as_ptr(),
                    first_block: 0,
                    block_tiles: 0,
                    longer_blocks: 0,
                    output_col: output_col - layout.rows,
                }
            })
            .collect();
        let alike = |a: &FusedMatrix, b: &FusedMatrix| a.layout.coding == b.layout.coding;
        let paired = request.activation.is_some() && alike(&matrices[0], &matrices[1]);
        let sides = 1 + u32::from(paired);
        // Scratch has a list of outliers for each copy, and then the outputs of its gate.
        let lists = copies * outlier_stride(&matrices[0].layout) as usize * size_of::<Outlier>();
        let gates = self.scratch.address + lists;
        let room = |matrix: &FusedMatrix| Room::of(&matrix.layout, sides, &capabilities);
        if capabilities.tier < Tier::Mma
            || request.precision == Precision::Int4
            || !aligned(request.input)
            || self.staging.is_direct_input(request.input)
            || request.norm.is_some_and(|norm| !aligned(norm.weight))
            || matrices.iter().any(|matrix| room(matrix).is_none())
            || copies * matrices.iter().map(e8_weights).sum::<usize>() > MAX_E8_WEIGHTS
        {
            return None;
        }
        let all_bytes = bytes_of(&matrices);
        let plan = |(index, run): (usize, &mut [FusedMatrix])| {
            let room = room(&run[0])?;
            // Siblings run side by side, and should end together.
            let share = if capabilities.overlaps_launches { bytes_of(run) } else { all_bytes };
            let multiprocessors = (capabilities.multiprocessors * share / all_bytes).max(1);
            let mut plan =
                self.plan_run(request, run, paired, &room, copies, multiprocessors as u32);
            plan.params.follows_sibling = (index > 0).into();
            Some(plan)
        };
        if request.activation.is_none() || paired {
            matrices.sort_by_key(|matrix| matrix.layout.coding);
            return matrices.chunk_by_mut(alike).enumerate().map(plan).collect();
        }
        let fits = lists + copies * matrices[0].layout.rows as usize * size_of::<f32>()
            <= self.scratch.bytes;
        matrices[1].output_col = 0;
        let mut plans: Vec<_> =
            matrices.chunks_mut(1).enumerate().map(plan).collect::<Option<_>>()?;
        (plans[0].params.output, plans[0].params.accumulates) = (gates.as_ptr(), 0);
        plans[1].params.gates = gates.as_ptr();
        fits.then_some(plans)
    }

    fn plan_run(
        &self,
        request: &LinearRow,
        run: &mut [FusedMatrix],
        gated: bool,
        room: &Room,
        copies: usize,
        multiprocessors: u32,
    ) -> FusedPlan {
        let layout = run[0].layout;
        let apart = if gated { 1 } else { run.len() };
        let tiles: Vec<_> =
            run[..apart].iter().map(|matrix| matrix.layout.rows.div_ceil(TILE_ROWS)).collect();
        let shares = share_out(&tiles, copies as u32, room.tiles, multiprocessors);
        let (mut blocks, mut most_tiles) = (0, 0);
        for ((matrix, tiles), share) in run.iter_mut().zip(tiles).zip(shares) {
            matrix.first_block = blocks;
            (matrix.block_tiles, matrix.longer_blocks) = (tiles / share, tiles % share);
            blocks += share;
            most_tiles = tiles.div_ceil(share).max(most_tiles);
        }
        let halves = layout.resident().kernels == GemmKernels::Halves;
        let precision = if halves { Precision::ThreeLimbs } else { request.precision };
        let rounding = Rounding::new(precision, request.norm);
        let params = FusedGemvParams {
            tables: self.tables.address.as_ptr(),
            input: request.input.as_ptr(),
            output: request.output.as_ptr(),
            gates: std::ptr::null(),
            outliers: self.scratch.address.as_ptr(),
            rounding,
            gate: request.activation.unwrap_or_default().into(),
            gated: gated.into(),
            accumulates: request.accumulates.into(),
            follows_sibling: 0,
            unit: rounding.unit(),
            cols: layout.cols,
            outlier_stride: outlier_stride(&layout),
            warp_lines: layout.stages().div_ceil(FUSED_GEMV_WARPS).next_multiple_of(LINE_BATCH),
            segment_tiles: layout.segment_stages() * STAGE_TILES,
            segments: layout.segments(),
            segments_inverse: (1u32 << FUSED_GEMV_INVERSE_BITS).div_ceil(layout.segments()),
            partials_offset: room.partials_offset,
            rings_offset: room.partials_offset + most_tiles * room.tile_bytes,
            ring_slots: 0,
            early_slots: 0,
            slot_bytes: if room.has_rings { rings::slot_bytes(&layout) } else { 0 },
            matrix_count: run.len() as u32,
            matrices: std::array::from_fn(|index| run[index.min(run.len() - 1)]),
        };
        FusedPlan { params, blocks: blocks as usize }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_fill_whole_waves() {
        assert_eq!(share_out(&[256, 64, 64], 1, 32, 132), [88, 22, 22]);
        assert_eq!(share_out(&[131, 66, 66], 1, 32, 132), [66, 33, 33]);
        assert_eq!(share_out(&[131, 67, 65], 1, 32, 132), [87, 23, 22]);
        assert_eq!(share_out(&[36], 1, 32, 132), [36]);
        assert_eq!(share_out(&[8016], 1, 32, 132), [264]);
        assert_eq!(share_out(&[256], 1, 1, 132), [256]);
        assert_eq!(share_out(&[48], 8, 16, 132), [16]);
        assert_eq!(share_out(&[1], 64, 16, 30), [1]);
    }
}
