//! Plain uploads and downloads.
//!
//! A kernel makes the small ones: between other kernels it starts at once, while handing over to a
//! copy engine and back costs more than the copy.

use super::engine::Engine;
use crate::backend::arrays::{Function, Map};
use crate::backend::{Address, Cargo};
use crate::error::Result;

const MAX_KERNEL_BYTES: usize = 256 << 10;

/// The floats to copy, if a kernel should do it.
fn kernel_floats(device: Address, bytes: usize) -> Option<usize> {
    let whole = (device.0 | bytes as u64).is_multiple_of(size_of::<f32>() as u64);
    (whole && (1..=MAX_KERNEL_BYTES).contains(&bytes)).then_some(bytes / size_of::<f32>())
}

impl Engine {
    /// Waits only if the ring is full of earlier uploads.
    pub fn upload(&mut self, target: Address, source: &[u8]) -> Result<()> {
        let Some(floats) = kernel_floats(target, source.len()) else {
            return self.main.send(target, source);
        };
        let pinned = self.main.table(source)?;
        self.map(&Map::flat(Function::Copy, target, pinned, floats))
    }

    pub fn download(&mut self, source: Address, target: &mut [u8]) -> Result<()> {
        let Some(floats) = kernel_floats(source, target.len()) else {
            return self.staging.download(source, target, &self.main.stream);
        };
        let cargo = Cargo { input: &[], input_reads: 0, output_bytes: target.len() };
        let (_, pinned) = self.staging.stage(0, &cargo, &self.main.stream)?;
        self.staging.before_writing(pinned);
        self.map(&Map::flat(Function::Copy, pinned, source, floats))?;
        self.staging.send_back(0, &self.main.stream)?;
        self.staging.collect(0, target, &self.main.stream)
    }
}
