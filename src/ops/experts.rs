//! Gated MLPs, alone and in groups.

use parking_lot::Mutex;

use super::rows::{Chunking, PhaseTimes, Rows};
use crate::backend::{
    Address, Backend, Job, MAX_REQUEST_ROWS, Precision, Products, WORKSPACE_BYTES,
};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::format::Format;
use crate::operand::{Input, Output};
use crate::settings;
use crate::tensor::Tensor;

/// The most experts in one group.
pub(crate) const MAX_GROUP: usize = 64;
/// The int4 mode needs both dimensions to be multiples of this.
const INT4_ALIGNMENT: usize = 32;

/// The MLP `down · (silu(gate · x) ⊙ (up · x))`.
#[derive(Clone, Copy)]
pub struct Expert<'a> {
    gate: &'a Tensor,
    up: &'a Tensor,
    down: &'a Tensor,
}

impl<'a> Expert<'a> {
    /// Checks that the three matrices fit together and share a device. Formats may differ.
    pub fn new(gate: &'a Tensor, up: &'a Tensor, down: &'a Tensor) -> Result<Self> {
        let (g, u, d) = (gate.spec(), up.spec(), down.spec());
        ensure!(
            (u.cols(), u.rows()) == (g.cols(), g.rows())
                && (d.rows(), d.cols()) == (g.cols(), g.rows()),
            "the expert's shapes do not match: gate is {g}, up is {u}, down is {d}"
        );
        ensure!(
            up.device() == gate.device() && down.device() == gate.device(),
            "gate, up and down are not on one device"
        );
        Ok(Self { gate, up, down })
    }

    /// The floats in an input row, and in an output row.
    pub fn width(&self) -> usize {
        self.gate.spec().cols()
    }

    pub(super) fn hidden(&self) -> usize {
        self.gate.spec().rows()
    }

    pub(super) fn device(&self) -> &'a Device {
        self.gate.device()
    }

    /// Workspace that one row needs for its gate and up values.
    pub(super) fn hidden_row_bytes(&self) -> usize {
        2 * self.hidden() * size_of::<f32>()
    }

    pub(super) fn check_same_shape(&self, other: &Expert, index: usize) -> Result<()> {
        ensure!(
            (other.width(), other.hidden()) == (self.width(), self.hidden()),
            "expert {index} has the shape {} x {}, but the first has {} x {}",
            other.width(),
            other.hidden(),
            self.width(),
            self.hidden()
        );
        Ok(())
    }

    fn suits_int4(&self) -> bool {
        [self.gate, self.up, self.down].iter().all(|tensor| {
            tensor.spec().format() == Format::Q4
                && tensor.spec().cols().is_multiple_of(INT4_ALIGNMENT)
        })
    }
}

/// One expert applied to a run of input rows.
pub(super) struct Assignment<'a> {
    pub expert: Expert<'a>,
    pub input_row: usize,
    pub rows: usize,
}

/// Experts of one shape on device rows. Their outputs follow each other in `output`.
pub(super) struct ExpertPass<'a> {
    pub assignments: &'a [Assignment<'a>],
    pub input: Address,
    pub gather: Option<&'a [u32]>,
    /// Room for [`Expert::hidden_row_bytes`] for every row.
    pub hidden: Address,
    pub output: Address,
    pub precision: Precision,
}

impl ExpertPass<'_> {
    /// The most rows in one pass: gate and up each take a row number.
    pub const MAX_ROWS: usize = MAX_REQUEST_ROWS / 2;

    /// Queues two products: gate and up together, then down, which applies SiLU as it reads.
    pub fn queue(&self, backend: &mut dyn Backend) -> Result<()> {
        let total: usize = self.assignments.iter().map(|assignment| assignment.rows).sum();
        let mut widening = Vec::with_capacity(2 * self.assignments.len());
        let mut narrowing = Vec::with_capacity(self.assignments.len());
        let mut row = 0;
        for &Assignment { expert, input_row, rows } in self.assignments {
            let job = |tensor: &Tensor, input_row, output_row| Job {
                weights: tensor.weights(),
                input_row,
                output_row,
                rows,
            };
            widening.push(job(expert.gate, input_row, row));
            widening.push(job(expert.up, input_row, total + row));
            narrowing.push(job(expert.down, row, row));
            row += rows;
        }
        backend.products(&Products {
            jobs: &widening,
            input: self.input,
            gate: None,
            gather: self.gather,
            output: self.hidden,
            precision: self.precision,
        })?;
        backend.products(&Products {
            jobs: &narrowing,
            input: self.hidden.plus_floats(total * self.assignments[0].expert.hidden()),
            gate: Some(self.hidden),
            gather: None,
            output: self.output,
            precision: self.precision,
        })
    }
}

