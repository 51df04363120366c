//! The constants and parameter blocks that the host shares with the kernels.
//!
//! `build.rs` turns this folder into the kernels' `params.h`, so the two sides cannot drift. The
//! pointers are device addresses, which the host never follows.

mod activation;
mod alarm;
mod attention;
mod divisor;
mod gemm;
mod linear;
mod moe;
mod ops;
mod weights;

pub use self::activation::*;
pub use self::alarm::*;
pub use self::attention::*;
pub use self::divisor::*;
pub use self::gemm::*;
pub use self::linear::*;
pub use self::moe::*;
pub use self::ops::*;
pub use self::weights::*;

pub const WARP_THREADS: u32 = 32;
/// A cache line.
pub const LINE_BYTES: u32 = 128;
/// Threads per block of the simple one-thread-per-value kernels.
pub const FLAT_THREADS: u32 = 256;
/// Instructions that each warp of a roofline kernel issues per round.
pub const ROOFLINE_STEPS: u32 = 8;

#[repr(C)]
pub struct RooflineParams {
    pub memory: *mut u8,
    /// 16-byte words to read, or rounds of instructions to issue.
    pub count: u64,
}
