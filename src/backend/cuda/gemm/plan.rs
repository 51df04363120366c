//! Chooses kernels for GEMMs, and packs their jobs into passes. Pure functions of shape and device.

use super::grid::{Choice, Tiling};
use super::wgmma_tile::{MainLoop, WgmmaTile};
use crate::address::Address;
use crate::backend::cuda::kernels::{self, Capabilities, GemmKernels};
use crate::backend::cuda::params::*;
use crate::backend::{Gemms, Job};
use crate::settings::{MOST_EXACT_ROWS, Precision, Tier};

/// Up to here, reading activations through L1 beats staging them in shared memory. The narrow
/// blocks of `mma.sync` take longer even than two such passes.
const MAX_GEMV_TOKENS: usize = 4;
/// Up to here the f32 GEMV beats a tile, which would be half empty.
const MAX_F32_GEMV_TOKENS: usize = F32_TILE_TOKENS as usize / 2;
/// Longer rows could overflow the tiled kernels' 32-bit sums.
const MAX_TILED_COLS: u32 = (1 << 17) - 1;

/// One quantize launch and the GEMMs that read what it wrote.
pub(crate) struct Pass {
    pub order: Order,
    pub runs: Vec<QuantizeRun>,
    /// Rows to quantize, and the token groups that they take.
    pub rows: usize,
    pub groups: usize,
    pub gemms: Vec<Gemm>,
    /// Where a kernel writes the rows' places, which then has no runs.
    pub device_places: Option<Address>,
    /// The jobs in all GEMMs.
    jobs: usize,
}

/// One GEMM launch: the jobs of a pass that share a format.
pub(crate) struct Gemm {
    pub kernel: Choice,
    pub layout: Layout,
    pub jobs: Vec<GemmJob>,
    /// Takes the place of `jobs`. `token_blocks` is then the most that there can be.
    pub device_jobs: Option<DeviceJobs>,
    pub token_blocks: usize,
}

/// Jobs that a kernel writes.
#[derive(Clone, Copy)]
pub(crate) struct DeviceJobs {
    pub table: Address,
    /// Whether most of them are expected to have one token block.
    pub read_once: bool,
}

/// Entries in a slot's list of outliers: its header, and whole rounds of the most that a row has.
pub(crate) fn outlier_stride(layout: &Layout) -> u32 {
    OUTLIER_HEADER + (OUTLIER_COUNT + layout.cols / OUTLIER_SHARE).next_multiple_of(OUTLIER_ROUND)
}

/// Bytes of one token group's amaxes, of its outliers and of its quantized activations.
pub(crate) fn group_bytes(order: Order, layout: &Layout) -> [usize; 3] {
    let value_bytes = match order {
        Order::Floats => size_of::<f32>(),
        Order::LaneLimbs | Order::SwizzledLimbs => MAX_LIMBS as usize,
        Order::LaneHalves | Order::SwizzledHalves | Order::Digits => HALF_PLANES as usize,
        Order::RoundedHalves => ROUNDED_PLANES as usize,
    };
    let outliers = outlier_stride(layout) as usize * size_of::<Outlier>();
    let stage = (GROUP_TOKENS * STAGE_COLS) as usize * value_bytes + RUN_SUM_BYTES as usize;
    let [amaxes, outliers] =
        [size_of::<f32>(), outliers].map(|bytes| bytes * GROUP_TOKENS as usize);
    [amaxes, outliers, layout.stages() as usize * stage]
}

/// Splits the jobs into passes. There is one unless kinds of arithmetic mix or scratch runs out.
pub(crate) fn plan(request: &Gemms, capabilities: &Capabilities) -> Vec<Pass> {
    let Gemms { jobs, precision, .. } = *request;
    let f32_token_tiles = jobs.iter().map(|job| job.rows.div_ceil(F32_TILE_TOKENS as usize)).sum();
    let most_tokens = jobs.iter().map(|job| job.rows).max().unwrap_or(0);
    let capacity = jobs.len().min(MAX_JOBS);
    let (passes, sources) = (Vec::new(), Vec::with_capacity(capacity));
    let mut planner = Planner {
        precision,
        f32_token_tiles,
        capabilities,
        most_tokens,
        capacity,
        passes,
        sources,
    };
    // The experts of a group usually share a format, so neighbours share the work of choosing.
    let kind = |job: &Job| (job.weights.spec, job.rows <= MAX_F32_GEMV_TOKENS);
    let mut chosen: Vec<_> = (jobs.chunk_by(|a, b| kind(a) == kind(b)))
        .map(|alike| (alike, Layout::of(alike[0].weights.spec)))
        .map(|(alike, layout)| (planner.choose(&alike[0], &layout), alike, layout))
        .collect();
    chosen.sort_by_key(|&((order, _), ..)| order as u32);
    for (choice, alike, layout) in chosen {
        planner.add(alike, layout, choice);
    }
    planner.passes
}

