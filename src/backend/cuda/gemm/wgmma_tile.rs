//! The shapes that a tile of the wgmma GEMM can have, and estimates of their times.

use crate::backend::cuda::params::*;

const MAX_UNPAIRED_TOKENS: u32 = 16;

/// The kernel's main loop. `kernels/gemm/sm90_loops.cuh` describes the first two.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum MainLoop {
    RowScale,
    GroupScale,
    Rounding,
}

impl MainLoop {
    /// The tokens that it is compiled for, in rising order.
    fn widths(self) -> impl DoubleEndedIterator<Item = u32> {
        let most = if self == Self::Rounding { WGMMA_ROUNDING_TOKENS } else { WGMMA_BLOCK_TOKENS };
        let eighths = [1, 2, 4, 6, 8].into_iter().skip(usize::from(self != Self::GroupScale));
        eighths.map(move |eighths| most / 8 * eighths)
    }

    /// The narrowest that covers so many tokens, or else the widest.
    fn width_for(self, tokens: usize) -> u32 {
        let covering = self.widths().find(|&width| width as usize >= tokens);
        covering.or(self.widths().next_back()).expect("a loop has widths")
    }

    /// What loading and unpacking a stage's weights costs, in tokens.
    fn weight_cost(self) -> u32 {
        match self {
            Self::RowScale | Self::GroupScale => 32,
            Self::Rounding => 48,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct WgmmaTile {
    pub main_loop: MainLoop,
    pub row_tiles: u32,
    pub tokens: u32,
}

impl WgmmaTile {
    /// With all rows, and just wide enough for so many tokens.
    pub fn covering(main_loop: MainLoop, tokens: usize) -> Self {
        Self { main_loop, row_tiles: WGMMA_WARPS, tokens: main_loop.width_for(tokens) }
    }

    /// The largest of its loop, which scratch is laid out for.
    pub fn largest(self) -> Self {
        Self::covering(self.main_loop, usize::MAX)
    }

    /// This and the smaller ones, largest first.
    pub fn candidates(self) -> impl Iterator<Item = Self> {
        [WGMMA_WARPS, WGMMA_WARPS - WARPGROUP_WARPS].into_iter().flat_map(move |row_tiles| {
            let widths = self.main_loop.widths().rev().filter(move |&width| width <= self.tokens);
            widths.map(move |tokens| Self { row_tiles, tokens, ..self })
        })
    }

    /// Whether two blocks that share their activations save more than they wait for each other.
    pub fn gains_from_pairs(self, layout: &Layout) -> bool {
        let bound_by_unpacking = self.main_loop == MainLoop::Rounding && layout.bits < 8;
        self.tokens > MAX_UNPAIRED_TOKENS && !bound_by_unpacking
    }

    /// The relative time of one stage for a row tile, summed over the token blocks of a job.
    pub fn stage_cost(self, job_tokens: usize) -> usize {
        let block =
            |tokens| (self.main_loop.width_for(tokens) + self.main_loop.weight_cost()) as usize;
        let (whole, rest) = (job_tokens / self.tokens as usize, job_tokens % self.tokens as usize);
        whole * block(self.tokens as usize) + if rest > 0 { block(rest) } else { 0 }
    }
}
