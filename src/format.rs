//! Weight formats as callers pack them: sizes and decoding.

use std::fmt;

use crate::error::{Error, Result, checked_size, ensure};

/// How a matrix's weights are encoded. Each row starts on a fresh byte, and low bits come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Plain floats, without scales.
    F32,
    /// Signed bytes, times one scale per row.
    Q8,
    /// Nibbles minus 8, times one scale per row.
    Q4,
    /// Bit pairs minus 2, times one scale per row.
    Q2,
    /// Nibbles minus 8, times one scale for every `group` columns of a row.
    Q4Grouped {
        /// Columns that share a scale. A row's last group may be short.
        group: usize,
    },
}

impl Format {
    /// The format with the C ABI's number `code`. `group` is looked at only for code 4.
    pub fn from_code(code: i32, group: i32) -> Result<Self> {
        match code {
            0 => Ok(Self::F32),
            1 => Ok(Self::Q8),
            2 => Ok(Self::Q4),
            3 => Ok(Self::Q2),
            4 => {
                ensure!(group > 0, "format 4 needs a positive group size gs, got {group}");
                Ok(Self::Q4Grouped { group: group as usize })
            }
            _ => Err(Error::invalid(format!("unknown weight format {code}"))),
        }
    }

    /// Bits that one weight takes, scales aside.
    pub fn bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::Q8 => 8,
            Self::Q4 | Self::Q4Grouped { .. } => 4,
            Self::Q2 => 2,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Q4Grouped { group } => write!(f, "q4g{group}"),
            Self::F32 => f.write_str("f32"),
            _ => write!(f, "q{}", self.bits()),
        }
    }
}

/// A matrix's format and shape, checked so that none of its sizes overflows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spec {
    format: Format,
    cols: usize,
    rows: usize,
}

impl Spec {
    /// A matrix that maps `cols` inputs (the ABI's `I`) to `rows` outputs (`O`).
    pub fn new(format: Format, cols: usize, rows: usize) -> Result<Self> {
        let range = 1..=i32::MAX as usize;
        ensure!(
            range.contains(&cols) && range.contains(&rows),
            "I and O must be positive 32-bit integers, got I={cols} and O={rows}"
        );
        ensure!(format != Format::Q4Grouped { group: 0 }, "the group size must be positive");
        checked_size("the tensor", &[cols, rows, size_of::<f32>()])?;
        Ok(Self { format, cols, rows })
    }

    /// The encoding of the weights.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The length of an input row.
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// The length of an output row.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Bytes of one packed row.
    pub fn row_bytes(&self) -> usize {
        (self.cols * self.format.bits()).div_ceil(8)
    }

    /// Scales that belong to one row.
    pub fn scales_per_row(&self) -> usize {
        match self.format {
            Format::F32 => 0,
            Format::Q4Grouped { group } => self.cols.div_ceil(group),
            _ => 1,
        }
    }

    /// Bytes of all packed rows.
    pub fn weight_bytes(&self) -> usize {
        self.rows * self.row_bytes()
    }

    /// Bytes of all scales.
    pub fn scale_bytes(&self) -> usize {
        self.rows * self.scales_per_row() * size_of::<f32>()
    }

    /// The logical size that statistics report, whatever the device really holds.
    pub fn bytes(&self) -> usize {
        self.weight_bytes() + self.scale_bytes()
    }

    /// The exact values of one row, given the whole matrix as the caller packs it.
    pub(crate) fn decode_row(&self, weights: &[u8], scales: &[u8], row: usize) -> Vec<f64> {
        let packed = &weights[row * self.row_bytes()..][..self.row_bytes()];
        let scale = |group: usize| float_at(scales, row * self.scales_per_row() + group);
        let bits = self.format.bits();
        let offset_code = |col: usize| {
            let field = packed[col * bits / 8] >> (col * bits % 8) & ((1 << bits) - 1);
            f64::from(field) - f64::from(1 << (bits - 1))
        };
        (0..self.cols)
            .map(|col| match self.format {
                Format::F32 => float_at(packed, col),
                Format::Q8 => f64::from(packed[col] as i8) * scale(0),
                Format::Q4 | Format::Q2 => offset_code(col) * scale(0),
                Format::Q4Grouped { group } => offset_code(col) * scale(col / group),
            })
            .collect()
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} with I={} and O={}", self.format, self.cols, self.rows)
    }
}

/// Float number `index` of a buffer that need not be aligned.
pub(crate) fn float_at(bytes: &[u8], index: usize) -> f64 {
    f64::from(bytemuck::pod_read_unaligned::<f32>(&bytes[4 * index..][..4]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(format: Format, cols: usize, weights: &[u8], scales: &[f32]) -> (Vec<f64>, usize) {
        let spec = Spec::new(format, cols, 1).unwrap();
        (spec.decode_row(weights, bytemuck::cast_slice(scales), 0), spec.bytes())
    }

    #[test]
    fn each_format_decodes_low_bits_first() {
        let floats = bytemuck::cast_slice(&[0.5f32, -1.0, 2.0]);
        assert_eq!(decoded(Format::F32, 3, floats, &[]), (vec![0.5, -1.0, 2.0], 12));
        assert_eq!(decoded(Format::Q8, 3, &[1, 0x80, 0x7f], &[0.5]), (vec![0.5, -64.0, 63.5], 7));
        assert_eq!(decoded(Format::Q4, 3, &[0x70, 0x0f], &[0.5]), (vec![-4.0, -0.5, 3.5], 6));
        assert_eq!(
            decoded(Format::Q2, 5, &[0xe4, 0x03], &[0.5]),
            (vec![-1.0, -0.5, 0.0, 0.5, 0.5], 6)
        );
        assert_eq!(
            decoded(Format::Q4Grouped { group: 2 }, 5, &[0xa9, 0xcb, 0], &[1.0, 0.5, 0.25]),
            (vec![1.0, 2.0, 1.5, 2.0, -2.0], 15)
        );
    }

    #[test]
    fn the_group_size_matters_only_to_format_four() {
        assert_eq!(Format::from_code(2, -77), Ok(Format::Q4));
        assert!(Format::from_code(4, 0).is_err());
        assert!(Format::from_code(5, 64).is_err());
    }

    #[test]
    fn empty_and_overflowing_shapes_are_refused() {
        let max = i32::MAX as usize;
        for (cols, rows) in [(0, 1), (1, 0), (max + 1, 1), (max, max)] {
            assert!(Spec::new(Format::F32, cols, rows).is_err(), "{cols} x {rows}");
        }
    }
}