struct Planner<'a> {
    precision: Precision,
    /// In all jobs.
    f32_token_tiles: usize,
    capabilities: &'a Capabilities,
    most_tokens: usize,
    /// The jobs that each list starts with room for.
    capacity: usize,
    passes: Vec<Pass>,
    /// The first input row and the length of each run of the last pass.
    sources: Vec<(usize, usize)>,
}

impl Planner<'_> {
    /// A format's kernels all give the same bits, so the largest job picks one for the whole request.
    /// It may depend on no more of the job than `kind` in [`plan`] does.
    fn choose(&self, job: &Job, layout: &Layout) -> (Order, Choice) {
        let available = layout.kernels(self.capabilities);
        if available == GemmKernels::Floats {
            let tiles = self.f32_token_tiles * layout.rows.div_ceil(F32_TILE_OUTPUTS) as usize;
            let mostly_idle = 2 * tiles < self.capabilities.multiprocessors;
            let (kernel, rows, tokens) = if job.rows <= MAX_F32_GEMV_TOKENS || mostly_idle {
                (kernels::GEMV_F32, F32_GEMV_ROWS, F32_GEMV_TOKENS)
            } else {
                (kernels::GEMM_F32, F32_TILE_OUTPUTS, F32_TILE_TOKENS)
            };
            return (Order::Floats, Choice(kernel, Tiling::F32(rows, tokens)));
        }
        let Capabilities { tier, tiled_mma, s4, .. } = *self.capabilities;
        let halves = available == GemmKernels::Halves;
        let s4 = s4 && self.precision == Precision::Int4 && available == GemmKernels::Int4;
        let two_limbs = matches!(self.precision, Precision::TwoLimbs | Precision::Int4)
            && matches!(available, GemmKernels::TwoLimbs | GemmKernels::Int4);
        let exact_loop = layout.resident().wgmma;
        let hopper = tier == Tier::Wgmma && exact_loop != WgmmaLoop::None;
        let quick_tiles = hopper || layout.has_wide_blocks();
        let gemv_tokens = if quick_tiles { MAX_GEMV_TOKENS } else { 2 * MAX_GEMV_TOKENS };
        let tiled = tiled_mma && self.most_tokens > gemv_tokens && layout.cols <= MAX_TILED_COLS;
        let rounds = tiled
            && hopper
            && self.precision == Precision::F16
            && self.most_tokens > MOST_EXACT_ROWS;
        let main_loop = match exact_loop {
            _ if rounds => MainLoop::Rounding,
            WgmmaLoop::RowScale => MainLoop::RowScale,
            _ => MainLoop::GroupScale,
        };
        let sm90 = Tiling::Sm90(WgmmaTile::covering(main_loop, self.most_tokens));
        let gemv = |tokens| Tiling::Gemv(tokens, layout.segment_stages());
        let (kernel, tiling) = match tiled {
            true if s4 => (kernels::GEMM_SM80_S4, Tiling::Sm80),
            true if rounds => (kernels::GEMM_SM90_ROUNDING, sm90),
            true if hopper && two_limbs => (kernels::GEMM_SM90_TWO_LIMBS, sm90),
            true if hopper => (kernels::GEMM_SM90, sm90),
            true if two_limbs => (kernels::GEMM_SM80_TWO_LIMBS, Tiling::Sm80),
            true => (kernels::GEMM_SM80, Tiling::Sm80),
            false if s4 => (kernels::GEMV_S4, gemv(4)),
            false if tier == Tier::Portable => (kernels::GEMV_DP4A, gemv(2)),
            false if self.most_tokens <= 2 => (kernels::GEMV_2, gemv(2)),
            false => (kernels::GEMV_4, gemv(4)),
        };
        let order = match (tiled, halves) {
            _ if rounds => Order::RoundedHalves,
            (true, _) if hopper && exact_loop == WgmmaLoop::Digits && !two_limbs => Order::Digits,
            (true, true) => Order::SwizzledHalves,
            (true, false) => Order::SwizzledLimbs,
            (false, true) => Order::LaneHalves,
            (false, false) => Order::LaneLimbs,
        };
        (order, Choice(kernel.of(layout.resident().coding), tiling))
    }

    fn add(&mut self, jobs: &[Job], layout: Layout, (order, kernel): (Order, Choice)) {
        let room = self.capabilities.scratch.activations();
        let max_groups = (room / group_bytes(order, &layout).iter().sum::<usize>()).max(1);
        let piece_tokens = MAX_JOB_TOKENS.min(max_groups * GROUP_TOKENS as usize);
        let mut index = None;
        for job in jobs {
            for start in (0..job.rows).step_by(piece_tokens) {
                let tokens = piece_tokens.min(job.rows - start);
                let first_group = self.place(order, (job.input_row + start, tokens), max_groups);
                let pass = self.passes.last_mut().expect("`place` opens a pass");
                // The index is not one of a pass that has just been opened.
                let known = index.filter(|_| pass.jobs > 0);
                let found = known.unwrap_or_else(|| pass.gemm_for(kernel, layout, self.capacity));
                index = Some(found);
                pass.jobs += 1;
                let gemm = &mut pass.gemms[found];
                gemm.jobs.push(GemmJob {
                    weights: job.weights.address.0,
                    first_block: 0,
                    first_group,
                    output_row: (job.output_row + start) as u16,
                    tokens: tokens as u16,
                });
                gemm.give_blocks(gemm.jobs.len() - 1);
            }
        }
    }

    /// Makes room for one more job in the last pass, and returns the token group of its rows.
    fn place(&mut self, order: Order, source: (usize, usize), max_groups: usize) -> u16 {
        let groups = source.1.div_ceil(GROUP_TOKENS as usize);
        let has_room = |pass: &&mut Pass| pass.order == order && pass.jobs < MAX_JOBS;
        if let Some(pass) = self.passes.last_mut().filter(has_room) {
            if let Some(index) = self.sources.iter().rposition(|&known| known == source) {
                return pass.runs[index].first_group;
            }
            if pass.groups + groups <= max_groups && pass.runs.len() < MAX_RUNS {
                let first_group = pass.groups as u16;
                pass.runs.push(QuantizeRun {
                    first_block: pass.rows as u16,
                    input_row: source.0 as u16,
                    first_group,
                });
                pass.rows += source.1;
                pass.groups += groups;
                self.sources.push(source);
                return first_group;
            }
        }
        self.passes.push(Pass {
            order,
            runs: Vec::with_capacity(self.capacity),
            rows: 0,
            groups: 0,
            gemms: Vec::new(),
            device_places: None,
            jobs: 0,
        });
        self.sources.clear();
        self.place(order, source, max_groups)
    }
}

