//! Rotary position embedding, in place on the device. Queued.

use crate::backend::arrays::{ArrayOp, Positions, Rope};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::operand::{DeviceRows, DeviceSpan};

/// The most values in a row.
pub(crate) const MAX_ROPE_WIDTH: usize = 256;

/// The positions of consecutive tokens.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum TokenPositions<'a> {
    /// The first token's. Each later one is one further.
    From(i32),
    /// One `i32` for each token, on the device.
    Listed(DeviceSpan<'a>),
}

/// Turns pair `j` of a row of `R` values by `position · theta^(-2j/R)`, where `heads` rows make a
/// token. The pairs are read as neighbours and written as the row's two halves.
pub fn rope(
    device: &Device,
    values: DeviceRows,
    heads: usize,
    positions: TokenPositions,
    theta: f32,
) -> Result<()> {
    let DeviceRows { rows, width, .. } = values;
    ensure!(
        width <= MAX_ROPE_WIDTH && width.is_multiple_of(2),
        "R must be even, from 2 to {MAX_ROPE_WIDTH}, got {width}"
    );
    ensure!((1..=i32::MAX as usize).contains(&heads), "heads must be positive, got {heads}");
    ensure!(theta.is_finite() && theta > 0.0, "theta must be finite and positive, got {theta}");
    // In f32 and on the host, since a last bit here is a visible angle at a late position.
    let mut frequencies = [0.0; MAX_ROPE_WIDTH / 2];
    let frequencies = &mut frequencies[..width / 2];
    for (pair, frequency) in frequencies.iter_mut().enumerate() {
        *frequency = theta.powf(-2.0 * pair as f32 / width as f32);
    }
    let mut backend = device.lock_for(&[("v", values.span)])?;
    let positions = match positions {
        TokenPositions::From(first) => Positions::From(first),
        TokenPositions::Listed(list) => {
            list.check_shape("pos", 1, rows.div_ceil(heads))?;
            list.check_words("pos", &mut *backend)?;
            values.span.check_apart_from("pos", &list)?;
            Positions::Listed(list.address)
        }
    };
    let rope = Rope { values: values.strided(), rows, heads, positions, frequencies };
    backend.apply(&ArrayOp::Rope(rope))
}
