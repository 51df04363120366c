//! Causal absorbed (MLA) attention over f32 rows on the host or the device, alone or followed by its
//! output projection.

use super::attend::AbsorbedWeights;
use crate::address::Address;
use crate::backend::attention::{
    Absorbed, AttentionRequest, Batch, CacheLayout, CacheType, HeadLayout, Scoring, StridedHeads,
};
use crate::backend::scratch::INTERIM_BYTES;
use crate::backend::{Backend, MAX_REQUEST_ROWS};
use crate::device::MAX_KEYS;
use crate::error::{Result, check_up_to, ensure};
use crate::operand::{DeviceSpan, Input, Output};
use crate::ops::matmul::Gemm;
use crate::ops::pipeline::{Chunk, Chunking, Rows};
use crate::tensor::Tensor;

/// Queries that fill a large GPU without splitting the cache.
const EFFICIENT_QUERIES: usize = 64;

/// The dimensions of multi-head latent attention (MLA), with their letters in the C ABI.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MlaShape {
    /// `H`: heads.
    pub heads: usize,
    /// `Q`: a query's values that are absorbed through the key weights.
    pub nope_dim: usize,
    /// `R`: a query's rotated values, and the width of the rope cache. It may be 0.
    pub rope: usize,
    /// `V`: outputs per head.
    pub value: usize,
    /// `K`: the width of the latent cache.
    pub latent: usize,
    /// The factor on every score.
    pub scale: f32,
}

/// The keys and values that all heads share, already normalised and rotated.
#[derive(Clone, Copy)]
pub struct Cache<'a> {
    /// `tokens` rows of [`MlaShape::latent`] floats.
    pub latent: Input<'a>,
    /// `tokens` rows of [`MlaShape::rope`] floats.
    pub rope: Input<'a>,
    /// The ABI's `T`.
    pub tokens: usize,
}

impl Cache<'_> {
    fn check(&self, shape: &MlaShape) -> Result<()> {
        ensure!(self.tokens <= i32::MAX as usize, "T must be a 32-bit integer");
        self.latent.check_shape("latent", self.tokens, shape.latent)?;
        self.rope.check_shape("rope", self.tokens, shape.rope)
    }

    fn check_memory(&self, rows: &Rows, backend: &mut dyn Backend) -> Result<()> {
        rows.check_input("latent", &self.latent, backend)?;
        rows.check_input("rope", &self.rope, backend)
    }
}

/// One of the independent sequences of [`attention_ragged`].
#[derive(Clone, Copy)]
pub struct Sequence<'a> {
    /// Names the device copy of a host cache. Any value gives the right result, and the same one
    /// for the same sequence gives it fastest.
    pub key: usize,
    /// The whole history, all of which the query sees.
    pub cache: Cache<'a>,
}

/// Attends from the last `queries` positions of the cache, each seeing itself and all before it.
///
/// `q` is `[queries, heads, nope_dim + rope]` and `context` is `[queries, heads, value]`. For each
/// head, `kv_b` holds `nope_dim` rows of key weights followed by `value` rows of value weights.
pub fn attention(
    kv_b: &Tensor,
    shape: MlaShape,
    cache: Cache,
    q: Input,
    context: Output,
    queries: usize,
) -> Result<()> {
    Heads::new(kv_b, None, shape)?.run_causal(cache, q, context, queries)
}

/// [`attention`], with each query's context multiplied by `o_proj` before it leaves the device.
pub fn attention_project(
    [kv_b, o_proj]: [&Tensor; 2],
    shape: MlaShape,
    cache: Cache,
    q: Input,
    output: Output,
    queries: usize,
) -> Result<()> {
    Heads::new(kv_b, Some(o_proj), shape)?.run_causal(cache, q, output, queries)
}

/// [`attention_project`] for one query from each of up to 512 sequences.
pub fn attention_ragged(
    [kv_b, o_proj]: [&Tensor; 2],
    shape: MlaShape,
    sequences: &[Sequence],
    q: Input,
    output: Output,
) -> Result<()> {
    let heads = Heads::new(kv_b, Some(o_proj), shape)?;
    let count = sequences.len();
    check_up_to("S", count, MAX_KEYS)?;
    sequences.iter().try_for_each(|sequence| sequence.cache.check(&shape))?;
    let rows = Rows::new(q, output, count, heads.widths)?;

    let mut backend = kv_b.device().lock()?;
    sequences.iter().try_for_each(|sequence| sequence.cache.check_memory(&rows, &mut *backend))?;
    let result = heads.run(&mut *backend, rows, |backend, chunk, context| {
        for (index, &Sequence { key, cache }) in sequences[chunk.rows.clone()].iter().enumerate() {
            let input = chunk.input.plus_floats(index * heads.widths.0);
            let output = context.plus_floats(index * heads.context_width());
            let request = heads.request(cache, 1, cache.tokens, input, output);
            backend.attention(&AttentionRequest { key: Some(key), ..request })?;
        }
        Ok(())
    });
    drop(backend);
    kv_b.device().expire_copies();
    result
}

