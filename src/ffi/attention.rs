//! The forms of absorbed attention. They differ only in where their arrays live.

use std::ffi::c_int;

use super::ColiCudaTensor;
use super::args::{Place, positive};
use super::guard::compute;
use super::state;
use crate::backend::AttentionShape;
use crate::error::Result;
use crate::ops::attention::Cache;

struct Call {
    kv_b: *mut ColiCudaTensor,
    ctx: *mut f32,
    /// q, latent and rope.
    inputs: [*const f32; 3],
    /// S, H, Q, R, V, K and T.
    dims: [c_int; 7],
    scale: f32,
}

impl Call {
    /// `rows_place` is where q and ctx live, and `cache_place` where latent and rope do.
    ///
    /// # Safety
    /// Every pointer must be NULL or valid at its place for the size that the dimensions imply.
    unsafe fn run(&self, rows_place: Place, cache_place: Place) -> Result<()> {
        let kv_b = state::tensor("kv_b", self.kv_b)?;
        let [S, H, Q, R, V, K, T] = self.dims;
        let (queries, tokens) = (positive("S", S)?, positive("T", T)?);
        let shape = AttentionShape {
            heads: positive("H", H)?,
            plain: positive("Q", Q)?,
            rope: positive("R", R)?,
            value: positive("V", V)?,
            latent: positive("K", K)?,
            scale: self.scale,
        };
        let [q, latent, rope] = self.inputs;
        let q = rows_place.array("q", q, [queries * shape.heads, shape.plain + shape.rope])?;
        let ctx = rows_place.array("ctx", self.ctx, [queries * shape.heads, shape.value])?;
        let latent = cache_place.array("latent", latent, [tokens, shape.latent])?;
        let rope = cache_place.array("rope", rope, [tokens, shape.rope])?;
        // SAFETY: the caller vouches for all four arrays.
        unsafe {
            ctx.fill(&[q, latent, rope], |ctx| {
                let cache = Cache { latent: latent.input()?, rope: rope.input()?, tokens };
                crate::attention(&kv_b, shape, cache, q.input()?, ctx, queries)
            })
        }
    }
}

/// Causal absorbed attention for the last `S` of `T` positions: query `s` sees rows 0 to `T-S+s`.
///
/// `kv_b` has `K` columns and, for each of `H` heads, `Q` key rows `Wk` and then `V` value rows `Wv`.
/// `q` is `[S,H,Q+R]`, `latent` `[T,K]`, `rope` `[T,R]` and `ctx` `[S,H,V]`. `T` has no limit.
///
/// `score[t] = scale * ((Wk^T q[0..Q)) . latent[t] + q[Q..Q+R) . rope[t])`, and
/// `ctx = Wv sum_t softmax(score)[t] latent[t]`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_attention_absorb_batch(
    kv_b: *mut ColiCudaTensor,
    ctx: *mut f32,
    q: *const f32,
    latent: *const f32,
    rope: *const f32,
    S: c_int,
    H: c_int,
    Q: c_int,
    R: c_int,
    V: c_int,
    K: c_int,
    T: c_int,
    scale: f32,
) -> c_int {
    let inputs = [q, latent, rope];
    let call = Call { kv_b, ctx, inputs, dims: [S, H, Q, R, V, K, T], scale };
    // SAFETY: the caller passes arrays of the documented sizes.
    compute("attention_absorb_batch", || unsafe { call.run(Place::Host, Place::Host) })
}

/// `coli_cuda_attention_absorb_batch` for one query, which sees all `T` rows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_attention_absorb(
    kv_b: *mut ColiCudaTensor,
    ctx: *mut f32,
    q: *const f32,
    latent: *const f32,
    rope: *const f32,
    H: c_int,
    Q: c_int,
    R: c_int,
    V: c_int,
    K: c_int,
    T: c_int,
    scale: f32,
) -> c_int {
    let inputs = [q, latent, rope];
    let call = Call { kv_b, ctx, inputs, dims: [1, H, Q, R, V, K, T], scale };
    // SAFETY: the caller passes arrays of the documented sizes.
    compute("attention_absorb", || unsafe { call.run(Place::Host, Place::Host) })
}

/// `coli_cuda_attention_absorb` with the cache on the device of `kv_b`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_attention_absorb_kvdev(
    kv_b: *mut ColiCudaTensor,
    ctx: *mut f32,
    q: *const f32,
    latent_dev: *const f32,
    rope_dev: *const f32,
    H: c_int,
    Q: c_int,
    R: c_int,
    V: c_int,
    K: c_int,
    T: c_int,
    scale: f32,
) -> c_int {
    let inputs = [q, latent_dev, rope_dev];
    let call = Call { kv_b, ctx, inputs, dims: [1, H, Q, R, V, K, T], scale };
    // SAFETY: the caller passes arrays of the documented sizes.
    compute("attention_absorb_kvdev", || unsafe { call.run(Place::Host, Place::Device) })
}

/// `coli_cuda_attention_absorb_batch` with every array on the device of `kv_b`. Queued.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_attention_absorb_batch_dev(
    kv_b: *mut ColiCudaTensor,
    ctx_dev: *mut f32,
    q_dev: *const f32,
    latent_dev: *const f32,
    rope_dev: *const f32,
    S: c_int,
    H: c_int,
    Q: c_int,
    R: c_int,
    V: c_int,
    K: c_int,
    T: c_int,
    scale: f32,
) -> c_int {
    let inputs = [q_dev, latent_dev, rope_dev];
    let call = Call { kv_b, ctx: ctx_dev, inputs, dims: [S, H, Q, R, V, K, T], scale };
    // SAFETY: the caller passes arrays of the documented sizes.
    compute("attention_absorb_batch_dev", || unsafe { call.run(Place::Device, Place::Device) })
}
