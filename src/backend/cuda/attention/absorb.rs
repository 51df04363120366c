//! Launches the two projections of absorbed attention, which come before and after the softmax.

use std::ops::Range;

use super::plan::padded;
use crate::address::Address;
use crate::backend::attention::{Absorbed, AttentionRequest, StridedHeads};
use crate::backend::cuda::kernels::{self, Capabilities, Coding, Kernel};
use crate::backend::cuda::params::*;
use crate::backend::cuda::state::DeviceState;
use crate::error::Result;
use crate::settings::Tier;

/// Up to here, decoding the weights for each query beats a mostly empty tile.
const MAX_SINGLE_QUERIES: u32 = 4;
/// What `kernels/attention/code_chunk.cuh` multiplies.
const MMA_CODINGS: [Coding; 4] = [Coding::Q8, Coding::Q4, Coding::Q4Group32, Coding::Q4Group64];

/// The kernels of one projection. Pairs are without and with tensor cores.
struct Kernels {
    single: [Kernel<AbsorbParams>; 2],
    /// In a block of those.
    single_outputs: u32,
    tiled: [Kernel<AbsorbParams>; 2],
    on_wgmma: Kernel<AbsorbParams>,
}

const ABSORB_Q: Kernels = Kernels {
    single: [kernels::ABSORB_Q_ONE; 2],
    single_outputs: ABSORB_Q_BLOCK_OUTPUTS,
    tiled: [kernels::ABSORB_Q_MANY, kernels::ABSORB_Q_MMA],
    on_wgmma: kernels::ABSORB_Q_SM90,
};

const PROJECT_V: Kernels = Kernels {
    single: [kernels::PROJECT_V_ONE, kernels::PROJECT_V_ONE_MMA],
    single_outputs: PROJECT_V_BLOCK_OUTPUTS,
    tiled: [kernels::PROJECT_V_MANY, kernels::PROJECT_V_MMA],
    on_wgmma: kernels::PROJECT_V_SM90,
};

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
            q_on_host: gpu.staging.is_direct_input(request.q.address).into(),
            block_queries: 0,
        })
    }

    /// Returns the queries that it leaves.
    pub fn absorb_q(&self, gpu: &DeviceState, q: &StridedHeads) -> Result<StridedHeads> {
        let Self(params) = self;
        let has_panels =
            q.has_whole_vec4s(&[params.rope as usize]) && params.nope_dim <= PANEL_TERMS;
        self.launch(gpu, &ABSORB_Q, has_panels, params.padded_latent)?;
        let width = (params.padded_rope + params.padded_latent) as usize;
        Ok(StridedHeads::dense(Address(params.absorbed as u64), params.heads as usize, width))
    }

    pub fn project_v(&self, gpu: &DeviceState) -> Result<()> {
        self.launch(gpu, &PROJECT_V, self.0.latent <= PANEL_TERMS, self.0.value)
    }

    /// `has_panels` says whether the shape suits the kernel on `wgmma`.
    fn launch(
        &self,
        gpu: &DeviceState,
        kernels: &Kernels,
        has_panels: bool,
        outputs: u32,
    ) -> Result<()> {
        let Self(params) = *self;
        let Capabilities { tier, multiprocessors, .. } = gpu.capabilities;
        let form = params.on_tensor_cores as usize;
        let columns = |block_outputs| (outputs.div_ceil(block_outputs) * params.heads) as usize;
        let (kernel, columns, block_queries) = if params.queries <= MAX_SINGLE_QUERIES {
            (kernels.single[form], columns(kernels.single_outputs), 1)
        } else if form > 0 && tier == Tier::Wgmma && has_panels {
            // Each block decodes its panel anew, so only idle SMs get a share of the queries.
            let panels = columns(PANEL_OUTPUTS);
            let shares = (multiprocessors / panels).max(1) as u32;
            let each = params.queries.div_ceil(shares).next_multiple_of(PANEL_QUERIES);
            (kernels.on_wgmma, panels, each)
        } else {
            (kernels.tiled[form], columns(F32_TILE_OUTPUTS), F32_TILE_TOKENS)
        };
        let blocks = columns * params.queries.div_ceil(block_queries) as usize;
        gpu.launch(kernel.on(blocks), &AbsorbParams { block_queries, ..params })
    }
}
