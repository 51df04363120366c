//! Weight formats as callers pack them: their names and sizes.

use std::fmt;

use crate::error::{Error, Result, checked_size, ensure};

/// Columns in an E8 block, and its bytes.
pub(crate) const E8_BLOCK_COLS: usize = 256;
pub(crate) const E8_BLOCK_BYTES: usize = 98;
/// Columns that share an MXFP4 exponent.
pub(crate) const MXFP4_GROUP: usize = 32;
/// Rows, and columns, that share an FP8 scale.
pub(crate) const FP8_BLOCK: usize = 128;

/// Weights that are plain numbers. Each row starts on a fresh byte, and low bits come first.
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

/// How a matrix's weights are stored. `docs/formats.md` gives the bytes of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Encoding {
    /// Floats or integers.
    Plain(Format),
    /// Indices into [`Table::E8Grid`](crate::Table), in blocks of 256 that hold their own scales.
    E8,
    /// Four-bit floats, times a power of two for every 32 columns. A scale is one byte.
    Mxfp4,
    /// Indices into [`Table::Fp8Values`](crate::Table), times a scale for every 128 x 128 weights.
    Fp8,
}

impl Encoding {
    /// The encoding with the C ABI's number `code`. `group` is looked at only for code 4.
    pub fn from_code(code: i32, group: i32) -> Result<Self> {
        match code {
            6 => Ok(Self::E8),
            7 => Ok(Self::Mxfp4),
            8 => Ok(Self::Fp8),
            _ => Format::from_code(code, group).map(Self::Plain),
        }
    }
}

impl From<Format> for Encoding {
    fn from(format: Format) -> Self {
        Self::Plain(format)
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(format) => format.fmt(f),
            Self::E8 => f.write_str("e8"),
            Self::Mxfp4 => f.write_str("mxfp4"),
            Self::Fp8 => f.write_str("fp8"),
        }
    }
}

/// A matrix's encoding and shape, checked so that none of its sizes overflows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spec {
    encoding: Encoding,
    cols: usize,
    rows: usize,
}

impl Spec {
    /// A matrix that maps `cols` inputs (the ABI's `I`) to `rows` outputs (`O`).
    pub fn new(format: Format, cols: usize, rows: usize) -> Result<Self> {
        Self::encoded(format.into(), cols, rows)
    }

    /// [`Spec::new`] for any encoding.
    pub fn encoded(encoding: Encoding, cols: usize, rows: usize) -> Result<Self> {
        let range = 1..=i32::MAX as usize;
        ensure!(
            range.contains(&cols) && range.contains(&rows),
            "I and O must be positive 32-bit integers, got I={cols} and O={rows}"
        );
        ensure!(
            encoding != Format::Q4Grouped { group: 0 }.into(),
            "the group size must be positive"
        );
        checked_size("the tensor", &[cols, rows, size_of::<f32>()])?;
        Ok(Self { encoding, cols, rows })
    }

    /// How the weights are stored.
    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// The format of plain weights. The other encodings stand for floats, and give `F32`.
    pub fn format(&self) -> Format {
        if let Encoding::Plain(format) = self.encoding { format } else { Format::F32 }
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
        match self.encoding {
            Encoding::Plain(format) => (self.cols * format.bits()).div_ceil(8),
            Encoding::E8 => self.cols.div_ceil(E8_BLOCK_COLS) * E8_BLOCK_BYTES,
            Encoding::Mxfp4 => self.cols.div_ceil(2),
            Encoding::Fp8 => self.cols,
        }
    }

    /// Scales, outside the packed row, that apply to it.
    pub fn scales_per_row(&self) -> usize {
        match self.encoding {
            Encoding::Plain(Format::F32) | Encoding::E8 => 0,
            Encoding::Plain(Format::Q4Grouped { group }) => self.cols.div_ceil(group),
            Encoding::Plain(_) => 1,
            Encoding::Mxfp4 => self.cols.div_ceil(MXFP4_GROUP),
            Encoding::Fp8 => self.cols.div_ceil(FP8_BLOCK),
        }
    }

    /// Bytes of all packed rows.
    pub fn weight_bytes(&self) -> usize {
        self.rows * self.row_bytes()
    }

    /// Bytes of all scales.
    pub fn scale_bytes(&self) -> usize {
        self.scales_per_row()
            * match self.encoding {
                Encoding::Mxfp4 => self.rows,
                Encoding::Fp8 => self.rows.div_ceil(FP8_BLOCK) * size_of::<f32>(),
                _ => self.rows * size_of::<f32>(),
            }
    }

    /// The logical size that statistics report, whatever the device really holds.
    pub fn bytes(&self) -> usize {
        self.weight_bytes() + self.scale_bytes()
    }

    /// Checks that the slices are a whole matrix.
    pub(crate) fn check_data(&self, weights: &[u8], scales: &[u8]) -> Result<()> {
        for (name, given, needed) in [
            ("weights", weights.len(), self.weight_bytes()),
            ("scales", scales.len(), self.scale_bytes()),
        ] {
            ensure!(given == needed, "{name} has {given} bytes, but {self} takes {needed}");
        }
        Ok(())
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} with I={} and O={}", self.encoding, self.cols, self.rows)
    }
}

/// Float number `index` of a buffer that need not be aligned.
pub(crate) fn float_at(bytes: &[u8], index: usize) -> f64 {
    f64::from(bytemuck::pod_read_unaligned::<f32>(&bytes[4 * index..][..4]))
}

#[cfg(test)]
mod tests {
    use super::*;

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
