//! Plans a routed layer without its ids: windows of the sorted picks, and grids for the worst case.

use super::plan::{self, DeviceJobs, Pass};
use crate::address::Address;
use crate::backend::cuda::kernels::Capabilities;
use crate::backend::cuda::params::*;
use crate::backend::routed::{Catalog, Kind, Picks, RoutedRequest};
use crate::backend::scratch::ScratchSizes;
use crate::backend::{Gemms, Job, MAX_REQUEST_ROWS, Weights};

/// Gate and up each take a row number, and as many token blocks at worst.
pub(super) const MAX_WINDOW_ROWS: usize = MAX_REQUEST_ROWS / 4;

/// A quantize launch and its GEMMs, whose tables are still to be placed.
pub(super) struct RoutedPass {
    pub pass: Pass,
    pub is_down: bool,
    /// For each GEMM.
    pub tables: Vec<JobTable>,
}

pub(super) struct RoutedPlan {
    /// The sorted picks that go through the experts at a time.
    pub window_rows: usize,
    /// Whether the outputs of all windows fit the workspace, and so are combined once.
    pub keeps_outputs: bool,
    /// Those of gate and up come first.
    pub passes: Vec<RoutedPass>,
}

/// The most blocks of `block` rows that `rows` rows take, if each of `owners` starts a new one.
fn worst_blocks(rows: usize, owners: usize, block: usize) -> usize {
    if owners == 0 { 0 } else { (rows + (block - 1) * owners.min(rows)) / block }
}

/// The pass that matrices of this kind would get if they shared the picks, so many to each.
fn sample_pass(request: &RoutedRequest, kind: Kind, rows: usize, device: &Capabilities) -> Pass {
    let count = (request.tokens * request.top_k / rows).clamp(1, MAX_JOBS);
    let nowhere = Address::default();
    let weights = Weights { spec: kind.spec, address: nowhere };
    let jobs =
        vec![Job { weights, input_row: 0, output_row: 0, rows: rows.min(MAX_JOB_TOKENS) }; count];
    plan::plan(&Gemms::new(&jobs, nowhere, nowhere, request.precision), device).swap_remove(0)
}

/// The rows of a window, and whether all outputs are kept.
fn window(request: &RoutedRequest, passes: &[RoutedPass], scratch: ScratchSizes) -> (usize, bool) {
    let picks = request.tokens * request.top_k;
    let [hidden_bytes, output_bytes] =
        [2 * request.hidden(), request.width()].map(|floats| floats * size_of::<f32>());
    let keeps_outputs = matches!(request.picks, Picks::Host { .. })
        || picks * output_bytes <= scratch.routed_outputs();
    let in_workspace = if keeps_outputs {
        (scratch.workspace - scratch.routed_outputs().min(picks * output_bytes)) / hidden_bytes
    } else {
        scratch.workspace / (hidden_bytes + output_bytes)
    };
    let in_scratch = passes.iter().map(|RoutedPass { pass, .. }| {
        let bytes: usize = plan::group_bytes(pass.order, &pass.gemms[0].layout).iter().sum();
        let (groups, group) = (scratch.activations() / bytes, GROUP_TOKENS as usize);
        groups.max((groups * group).saturating_sub((group - 1) * request.experts.len()))
    });
    let most = in_scratch.fold(in_workspace, usize::min).clamp(1, MAX_WINDOW_ROWS);
    (picks.div_ceil(picks.div_ceil(most)), keeps_outputs)
}

