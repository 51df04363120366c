//! Chooses kernels and grids for attention. Pure functions of shape and device.
//!
//! Only the family of kernels and the [`SplitRule`] reach a result's bits, and both follow from the model's
//! shape and the tier, unless the request may be rounded. Everything else may follow the batch.

use std::ops::Range;

use super::block::Block;
use crate::backend::attention::{AttentionRequest, Batch, CacheType};
use crate::backend::cuda::kernels::{self, Capabilities, Launch};
use crate::backend::cuda::params::*;
use crate::settings::MOST_EXACT_ROWS;

const STEP_TOKENS: usize = SPLIT_STEP_TOKENS as usize;
/// The steps in a split. Fewer would make a prompt spend its time on merging.
const USUAL_SPLIT_STEPS: usize = 4;
/// The same for a prompt whose bits need not be those of decode. Its split is one chain of MMAs,
/// whose truncation adds up.
const ROUNDED_SPLIT_STEPS: usize = 512;
/// A short context still gets this many splits, since decode waits for the longest one.
const SHORT_SPLITS: usize = 16;
/// The splits of all key heads of one query, if it sees enough tokens. They fill a large GPU.
const WANTED_SPLITS: usize = 512;
/// The bounds on one head's share of those. More would make the merge slow, and its f32 sums drift.
const HEAD_SPLITS: Range<usize> = 64..128;
/// Each launch sends a host cache anew, so a batch keeps only this many pieces at a time, to fit more
/// queries into one.
const STREAMED_PIECES: usize = 16;
/// Several rounds of blocks on each SM keep the last, partial round short.
const ROUNDS: usize = 4;
/// What a block asks L2 for ahead of its kernel. More only delays the kernel before it.
const MAX_PREFETCH_TOKENS: usize = STEP_TOKENS;
/// Floats of statistics for a piece, rounded up to keep what follows aligned.
const STATS_FLOATS: usize = 4;

pub(super) fn padded(width: usize) -> usize {
    width.next_multiple_of(4)
}

/// What planning needs of a request.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub element: CacheType,
    kv_heads: usize,
    pub group: usize,
    pub key_width: usize,
    pub value_width: usize,
    pub absorbed: bool,
    pub may_round: bool,
    sequences: usize,
    queries: usize,
    /// Whether only the device knows how the queries are divided.
    ragged: bool,
    /// The most tokens that a query sees, and whether they may start after the first.
    visible: usize,
    windowed: bool,
    /// Whether the cache comes from the host, a part at a time.
    streamed: bool,
}

impl Shape {
    pub fn of(request: &AttentionRequest, streamed: bool) -> Self {
        let AttentionRequest { layout, scoring, .. } = request;
        let Batch { sequences, queries, tokens, query_starts, .. } = request.batch;
        let sides = if scoring.causal { 1 } else { 2 };
        Self {
            element: layout.element,
            kv_heads: layout.heads,
            group: request.group(),
            key_width: layout.keys.width,
            value_width: layout.values.width,
            absorbed: request.absorbed.is_some(),
            may_round: request.may_round && queries > MOST_EXACT_ROWS,
            sequences,
            queries,
            ragged: query_starts.is_some(),
            visible: scoring.window.map_or(tokens, |window| tokens.min(sides * window)),
            windowed: scoring.window.is_some_and(|window| window < tokens),
            streamed,
        }
    }

    /// The queries of a sequence. In a ragged batch, those of the longest if the others have one.
    fn sequence_queries(&self) -> usize {
        match self.ragged {
            true => self.queries.saturating_sub(self.sequences) + 1,
            false => self.queries / self.sequences,
        }
    }
}

/// How a query's tokens are cut into splits. `Splits` in `split_kv.cuh` applies it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct SplitRule {
    pub usual_steps: usize,
    /// Splits are shorter than usual to make this many, and longer to stay within `max_splits`.
    pub short_splits: usize,
    pub max_splits: usize,
}

