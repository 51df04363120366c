//! The operations: validation, then composition from backend primitives.

pub(crate) mod attention;
pub(crate) mod experts;
pub(crate) mod matmul;
pub(crate) mod moe;
mod rows;
