//! `pipe_attend`: attention in any form, over a cache on the device. Queued.

use super::arrays::{Located, MAX_COUNT, PagedCache, TokenHeads};
use crate::backend::alarm::Cause;
use crate::backend::attention::{Absorbed, AttentionRequest, Batch, Indices, Scoring};
use crate::backend::cuda::params::MAX_HEAD_WIDTH;
use crate::device::Device;
use crate::error::{Result, check_up_to, checked_size, ensure};
use crate::operand::{DeviceSpan, Input};
use crate::settings;
use crate::tensor::Tensor;

/// The weights of absorbed attention (MLA).
#[derive(Clone, Copy)]
pub struct AbsorbedWeights<'a> {
    /// As wide as a latent row. For each head, `nope_dim` key rows and then `value` value rows.
    pub kv_b: &'a Tensor,
    /// The floats at the start of a query's head that go through the key rows.
    pub nope_dim: usize,
    /// The floats in a head of the output.
    pub value: usize,
}

/// The sequences of a call. Its arrays hold `i32`s on the device, and no launch depends on them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sequences<'a> {
    /// How many there are.
    pub count: usize,
    /// The queries of all together. Those of a sequence belong to its last tokens.
    pub queries: usize,
    /// The longest that a sequence may be, and the length of each if there are no `lengths`.
    pub tokens: usize,
    /// Each sequence's first query, from 0, and then the end of the last. Queries after that get
    /// zeros. `None` if all have equally many.
    pub query_starts: Option<DeviceSpan<'a>>,
    /// The tokens of each. A sequence of none gets zeros.
    pub lengths: Option<DeviceSpan<'a>>,
    /// The pages of each, in order. `None` if sequence `b` is page `b`.
    pub page_table: Option<DeviceSpan<'a>>,
    /// The entries from one sequence's pages to the next. `None` if they are just enough for `tokens`.
    pub table_stride: Option<usize>,
}

/// One call of [`attend`].
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    /// `[queries, heads]` heads, as wide as a key. If absorbed, `nope_dim` floats come before that.
    pub q: TokenHeads<'a>,
    /// Query heads. Consecutive ones share a head of the cache.
    pub heads: usize,
    /// The keys and values, those of the queries' own tokens included.
    pub cache: PagedCache<'a>,
    /// Whose queries and tokens they are.
    pub sequences: Sequences<'a>,
    /// The mask and the scores. A scale of 0 stands for 1/sqrt of the width of a head of `q`.
    pub scoring: Scoring,
    /// For each head, a logit that takes a share of the softmax and adds no value.
    pub sinks: Option<DeviceSpan<'a>>,
    /// For absorbed attention.
    pub absorbed: Option<AbsorbedWeights<'a>>,
}

/// For each query and head, the softmax of its scores on the tokens that it sees, times their values.
/// `output` starts with the dense `[queries, heads]` results.
///
/// A bad start, length or page fails the next call that waits for the device.
pub fn attend(device: &Device, output: DeviceSpan, call: &Attention) -> Result<()> {
    call.cache.locate()?.iter().try_for_each(Located::check_heads_apart)?;
    let mut call = *call;
    if call.scoring.scale == 0.0 {
        call.scoring.scale = (call.query_width().max(1) as f64).sqrt().recip() as f32;
    }
    call.queue(device, output, Cause::SequenceLength)
}

impl Scoring {
    pub(super) fn check(&self) -> Result<()> {
        let Self { scale, window, soft_cap, .. } = *self;
        ensure!(scale.is_finite(), "scale must be finite, got {scale}");
        window.map_or(Ok(()), |window| check_up_to("window", window, MAX_COUNT))?;
        if let Some(cap) = soft_cap {
            let usable = cap > 0.0 && (2.0 * cap).is_finite() && (scale / cap).is_finite();
            ensure!(usable, "soft_cap must be positive and finite, got {cap}");
        }
        Ok(())
    }
}

impl AbsorbedWeights<'_> {
    pub(super) fn checked(&self, heads: usize, latent: usize) -> Result<Absorbed> {
        let Self { kv_b, nope_dim, value } = *self;
        let rows = checked_size("kv_b", &[heads, nope_dim + value])?;
        let spec = kv_b.spec();
        ensure!(
            (spec.cols(), spec.rows()) == (latent, rows),
            "kv_b is {spec}, but this shape needs I=K={latent} and O=H*(Q+V)={rows}"
        );
        Ok(Absorbed { weights: kv_b.weights(), nope_dim, value })
    }
}

