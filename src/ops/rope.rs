//! Rotary position embedding, in place on the device. Queued.

use std::cell::Cell;

use crate::backend::Backend;
use crate::backend::arrays::{ArrayOp, Pairing, Positions, Rope, RopeHeads};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::operand::{DeviceRows, DeviceSpan};

/// The most values in a row.
pub(crate) const MAX_ROPE_WIDTH: usize = 256;

type Frequencies = [f32; MAX_ROPE_WIDTH / 2];

thread_local! {
    /// The latest width and theta, with their frequencies. A model's layers ask for the same ones.
    static LATEST: Cell<Option<((usize, f32), Frequencies)>> = const { Cell::new(None) };
}

/// The positions of consecutive tokens.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum TokenPositions<'a> {
    /// The first token's. Each later one is one further.
    From(i32),
    /// One `i32` for each token, on the device.
    Listed(DeviceSpan<'a>),
    /// As `From`, for sequences of equal length that follow each other.
    Periodic {
        /// The position of each sequence's first token.
        first: i32,
        /// The tokens in a sequence.
        period: usize,
    },
}

impl TokenPositions<'_> {
    /// For `tokens` tokens, whose heads are `values`.
    fn checked(
        self,
        tokens: usize,
        values: &DeviceSpan,
        backend: &mut dyn Backend,
    ) -> Result<Positions> {
        match self {
            Self::From(first) => Ok(Positions::From { first, period: None }),
            Self::Periodic { first, period } => {
                check_count("period", period)?;
                Ok(Positions::From { first, period: Some(period) })
            }
            Self::Listed(list) => {
                list.check_shape("pos", 1, tokens)?;
                values.check_reads("pos", &list, backend)?;
                Ok(Positions::Listed(list.address))
            }
        }
    }
}

/// How a head turns: pair `j` by `position · theta^(-2j/width)`.
#[derive(Clone, Copy, Debug)]
pub struct Rotation {
    /// `R`: the values at the start of a head that turn. Even, and up to 256.
    pub width: usize,
    /// Which of them make a pair.
    pub pairing: Pairing,
    /// The base of the frequencies.
    pub theta: f32,
}

fn check_count(name: &str, count: usize) -> Result<()> {
    ensure!((1..=i32::MAX as usize).contains(&count), "{name} must be positive, got {count}");
    Ok(())
}

/// In f32 and on the host, since a last bit here is a visible angle at a late position.
fn frequencies(width: usize, theta: f32) -> Result<Frequencies> {
    ensure!(
        (2..=MAX_ROPE_WIDTH).contains(&width) && width.is_multiple_of(2),
        "R must be even, from 2 to {MAX_ROPE_WIDTH}, got {width}"
    );
    ensure!(theta.is_finite() && theta > 0.0, "theta must be finite and positive, got {theta}");
    if let Some((_, known)) = LATEST.get().filter(|&(key, _)| key == (width, theta)) {
        return Ok(known);
    }
    let mut frequencies = [0.0; MAX_ROPE_WIDTH / 2];
    for (pair, frequency) in frequencies[..width / 2].iter_mut().enumerate() {
        *frequency = theta.powf(-2.0 * pair as f32 / width as f32);
    }
    LATEST.set(Some(((width, theta), frequencies)));
    Ok(frequencies)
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
    let frequencies = &frequencies(width, theta)?[..width / 2];
    check_count("heads", heads)?;
    let mut backend = device.lock_for(&[("v", values.span)])?;
    let positions = positions.checked(rows.div_ceil(heads), &values.span, &mut *backend)?;
    let rope = Rope { values: values.strided(), rows, heads, positions, frequencies };
    backend.apply(&ArrayOp::Rope(rope))
}

/// Turns each head of `x[tokens, heads, width]`, and leaves every value in its place.
pub fn rope_heads(
    device: &Device,
    x: DeviceSpan,
    heads: usize,
    width: usize,
    positions: TokenPositions,
    rotation: Rotation,
) -> Result<()> {
    let Rotation { width: turned, pairing, theta } = rotation;
    let frequencies = &frequencies(turned, theta)?[..turned / 2];
    ensure!(turned <= width, "R must not exceed D, got R={turned} and D={width}");
    check_count("heads", heads)?;
    let rows = x.rows_of("x", width)?;
    ensure!(rows.is_multiple_of(heads), "x has {rows} heads, which are not tokens of {heads}");
    let (values, tokens) = (x.address, rows / heads);
    let mut backend = device.lock_for(&[("x", x)])?;
    let positions = positions.checked(tokens, &x, &mut *backend)?;
    let rope = RopeHeads { values, tokens, heads, width, pairing, positions, frequencies };
    backend.apply(&ArrayOp::RopeHeads(rope))
}
