//! Lays a GEMM's work over blocks: the shape of a tile, split-K, and the grid.

use super::plan::Gemm;
use super::wgmma_tile::WgmmaTile;
use crate::backend::cuda::kernels::{Capabilities, Kernel, Launch};
use crate::backend::cuda::params::*;
use crate::backend::scratch::ScratchSizes;

/// What starting and finishing a tile costs, whole or split, in the time of one stage.
const TILE_OVERHEAD: usize = 2;
const SPLIT_OVERHEAD: usize = 6;
const PAIR: usize = CLUSTER_BLOCKS as usize;
/// The sums of one row tile and token group.
const PARTIAL_UNIT_BYTES: usize = (TILE_ROWS * GROUP_TOKENS) as usize * size_of::<u64>();
/// Each row tile of a split launch needs a counter, and at least two units of sums.
pub(crate) const MAX_ARRIVALS: usize = ScratchSizes::FULL.partials() / (2 * PARTIAL_UNIT_BYTES);

impl Capabilities {
    /// The blocks of the GEMV that run at once, in most formats.
    pub(super) fn gemv_wave(&self) -> usize {
        GEMV_BLOCKS as usize * self.multiprocessors
    }
}

/// How a GEMM's work is laid over blocks.
pub(crate) struct Grid {
    pub launch: Launch<GemmParams>,
    pub rows: RowBlocks,
    pub splits: usize,
    pub split_stages: u32,
    pub blocks: usize,
    /// Those of the launch that have work.
    pub looping_blocks: usize,
    /// Whether the blocks of a cluster share their activations.
    pub paired: bool,
}

/// How the rows are cut. The blocks after the `full` ones are a warpgroup shorter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RowBlocks {
    pub count: usize,
    pub full: usize,
}

impl RowBlocks {
    fn equal(rows: u32, block_rows: usize) -> Self {
        let count = (rows as usize).div_ceil(block_rows);
        Self { count, full: count }
    }

    /// Adds as many as the last wave has room for, and shortens others by their rows.
    fn filling(
        layout: &Layout,
        tile: WgmmaTile,
        token_blocks: usize,
        multiprocessors: usize,
    ) -> Self {
        let rows = layout.rows;
        let equal = Self::equal(rows, (tile.row_tiles * TILE_ROWS) as usize);
        let waves = (equal.count * token_blocks).div_ceil(multiprocessors);
        if tile.row_tiles < WGMMA_WARPS || waves == 1 {
            return equal;
        }
        let warpgroups = rows.div_ceil(WARPGROUP_WARPS * TILE_ROWS) as usize;
        let in_short = (WGMMA_WARPS / WARPGROUP_WARPS) as usize - 1;
        let count = (waves * multiprocessors / token_blocks).min(warpgroups.div_ceil(in_short));
        let even = count / PAIR * PAIR;
        let count = if tile.gains_from_pairs(layout) && even >= equal.count { even } else { count };
        let filled = Self { count, full: warpgroups.saturating_sub(in_short * count) };
        if filled.short_waves(token_blocks, multiprocessors) > 0 { filled } else { equal }
    }

    /// The tiles that are short on every multiprocessor.
    fn short_waves(self, token_blocks: usize, multiprocessors: usize) -> usize {
        let waves = |row_blocks: usize| (row_blocks * token_blocks).div_ceil(multiprocessors);
        waves(self.count) - waves(self.full)
    }
}

/// How a kernel divides its work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Tiling {
    /// The weight rows and the tokens of a block.
    F32(u32, u32),
    /// The tokens of a block, and the stages of a warp.
    Gemv(u32, u32),
    Sm80,
    Sm90(WgmmaTile),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Choice(pub(super) Kernel<GemmParams>, pub(super) Tiling);

impl Choice {
    /// Blocks of a tiled kernel that share an SM.
    fn blocks_per_sm(self, layout: &Layout) -> u32 {
        if self.1 == Tiling::Sm80 && !layout.has_wide_blocks() { MMA_NARROW_BLOCKS } else { 1 }
    }

    pub(super) fn segment_stages(self, layout: &Layout) -> u32 {
        if let Tiling::Gemv(_, stages) = self.1 { stages } else { layout.segment_stages() }
    }

