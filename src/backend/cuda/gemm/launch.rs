//! Launches GEMMs.

use super::plan::{self, Gemm, Pass};
use crate::address::Address;
use crate::backend::Gemms;
use crate::backend::cuda::kernels::padded;
use crate::backend::cuda::params::*;
use crate::backend::cuda::state::DeviceState;
use crate::error::Result;
use crate::settings::Precision;

const JOB_TABLE_BYTES: usize = MAX_JOBS * size_of::<GemmJob>();
/// Each area of scratch starts on a cache line.
const AREA_ALIGNMENT: usize = LINE_BYTES as usize;
const READ_AHEAD_BYTES: usize =
    (READ_AHEAD_STAGES * (STAGE_COLS * GROUP_TOKENS * HALF_PLANES + RUN_SUM_BYTES)) as usize;
/// What a pass needs beside the sums of split tiles and the bytes of its token groups.
const FIXED_BYTES: usize = JOB_TABLE_BYTES + 2 * AREA_ALIGNMENT + READ_AHEAD_BYTES;
const _: () = assert!(FIXED_BYTES <= 1 << 20);
/// What each GEMV warp requests beyond its first loads. It pays only when all blocks start while
/// the previous kernel runs.
const PREFETCH_BYTES: u32 = 2048;

/// Where a pass keeps things in scratch.
pub(super) struct Areas {
    partials: Address,
    pub jobs: Address,
    pub amaxes: Address,
    pub outliers: Address,
    pub activations: Address,
}

/// Halves are no faster for having fewer bits, so they ignore the lossy modes.
pub(super) fn precision_of(request: &Gemms, pass: &Pass) -> Precision {
    match pass.order {
        Order::LaneHalves | Order::SwizzledHalves => Precision::ThreeLimbs,
        _ => request.precision,
    }
}

impl DeviceState {
    pub fn gemms(&mut self, request: &Gemms) -> Result<()> {
        for mut pass in plan::plan(request, &self.capabilities) {
            pass.gemms.iter_mut().for_each(|gemm| gemm.fill_waves(&self.capabilities));
            let mut areas = self.areas(&pass)?;
            self.quantize(request, &pass, &areas)?;
            self.staging.before_writing(request.output);
            for gemm in &pass.gemms {
                self.multiply(request.output, precision_of(request, &pass), gemm, &areas)?;
                if gemm.has_job_table() {
                    areas.jobs = areas.jobs + size_of_val(&*gemm.jobs);
                }
            }
        }
        Ok(())
    }

    pub(super) fn areas(&mut self, pass: &Pass) -> Result<Areas> {
        let layout = pass.gemms[0].layout;
        let bytes = plan::group_bytes(pass.order, &layout).map(|each| each * pass.groups);
        let partial_bytes = self.capabilities.scratch.partials();
        let partials =
            self.scratch.at_least(partial_bytes + FIXED_BYTES + bytes.iter().sum::<usize>())?;
        let jobs = partials + partial_bytes;
        let amaxes = jobs + JOB_TABLE_BYTES;
        let outliers = amaxes + bytes[0].next_multiple_of(AREA_ALIGNMENT);
        let activations = outliers + bytes[1].next_multiple_of(AREA_ALIGNMENT);
        Ok(Areas { partials, jobs, amaxes, outliers, activations })
    }

    pub(super) fn multiply(
        &self,
        output: Address,
        precision: Precision,
        gemm: &Gemm,
        areas: &Areas,
    ) -> Result<()> {
        let (layout, grid) = (gemm.layout, gemm.grid(&self.capabilities));
        let (block_rows, block_tokens) = gemm.block_shape();
        let one_wave = grid.blocks <= self.capabilities.gemv_wave();
        let device_jobs = gemm.device_jobs.map(|jobs| jobs.table);
        let job_table = if gemm.has_job_table() { Some(areas.jobs) } else { device_jobs };
        let (inline, later) = gemm.jobs.split_at(gemm.jobs.len().min(INLINE_JOBS));
        let params = GemmParams {
            layout,
            tables: self.tables.address.as_ptr(),
            activations: areas.activations.as_ptr(),
            amaxes: areas.amaxes.as_ptr(),
            outliers: areas.outliers.as_ptr(),
            job_table: job_table.unwrap_or_default().as_ptr(),
            output: output.as_ptr(),
            partials: areas.partials.as_ptr(),
            arrivals: self.arrivals.address.as_ptr(),
            unit: Rounding::new(precision, None).unit(),
            read_once: gemm.reads_once().into(),
            outlier_stride: plan::outlier_stride(&layout),
            stages: layout.stages(),
            segment_stages: gemm.kernel.segment_stages(&layout),
            segment_shift: gemm.kernel.segment_warps(&layout).ilog2(),
            splits: grid.splits as u32,
            split_stages: grid.split_stages,
            row_blocks: grid.rows.count as u32,
            full_row_blocks: grid.rows.full as u32,
            blocks_per_token_block: (grid.rows.count * grid.splits).into(),
            block_row_tiles: block_rows as u32 / TILE_ROWS,
            block_tokens: block_tokens as u32,
            blocks: grid.blocks as u32,
            looping_blocks: grid.looping_blocks as u32,
            paired: grid.paired.into(),
            prefetch_bytes: if one_wave { PREFETCH_BYTES } else { 0 },
            job_count: gemm.jobs.len() as u32,
            inline_blocks: match later.first() {
                Some(job) => job.first_block.into(),
                None if inline.is_empty() => 0,
                None => u32::MAX,
            },
            jobs: padded(inline),
        };
        self.launch(grid.launch, &params)
    }
}
