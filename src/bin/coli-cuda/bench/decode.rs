//! Packed weights in f64, and the rotation that E8 weights expect.

use coli_cuda::{Encoding, Format};

use super::exact::row;
use crate::codebooks::{
    E4M3, E8_BLOCK_BYTES, E8_BLOCK_COLS, E8_SCALE_OFFSET, E8_WORDS_OFFSET, GRID,
};
use crate::data::Matrix;

const MXFP4_MAGNITUDES: [f64; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
const MXFP4_GROUP: usize = 32;
const FP8_BLOCK: usize = 128;

/// Codes that lie `PER_BYTE` to a byte with the low bits first.
fn unpack<const PER_BYTE: usize>(bytes: &[u8], value: impl Fn(usize) -> f64) -> Vec<f64> {
    let bits = 8 / PER_BYTE;
    let table: [[f64; PER_BYTE]; 256] = std::array::from_fn(|byte| {
        std::array::from_fn(|index| value(byte >> (bits * index) & ((1 << bits) - 1)))
    });
    bytes.iter().map(|&byte| table[usize::from(byte)]).collect::<Vec<_>>().into_flattened()
}

fn mxfp4_value(code: usize) -> f64 {
    if code < 8 { MXFP4_MAGNITUDES[code] } else { -MXFP4_MAGNITUDES[code - 8] }
}

/// The block's scale must be a positive, normal half.
fn e8_block(block: &[u8]) -> [f64; E8_BLOCK_COLS] {
    let half: u16 = bytemuck::pod_read_unaligned(&block[E8_SCALE_OFFSET..]);
    let scale = f64::from(1024 + half % 1024) * 2f64.powi(i32::from(half / 1024) - 25);
    std::array::from_fn(|col| {
        let word: u32 = bytemuck::pod_read_unaligned(&block[E8_WORDS_OFFSET + col / 32 * 4..][..4]);
        // Each eight columns have seven sign bits, and an even number of minus signs.
        let signs = word >> (col % 32 / 8 * 7) & 127;
        let negative = if col % 8 == 7 { signs.count_ones() } else { signs >> (col % 8) } & 1 == 1;
        let magnitude = f64::from(GRID[usize::from(block[col / 4])][col % 4]);
        scale * (f64::from(word >> 28) + 0.5) / 4.0 * if negative { -magnitude } else { magnitude }
    })
}

pub fn weight_row(Matrix { spec, weights, scales }: Matrix, index: usize) -> Vec<f64> {
    let (cols, per_row) = (spec.cols(), spec.scales_per_row());
    let bytes = &weights[index * spec.row_bytes()..][..spec.row_bytes()];
    let float_scales = |index| row(bytemuck::cast_slice(scales), index, per_row);
    let nibbles = || unpack::<2>(bytes, |code| code as f64 - 8.0);
    let (mut values, group, scales) = match spec.encoding() {
        Encoding::Plain(Format::F32) => return row(bytemuck::cast_slice(bytes), 0, cols),
        Encoding::Plain(Format::Q8) => {
            (unpack::<1>(bytes, |code| (code as i8).into()), cols, float_scales(index))
        }
        Encoding::Plain(Format::Q4) => (nibbles(), cols, float_scales(index)),
        Encoding::Plain(Format::Q2) => {
            (unpack::<4>(bytes, |code| code as f64 - 2.0), cols, float_scales(index))
        }
        Encoding::Plain(Format::Q4Grouped { group }) => (nibbles(), group, float_scales(index)),
        Encoding::E8 => (bytes.chunks(E8_BLOCK_BYTES).flat_map(e8_block).collect(), cols, vec![]),
        Encoding::Mxfp4 => {
            let exponents = scales[index * per_row..][..per_row].iter();
            let powers = exponents.map(|&exponent| 2f64.powi(i32::from(exponent) - 127));
            (unpack::<2>(bytes, mxfp4_value), MXFP4_GROUP, powers.collect())
        }
        Encoding::Fp8 => (
            unpack::<1>(bytes, |code| E4M3[code].into()),
            FP8_BLOCK,
            float_scales(index / FP8_BLOCK),
        ),
        other => unreachable!("no case has the encoding {other}"),
    };
    values.truncate(cols);
    for (group, scale) in values.chunks_mut(group).zip(scales) {
        group.iter_mut().for_each(|value| *value *= scale);
    }
    values
}

/// Seeded signs and then a Hadamard transform, for a power of two of values up to 32,768.
pub fn rotate(values: &mut [f64]) {
    let length = values.len();
    assert!(length.is_power_of_two() && length <= 1 << 15);
    let mut state = 417 + length as u64;
    for eight in values.chunks_mut(8) {
        state ^= state >> 12;
        state ^= state << 25;
        state ^= state >> 27;
        let signs = state.wrapping_mul(2_685_821_657_736_338_717) >> 56;
        for (bit, value) in eight.iter_mut().enumerate() {
            *value *= if signs >> bit & 1 == 1 { -1.0 } else { 1.0 } / (length as f64).sqrt();
        }
    }
    for gap in (0..length.ilog2()).map(|level| 1 << level) {
        for low in (0..length).filter(|index| index & gap == 0) {
            let (a, b) = (values[low], values[low + gap]);
            (values[low], values[low + gap]) = (a + b, a - b);
        }
    }
}