/// `usual_rows` is what a busy expert is expected to get. It chooses kernels, which take any number.
pub(super) fn plan(
    request: &RoutedRequest,
    catalog: &Catalog,
    usual_rows: usize,
    device: &Capabilities,
) -> RoutedPlan {
    let mut passes: Vec<RoutedPass> = Vec::new();
    for (number, &(kind, _)) in catalog.kinds.iter().enumerate() {
        let mut pass = sample_pass(request, kind, usual_rows, device);
        let block_tokens = pass.gemms[0].block_shape().1 as u32;
        let table = JobTable { block_tokens, kind: number as u32, ..Default::default() };
        let key = (kind.is_down, pass.order);
        match passes.iter_mut().find(|known| (known.is_down, known.pass.order) == key) {
            Some(known) => {
                known.pass.gemms.append(&mut pass.gemms);
                known.tables.push(table);
            }
            None => passes.push(RoutedPass { pass, is_down: kind.is_down, tables: vec![table] }),
        }
    }
    passes.sort_by_key(|pass| pass.is_down);
    let (rows, keeps_outputs) = window(request, &passes, device.scratch);
    for RoutedPass { pass, tables, .. } in &mut passes {
        pass.runs.clear();
        pass.rows = rows;
        pass.groups = worst_blocks(rows, request.experts.len(), GROUP_TOKENS as usize);
        for (gemm, table) in pass.gemms.iter_mut().zip(tables) {
            let block = table.block_tokens as usize;
            let owners = catalog.kinds[table.kind as usize].1;
            gemm.jobs.clear();
            gemm.token_blocks = owners.map(|owners| worst_blocks(rows, owners, block)).iter().sum();
            gemm.device_jobs =
                Some(DeviceJobs { table: Address::default(), read_once: usual_rows <= block });
            table.token_blocks = gemm.token_blocks as u32;
        }
    }
    RoutedPlan { window_rows: rows, keeps_outputs, passes }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::backend::alarm::{Alarm, Cause};
    use crate::formats::{Format, Spec};
    use crate::settings::{Precision, Tier};

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn no_routing_needs_more_blocks_than_the_worst_case(
            counts in prop::collection::vec(0..200usize, 1..50),
            block in prop::sample::select(&[1, 2, 4, 8, 32, 64][..]),
        ) {
            let blocks: usize = counts.iter().map(|count| count.div_ceil(block)).sum();
            prop_assert!(blocks <= worst_blocks(counts.iter().sum(), counts.len(), block));
        }

        #[test]
        fn a_window_fits_scratch_and_sixteen_bits(
            format in prop::sample::select(Format::all(64).collect::<Vec<_>>()),
            width in prop::sample::select(&[256, 2048, 7168][..]),
            hidden in prop::sample::select(&[256, 768, 14336][..]),
            count in 1..=MAX_EXPERTS,
            tokens in prop::sample::select(&[1, 16, 512, 8192, 131_072][..]),
            scratch in ScratchSizes::any(),
        ) {
            let nowhere = Address::default();
            let matrix = |cols, rows| Weights { spec: Spec::new(format, cols, rows).unwrap(), address: nowhere };
            let experts = vec![[matrix(width, hidden), matrix(width, hidden), matrix(hidden, width)]; count];
            let catalog = std::sync::Arc::new(Catalog::new(&experts));
            let outside = Alarm::new(nowhere, Cause::Expert);
            let request = RoutedRequest {
                experts: experts.into(), biases: [None; MATRICES], activation: Default::default(),
                picks: Picks::Device { ids: nowhere, weights: nowhere, catalog: catalog.clone(), entries: nowhere, outside },
                tokens, top_k: 8, input: nowhere, residual: None, output: nowhere,
                precision: Precision::ThreeLimbs,
            };
            let device = Capabilities { scratch, ..Capabilities::of_tier(Tier::Wgmma) };
            let planned = plan(&request, &catalog, tokens, &device);
            let outputs = if planned.keeps_outputs { 8 * tokens } else { planned.window_rows };
            prop_assert!(4 * (outputs * width + 2 * planned.window_rows * hidden) <= scratch.workspace);
            prop_assert_eq!(planned.passes.len(), 2);
            for RoutedPass { pass, .. } in &planned.passes {
                let bytes: usize = plan::group_bytes(pass.order, &pass.gemms[0].layout).iter().sum();
                prop_assert!(pass.groups * bytes <= scratch.activations());
                prop_assert!(pass.groups.max(pass.gemms[0].token_blocks) <= u16::MAX.into());
            }
        }
    }
}
