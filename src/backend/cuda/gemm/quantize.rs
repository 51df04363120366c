//! Launches the quantize kernel, which also brings a pass its jobs and prefetches its weights.

use super::launch::{Areas, precision_of};
use super::plan::{self, Gemm, Pass};
use crate::address::Address;
use crate::backend::Gemms;
use crate::backend::cuda::kernels::{self, Capabilities, Launch, padded};
use crate::backend::cuda::params::*;
use crate::backend::cuda::state::DeviceState;
use crate::error::Result;

/// The fewest columns of a row that are worth a block of their own.
const MIN_QUANTIZE_PART_COLS: usize = 1024;
/// A tiled GEMM's block cannot start, and request its first weights, on an SM that rounds. So few rows
/// keep to this share of the SMs.
const QUANTIZE_SM_SHARE: usize = 4;
/// The weights that device memory can deliver while few rows are rounded, for each of their columns.
const PREFETCH_BYTES_PER_COL: usize = 384;

impl DeviceState {
    pub(super) fn quantize(&mut self, request: &Gemms, pass: &Pass, areas: &Areas) -> Result<()> {
        let (layout, precision) = (pass.gemms[0].layout, precision_of(request, pass));
        let long_lists = pass.gemms.iter().filter(|gemm| gemm.has_job_table());
        let jobs: Vec<_> = long_lists.flat_map(|gemm| gemm.jobs.iter().copied()).collect();
        let table = match &jobs[..] {
            [] => Address::default(),
            jobs => self.main.table(bytemuck::cast_slice(jobs))?,
        };
        let on_host = self.staging.is_direct_input(request.input);
        let cache_bytes = pass.l2_prefetch_bytes(on_host, &self.capabilities);
        // A second read of host memory would cross the bus again.
        let row_block_shift = if on_host { 0 } else { pass.row_block_shift(&self.capabilities) };
        let params = QuantizeParams {
            input: request.input.as_ptr(),
            input_stride: request.input_stride.unwrap_or(layout.cols as usize) as u64,
            rounding: Rounding::new(precision, request.norm),
            gate: request.gate.unwrap_or_default().as_ptr(),
            places: pass.device_places.unwrap_or_default().as_ptr(),
            activations: areas.activations.as_ptr(),
            amaxes: areas.amaxes.as_ptr(),
            outliers: areas.outliers.as_ptr(),
            host_jobs: table.as_ptr(),
            device_jobs: areas.jobs.as_ptr(),
            job_count: jobs.len() as u32,
            outlier_stride: plan::outlier_stride(&layout),
            cols: layout.cols,
            stages: layout.stages(),
            order: pass.order,
            offset_cols: pass.offset_cols(),
            rows: pass.rows as u32,
            row_block_shift,
            l2_prefetch: pass.gemms[0].l2_prefetch(cache_bytes),
            run_count: pass.runs.len() as u32,
            runs: padded(&pass.runs),
        };
        self.launch(pass.quantize_launch(&params.l2_prefetch, row_block_shift), &params)
    }
}

impl Pass {
    /// What to request while memory would idle. Many rows keep it busy, or their GEMM is not bound by it.
    pub(super) fn l2_prefetch_bytes(&self, on_host: bool, capabilities: &Capabilities) -> usize {
        let few = self.rows <= capabilities.multiprocessors / QUANTIZE_SM_SHARE;
        let cols = self.gemms[0].layout.cols as usize;
        match (on_host, few) {
            (true, _) => capabilities.l2_prefetch_bytes,
            (false, true) => capabilities.l2_prefetch_bytes.min(cols * PREFETCH_BYTES_PER_COL),
            (false, false) => 0,
        }
    }

    /// The log2 of the blocks for each row. One SM takes longer to round a long row than to read it,
    /// so several read it all, and each rounds a part. Run sums make that worth every SM.
    pub(super) fn row_block_shift(&self, capabilities: &Capabilities) -> u32 {
        let worthwhile = self.gemms[0].layout.cols as usize / MIN_QUANTIZE_PART_COLS;
        let leaves_room = capabilities.overlaps_launches && self.offset_cols() == 0;
        let share = if leaves_room { QUANTIZE_SM_SHARE } else { 1 };
        let idle = capabilities.multiprocessors / share / self.rows;
        worthwhile.min(idle).clamp(1, QUANTIZE_THREAD_COLS as usize / 4).ilog2()
    }

    /// The lengths of the runs whose sums its formats need, as bits.
    fn offset_cols(&self) -> u32 {
        self.gemms.iter().fold(0, |all, gemm| all | gemm.layout.resident().offset_cols)
    }

    /// A block has just enough threads to hold its row.
    pub(super) fn quantize_launch(
        &self,
        l2_prefetch: &L2Prefetch,
        row_block_shift: u32,
    ) -> Launch<QuantizeParams> {
        let copying = usize::from(self.gemms.iter().any(Gemm::has_job_table));
        let further = if l2_prefetch.pieces > 0 { L2_PREFETCH_BLOCKS as usize } else { copying };
        let cols = self.gemms[0].layout.stages() * STAGE_COLS;
        let threads = cols.div_ceil(QUANTIZE_THREAD_COLS).next_multiple_of(WARP_THREADS);
        let held = threads <= QUANTIZE_MAX_THREADS;
        let kernel = if held { kernels::QUANTIZE } else { kernels::QUANTIZE_LONG };
        let threads = threads.min(QUANTIZE_MAX_THREADS);
        Launch { threads, ..kernel.on((self.rows << row_block_shift) + further) }
    }
}

impl Gemm {
    /// Equal shares of the first matrices, which take at most `cache_bytes` together.
    pub(super) fn l2_prefetch(&self, cache_bytes: usize) -> L2Prefetch {
        let mut start = L2Prefetch::default();
        if cache_bytes > 0 && !self.jobs.is_empty() {
            let matrices = self.jobs.len().min(L2_PREFETCH_MATRICES);
            let bytes = (cache_bytes / matrices).min(self.layout.scales_offset as usize);
            (start.matrices, start.pieces) =
                (matrices as u32, bytes as u32 / L2_PREFETCH_PIECE_BYTES);
            for (weights, job) in start.weights.iter_mut().zip(&self.jobs) {
                *weights = job.weights as *const u8;
            }
        }
        start
    }
}