impl SplitRule {
    fn new(shape: &Shape, block: &Block) -> Self {
        // An absorbed query has one key head, but its many rows take several blocks.
        let share = if shape.absorbed { 0 } else { WANTED_SPLITS / shape.kv_heads };
        let max_splits = share.clamp(HEAD_SPLITS.start, HEAD_SPLITS.end);
        let usual = Self { usual_steps: USUAL_SPLIT_STEPS, short_splits: SHORT_SPLITS, max_splits };
        match (block.on_tensor_cores, shape.element, shape.absorbed) {
            // A split is the work of a single warp, which merges in its registers.
            (false, _, false) => Self { usual_steps: 1, max_splits: HEAD_SPLITS.end, ..usual },
            // Tiles are slow to start, so short splits gain a step little and cost a prompt much.
            (true, CacheType::F32, false) => Self { short_splits: 1, ..usual },
            // A pipelined tile has only half a step's tokens.
            (true, CacheType::F32, true) if block.stages > 0 => {
                Self { usual_steps: USUAL_SPLIT_STEPS / 2, ..usual }
            }
            _ => usual,
        }
    }

    /// For a query that sees this many tokens from the first on.
    pub fn split_tokens(&self, visible: usize) -> usize {
        let steps = visible.div_ceil(STEP_TOKENS);
        let least = self.usual_steps.min(steps.div_ceil(self.short_splits));
        least.max(steps.div_ceil(self.max_splits)) * STEP_TOKENS
    }

    fn most_splits(&self, shape: &Shape) -> usize {
        let steps = shape.visible.div_ceil(STEP_TOKENS);
        let usual = steps.div_ceil(self.usual_steps).clamp(self.short_splits, self.max_splits);
        // A window may begin within a split, which makes one more.
        usual.min(steps) + usize::from(shape.windowed)
    }
}

/// Offsets into scratch, in floats.
pub(super) struct Offsets {
    pub absorbed: usize,
    pub attended: usize,
    pub piece_sums: usize,
    pub piece_stats: usize,
    pub carried_stats: usize,
    pub end: usize,
}

/// The blocks of one launch.
pub(super) struct Grid {
    pub launch: Launch<AttentionParams>,
    pub row_blocks: usize,
    pub sequence_blocks: usize,
    pub runs: usize,
    pub prefetch_tokens: usize,
}

/// How one request is run, as many queries at a time as fit scratch.
#[derive(Debug)]
pub(super) struct Plan {
    shape: Shape,
    pub rule: SplitRule,
    pub block: Block,
    /// 0 if a block merges its splits as it goes.
    pub pieces_per_row: usize,
    launch_queries: usize,
    /// The blocks that the GPU runs at once.
    slots: usize,
    l2_prefetch_bytes: usize,
}

impl Plan {
    pub fn new(shape: Shape, capabilities: &Capabilities) -> Self {
        let mut plan = Self::with_block_rows(shape, usize::MAX, capabilities);
        let most_blocks =
            |plan: &Self| plan.unsplit_blocks(shape.queries) * plan.pieces_per_row.max(1);
        // A short context has too few splits for wide blocks to reach every SM.
        while plan.block.rows > TILE_ROWS as usize
            && 2 * most_blocks(&plan) <= capabilities.multiprocessors
        {
            plan = Self::with_block_rows(shape, plan.block.rows / 2, capabilities);
        }
        if 2 * most_blocks(&plan) <= plan.slots {
            plan.block.add_producers();
        }
        plan
    }

