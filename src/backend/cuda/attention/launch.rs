//! Launches attention: attend and, after split-KV, merge. The absorbed form projects around them.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::absorb::Projections;
use super::plan::{Plan, Shape, padded};
use crate::address::Address;
use crate::backend::attention::{AttentionRequest, Indices, StridedHeads};
use crate::backend::cuda::params::{AttentionParams, KvView, SoftmaxState};
use crate::backend::cuda::state::DeviceState;
use crate::error::Result;
use crate::operand::Input;

impl DeviceState {
    pub fn attention(&mut self, request: &AttentionRequest) -> Result<()> {
        let streamed = request.cache.iter().any(|array| matches!(array, Input::Host(_)));
        let plan = Plan::new(Shape::of(request, streamed), &self.capabilities);
        let offsets = plan.offsets();
        let scratch = self.scratch.at_least(offsets.end * size_of::<f32>())?;
        let [absorbed, attended] =
            [offsets.absorbed, offsets.attended].map(|at| scratch.plus_floats(at));
        for queries in plan.launches() {
            let Some(weights) = request.absorbed else {
                let q = StridedHeads { address: request.q.head(queries.start, 0), ..request.q };
                let floats = queries.start * request.heads * request.output_width();
                let arrays = (q, request.output.plus_floats(floats), scratch);
                self.attend(request, &plan, queries, arrays)?;
                continue;
            };
            let around = Projections::new(self, (request, weights), &queries, [absorbed, attended]);
            let q = around.absorb_q(self, &request.q)?;
            self.attend(request, &plan, queries, (q, attended, scratch))?;
            self.staging.before_writing(request.output);
            around.project_v(self)?;
        }
        Ok(())
    }

    fn attend(
        &mut self,
        request: &AttentionRequest,
        plan: &Plan,
        queries: Range<usize>,
        arrays: (StridedHeads, Address, Address),
    ) -> Result<()> {
        let mut params = params_of(request, plan, &queries, arrays);
        let [Input::Device(keys), Input::Device(values)] = request.cache else {
            return self.attend_from_host(request, plan, &queries, params);
        };
        params.cache = KvView::new(&request.layout, [keys.address, values.address]);
        self.attend_and_merge(plan, &params)
    }

    fn attend_and_merge(&self, plan: &Plan, params: &AttentionParams) -> Result<()> {
        let queries = params.queries as usize;
        self.launch(plan.attend(queries).launch, params)?;
        let Some(merge) = plan.merge(queries) else { return Ok(()) };
        let rehearsals = self.rehearsals(merge.blocks);
        self.launch(merge, &AttentionParams { rehearsals, ..*params })
    }

    /// Sends as many splits at a time as fit the workspace, and as scratch has pieces for.
    fn attend_from_host(
        &mut self,
        request: &AttentionRequest,
        plan: &Plan,
        queries: &Range<usize>,
        mut params: AttentionParams,
    ) -> Result<()> {
        let AttentionRequest { layout, batch, .. } = request;
        let visible = |query: usize| batch.tokens - batch.queries + query + 1;
        let end = visible(queries.end - 1);
        let [shortest, longest] = [visible(queries.start), end].map(|n| plan.rule.split_tokens(n));
        let row_bytes = layout.arrays().map(|array| array.width * layout.element.bytes());
        let room = self.capabilities.scratch.workspace / (row_bytes[0] + row_bytes[1]);
        let mut split = 0;
        while split * shortest < end {
            let first = split * shortest;
            let last = ((first + room) / longest).clamp(split + 1, split + plan.pieces_per_row);
            let tokens = first..end.min(last * longest);
            params.cache = KvView::new(layout, self.send_tokens(request, tokens, row_bytes)?);
            params.first_split = split as u32;
            params.last_split = if last * shortest < end { last as u32 } else { u32::MAX };
            self.attend_and_merge(plan, &params)?;
            split = last;
        }
        Ok(())
    }