    /// Those that share a row tile in the GEMV.
    pub(super) fn segment_warps(self, layout: &Layout) -> u32 {
        layout.stages().div_ceil(self.segment_stages(layout)).next_power_of_two()
    }

    /// The weight rows and the tokens that one block computes.
    pub(super) fn block_shape(self, layout: &Layout) -> (usize, usize) {
        let (rows, tokens) = match self.1 {
            Tiling::F32(rows, tokens) => (rows, tokens),
            Tiling::Gemv(tokens, _) => {
                (TILE_ROWS * GEMV_WARPS / self.segment_warps(layout), tokens)
            }
            Tiling::Sm80 => (
                MMA_WARPS / self.blocks_per_sm(layout) * MMA_WARP_TILES * TILE_ROWS,
                MMA_BLOCK_TOKENS,
            ),
            Tiling::Sm90(tile) => (tile.row_tiles * TILE_ROWS, tile.tokens),
        };
        (rows as usize, tokens as usize)
    }

    /// The scratch for a tile's sums, if it is split.
    pub(super) fn partial_bytes(self, layout: &Layout) -> usize {
        let (rows, tokens) = match self.1 {
            Tiling::Sm90(tile) => Self(self.0, Tiling::Sm90(tile.largest())).block_shape(layout),
            _ => self.block_shape(layout),
        };
        rows * tokens * size_of::<u64>()
    }
}

/// The blocks, or pairs, to launch when each takes every so-manyth piece of work. An odd number, where that
/// costs no extra round, keeps one from meeting only full token blocks or only partial ones.
fn looping_teams(work: usize, at_once: usize) -> usize {
    let odd = if at_once.is_multiple_of(2) { at_once - 1 } else { at_once };
    let same_rounds = work.div_ceil(odd) == work.div_ceil(at_once);
    work.min(if same_rounds { odd } else { at_once })
}

impl Gemm {
    pub fn block_shape(&self) -> (usize, usize) {
        self.kernel.block_shape(&self.layout)
    }

    /// Gives the next token blocks to one of the jobs.
    pub(super) fn give_blocks(&mut self, index: usize) {
        self.jobs[index].first_block = self.token_blocks as u16;
        self.token_blocks += usize::from(self.jobs[index].tokens).div_ceil(self.block_shape().1);
    }

    /// For a GEMM that is launched with the jobs that it has. A few blocks beyond a whole wave cost
    /// another wave, so another shape may finish sooner. No bit depends on it.
    pub fn fill_waves(&mut self, capabilities: &Capabilities) {
        match self.kernel.1 {
            Tiling::Sm90(covering) => self.shrink_tiles(covering, capabilities),
            Tiling::Gemv(tokens, stages) if self.layout.has_exact_sums() => {
                self.halve_segments(tokens, stages, capabilities);
            }
            _ => {}
        }
    }

    /// More warps have more weights in flight, as long as they make one wave. Longer segments that
    /// make one lose more than they gain when the host polls the output, which then all comes last.
    fn halve_segments(&mut self, tokens: u32, stages: u32, capabilities: &Capabilities) {
        let halved = Choice(self.kernel.0, Tiling::Gemv(tokens, stages / 2));
        if halved.segment_warps(&self.layout) <= GEMV_WARPS {
            let rows = RowBlocks::equal(self.layout.rows, halved.block_shape(&self.layout).0);
            if rows.count * self.token_blocks <= capabilities.gemv_wave() {
                self.kernel = halved;
            }
        }
    }

    fn shrink_tiles(&mut self, covering: WgmmaTile, capabilities: &Capabilities) {
        let kernel = self.kernel.0;
        let time = |&tile: &WgmmaTile| {
            let tokens = self.jobs.iter().map(|job| usize::from(job.tokens));
            let blocks: usize =
                tokens.clone().map(|count| count.div_ceil(tile.tokens as usize)).sum();
            let (rows, split_stages) =
                self.cut(Choice(kernel, Tiling::Sm90(tile)), blocks, capabilities);
            let stages = self.split_time(blocks * rows.count, split_stages, capabilities);
            let short_stages =
                rows.short_waves(blocks, capabilities.multiprocessors) * split_stages as usize;
            // Fewer warpgroups hide less of each other's waits.
            let row_tiles = stages * (tile.row_tiles + WARPGROUP_WARPS / 2) as usize
                - short_stages * WARPGROUP_WARPS as usize;
            row_tiles * tokens.map(|count| tile.stage_cost(count)).sum::<usize>() / blocks
        };
        // The cost is that of the mean token block, but the widest sets the time of a wave.
        let tile =
            covering.candidates().min_by_key(|tile| (time(tile), tile.tokens)).unwrap_or(covering);
        self.kernel = Choice(kernel, Tiling::Sm90(tile));
        self.token_blocks = 0;
        for index in 0..self.jobs.len() {
            self.give_blocks(index);
        }
    }

