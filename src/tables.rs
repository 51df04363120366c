//! The tables that give E8 and FP8 weights their values, and the rotation that E8 weights expect.

use std::ops::Range;

use crate::error::{Result, ensure};
use crate::format::Encoding;

/// Entries in either table.
pub(crate) const TABLE_ENTRIES: usize = 256;
/// The longest piece that is rotated as a whole.
pub(crate) const MAX_ROTATION: usize = 1 << 15;

/// A table that the caller supplies. It applies to all of a device's tensors, old and new.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Table<'a> {
    /// The magnitudes of four neighbouring E8 weights, for each index.
    E8Grid(&'a [[u8; 4]; TABLE_ENTRIES]),
    /// The value of each FP8 byte.
    Fp8Values(&'a [f32; TABLE_ENTRIES]),
}

/// The tables that a device has been given.
#[derive(Clone, Default)]
pub(crate) struct Tables {
    pub grid: Option<[[u8; 4]; TABLE_ENTRIES]>,
    pub fp8: Option<[f32; TABLE_ENTRIES]>,
}

impl Tables {
    pub fn with(&self, table: Table) -> Self {
        match table {
            Table::E8Grid(grid) => Self { grid: Some(*grid), ..*self },
            Table::Fp8Values(values) => Self { fp8: Some(*values), ..*self },
        }
    }

    pub fn check_set_for(&self, encoding: Encoding) -> Result<()> {
        ensure!(
            encoding != Encoding::E8 || self.grid.is_some(),
            "format 6 needs its grid: call e8_set_grid first"
        );
        ensure!(
            encoding != Encoding::Fp8 || self.fp8.is_some(),
            "format 8 needs its table: call fp8_set_lut first"
        );
        Ok(())
    }
}

/// The value of a byte in the usual FP8 format, E4M3 without infinities.
pub fn e4m3_value(byte: u8) -> f32 {
    let (exponent, mantissa) = (i32::from(byte >> 3 & 15), f32::from(byte & 7));
    let magnitude = match exponent {
        _ if byte & 0x7f == 0x7f => f32::NAN,
        0 => mantissa / 512.0,
        _ => (8.0 + mantissa) * (1 << exponent) as f32 / 1024.0,
    };
    if byte & 0x80 == 0 { magnitude } else { -magnitude }
}

/// The pieces of a row that are rotated apart: each is the lowest set bit of what remains.
pub(crate) fn rotation_pieces(width: usize) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let remaining = Some(width - start).filter(|&remaining| remaining > 0)?;
        let length = (1 << remaining.trailing_zeros()).min(MAX_ROTATION);
        start += length;
        Some(start - length..start)
    })
}

/// Whether each element of a piece is negated before the transform: bytes of xorshift64*.
pub(crate) fn rotation_signs(length: usize) -> impl Iterator<Item = bool> {
    const SEED: u64 = 417;
    const MULTIPLIER: u64 = 2_685_821_657_736_338_717;
    let mut state = SEED + length as u64;
    let bytes = std::iter::repeat_with(move || {
        state ^= state >> 12;
        state ^= state << 25;
        state ^= state >> 27;
        state.wrapping_mul(MULTIPLIER) >> 56
    });
    bytes.flat_map(|byte| (0..8).map(move |bit| byte >> bit & 1 == 1)).take(length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_are_cut_at_their_lowest_bits() {
        let lengths = |width| rotation_pieces(width).map(|piece| piece.len()).collect::<Vec<_>>();
        assert_eq!(lengths(6144), [2048, 4096]);
        assert_eq!(lengths(65_539), [1, 2, 32_768, 32_768]);
    }

    #[test]
    fn e4m3_covers_subnormals_the_largest_value_and_nan() {
        assert_eq!([0x01, 0x38, 0xc0, 0x7e].map(e4m3_value), [1.0 / 512.0, 1.0, -2.0, 448.0]);
        assert!(e4m3_value(0x7f).is_nan() && e4m3_value(0xff).is_nan());
    }
}