    /// Puts these tokens on the device, and returns where token 0 would be in each array.
    fn send_tokens(
        &mut self,
        request: &AttentionRequest,
        tokens: Range<usize>,
        row_bytes: [usize; 2],
    ) -> Result<[Address; 2]> {
        let mut target = self.workspace.at_least(tokens.len() * (row_bytes[0] + row_bytes[1]))?;
        let mut origins = [Address::default(); 2];
        for ((origin, array), row_bytes) in origins.iter_mut().zip(request.cache).zip(row_bytes) {
            let bytes = tokens.start * row_bytes..tokens.end * row_bytes;
            *origin = match array {
                Input::Device(span) => span.address,
                Input::Host(rows) => {
                    self.upload(target, &rows[bytes.clone()])?;
                    Address(target.0.wrapping_sub(bytes.start as u64))
                }
            };
            target = target + bytes.len();
        }
        Ok(origins)
    }
}

/// All but the cache. `q` and `output` start at the first of `queries`.
fn params_of(
    request: &AttentionRequest,
    plan: &Plan,
    queries: &Range<usize>,
    (q, output, scratch): (StridedHeads, Address, Address),
) -> AttentionParams {
    let AttentionRequest { layout, batch, scoring, .. } = request;
    let (grid, offsets) = (plan.attend(queries.len()), plan.offsets());
    let at = |offset| scratch.plus_floats(offset).as_ptr();
    let table = batch.page_table.map(|(table, _)| table);
    let pointer = |indices: Option<Indices>| indices.map_or(Address(0), |i| i.address).as_ptr();
    let alarm = |indices: Option<Indices>| indices.map(|i| i.alarm.into()).unwrap_or_default();
    let latent = if request.absorbed.is_some() { layout.values.width } else { 0 };
    AttentionParams {
        cache: KvView::default(),
        page_table: pointer(table),
        query_starts: pointer(batch.query_starts),
        lengths: batch.lengths.unwrap_or_default().as_ptr(),
        sinks: request.sinks.unwrap_or_default().as_ptr(),
        table_stride: batch.page_table.map_or(0, |(_, stride)| stride as u64),
        q: q.address.as_ptr(),
        q_token_stride: q.token_stride as u64,
        q_head_stride: q.head_stride as u64,
        output: output.as_ptr(),
        pieces: SoftmaxState { o_accum: at(offsets.piece_sums), stats: at(offsets.piece_stats) },
        carried_stats: at(offsets.carried_stats),
        bad_start: alarm(batch.query_starts),
        bad_length: batch.bad_length.map(Into::into).unwrap_or_default(),
        bad_page: alarm(table),
        q_aligned: q.has_whole_vec4s(&[layout.keys.width, latent]).into(),
        absorbed: request.absorbed.is_some().into(),
        output_width: if latent > 0 { padded(latent) } else { layout.values.width } as u32,
        sequences: batch.sequences as u32,
        all_queries: batch.queries as u32,
        sequence_queries: (batch.queries / batch.sequences).into(),
        tokens: batch.tokens as u32,
        group: request.group() as u32,
        query_rows: plan.block.query_rows.into(),
        causal: scoring.causal.into(),
        window: scoring.window.unwrap_or(0) as u32,
        scale: scoring.soft_cap.map_or(scoring.scale * LOG2_E, |cap| scoring.scale / cap),
        soft_cap: scoring.soft_cap.map_or(0.0, |cap| cap * LOG2_E),
        usual_split_steps: plan.rule.usual_steps as u32,
        short_splits: plan.rule.short_splits.into(),
        max_splits: plan.rule.max_splits.into(),
        first_query: queries.start as u32,
        queries: queries.len() as u32,
        first_split: 0,
        last_split: u32::MAX,
        pieces_per_row: plan.pieces_per_row as u32,
        value_blocks: plan.block.value_blocks.into(),
        row_blocks: grid.row_blocks.into(),
        runs: grid.runs.into(),
        sequence_blocks: grid.sequence_blocks.into(),
        block_rows: plan.block.rows.into(),
        stages: plan.block.stages as u32,
        prefetch_tokens: grid.prefetch_tokens as u32,
        rehearsals: 0,
    }
}
