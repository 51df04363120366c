//! GEMM and GEMV on resident weights: their layout, the choice of kernels, and the launches.

pub(crate) mod fused;
pub(crate) mod grid;
mod launch;
pub(crate) mod layout;
pub(crate) mod plan;
mod quantize;
pub(crate) mod repack;
pub(super) mod rings;
mod rounding;
mod routed;
mod routed_fused;
mod routed_plan;
mod wgmma_tile;