    fn with_block_rows(shape: Shape, most_rows: usize, capabilities: &Capabilities) -> Self {
        let rows = most_rows.min(shape.sequence_queries() * shape.group);
        let block = Block::new(&shape, rows, false, capabilities);
        let rule = SplitRule::new(&shape, &block);
        let mut plan = Self {
            shape,
            rule,
            block,
            pieces_per_row: 0,
            launch_queries: 1,
            slots: block.resident * capabilities.multiprocessors,
            l2_prefetch_bytes: capabilities.l2_prefetch_bytes,
        };
        // Pieces cost traffic in proportion to a block's rows, so wide blocks give them up sooner.
        let enough =
            if block.rows > TILE_ROWS as usize { plan.slots * 3 / 4 } else { plan.slots * 2 };
        let splits = rule.most_splits(&shape);
        if shape.streamed || (splits > 1 && plan.unsplit_blocks(shape.queries) < enough) {
            let many = shape.streamed && shape.queries > STREAMED_PIECES;
            plan.pieces_per_row = if many { splits.min(STREAMED_PIECES) } else { splits };
        } else if block.rounds && shape.visible > ROUNDED_SPLIT_STEPS * STEP_TOKENS {
            plan.rule = SplitRule { usual_steps: ROUNDED_SPLIT_STEPS, short_splits: 1, ..rule };
            plan.pieces_per_row = plan.rule.most_splits(&shape);
            // The context may be far shorter than the cache, and then only rows fill the GPU.
            if plan.unsplit_blocks(plan.fitting_queries(capabilities)) < enough {
                let exact = Shape { may_round: false, ..shape };
                return Self::with_block_rows(exact, most_rows, capabilities);
            }
        } else {
            plan.block = Block::new(&shape, rows, true, capabilities);
        }
        let fitting = plan.fitting_queries(capabilities);
        let evenly = |count: usize, most: usize| count.div_ceil(count.div_ceil(most));
        plan.launch_queries = match shape.sequence_queries() {
            _ if shape.ragged => evenly(shape.queries, fitting),
            each if each <= fitting => evenly(shape.sequences, fitting / each) * each,
            each => evenly(each, fitting),
        };
        plan
    }

    /// The queries that scratch holds, while the plan is still that of one.
    fn fitting_queries(&self, capabilities: &Capabilities) -> usize {
        let floats = capabilities.scratch.kernels / size_of::<f32>();
        floats.checked_div(self.offsets().end).unwrap_or(self.shape.queries).max(1)
    }

    /// The queries of each launch.
    pub fn launches(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (queries, step) = (self.shape.queries, self.launch_queries);
        let each = if self.shape.ragged { step } else { self.shape.sequence_queries() };
        let parts = |all: Range<usize>, step| {
            all.clone().step_by(step).map(move |start| start..all.end.min(start + step))
        };
        parts(0..queries, step.max(each)).flat_map(move |sequences| parts(sequences, step))
    }

    pub fn offsets(&self) -> Offsets {
        let Shape { kv_heads, group, key_width, value_width, absorbed, .. } = self.shape;
        let rows = self.launch_queries * kv_heads * group;
        let absorbed_rows = if absorbed { rows } else { 0 };
        let carried_rows = if self.shape.streamed { rows } else { 0 };
        let mut end = 0;
        let mut take = |floats: usize| {
            end += floats;
            end - floats
        };
        Offsets {
            absorbed: take(absorbed_rows * (padded(key_width) + padded(value_width))),
            attended: take(absorbed_rows * padded(value_width)),
            piece_sums: take(
                rows * self.pieces_per_row * value_width.next_multiple_of(PIECE_COLS as usize),
            ),
            piece_stats: take(rows * self.pieces_per_row * STATS_FLOATS),
            carried_stats: take(
                carried_rows * value_width.div_ceil(PIECE_COLS as usize) * STATS_FLOATS,
            ),
            end,
        }
    }

    /// The row blocks of a launch, and those of each sequence unless the batch is ragged.
    fn row_blocks(&self, queries: usize) -> (usize, usize) {
        let (Shape { sequences, ragged, .. }, rows) = (self.shape, self.block.query_rows);
        if ragged {
            return (queries * rows / self.block.rows + sequences + 1, 0);
        }
        let each = self.shape.sequence_queries().min(queries);
        let sequence_blocks = (each * rows).div_ceil(self.block.rows);
        (queries / each * sequence_blocks, sequence_blocks)
    }

