//! Launches GEMMs.

use super::grid;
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
    jobs: Address,
    amaxes: Address,
    outliers: Address,
    activations: Address,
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

    pub(super) fn quantize(&mut self, request: &Gemms, pass: &Pass, areas: &Areas) -> Result<()> {
        let (layout, precision) = (pass.gemms[0].layout, precision_of(request, pass));
        // One table holds the jobs that do not fit their launches, and then the places likewise.
        let mut table: Vec<u8> = Vec::new();
        for gemm in pass.gemms.iter().filter(|gemm| gemm.has_job_table()) {
            table.extend_from_slice(bytemuck::cast_slice(&gemm.jobs));
        }
        let job_bytes = table.len();
        let inline = pass.runs.len() <= INLINE_JOBS;
        if !inline {
            table.extend_from_slice(bytemuck::cast_slice(&pass.places()));
        }
        let table = if table.is_empty() { Address::default() } else { self.main.table(&table)? };
        let runs = if inline { &pass.runs[..] } else { &[] };
        let on_host = self.staging.is_direct_input(request.input);
        let cache_bytes = if on_host { self.capabilities.l2_prefetch_bytes } else { 0 };
        // A second read of host memory would cross the bus again.
        let row_block_shift = if on_host { 0 } else { pass.row_block_shift(&self.capabilities) };
        let places = if inline { pass.device_places } else { Some(table + job_bytes) };
        let params = QuantizeParams {
            input: request.input.as_ptr(),
            input_stride: request.input_stride.unwrap_or(layout.cols as usize) as u64,
            rounding: Rounding::new(precision, request.norm),
            gate: request.gate.unwrap_or_default().as_ptr(),
            places: places.unwrap_or_default().as_ptr(),
            places_from_device: pass.device_places.is_some().into(),
            activations: areas.activations.as_ptr(),
            amaxes: areas.amaxes.as_ptr(),
            outliers: areas.outliers.as_ptr(),
            host_jobs: table.as_ptr(),
            device_jobs: areas.jobs.as_ptr(),
            job_count: (job_bytes / size_of::<GemmJob>()) as u32,
            outlier_stride: plan::outlier_stride(&layout),
            cols: layout.cols,
            stages: layout.stages(),
            order: pass.order,
            offset_cols: pass.offset_cols(),
            rows: pass.rows as u32,
            row_block_shift,
            wave_rows: if on_host || places.is_some() {
                0
            } else {
                pass.wave_rows(&self.capabilities)
            },
            l2_prefetch: pass.gemms[0].l2_prefetch(cache_bytes),
            run_count: runs.len() as u32,
            runs: padded(runs),
        };
        self.launch(pass.quantize_launch(&params.l2_prefetch, row_block_shift), &params)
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
        let one_wave = grid.blocks <= GEMV_BLOCKS as usize * self.capabilities.multiprocessors;
        let device_jobs = gemm.device_jobs.map(|jobs| jobs.table);
        let job_table = if gemm.has_job_table() { Some(areas.jobs) } else { device_jobs };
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
            segment_stages: layout.segment_stages(),
            segment_shift: grid::segment_warps(&layout).ilog2(),
            splits: grid.splits as u32,
            split_stages: grid.split_stages,
            row_blocks: grid.row_blocks as u32,
            block_row_tiles: block_rows as u32 / TILE_ROWS,
            block_tokens: block_tokens as u32,
            blocks: grid.blocks as u32,
            prefetch_bytes: if one_wave { PREFETCH_BYTES } else { 0 },
            job_count: gemm.jobs.len() as u32,
            jobs: padded(if gemm.has_job_table() { &[] } else { &gemm.jobs }),
        };
        self.launch(grid.launch, &params)
    }
}