    pub fn grid(&self, capabilities: &Capabilities) -> Grid {
        let (rows, split_stages) = self.cut(self.kernel, self.token_blocks, capabilities);
        let splits = self.layout.stages().div_ceil(split_stages) as usize;
        let blocks = rows.count * self.token_blocks * splits;
        let (mut paired, mut looping_blocks, mut launched) = (false, blocks, blocks);
        if let Tiling::Sm90(tile) = self.kernel.1 {
            // Each looping block needs scratch for its outliers' sums, which are half as wide.
            let room_bytes = self.kernel.partial_bytes(&self.layout) / 2;
            let rooms = capabilities.scratch.partials() / room_bytes;
            let at_once = (capabilities.multiprocessors.min(rooms) / PAIR).max(1) * PAIR;
            paired = tile.gains_from_pairs(&self.layout) && rows.count.is_multiple_of(PAIR);
            let team = if paired { PAIR } else { 1 };
            looping_blocks = team * looping_teams(blocks / team, at_once / team);
            launched = looping_blocks.next_multiple_of(PAIR);
        }
        let mut launch = self.kernel.0.on(launched);
        launch.threads /= self.kernel.blocks_per_sm(&self.layout);
        launch.shared_bytes /= self.kernel.blocks_per_sm(&self.layout);
        Grid { launch, rows, splits, split_stages, blocks, looping_blocks, paired }
    }

    /// The row blocks of such a kernel, and the stages of a split.
    fn cut(
        &self,
        kernel: Choice,
        token_blocks: usize,
        capabilities: &Capabilities,
    ) -> (RowBlocks, u32) {
        let (rows, stages) = (self.layout.rows, self.layout.stages());
        let equal = RowBlocks::equal(rows, kernel.block_shape(&self.layout).0);
        let tiled = matches!(kernel.1, Tiling::Sm80 | Tiling::Sm90(_));
        let split_stages =
            if tiled { self.best_split(equal.count * token_blocks, capabilities) } else { stages };
        match kernel.1 {
            Tiling::Sm90(tile) if split_stages == stages && self.device_jobs.is_none() => {
                let sms = capabilities.multiprocessors;
                (RowBlocks::filling(&self.layout, tile, token_blocks, sms), stages)
            }
            _ => (equal, split_stages),
        }
    }

    /// Split-K divides the columns among blocks when whole tiles would leave multiprocessors idle.
    /// Returns the stages of a block. One of `mma.sync` may take a single segment.
    fn best_split(&self, tiles: usize, capabilities: &Capabilities) -> u32 {
        let stages = self.layout.stages();
        let fewest = if self.kernel.1 == Tiling::Sm80 { 1 } else { SPLIT_SEGMENTS };
        let fits = |&split_stages: &u32| {
            // The outliers' sums take less than the room of one more split.
            let rooms = tiles * (stages.div_ceil(split_stages) as usize + 1);
            rooms * self.kernel.partial_bytes(&self.layout) <= capabilities.scratch.partials()
        };
        let split = (fewest..=SPLIT_SEGMENTS).rev().map(|each| each * self.layout.segment_stages());
        let time = |&split_stages: &u32| self.split_time(tiles, split_stages, capabilities);
        [stages].into_iter().chain(split.filter(fits)).min_by_key(time).unwrap_or(stages)
    }

    /// In stages.
    fn split_time(&self, tiles: usize, split_stages: u32, capabilities: &Capabilities) -> usize {
        let splits = self.layout.stages().div_ceil(split_stages) as usize;
        let resident =
            self.kernel.blocks_per_sm(&self.layout) as usize * capabilities.multiprocessors;
        let overhead = if splits > 1 { SPLIT_OVERHEAD } else { TILE_OVERHEAD };
        (tiles * splits).div_ceil(resident) * (split_stages as usize + overhead)
    }
}