    fn unsplit_blocks(&self, queries: usize) -> usize {
        self.row_blocks(queries).0 * self.shape.kv_heads * self.block.value_blocks
    }

    pub fn attend(&self, queries: usize) -> Grid {
        let Shape { key_width, value_width, element, kv_heads, sequences, .. } = self.shape;
        let (row_blocks, sequence_blocks) = self.row_blocks(queries);
        let unsplit = self.unsplit_blocks(queries);
        let runs = match self.slots / unsplit {
            one_round @ ROUNDS.. => one_round,
            _ => (ROUNDS * self.slots).div_ceil(unsplit),
        };
        let runs = runs.min(self.pieces_per_row).max(1);
        // Blocks with the same tokens ask for the same lines.
        let token_bytes = (key_width + value_width) * element.bytes();
        let share = self.l2_prefetch_bytes / (sequences * kv_heads * runs * token_bytes);
        let prefetch_tokens = if runs > 1 { share.min(MAX_PREFETCH_TOKENS) } else { 0 };
        let launch = Launch {
            threads: self.block.warps as u32 * WARP_THREADS,
            shared_bytes: self.block.shared_bytes as u32,
            ..self.block.kernel.on(unsplit * runs)
        };
        Grid { launch, row_blocks, sequence_blocks, runs, prefetch_tokens }
    }

