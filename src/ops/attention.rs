//! Causal absorbed (MLA) attention.

use super::rows::{Chunking, Rows};
use crate::backend::{Attention, AttentionShape, Backend, WORKSPACE_BYTES};
use crate::error::{Result, checked_size, ensure};
use crate::operand::{DeviceSpan, Input, Output};
use crate::tensor::Tensor;

/// Queries that fill a large GPU without splitting the cache.
const EFFICIENT_QUERIES: usize = 64;

/// The keys and values that all heads share, already normalised and rotated.
#[derive(Clone, Copy)]
pub struct Cache<'a> {
    /// `tokens` rows of [`AttentionShape::latent`] floats.
    pub latent: Input<'a>,
    /// `tokens` rows of [`AttentionShape::rope`] floats.
    pub rope: Input<'a>,
    /// The ABI's `T`.
    pub tokens: usize,
}

/// Attends from the last `queries` positions of the cache, each seeing itself and all before it.
///
/// `q` is `[queries, heads, plain + rope]` and `context` is `[queries, heads, value]`. For each
/// head, `kv_b` holds `plain` rows of key weights followed by `value` rows of value weights.
pub fn attention(
    kv_b: &Tensor,
    shape: AttentionShape,
    cache: Cache,
    q: Input,
    context: Output,
    queries: usize,
) -> Result<()> {
    check_shape(kv_b, &shape)?;
    ensure!(
        queries <= cache.tokens,
        "T must be at least S, got T={} and S={queries}",
        cache.tokens
    );
    ensure!(cache.tokens <= i32::MAX as usize, "T must be a 32-bit integer");
    cache.latent.check_shape("latent", cache.tokens, shape.latent)?;
    cache.rope.check_shape("rope", cache.tokens, shape.rope)?;
    let widths = (shape.heads * (shape.plain + shape.rope), shape.heads * shape.value);
    let rows = Rows::new(q, context, queries, widths)?;

    let mut backend = kv_b.device().lock()?;
    rows.check_input("latent", &cache.latent, &mut *backend)?;
    rows.check_input("rope", &cache.rope, &mut *backend)?;
    let cache = make_resident(cache, &mut *backend)?;
    let chunking = Chunking { efficient_rows: EFFICIENT_QUERIES, ..Chunking::default() };
    rows.run(&mut *backend, chunking, None, |backend, chunk| {
        backend.attention(&Attention {
            weights: kv_b.weights(),
            shape,
            queries: chunk.rows.len(),
            first_visible: cache.tokens - queries + chunk.rows.start + 1,
            input: chunk.input,
            output: chunk.output,
            latent: cache.latent,
            rope: cache.rope,
        })
    })
}

fn check_shape(kv_b: &Tensor, shape: &AttentionShape) -> Result<()> {
    let &AttentionShape { heads, plain, rope, value, latent, scale } = shape;
    for (name, size) in [("H", heads), ("Q", plain), ("R", rope), ("V", value), ("K", latent)] {
        ensure!((1..=i32::MAX as usize).contains(&size), "{name} must be positive, got {size}");
    }
    ensure!(scale.is_finite(), "scale must be finite, got {scale}");
    let rows = checked_size("kv_b", &[heads, plain + value])?;
    let spec = kv_b.spec();
    ensure!(
        (spec.cols(), spec.rows()) == (latent, rows),
        "kv_b is {spec}, but this shape needs I=K={latent} and O=H*(Q+V)={rows}"
    );
    Ok(())
}

/// Uploads a host cache once for all chunks, if it fits the workspace.
fn make_resident<'a>(cache: Cache<'a>, backend: &mut dyn Backend) -> Result<Cache<'a>> {
    let (Input::Host(latent), Input::Host(rope)) = (cache.latent, cache.rope) else {
        return Ok(cache);
    };
    if latent.len() + rope.len() > WORKSPACE_BYTES {
        return Ok(cache);
    }
    let start = backend.workspace(latent.len() + rope.len())?;
    let mut place = |offset: usize, bytes: &[u8]| -> Result<Input<'a>> {
        backend.upload(start + offset, bytes)?;
        // SAFETY: the workspace is ours while the device is locked, and is reused in stream order.
        Ok(Input::Device(unsafe { DeviceSpan::from_raw((start + offset).0, bytes.len()) }))
    };
    Ok(Cache { latent: place(0, latent)?, rope: place(latent.len(), rope)?, tokens: cache.tokens })
}