impl Attention<'_> {
    /// The floats in a head of `q`.
    fn query_width(&self) -> usize {
        let nope_dim = self.absorbed.map_or(0, |weights| weights.nope_dim);
        nope_dim.saturating_add(self.cache.layout.keys.width)
    }

    fn check_counts(&self) -> Result<()> {
        let Sequences { count, queries, tokens, query_starts, page_table, .. } = self.sequences;
        let (heads, layout) = (self.heads, &self.cache.layout);
        for (name, count) in
            [("sequences", count), ("queries", queries), ("tokens", tokens), ("heads", heads)]
        {
            check_up_to(name, count, MAX_COUNT)?;
        }
        ensure!(queries * heads <= MAX_COUNT, "queries*heads overflows a 32-bit integer");
        let kv_heads = layout.heads;
        ensure!(
            heads.is_multiple_of(kv_heads),
            "heads={heads} must be a multiple of cache.heads={kv_heads}"
        );
        if query_starts.is_none() {
            ensure!(
                queries.is_multiple_of(count),
                "without query starts, queries={queries} must be a multiple of sequences={count}"
            );
            ensure!(
                queries / count <= tokens || !self.scoring.has_positions(),
                "a sequence's {} queries must not exceed tokens={tokens}",
                queries / count
            );
        }
        ensure!(
            page_table.is_some() || (count <= layout.pages && tokens <= layout.page_tokens),
            "without a page table, {count} sequences of {tokens} tokens need as many pages of that \
             size, but the cache has {} of {}",
            layout.pages,
            layout.page_tokens
        );
        Ok(())
    }

    fn checked_weights(&self, device: &Device) -> Result<Option<Absorbed>> {
        let layout = &self.cache.layout;
        let Some(weights) = self.absorbed else {
            check_up_to("cache.keys.width", layout.keys.width, MAX_HEAD_WIDTH as usize)?;
            check_up_to("cache.values.width", layout.values.width, MAX_HEAD_WIDTH as usize)?;
            return Ok(None);
        };
        check_up_to("nope_width", weights.nope_dim, MAX_COUNT)?;
        check_up_to("value_width", weights.value, MAX_COUNT)?;
        ensure!(layout.heads == 1, "with kv_b, cache.heads must be 1, got {}", layout.heads);
        ensure!(weights.kv_b.device() == device, "kv_b is not on device {}", device.ordinal());
        weights.checked(self.heads, layout.values.width).map(Some)
    }

    pub(super) fn queue(&self, device: &Device, y: DeviceSpan, bad_length: Cause) -> Result<()> {
        let Self { heads, scoring, sequences, cache: PagedCache { layout, .. }, .. } = *self;
        let Sequences { count, queries, tokens, .. } = sequences;
        let [keys, values] = self.cache.locate()?;
        self.check_counts()?;
        scoring.check()?;
        let absorbed = self.checked_weights(device)?;
        let width = absorbed.map_or(layout.values.width, |absorbed| absorbed.value);
        let (q_array, q) = self.q.locate("q", [queries, heads, self.query_width()])?;
        let output = Located::rows("y", y, [queries * heads, width, width])?;

        let entries = tokens.div_ceil(layout.page_tokens);
        let stride = sequences.table_stride.unwrap_or(entries);
        ensure!(stride >= entries, "table_stride must be at least {entries}, got {stride}");
        let table = |span| Located::rows("page_table", span, [count, entries, stride]);
        let table = sequences.page_table.map(table).transpose()?;
        let starts = Located::list("query_starts", sequences.query_starts, count + 1)?;
        let lengths = Located::list("lengths", sequences.lengths, count)?;
        let sinks = Located::list("sinks", self.sinks, heads)?;

        let backend = &mut *device.lock()?;
        output.check_memory(backend)?;
        for input in [Some(q_array), Some(keys), Some(values), table, starts, lengths, sinks] {
            input.map_or(Ok(()), |input| {
                input.check_memory(backend).and_then(|()| output.check_clear_of(&input))
            })?;
        }
        let indices = |array: Option<Located>, cause| {
            array.map(|array| Indices { address: array.span.address, alarm: device.alarm(cause) })
        };
        backend.attention(&AttentionRequest {
            layout,
            cache: [keys, values].map(|array| Input::Device(array.span)),
            key: None,
            batch: Batch {
                query_starts: indices(starts, Cause::QueryStart),
                lengths: lengths.map(|lengths| lengths.span.address),
                bad_length: Some(device.alarm(bad_length)),
                page_table: indices(table, Cause::Page).map(|table| (table, stride)),
                ..Batch::uniform(count, queries, tokens)
            },
            scoring,
            heads,
            q,
            sinks: sinks.map(|sinks| sinks.span.address),
            absorbed,
            may_round: settings::may_round_to_f16()?,
            output: y.address,
        })
    }
}
