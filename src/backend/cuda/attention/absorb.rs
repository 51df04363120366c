//! Launches the two projections of absorbed attention, which come before and after the softmax.

use std::ops::Range;

use super::plan::padded;
use crate::address::Address;
use crate::backend::attention::{Absorbed, AttentionRequest, StridedHeads};
use crate::backend::cuda::kernels::{self, Coding, Kernel};
use crate::backend::cuda::params::*;
use crate::backend::cuda::state::DeviceState;
use crate::error::Result;

/// Up to here, decoding the weights for each query beats a mostly empty tile.
const MAX_SINGLE_QUERIES: u32 = 4;
/// What `kernels/attention/code_chunk.cuh` multiplies.
const MMA_CODINGS: [Coding; 4] = [Coding::Q8, Coding::Q4, Coding::Q4Group32, Coding::Q4Group64];

/// The projections of some of a request's queries.
pub(super) struct Projections(AbsorbParams);

impl Projections {
    /// `scratch` has the absorbed queries, and then the attended latent rows.
    pub fn new(
        gpu: &DeviceState,
        (request, absorbed): (&AttentionRequest, Absorbed),
        queries: &Range<usize>,
        scratch: [Address; 2],
    ) -> Self {
        let (rope, latent) = (request.layout.keys.width, request.layout.values.width);
        let context = request.output.plus_floats(queries.start * request.heads * absorbed.value);
        let layout = Layout::of(absorbed.weights.spec);
        let on_tensor_cores = gpu.capabilities.tiled_mma
            && MMA_CODINGS.contains(&layout.resident().coding)
            && absorbed.nope_dim.is_multiple_of(CHUNK_TERMS as usize)
            && absorbed.value.is_multiple_of(TILE_ROWS as usize);
        Self(AbsorbParams {
            layout,
            tables: gpu.tables.address.as_ptr(),
            weights: absorbed.weights.address.as_ptr(),
            q: request.q.head(queries.start, 0).as_ptr(),
            q_token_stride: request.q.token_stride as u64,
            q_head_stride: request.q.head_stride as u64,
            absorbed: scratch[0].as_ptr(),
            attended: scratch[1].as_ptr(),
            context: context.as_ptr(),
            queries: queries.len() as u32,
            heads: request.heads as u32,
            nope_dim: absorbed.nope_dim as u32,
            rope: rope as u32,
            value: absorbed.value as u32,
            latent: latent as u32,
            padded_latent: padded(latent) as u32,
            padded_rope: padded(rope) as u32,
            on_tensor_cores: on_tensor_cores.into(),
        })
    }

    /// Returns the queries that it leaves.
    pub fn absorb_q(&self, gpu: &DeviceState) -> Result<StridedHeads> {
        let Self(params) = self;
        let single = (kernels::ABSORB_Q_ONE, ABSORB_Q_BLOCK_OUTPUTS);
        self.launch(
            gpu,
            single,
            [kernels::ABSORB_Q_MANY, kernels::ABSORB_Q_MMA],
            params.padded_latent,
        )?;
        let width = (params.padded_rope + params.padded_latent) as usize;
        Ok(StridedHeads::dense(Address(params.absorbed as u64), params.heads as usize, width))
    }

    pub fn project_v(&self, gpu: &DeviceState) -> Result<()> {
        let one = [kernels::PROJECT_V_ONE, kernels::PROJECT_V_ONE_MMA];
        let single = (one[self.0.on_tensor_cores as usize], PROJECT_V_BLOCK_OUTPUTS);
        self.launch(gpu, single, [kernels::PROJECT_V_MANY, kernels::PROJECT_V_MMA], self.0.value)
    }

    /// The kernel for single queries comes with its outputs per block. The tiled ones are those without and
    /// with tensor cores.
    fn launch(
        &self,
        gpu: &DeviceState,
        single: (Kernel<AbsorbParams>, u32),
        tiled: [Kernel<AbsorbParams>; 2],
        outputs: u32,
    ) -> Result<()> {
        let Self(params) = self;
        let (kernel, block_outputs, block_queries) = match params.queries {
            ..=MAX_SINGLE_QUERIES => (single.0, single.1, 1),
            _ => (tiled[params.on_tensor_cores as usize], F32_TILE_OUTPUTS, F32_TILE_TOKENS),
        };
        let blocks =
            [outputs.div_ceil(block_outputs), params.queries.div_ceil(block_queries), params.heads];
        gpu.launch(kernel.on(blocks.iter().map(|&count| count as usize).product()), params)
    }
}
