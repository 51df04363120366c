//! Sends weights as the caller packs them, and repacks them on the GPU.

use super::engine::Engine;
use super::kernels::Kernel;
use super::params::{FLAT_THREADS, Layout, RepackParams, TILE_ROWS};
use crate::backend::{Cargo, LANE_BYTES, LANES, Weights};
use crate::error::Result;

/// Repacking reads single bytes, which is slow over the bus: only tiny tensors should do it.
const REPACK_READS: usize = 64;

impl Engine {
    pub fn write_weights(&mut self, target: Weights, weights: &[u8], scales: &[u8]) -> Result<()> {
        let layout = Layout::of(target.spec);
        let kernel = if layout.is_float() { Kernel::RepackFloats } else { Kernel::RepackCodes };
        let mut lanes = (0..LANES).cycle();
        let queued =
            self.repack(kernel, target, weights, Layout::weight_bytes, &mut lanes).and_then(|()| {
                self.repack(Kernel::RepackScales, target, scales, Layout::scale_bytes, &mut lanes)
            });
        // Product kernels read weights without waiting for the kernel before them.
        queued.and(self.main.stream.sync())
    }

    /// Sends `source` in chunks of whole row tiles. `resident_bytes` sizes a number of rows.
    fn repack(
        &mut self,
        kernel: Kernel,
        target: Weights,
        source: &[u8],
        resident_bytes: fn(&Layout, usize) -> usize,
        lanes: &mut impl Iterator<Item = usize>,
    ) -> Result<()> {
        let layout = Layout::of(target.spec);
        let row_bytes = (source.len() / target.spec.rows()).max(1);
        let tile_rows = TILE_ROWS as usize;
        let chunk_rows = (LANE_BYTES / row_bytes / tile_rows).max(1) * tile_rows;
        for ((index, input), lane) in source.chunks(chunk_rows * row_bytes).enumerate().zip(lanes) {
            let cargo = Cargo { input, input_reads: REPACK_READS, output_bytes: 0 };
            let (staged, _) = self.staging.stage(lane, &cargo, &self.main.stream)?;
            let words = resident_bytes(&layout, input.len() / row_bytes) / size_of::<u32>();
            let params = RepackParams {
                layout,
                source: staged.as_ptr(),
                weights: target.address.as_ptr(),
                first_row: (index * chunk_rows) as u32,
                words: words as u64,
            };
            self.launch(kernel.on(words.div_ceil(FLAT_THREADS as usize)), &params)?;
            self.staging.send_back(lane, &self.main.stream)?;
        }
        Ok(())
    }
}
