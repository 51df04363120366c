//! Normalising rows on the device. All of it is queued.

use crate::backend::Address;
use crate::backend::arrays::{ArrayOp, Gate, Norm, Strided};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::operand::{DeviceRows, DeviceSpan};

pub(super) fn check_eps(eps: f32) -> Result<()> {
    ensure!(eps.is_finite() && eps >= 0.0, "eps must be finite and not negative, got {eps}");
    Ok(())
}

impl Norm {
    /// An L2 norm of dense heads, from `source` to `target`.
    pub(super) fn l2([target, source]: [Address; 2], rows: usize, width: usize, eps: f32) -> Self {
        let [target, source] = [target, source].map(|address| Strided { address, stride: width });
        Self { target, source, rows, width, divisor: 1, eps, weight: None, gate: None }
    }

    /// The gated RMS norm of the same heads.
    pub(super) fn gated(self, gate: (Gate, Address), weight: Address) -> Self {
        Self { divisor: self.width, weight: Some(weight), gate: Some(gate), ..self }
    }
}

fn norm_of_heads(y: DeviceSpan, x: DeviceSpan, width: usize, eps: f32) -> Result<Norm> {
    check_eps(eps)?;
    y.check_replaces("x", &x)?;
    Ok(Norm::l2([y.address, x.address], x.rows_of("x", width)?, width, eps))
}

/// `y[i] = x[i] / sqrt(sum(x²) + eps)` for each head of `width` floats. `y` may be `x`.
pub fn l2norm_heads(
    device: &Device,
    y: DeviceSpan,
    x: DeviceSpan,
    width: usize,
    eps: f32,
) -> Result<()> {
    let norm = norm_of_heads(y, x, width, eps)?;
    device.lock_for(&[("y", y), ("x", x)])?.apply(&ArrayOp::Norm(norm))
}

/// `y[i] = x[i] · weight[i] · function(gate[i]) / sqrt(mean(x²) + eps)` for each head, which is as
/// wide as `weight`. `y` may be `x` or `gate`.
pub fn rmsnorm_gated(
    device: &Device,
    y: DeviceSpan,
    x: DeviceSpan,
    (function, gate): (Gate, DeviceSpan),
    weight: DeviceSpan,
    eps: f32,
) -> Result<()> {
    let norm = norm_of_heads(y, x, weight.floats("w")?, eps)?;
    y.check_replaces("gate", &gate)?;
    y.check_apart_from("w", &weight)?;
    let norm = norm.gated((function, gate.address), weight.address);
    let arrays = [("y", y), ("x", x), ("gate", gate), ("w", weight)];
    device.lock_for(&arrays)?.apply(&ArrayOp::Norm(norm))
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