    pub fn merge(&self, queries: usize) -> Option<Launch<AttentionParams>> {
        let Shape { kv_heads, group, value_width, .. } = self.shape;
        let blocks = queries * kv_heads * group * value_width.div_ceil(PIECE_COLS as usize);
        (self.pieces_per_row > 0).then(|| kernels::ATTENTION_MERGE.on(blocks))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::backend::scratch::ScratchSizes;
    use crate::settings::Tier;

    const LLAMA: Shape = Shape {
        element: CacheType::F16,
        kv_heads: 8,
        group: 4,
        key_width: 128,
        value_width: 128,
        absorbed: false,
        may_round: false,
        sequences: 1,
        queries: 1,
        ragged: false,
        visible: 32768,
        windowed: false,
        streamed: false,
    };
    const GLM: Shape =
        Shape { kv_heads: 1, group: 64, key_width: 64, value_width: 512, absorbed: true, ..LLAMA };

    fn plan(shape: Shape, tier: Tier) -> Plan {
        Plan::new(shape, &Capabilities::of_tier(tier))
    }

    #[test]
    fn decode_splits_the_cache_and_a_prompt_does_not() {
        assert_eq!(plan(LLAMA, Tier::Wgmma).attend(1).launch.blocks, 512);
        assert_eq!(plan(GLM, Tier::Wgmma).attend(1).launch.blocks, 128);
        for shape in [LLAMA, GLM] {
            assert!(plan(Shape { queries: 512, ..shape }, Tier::Wgmma).merge(512).is_none());
        }
    }

    #[test]
    fn a_rounded_prompt_is_split_in_a_long_cache_and_exact_in_a_huge_one() {
        for shape in [LLAMA, GLM] {
            let plans = [16_384, 16_385, 131_072, 1 << 20].map(|visible| {
                let prompt = Shape { queries: 512, may_round: true, visible, ..shape };
                let plan = plan(prompt, Tier::Wgmma);
                (plan.block.rounds, plan.pieces_per_row)
            });
            assert_eq!(plans, [(true, 0), (true, 2), (true, 8), (false, 0)]);
        }
    }

    #[test]
    fn tensor_cores_take_what_fits_them_outside_the_portable_tier() {
        let kernel = |shape, tier| plan(shape, tier).block.kernel;
        assert_eq!(
            kernel(Shape { key_width: 192, ..LLAMA }, Tier::Mma),
            kernels::ATTEND_SM80_F16_256
        );
        assert_eq!(kernel(LLAMA, Tier::Portable), kernels::ATTEND_SIMT_F16_128);
        assert_eq!(
            kernel(Shape { key_width: 0, ..GLM }, Tier::Mma),
            kernels::ATTEND_SM80_F16_ABSORBED
        );
        assert_eq!(kernel(Shape { key_width: 65, ..GLM }, Tier::Mma), kernels::ATTEND_SIMT_F16_512);
    }

    prop_compose! {
        fn any_shape()(
            element in prop::sample::select(&[CacheType::F32, CacheType::F16, CacheType::Bf16][..]),
            (kv_heads, group) in (1..9usize, 1..25usize),
            (key_width, value_width) in (1..513usize, 1..513usize),
            (absorbed, ragged, windowed) in any::<(bool, bool, bool)>(),
            (sequences, each) in (1..40usize, 1..3000usize),
            visible in 1..2_000_000usize,
        ) -> Shape {
            let queries = sequences * each;
            Shape {
                element, kv_heads, group, key_width, value_width, absorbed, sequences, queries,
                ragged, visible, windowed, streamed: false, may_round: false,
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn launches_cover_the_queries_within_scratch_and_shared_memory(
            shape in any_shape(),
            scratch in ScratchSizes::any(),
        ) {
            let plan = Plan::new(shape, &Capabilities { scratch, ..Capabilities::of_tier(Tier::Mma) });
            prop_assert!(plan.offsets().end * size_of::<f32>() <= scratch.kernels);
            prop_assert!(plan.block.shared_bytes <= ATTEND_SHARED_BYTES as usize);
            let on_hopper = Plan::new(shape, &Capabilities::of_tier(Tier::Wgmma)).block;
            prop_assert!(on_hopper.shared_bytes <= on_hopper.kernel.on(1).shared_bytes as usize);
            let (each, mut next) = (shape.sequence_queries(), 0);
            for Range { start, end } in plan.launches() {
                prop_assert!(start == next && end - start <= plan.launch_queries);
                let whole = start.is_multiple_of(each) && end.is_multiple_of(each);
                prop_assert!(shape.ragged || whole || start / each == (end - 1) / each);
                next = end;
            }
            prop_assert_eq!(next, shape.queries);
        }

        #[test]
        fn scratch_has_a_piece_for_every_split(shape in any_shape(), cut in 0..21u32, less in 0..999usize) {
            let shape = Shape { visible: (shape.visible >> cut).max(1), windowed: false, ..shape };
            let (rule, seen) = (plan(shape, Tier::Mma).rule, shape.visible - less % shape.visible);
            prop_assert!(seen.div_ceil(rule.split_tokens(seen)) <= rule.most_splits(&shape));
        }

        #[test]
        fn a_rounded_row_has_short_splits_and_scratch_for_them(shape in any_shape(), cut in 0..8u32) {
            let visible = (shape.visible >> cut).max(1);
            let shape = Shape { element: CacheType::F16, may_round: true, visible, ..shape };
            let plan = plan(shape, Tier::Wgmma);
            prop_assert!(plan.offsets().end * size_of::<f32>() <= ScratchSizes::FULL.kernels);
            let chain = visible.div_ceil(plan.pieces_per_row.max(1));
            let longest = (ROUNDED_SPLIT_STEPS * STEP_TOKENS).max(visible.div_ceil(HEAD_SPLITS.start));
            prop_assert!(!plan.block.rounds || chain <= longest);
        }

        #[test]
        fn neither_the_batch_nor_scratch_reaches_the_bits(
            shape in any_shape(),
            scratch in ScratchSizes::any(),
        ) {
            let alone = Shape { sequences: 1, queries: 1, ragged: false, visible: 1, ..shape };
            for tier in [Tier::Portable, Tier::Mma, Tier::Wgmma] {
                let batch = Plan::new(shape, &Capabilities { scratch, ..Capabilities::of_tier(tier) });
                let alone = plan(alone, tier);
                prop_assert_eq!(batch.rule, alone.rule);
                prop_assert_eq!(batch.block.on_tensor_cores, alone.block.on_tensor_cores);
            }
        }
    }
}
