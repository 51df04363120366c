//! Arithmetic value by value, in place on the device. All of it is queued.

use crate::backend::arrays::{ArrayOp, Function, Map, Scatter, Strided};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::operand::{DeviceRows, DeviceSpan};

/// `x[i] += addend[i]`.
pub fn add(device: &Device, x: DeviceSpan, addend: DeviceSpan) -> Result<()> {
    map_flat(device, Function::Add, ("x", x), ("the addend", addend))
}

/// `gate[i] = silu(gate[i]) · up[i]`.
pub fn silu_mul(device: &Device, gate: DeviceSpan, up: DeviceSpan) -> Result<()> {
    map_flat(device, Function::SiluMul, ("gate", gate), ("up", up))
}

/// `x[i] *= factor`.
pub fn scale(device: &Device, x: DeviceSpan, factor: f32) -> Result<()> {
    map_flat(device, Function::Scale(factor), ("x", x), ("x", x))
}

/// `x[i] = 1 / (1 + exp(-x[i]))`.
pub fn sigmoid(device: &Device, x: DeviceSpan) -> Result<()> {
    map_flat(device, Function::Sigmoid, ("x", x), ("x", x))
}

fn map_flat(
    device: &Device,
    function: Function,
    target: (&str, DeviceSpan),
    source: (&str, DeviceSpan),
) -> Result<()> {
    let count = target.1.floats(target.0)?;
    target.1.check_replaces(source.0, &source.1)?;
    let map = Map::flat(function, target.1.address, source.1.address, count);
    device.lock_for(&[target, source])?.apply(&ArrayOp::Map(map))
}

/// `x[indices[k]] += partial[k]` for each row of `partial`, where `indices` holds distinct `i32`s.
///
/// The host never sees the indices, so one that names no row of `x` is skipped.
pub fn rows_add(
    device: &Device,
    x: DeviceSpan,
    partial: DeviceRows,
    indices: DeviceSpan,
) -> Result<()> {
    let DeviceRows { rows, width, .. } = partial;
    indices.check_shape("the row numbers", 1, rows)?;
    let limit = x.bytes / (width * size_of::<f32>());
    ensure!(limit > 0, "x is shorter than one row of {width} floats");
    let map = Map {
        function: Function::Add,
        target: Strided { address: x.address, stride: width },
        source: partial.strided(),
        rows,
        width,
        scatter: Some(Scatter { indices: indices.address, limit }),
    };
    let arrays = [("x", x), ("partial", partial.span), ("the row numbers", indices)];
    device.lock_for(&arrays)?.apply(&ArrayOp::Map(map))
}