impl Pass {
    /// The index of the GEMM that takes such jobs. A new one has room for `capacity`.
    fn gemm_for(&mut self, kernel: Choice, layout: Layout, capacity: usize) -> usize {
        let fits = |known: &Gemm| (known.kernel, known.layout) == (kernel, layout);
        self.gemms.iter().position(fits).unwrap_or_else(|| {
            let jobs = Vec::with_capacity(capacity);
            self.gemms.push(Gemm { kernel, layout, jobs, device_jobs: None, token_blocks: 0 });
            self.gemms.len() - 1
        })
    }
}

impl Gemm {
    /// Whether its jobs are too many for a parameter block.
    pub fn has_job_table(&self) -> bool {
        self.jobs.len() > INLINE_JOBS
    }

    /// Whether no two blocks read the same weights.
    pub fn reads_once(&self) -> bool {
        self.device_jobs.map_or(self.token_blocks == self.jobs.len(), |jobs| jobs.read_once)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::backend::Weights;
    use crate::backend::cuda::gemm::grid::RowBlocks;
    use crate::backend::cuda::kernels::{Coding, Kernel};
    use crate::backend::scratch::ScratchSizes;
    use crate::formats::{Format, Spec};

    const Q4: Format = Format::Q4;

    fn formats() -> Vec<Format> {
        Format::all(64).chain([Format::Q4Grouped { group: 24 }]).collect()
    }

    fn passes(jobs: &[Job], tier: Tier) -> Vec<Pass> {
        let request = Gemms::new(jobs, Address(0), Address(0), Precision::ThreeLimbs);
        plan(&request, &Capabilities::of_tier(tier))
    }

    /// For each member, two jobs that read the same rows, as gate and up do.
    fn pairs(members: &[(Format, usize)], cols: usize, rows: usize) -> Vec<Job> {
        let (mut jobs, mut input_row) = (Vec::new(), 0);
        for &(format, tokens) in members {
            let weights =
                Weights { spec: Spec::new(format, cols, rows).unwrap(), address: Address(256) };
            for output_row in [2 * input_row, 2 * input_row + tokens] {
                jobs.push(Job { weights, input_row, output_row, rows: tokens });
            }
            input_row += tokens;
        }
        jobs
    }

    fn only_kernel(tier: Tier, tokens: usize, cols: usize) -> Kernel<GemmParams> {
        passes(&pairs(&[(Q4, tokens)], cols, 64), tier)[0].gemms[0].kernel.0
    }

    #[test]
    fn the_kernel_follows_the_tier_and_the_batch() {
        assert_eq!(only_kernel(Tier::Wgmma, 1, 6144), kernels::GEMV_2.of(Coding::Q4));
        assert_eq!(only_kernel(Tier::Wgmma, 64, 6144), kernels::GEMM_SM90.of(Coding::Q4));
        assert_eq!(only_kernel(Tier::Mma, 64, 6144), kernels::GEMM_SM80.of(Coding::Q4));
        assert_eq!(only_kernel(Tier::Portable, 64, 6144), kernels::GEMV_DP4A.of(Coding::Q4));
        assert_eq!(only_kernel(Tier::Wgmma, 64, 131_072), kernels::GEMV_4.of(Coding::Q4));
    }

    #[test]
    fn turing_takes_fp8_batches_through_the_gemv_on_tensor_cores() {
        let jobs = pairs(&[(Format::Fp8, 64)], 6144, 64);
        let request = Gemms::new(&jobs, Address(0), Address(0), Precision::ThreeLimbs);
        let turing = Capabilities { tiled_mma: false, ..Capabilities::of_tier(Tier::Mma) };
        assert_eq!(plan(&request, &turing)[0].gemms[0].kernel.0, kernels::GEMV_4.of(Coding::Fp8));
    }

    #[test]
    fn no_gguf_type_takes_the_f32_kernels_where_there_are_tensor_cores() {
        let [ampere, hopper] = [Tier::Mma, Tier::Wgmma].map(Capabilities::of_tier);
        let turing = Capabilities { tiled_mma: false, signed_grid: false, e4m3: false, ..ampere };
        for format in Format::all(64).filter(|format| format.is_gguf()) {
            for (tokens, cols) in [(1, 256), (4, 4096), (5, 4096), (512, 14336), (64, 131_072)] {
                let jobs = pairs(&[(format, tokens)], cols, 4096);
                let request = Gemms::new(&jobs, Address(0), Address(0), Precision::ThreeLimbs);
                let passes = [turing, ampere, hopper].map(|device| plan(&request, &device));
                for Choice(kernel, tiling) in passes.iter().flatten().map(|p| p.gemms[0].kernel) {
                    assert!(!matches!(tiling, Tiling::F32(..)), "{format} takes {kernel:?}");
                }
            }
        }
    }

    #[test]
    fn a_whole_uneven_group_is_one_launch_that_rounds_each_row_once() {
        let members: Vec<_> = (0..64).map(|index| (Q4, 1 + index % 31)).collect();
        let passes = passes(&pairs(&members, 6144, 2048), Tier::Wgmma);
        assert_eq!((passes.len(), passes[0].gemms.len()), (1, 1));
        assert_eq!(passes[0].rows, members.iter().map(|member| member.1).sum());
    }

    #[test]
    fn columns_are_split_only_when_tiles_are_few() {
        let capabilities = Capabilities::of_tier(Tier::Wgmma);
        let splits = [16, 512].map(|tokens| {
            let jobs = pairs(&[(Q4, tokens)], 16384, 6144);
            passes(&jobs[..1], Tier::Wgmma)[0].gemms[0].grid(&capabilities).splits
        });
        assert_eq!(splits, [4, 1]);
    }

    #[test]
    fn tiles_shrink_where_that_fills_the_waves() {
        let shape = |format, cols, rows, tokens| {
            let jobs = pairs(&[(format, tokens)], cols, rows);
            let gemm = &mut passes(&jobs[..1], Tier::Wgmma)[0].gemms[0];
            gemm.fill_waves(&Capabilities::of_tier(Tier::Wgmma));
            gemm.block_shape()
        };
        assert_eq!(shape(Q4, 16384, 6144, 512), (192, 64));
        assert_eq!(shape(Format::Q4_0, 14336, 4096, 512), (128, 64));
        assert_eq!(shape(Format::Q4_0, 4096, 14336, 8), (128, 8));
        assert_eq!(shape(Format::Q8, 4096, 14336, 64), (128, 64));
        // Two even token blocks, and no narrow ones that would unpack the weights four times.
        assert_eq!(shape(Q4, 4096, 28672, 96), (192, 48));
        assert!(shape(Format::Q4_0, 4096, 28672, 64).1 >= 32);
    }

    #[test]
    fn a_small_gemv_takes_shorter_segments_where_no_bit_depends_on_them() {
        let capabilities = Capabilities::of_tier(Tier::Wgmma);
        let stages = |format, cols, rows| {
            let jobs = pairs(&[(format, 2)], cols, rows);
            let gemm = &mut passes(&jobs[..1], Tier::Wgmma)[0].gemms[0];
            gemm.fill_waves(&capabilities);
            gemm.kernel.segment_stages(&gemm.layout)
        };
        let shapes = [(2048, 6144), (2048, 14336), (4096, 6144)];
        assert_eq!(shapes.map(|(cols, rows)| stages(Q4, cols, rows)), [2, 4, 4]);
        assert_eq!(shapes.map(|(cols, rows)| stages(Format::Q4_0, cols, rows)), [4; 3]);
    }

    #[test]
    fn short_tiles_fill_the_last_wave() {
        let capabilities = Capabilities::of_tier(Tier::Wgmma);
        let jobs = pairs(&[(Format::Q4K, 512)], 4096, 14336);
        let gemm = &mut passes(&jobs[..1], Tier::Wgmma)[0].gemms[0];
        gemm.fill_waves(&capabilities);
        assert_eq!(gemm.block_shape(), (192, 64));
        assert_eq!(gemm.grid(&capabilities).rows, RowBlocks { count: 82, full: 60 });
    }

    #[test]
    fn only_large_batches_on_hopper_are_rounded_to_f16() {
        let rounds = |tier, tokens| {
            let jobs = pairs(&[(Format::Q4_0, tokens)], 4096, 64);
            let request = Gemms::new(&jobs, Address(0), Address(0), Precision::F16);
            plan(&request, &Capabilities::of_tier(tier))[0].order == Order::RoundedHalves
        };
        assert!(rounds(Tier::Wgmma, 17) && !rounds(Tier::Wgmma, 16) && !rounds(Tier::Mma, 512));
    }

    #[test]
    fn an_l2_prefetch_stays_within_the_cache_and_the_weights() {
        let fetched = |experts, cols, rows, cache_bytes| {
            let passes = passes(&pairs(&vec![(Q4, 1); experts], cols, rows), Tier::Wgmma);
            let start = passes[0].gemms[0].l2_prefetch(cache_bytes);
            let further = passes[0].quantize_launch(&start, 0).blocks - passes[0].rows;
            (start.matrices, start.pieces * L2_PREFETCH_PIECE_BYTES, further as u32)
        };
        assert_eq!(fetched(64, 6144, 2048, 16 << 20), (16, 1 << 20, L2_PREFETCH_BLOCKS));
        assert_eq!(fetched(1, 1024, 64, 16 << 20), (2, 1024 * 64 / 2, L2_PREFETCH_BLOCKS));
        assert_eq!(fetched(1, 64, 16, 16 << 20), (2, 0, 0));
        assert_eq!(fetched(8, 6144, 2048, 0), (0, 0, 0));
    }

    #[test]
    fn few_rows_leave_most_sms_to_their_gemm_and_prefetch_for_it() {
        let capabilities = Capabilities::of_tier(Tier::Wgmma);
        let plan = |format, tokens| {
            let pass = &passes(&pairs(&[(format, tokens)], 16384, 6144), Tier::Wgmma)[0];
            let blocks = tokens << pass.row_block_shift(&capabilities);
            (blocks, pass.l2_prefetch_bytes(false, &capabilities) >> 20)
        };
        assert_eq!(
            [4, 16, 32, 64].map(|rows| plan(Q4, rows)),
            [(16, 6), (32, 6), (32, 6), (64, 0)]
        );
        assert_eq!(plan(Format::Q4K, 32), (128, 6));
    }

    #[test]
    fn blocks_pair_up_for_wide_tiles_in_an_even_number_of_row_blocks() {
        let capabilities = Capabilities::of_tier(Tier::Wgmma);
        let grid = |rows, tokens| {
            let jobs = pairs(&[(Q4, tokens)], 512, rows);
            let grid = passes(&jobs[..1], Tier::Wgmma)[0].gemms[0].grid(&capabilities);
            (grid.paired, grid.looping_blocks, grid.launch.blocks)
        };
        assert_eq!(grid(384, 64), (true, 2, 2));
        assert_eq!(grid(384, 16), (false, 2, 2));
        assert_eq!(grid(576, 64), (false, 3, 4));
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn every_output_row_is_computed_once_from_its_input_row_within_scratch(
            members in prop::collection::vec((prop::sample::select(formats()), 1..400usize), 1..80),
            cols in prop::sample::select(&[1, 130, 6144, 100_000, 5_000_000][..]),
            rows in 1..7000usize,
            tier in prop::sample::select(&[Tier::Portable, Tier::Mma, Tier::Wgmma][..]),
            scratch in ScratchSizes::any(),
        ) {
            let device = Capabilities { scratch, ..Capabilities::of_tier(tier) };
            let multiple = members.iter().map(|member| member.0.col_multiple()).max().unwrap();
            let jobs = pairs(&members, usize::next_multiple_of(cols, multiple), rows);
            let mut expected: Vec<_> =
                jobs.iter().flat_map(|job| (0..job.rows).map(|i| (job.output_row + i, job.input_row + i))).collect();
            let mut computed = Vec::new();
            let request = Gemms::new(&jobs, Address(0), Address(0), Precision::ThreeLimbs);
            for mut pass in plan(&request, &device) {
                pass.gemms.iter_mut().for_each(|gemm| gemm.fill_waves(&device));
                let bytes = pass.groups * group_bytes(pass.order, &pass.gemms[0].layout).iter().sum::<usize>();
                prop_assert!(pass.runs.len() <= MAX_RUNS && (bytes <= scratch.activations() || pass.groups == 1));
                for gemm in &pass.gemms {
                    let grid = gemm.grid(&device);
                    let (block_rows, _) = gemm.block_shape();
                    prop_assert!(gemm.jobs.len() <= MAX_JOBS);
                    let short = (grid.rows.count - grid.rows.full) * (WARPGROUP_WARPS * TILE_ROWS) as usize;
                    let covered = grid.rows.count * block_rows - short;
                    let last = if short > 0 { block_rows - short / (grid.rows.count - grid.rows.full) } else { block_rows };
                    prop_assert!((covered - last + 1..=covered).contains(&rows));
                    prop_assert!(grid.splits == 1 || grid.blocks * gemm.kernel.partial_bytes(&gemm.layout) <= scratch.partials());
                    prop_assert!(!grid.paired || (grid.rows.count | grid.looping_blocks) % 2 == 0);
                    for job in &gemm.jobs {
                        let run = pass.runs.iter().find(|run| run.first_group == job.first_group).unwrap();
                        let first = (usize::from(job.output_row), usize::from(run.input_row));
                        computed.extend((0..usize::from(job.tokens)).map(|i| (first.0 + i, first.1 + i)));
                    }
                }
            }
            expected.sort_unstable();
            computed.sort_unstable();
            prop_assert_eq!(computed, expected);
        }
    }
}
