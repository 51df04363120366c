//! Launches products and weighted sums.

use super::engine::Engine;
use super::kernels::Kernel;
use super::params::*;
use super::product_plan::{self, PARTIAL_BYTES, Pass, Product};
use crate::backend::{Address, Combine, MAX_REQUEST_ROWS, Precision, Products};
use crate::error::Result;

/// One float for each slot of a pass.
const PEAK_BYTES: usize = MAX_REQUEST_ROWS * size_of::<f32>();
const READ_AHEAD_BYTES: usize =
    (READ_AHEAD_STAGES * STAGE_COLS * GROUP_TOKENS * MAX_LIMBS) as usize;
/// Bits below the top limb.
const LOWER_LIMB_BITS: u32 = 16;
/// What each streaming warp requests beyond its first loads. It pays only when all blocks start while
/// the previous kernel runs.
const PREFETCH_BYTES: u32 = 2048;

/// Where a pass keeps things in scratch.
struct Areas {
    partials: Address,
    peaks: Address,
    activations: Address,
}

/// The shift that brings a code to the top limb, and the value that the peak has there.
fn top_limb(precision: Precision) -> (u32, i32) {
    let lower_bits = precision.peak_code().ilog2() / 8 * 8;
    (LOWER_LIMB_BITS - lower_bits, precision.peak_code() >> lower_bits)
}

/// `entries`, continued to the length of a parameter block's array.
fn padded<T: Copy>(entries: &[T]) -> [T; MAX_JOBS] {
    let mut array = [entries[0]; MAX_JOBS];
    array[..entries.len()].copy_from_slice(entries);
    array
}

impl Engine {
    pub fn products(&mut self, request: &Products) -> Result<()> {
        for pass in product_plan::plan(request.jobs, request.precision, &self.abilities) {
            let layout = pass.products[0].layout;
            let activation_bytes = pass.groups * product_plan::group_bytes(pass.order, &layout);
            let partials = self
                .scratch
                .at_least(PARTIAL_BYTES + PEAK_BYTES + activation_bytes + READ_AHEAD_BYTES)?;
            let peaks = partials + PARTIAL_BYTES;
            let areas = Areas { partials, peaks, activations: peaks + PEAK_BYTES };
            self.prepare(request, &pass, &areas)?;
            self.staging.before_writing(request.output);
            for product in &pass.products {
                self.multiply(request, product, &areas)?;
            }
        }
        Ok(())
    }

    fn prepare(&mut self, request: &Products, pass: &Pass, areas: &Areas) -> Result<()> {
        let layout = pass.products[0].layout;
        let gather =
            request.gather.map(|rows| self.main.table(bytemuck::cast_slice(rows))).transpose()?;
        let params = PrepareParams {
            input: request.input.as_ptr(),
            gate: request.gate.unwrap_or_default().as_ptr(),
            gather: gather.unwrap_or_default().as_ptr(),
            activations: areas.activations.as_ptr(),
            peaks: areas.peaks.as_ptr(),
            cols: layout.cols,
            stages: layout.stages(),
            order: pass.order,
            peak_code: request.precision.peak_code() as f32,
            code_shift: top_limb(request.precision).0,
            run_count: pass.runs.len() as u32,
            runs: padded(&pass.runs),
        };
        self.launch(pass.prepare_launch(&layout), &params)
    }

    fn multiply(&self, request: &Products, product: &Product, areas: &Areas) -> Result<()> {
        let (layout, grid) = (product.layout, product.grid(&self.abilities));
        // Byte operands hold a weight in their top bits. The 4-bit instruction takes it as it is.
        let weight_shift = match product.kernel {
            Kernel::StreamS4 | Kernel::MmaS4 => 0,
            _ => 8u32.saturating_sub(layout.bits),
        };
        let one_wave = grid.blocks <= STREAM_BLOCKS as usize * self.abilities.multiprocessors;
        let params = ProductParams {
            layout,
            activations: areas.activations.as_ptr(),
            peaks: areas.peaks.as_ptr(),
            output: request.output.as_ptr(),
            partials: areas.partials.as_ptr(),
            arrivals: self.arrivals.address.as_ptr(),
            unit: 1.0 / (top_limb(request.precision).1 << weight_shift) as f32,
            read_once: product.reads_once().into(),
            stages: layout.stages(),
            segment_stages: layout.segment_stages(),
            segment_shift: product_plan::segment_warps(&layout).ilog2(),
            splits: grid.splits as u32,
            row_blocks: grid.row_blocks as u32,
            blocks: grid.blocks as u32,
            prefetch_bytes: if one_wave { PREFETCH_BYTES } else { 0 },
            job_count: product.jobs.len() as u32,
            jobs: padded(&product.jobs),
        };
        self.launch(grid.launch, &params)
    }

    pub fn combine(&mut self, request: &Combine) -> Result<()> {
        let terms: Vec<[u32; 2]> = request
            .terms
            .iter()
            .map(|term| [term.row.unwrap_or(NO_ROW), term.weight.to_bits()])
            .collect();
        let params = CombineParams {
            terms: self.main.table(bytemuck::cast_slice(&terms))?.as_ptr(),
            input: request.input.as_ptr(),
            output: request.output.as_ptr(),
            terms_per_row: request.terms_per_row as u32,
            width: request.width as u32,
        };
        let rows = terms.len() / request.terms_per_row;
        self.staging.before_writing(request.output);
        self.launch(
            Kernel::Combine.on(rows * request.width.div_ceil(FLAT_THREADS as usize)),
            &params,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_precision_puts_its_peak_in_the_top_limb() {
        let precisions = [Precision::ThreeLimbs, Precision::TwoLimbs, Precision::Int4];
        assert_eq!(precisions.map(top_limb), [(0, 127), (8, 127), (16, 7)]);
    }
}
