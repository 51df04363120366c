//! Normalising rows on the device. All of it is queued.

use crate::backend::arrays::{ArrayOp, Norm};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::operand::{DeviceRows, DeviceSpan};

pub(super) fn check_eps(eps: f32) -> Result<()> {
    ensure!(eps.is_finite() && eps >= 0.0, "eps must be finite and not negative, got {eps}");
    Ok(())
}

/// `y[i] = x[i] · weight[i] / sqrt(mean(x²) + eps)` for each row. `y` may be `x`.
pub fn rmsnorm(
    device: &Device,
    y: DeviceRows,
    x: DeviceRows,
    weight: DeviceSpan,
    eps: f32,
) -> Result<()> {
    check_eps(eps)?;
    y.check_maps_from("x", &x)?;
    ensure!(x.width <= i32::MAX as usize, "D must be a 32-bit integer");
    weight.check_shape("w", 1, x.width)?;
    y.span.check_apart_from("w", &weight)?;
    let norm = Norm {
        target: y.strided(),
        source: x.strided(),
        rows: x.rows,
        width: x.width,
        divisor: x.width,
        eps,
        weight: Some(weight.address),
        gate: None,
    };
    device.lock_for(&[("y", y.span), ("x", x.span), ("w", weight)])?.apply(&ArrayOp::Norm(norm))
}
