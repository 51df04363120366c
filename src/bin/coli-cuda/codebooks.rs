//! The tables that this program gives a library for E8 and FP8 weights.

use std::sync::LazyLock;

use coli_cuda::{Device, Table, e4m3_value};
use fastrand::Rng;

/// Columns in an E8 block, its bytes, and where its words of signs and its scale lie.
pub const E8_BLOCK_COLS: usize = 256;
pub const E8_BLOCK_BYTES: usize = 98;
pub const E8_WORDS_OFFSET: usize = 64;
pub const E8_SCALE_OFFSET: usize = 96;

/// No byte exceeds 127, as in a real grid, so that tensor cores can take it.
pub static GRID: LazyLock<[[u8; 4]; 256]> = LazyLock::new(|| {
    let mut rng = Rng::with_seed(6);
    std::array::from_fn(|_| std::array::from_fn(|_| rng.u8(..=127)))
});

pub static E4M3: LazyLock<[f32; 256]> =
    LazyLock::new(|| std::array::from_fn(|byte| e4m3_value(byte as u8)));

pub fn send(device: &Device) -> coli_cuda::Result<()> {
    device.set_table(Table::E8Grid(&GRID))?;
    device.set_table(Table::Fp8Values(&E4M3))
}