/// Totals over all successful [`expert_group`] calls of the process.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GroupStats {
    /// Calls.
    pub calls: u64,
    /// Experts in them.
    pub experts: u64,
    /// Rows in them.
    pub rows: u64,
    /// Milliseconds copying in, computing and copying out, in calls under `COLI_CUDA_PROFILE`.
    pub phase_ms: [f64; 3],
}

static GROUP_STATS: Mutex<GroupStats> =
    Mutex::new(GroupStats { calls: 0, experts: 0, rows: 0, phase_ms: [0.0; 3] });

/// The totals so far. Nothing resets them.
pub fn group_stats() -> GroupStats {
    *GROUP_STATS.lock()
}

/// `y[s] = expert(x[s])` for each of `rows` rows.
pub fn expert_mlp(expert: Expert, x: Input, y: Output, rows: usize) -> Result<()> {
    run_group(&[(expert, rows)], x, y, settings::precision()?, None)
}

/// Applies each expert, paired with its row count, to the next rows of `x` and `y`.
pub fn expert_group(members: &[(Expert, usize)], x: Input, y: Output) -> Result<()> {
    let count = members.len();
    ensure!((1..=MAX_GROUP).contains(&count), "count must be 1 to {MAX_GROUP}, got {count}");
    let first = members[0].0;
    for (index, (expert, rows)) in members.iter().enumerate() {
        first.check_same_shape(expert, index)?;
        ensure!(
            expert.device() == first.device(),
            "expert {index} is on another device than the first"
        );
        ensure!(
            (1..=i32::MAX as usize).contains(rows),
            "rows[{index}] must be positive, got {rows}"
        );
    }
    let int4 = settings::int4_min_rows().is_some_and(|min_rows| {
        members.iter().all(|(expert, rows)| expert.suits_int4() && *rows as i64 >= min_rows)
    });
    let precision = if int4 { Precision::Int4 } else { settings::precision()? };
    let mut times = PhaseTimes::default();
    run_group(members, x, y, precision, settings::profiling().then_some(&mut times))?;

    let mut stats = GROUP_STATS.lock();
    stats.calls += 1;
    stats.experts += count as u64;
    stats.rows += members.iter().map(|&(_, rows)| rows as u64).sum::<u64>();
    for (total, time) in stats.phase_ms.iter_mut().zip(times) {
        *total += time.as_secs_f64() * 1e3;
    }
    Ok(())
}

fn run_group(
    members: &[(Expert, usize)],
    x: Input,
    y: Output,
    precision: Precision,
    times: Option<&mut PhaseTimes>,
) -> Result<()> {
    let first = members[0].0;
    let total = members.iter().map(|&(_, rows)| rows).sum();
    let mut rows = Rows::new(x, y, total, (first.width(), first.width()))?;
    // When decoding, hosts pass the same token once for each of its experts.
    let shared_row = total == members.len() && rows.collapse_equal_rows();
    let max_rows = ExpertPass::MAX_ROWS.min(WORKSPACE_BYTES / first.hidden_row_bytes());
    let chunking = Chunking { max_rows, ..Chunking::default() };
    rows.run(&mut *first.device().lock()?, chunking, times, |backend, chunk| {
        let mut assignments = Vec::with_capacity(members.len());
        let mut next = 0;
        for &(expert, rows) in members {
            let (start, end) = (chunk.rows.start.max(next), chunk.rows.end.min(next + rows));
            next += rows;
            if start < end {
                let input_row = if shared_row { 0 } else { start - chunk.rows.start };
                assignments.push(Assignment { expert, input_row, rows: end - start });
            }
        }
        let pass = ExpertPass {
            assignments: &assignments,
            input: chunk.input,
            gather: None,
            hidden: backend.workspace(chunk.rows.len() * first.hidden_row_bytes())?,
            output: chunk.output,
            precision,
        };
        pass.queue(backend)
    })
}
