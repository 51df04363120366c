//! Softmax, top-k and confidence on device pointers.

use std::ffi::c_int;

use super::args::{positive, words};
use super::guard::compute;
use super::state;
use crate::error::ensure;

/// The softmax of `S` rows of `D`. `y_dev` may be `x_dev`. Queued.
///
/// Minus infinity gets a share of 0. A row of nothing else, or with NaN or infinity, becomes NaN.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_pipe_softmax_rows(
    device: c_int,
    y_dev: *mut f32,
    x_dev: *const f32,
    S: c_int,
    D: c_int,
) -> c_int {
    // SAFETY: the caller passes arrays of the documented sizes.
    compute("pipe_softmax_rows", || unsafe {
        let dims = [positive("S", S)?, positive("D", D)?];
        let (y, x) = (words("y_dev", y_dev, dims)?, words("x_dev", x_dev, dims)?);
        crate::softmax_rows(&state::device(device)?, y, x, dims[1])
    })
}

/// The `k` (up to 2048, and to `D`) largest of each row of `x_dev[S,D]`, best first, as
/// `values_dev[S,k]` and their columns `indices_dev[S,k]`. Queued.
///
/// A tie goes to the lower column, and -0 ties with 0. NaN ranks below minus infinity, so it is
/// picked only when a row has fewer than `k` numbers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_pipe_topk_rows(
    device: c_int,
    values_dev: *mut f32,
    indices_dev: *mut c_int,
    x_dev: *const f32,
    S: c_int,
    D: c_int,
    k: c_int,
) -> c_int {
    // SAFETY: the caller passes arrays of the documented sizes.
    compute("pipe_topk_rows", || unsafe {
        let (rows, width, picks) = (positive("S", S)?, positive("D", D)?, positive("k", k)?);
        let values = words("values_dev", values_dev, [rows, picks])?;
        let indices = words("indices_dev", indices_dev, [rows, picks])?;
        let x = words("x_dev", x_dev, [rows, width])?;
        crate::top_k_rows(&state::device(device)?, values, indices, x, width, picks)
    })
}

/// The lower median, `stats_dev[0]`, and the population standard deviation, `stats_dev[1]`, of
/// `max(softmax(row)) - 1/K` over the rows of `logits_dev[B,K]`. Queued.
///
/// The median is one row's value, never an estimate. `B` may be 0, which gives zeros and ignores
/// `logits_dev`. Both results are NaN if any row's softmax is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_pipe_confidence_stats(
    device: c_int,
    stats_dev: *mut f32,
    logits_dev: *const f32,
    B: c_int,
    K: c_int,
) -> c_int {
    // SAFETY: the caller passes arrays of the documented sizes.
    compute("pipe_confidence_stats", || unsafe {
        ensure!(B >= 0, "B must not be negative, got {B}");
        let (width, stats) = (positive("K", K)?, words("stats_dev", stats_dev, [1, 2])?);
        let logits = match B {
            0 => stats.slice(0..0)?,
            _ => words("logits_dev", logits_dev, [B as usize, width])?,
        };
        crate::confidence_stats(&state::device(device)?, stats, logits, width)
    })
}
