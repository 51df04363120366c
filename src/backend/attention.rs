//! The attention request, and the layout of a KV cache.

use std::ops::Range;

use super::Weights;
use super::alarm::Alarm;
use crate::address::Address;
use crate::operand::Input;

/// The type of a cache's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision, which holds magnitudes up to 65,504.
    F16,
    /// The upper half of an `f32`.
    Bf16,
}

impl CacheType {
    /// The size of an element.
    pub fn bytes(self) -> usize {
        if self == Self::F32 { size_of::<f32>() } else { size_of::<u16>() }
    }
}

/// Where the heads of a cache's keys, or of its values, are. Everything counts elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HeadLayout {
    /// The size of a head.
    pub width: usize,
    /// From one page to the next.
    pub page_stride: usize,
    /// From one token of a page to the next.
    pub token_stride: usize,
    /// From one head of a token to the next.
    pub head_stride: usize,
}

impl HeadLayout {
    /// One page with one head for each token, and no gaps.
    pub fn rows(width: usize) -> Self {
        Self { width, token_stride: width, ..Self::default() }
    }
}

/// A cache as pages of tokens. A contiguous cache has one page for each sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheLayout {
    /// The type of keys and values alike.
    pub element: CacheType,
    /// Key and value heads.
    pub heads: usize,
    /// How many pages there are.
    pub pages: usize,
    /// The tokens in a page.
    pub page_tokens: usize,
    /// In absorbed attention, the rotary part.
    pub keys: HeadLayout,
    /// In absorbed attention, the latent rows.
    pub values: HeadLayout,
}

impl CacheLayout {
    /// The keys and then the values.
    pub(crate) fn arrays(&self) -> [HeadLayout; 2] {
        [self.keys, self.values]
    }

    /// The bytes from the start of `array` to one of its heads.
    pub(crate) fn offset(&self, array: HeadLayout, [page, token, head]: [usize; 3]) -> usize {
        (page * array.page_stride + token * array.token_stride + head * array.head_stride)
            * self.element.bytes()
    }
}

/// Which tokens a query sees, and how their scores are formed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scoring {
    /// The factor on every dot product.
    pub scale: f32,
    /// Whether a query sees no token after its own.
    pub causal: bool,
    /// A query sees only tokens that are less than this far from its own.
    pub window: Option<usize>,
    /// A score `s` becomes `cap · tanh(s / cap)`.
    pub soft_cap: Option<f32>,
}

impl Scoring {
    /// Causal, with no window and no cap.
    pub fn causal(scale: f32) -> Self {
        Self { scale, causal: true, window: None, soft_cap: None }
    }

    /// Whether queries belong to tokens, so that a sequence cannot have more of them than tokens.
    pub(crate) fn has_positions(&self) -> bool {
        self.causal || self.window.is_some()
    }

    /// What a query sees of `length` tokens, if `later` queries follow it.
    pub(crate) fn visible(&self, length: usize, later: usize) -> Range<usize> {
        let after_own = length.saturating_sub(later);
        let reach = self.window.unwrap_or(length);
        let end = if self.causal { after_own } else { length.min(after_own + reach - 1) };
        if self.has_positions() { after_own.saturating_sub(reach)..end } else { 0..length }
    }
}

/// Floats as heads of tokens, with the floats from one to the next.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StridedHeads {
    pub address: Address,
    pub token_stride: usize,
    pub head_stride: usize,
}

impl StridedHeads {
    pub fn dense(address: Address, heads: usize, width: usize) -> Self {
        Self { address, token_stride: heads * width, head_stride: width }
    }

    pub fn head(&self, token: usize, head: usize) -> Address {
        self.address.plus_floats(token * self.token_stride + head * self.head_stride)
    }

    /// Whether every head can be read as aligned vec4s, in parts of these widths.
    pub fn has_whole_vec4s(&self, widths: &[usize]) -> bool {
        let steps = [self.token_stride, self.head_stride];
        self.address.0.is_multiple_of(size_of::<[f32; 4]>() as u64)
            && steps.iter().chain(widths).all(|floats| floats.is_multiple_of(4))
    }
}

/// The weights of absorbed attention: for each head, `nope_dim` key rows and then `value` value rows.
#[derive(Clone, Copy)]
pub(crate) struct Absorbed {
    pub weights: Weights,
    pub nope_dim: usize,
    pub value: usize,
}

/// An array of `i32`s that only the device reads, and what a bad one raises.
#[derive(Clone, Copy)]
pub(crate) struct Indices {
    pub address: Address,
    pub alarm: Alarm,
}

/// How the queries are divided among sequences, and where the tokens of each are.
#[derive(Clone, Copy, Default)]
pub(crate) struct Batch {
    pub sequences: usize,
    /// Of all sequences together.
    pub queries: usize,
    /// The longest that a sequence may be, and its length if there are no `lengths`.
    pub tokens: usize,
    /// Without them, all sequences have equally many queries.
    pub query_starts: Option<Indices>,
    pub lengths: Option<Address>,
    /// Set if there are `lengths` or `query_starts`, since either can give a sequence too few tokens.
    pub bad_length: Option<Alarm>,
    /// With the entries from one sequence to the next. Without it, a sequence is the page of its number.
    pub page_table: Option<(Indices, usize)>,
}

impl Batch {
    /// Sequences of equal length, each in its own page.
    pub fn uniform(sequences: usize, queries: usize, tokens: usize) -> Self {
        Self { sequences, queries, tokens, ..Self::default() }
    }
}

/// Attention of any form.
#[derive(Clone, Copy)]
pub(crate) struct AttentionRequest<'a> {
    pub layout: CacheLayout,
    /// Keys and values. On the host they are the [`HeadLayout::rows`] of one causal sequence, which
    /// the backend streams through the workspace.
    pub cache: [Input<'a>; 2],
    /// Names a device copy of a host cache, which the device's state puts in its place.
    pub key: Option<usize>,
    pub batch: Batch,
    pub scoring: Scoring,
    /// Query heads.
    pub heads: usize,
    pub q: StridedHeads,
    /// One logit for each query head.
    pub sinks: Option<Address>,
    pub absorbed: Option<Absorbed>,
    /// Whether `COLI_CUDA_F16` is on.
    pub may_round: bool,
    /// Dense.
    pub output: Address,
}

impl AttentionRequest<'_> {
    /// Query heads to a key head.
    pub fn group(&self) -> usize {
        self.heads / self.layout.heads
    }

    /// The floats in a head of the output.
    pub fn output_width(&self) -> usize {
        self.absorbed.map_or(self.layout.values.width, |absorbed| absorbed.value)
    }
}
