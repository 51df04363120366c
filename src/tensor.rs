//! Resident weight matrices.

use crate::backend::Weights;
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::format::Spec;

/// Device memory for a matrix that holds no weights yet, and is not counted yet.
pub(crate) struct Reservation {
    device: Device,
    weights: Weights,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.device.lock_to_free().free_weights(self.weights);
    }
}

impl Reservation {
    /// A step of its own, so that a size that cannot fit is refused before host data is touched.
    pub fn new(device: &Device, spec: Spec) -> Result<Self> {
        let weights = device.lock()?.reserve_weights(spec)?;
        Ok(Self { device: device.clone(), weights })
    }

    /// The slices must have the lengths that the spec gives.
    pub fn fill(self, weights: &[u8], scales: &[u8]) -> Result<Tensor> {
        let spec = self.weights.spec;
        self.device.lock()?.write_weights(self.weights, weights, scales)?;
        let mut stats = self.device.stats_mut();
        stats.count += 1;
        stats.bytes += spec.bytes();
        drop(stats);
        Ok(Tensor(self))
    }
}

/// A weight matrix on a device, freed on drop.
pub struct Tensor(Reservation);

impl Tensor {
    /// The format and shape.
    pub fn spec(&self) -> Spec {
        self.0.weights.spec
    }

    /// The device that holds the weights.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn weights(&self) -> Weights {
        self.0.weights
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        let mut stats = self.device().stats_mut();
        stats.count -= 1;
        stats.bytes -= self.spec().bytes();
    }
}

impl Device {
    /// Copies a matrix, packed as its [`Format`](crate::Format) says, to the device.
    pub fn upload(&self, spec: Spec, weights: &[u8], scales: &[f32]) -> Result<Tensor> {
        let scales: &[u8] = bytemuck::cast_slice(scales);
        for (name, given, needed) in [
            ("weights", weights.len(), spec.weight_bytes()),
            ("scales", scales.len(), spec.scale_bytes()),
        ] {
            ensure!(given == needed, "{name} has {given} bytes, but {spec} takes {needed}");
        }
        Reservation::new(self, spec)?.fill(weights, scales)
    }
}