/// An attention layer's matrices and dimensions, known to fit together.
struct Heads<'a> {
    kv_b: &'a Tensor,
    absorbed: Absorbed,
    projection: Option<Gemm>,
    shape: MlaShape,
    /// The floats of one query, and of its result.
    widths: (usize, usize),
}

impl<'a> Heads<'a> {
    fn new(kv_b: &'a Tensor, o_proj: Option<&Tensor>, shape: MlaShape) -> Result<Self> {
        let absorbed = checked_weights(kv_b, &shape)?;
        let widths = (shape.heads * (shape.nope_dim + shape.rope), shape.heads * shape.value);
        let mut heads = Self { kv_b, absorbed, projection: None, shape, widths };
        if let Some(o_proj) = o_proj {
            let spec = o_proj.spec();
            ensure!(spec.cols() == widths.1, "o_proj is {spec}, but needs I=H*V={}", widths.1);
            ensure!(o_proj.device() == kv_b.device(), "o_proj is not on the device of kv_b");
            heads.projection = Some(Gemm::new(o_proj.weights())?);
            heads.widths.1 = spec.rows();
        }
        Ok(heads)
    }

    fn context_width(&self) -> usize {
        self.shape.heads * self.shape.value
    }

    /// For the last `queries` of the cache's first `tokens` rows.
    fn request<'c>(
        &self,
        Cache { latent, rope, .. }: Cache<'c>,
        queries: usize,
        tokens: usize,
        input: Address,
        output: Address,
    ) -> AttentionRequest<'c> {
        let shape = self.shape;
        let [keys, values] = [shape.rope, shape.latent].map(HeadLayout::rows);
        let (element, page_tokens) = (CacheType::F32, tokens);
        AttentionRequest {
            layout: CacheLayout { element, heads: 1, pages: 1, page_tokens, keys, values },
            cache: [rope, latent],
            key: None,
            batch: Batch::uniform(1, queries, tokens),
            scoring: Scoring::causal(shape.scale),
            heads: shape.heads,
            q: StridedHeads::dense(input, shape.heads, shape.nope_dim + shape.rope),
            sinks: None,
            absorbed: Some(self.absorbed),
            may_round: false,
            output,
        }
    }

    fn run_causal(&self, cache: Cache, q: Input, output: Output, queries: usize) -> Result<()> {
        let tokens = cache.tokens;
        ensure!(queries <= tokens, "T must be at least S, got T={tokens} and S={queries}");
        cache.check(&self.shape)?;
        let rows = Rows::new(q, output, queries, self.widths)?;
        let backend = &mut *self.kv_b.device().lock()?;
        cache.check_memory(&rows, backend)?;
        let cache = make_resident(cache, backend)?;
        self.run(backend, rows, |backend, chunk, context| {
            let visible = tokens - queries + chunk.rows.end;
            backend.attention(&self.request(cache, chunk.rows.len(), visible, chunk.input, context))
        })
    }

    /// Calls `attend` to queue each chunk's context at the given address, and projects that.
    fn run(
        &self,
        backend: &mut dyn Backend,
        rows: Rows,
        mut attend: impl FnMut(&mut dyn Backend, &Chunk, Address) -> Result<()>,
    ) -> Result<()> {
        let context_bytes = self.context_width() * size_of::<f32>();
        let mut chunking = Chunking { efficient_rows: EFFICIENT_QUERIES, ..Chunking::default() };
        if self.projection.is_some() {
            chunking.max_rows = MAX_REQUEST_ROWS.min(INTERIM_BYTES / context_bytes);
        }
        rows.run(backend, chunking, None, |backend, chunk| {
            let Some(projection) = &self.projection else {
                return attend(backend, chunk, chunk.output);
            };
            let context = backend.interim(chunk.rows.len() * context_bytes)?;
            attend(backend, chunk, context)?;
            projection.queue(backend, context, chunk.output, chunk.rows.len())
        })
    }
}

fn checked_weights(kv_b: &Tensor, shape: &MlaShape) -> Result<Absorbed> {
    let &MlaShape { heads, nope_dim, rope, value, latent, scale } = shape;
    for (name, size) in [("H", heads), ("Q", nope_dim), ("V", value), ("K", latent)] {
        ensure!((1..=i32::MAX as usize).contains(&size), "{name} must be positive, got {size}");
    }
    ensure!(rope <= i32::MAX as usize, "R must be a 32-bit integer");
    Scoring::causal(scale).check()?;
    AbsorbedWeights { kv_b, nope_dim, value }.checked(heads, latent)
}

/// Uploads a host cache once for all chunks, if it fits the workspace.
fn make_resident<'a>(cache: Cache<'a>, backend: &mut dyn Backend) -> Result<Cache<'a>> {
    let (Input::Host(latent), Input::Host(rope)) = (cache.latent, cache.rope) else {
        return Ok(cache);
    };
    if latent.len() + rope.len() > backend.scratch().workspace {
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
