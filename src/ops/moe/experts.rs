//! Gated MLPs, alone and in groups.

use super::expert_pass::{Group, Matrices};
use super::group_stats::count_group;
use crate::backend::routed::ExpertWeights;
use crate::device::Device;
use crate::error::{Result, check_up_to, ensure};
use crate::formats::Format;
use crate::operand::{Input, Output};
use crate::ops::pipeline::{PhaseTimes, Rows};
use crate::settings::{self, Precision};
use crate::tensor::Tensor;

/// The most experts in one group.
pub(crate) const MAX_GROUP: usize = 64;
/// The int4 mode needs both dimensions to be multiples of this.
const INT4_ALIGNMENT: usize = 32;

/// The MLP `down · (silu(gate · x) ⊙ (up · x))`. An E8 `down` gets that hidden vector rotated.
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

    fn hidden(&self) -> usize {
        self.gate.spec().rows()
    }

    pub(super) fn device(&self) -> &'a Device {
        self.gate.device()
    }

    pub(super) fn matrices(&self) -> Matrices {
        Matrices { gate: self.gate.weights(), up: self.up.weights(), down: self.down.weights() }
    }

    pub(super) fn weights(&self) -> ExpertWeights {
        [self.gate, self.up, self.down].map(Tensor::weights)
    }

    /// Checks that another expert has the shape and the device of this one.
    pub(super) fn check_belongs_with(&self, other: &Expert, index: usize) -> Result<()> {
        self.check_same_shape(other, index)?;
        ensure!(
            other.device() == self.device(),
            "expert {index} is on another device than the first"
        );
        Ok(())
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

/// `y[s] = expert(x[s])` for each of `rows` rows.
pub fn expert_mlp(expert: Expert, x: Input, y: Output, rows: usize) -> Result<()> {
    let group = Group::new(vec![(expert.matrices(), rows)], settings::precision()?);
    run(group, expert.device(), x, y, None)
}

/// Applies each expert, paired with its row count, to the next rows of `x` and `y`.
pub fn expert_group(members: &[(Expert, usize)], x: Input, y: Output) -> Result<()> {
    let mut group = checked_group(members)?;
    let int4 = settings::int4_min_rows()?.is_some_and(|min_rows| {
        members.iter().all(|(expert, rows)| expert.suits_int4() && *rows as u64 >= min_rows)
    });
    if int4 {
        group.precision = Precision::Int4;
    }
    run_counted(group, members, x, y)
}

/// [`expert_group`] without the int4 and f16 modes, whose use depends on the other rows.
pub fn expert_group_pinned(members: &[(Expert, usize)], x: Input, y: Output) -> Result<()> {
    let mut group = checked_group(members)?;
    if group.precision == Precision::F16 {
        group.precision = Precision::ThreeLimbs;
    }
    run_counted(group, members, x, y)
}

/// Checks that the experts are few enough, of one shape, and on one device.
pub(super) fn check_members<T>(members: &[(Expert, T)]) -> Result<()> {
    check_up_to("count", members.len(), MAX_GROUP)?;
    let first = members[0].0;
    for (index, (expert, _)) in members.iter().enumerate() {
        first.check_belongs_with(expert, index)?;
    }
    Ok(())
}

/// The sum of the row counts, which like each of them must be a positive 32-bit integer.
pub(crate) fn total_rows(members: &[(Expert, usize)]) -> Result<usize> {
    let mut total = 0usize;
    for (index, &(_, rows)) in members.iter().enumerate() {
        ensure!(rows > 0, "rows[{index}] must be positive, got 0");
        total = total.saturating_add(rows);
    }
    check_up_to("the sum of rows", total, i32::MAX as usize)?;
    Ok(total)
}

pub(super) fn checked_group(members: &[(Expert, usize)]) -> Result<Group> {
    check_members(members)?;
    total_rows(members)?;
    let members = members.iter().map(|(expert, rows)| (expert.matrices(), *rows)).collect();
    Ok(Group::new(members, settings::precision()?))
}

fn run_counted(group: Group, members: &[(Expert, usize)], x: Input, y: Output) -> Result<()> {
    let (device, rows) = (members[0].0.device(), group.total_rows());
    let mut times = PhaseTimes::default();
    run(group, device, x, y, settings::profiling()?.then_some(&mut times))?;
    count_group(device.ordinal(), members.len(), rows, times);
    Ok(())
}

fn run(
    mut group: Group,
    device: &Device,
    x: Input,
    y: Output,
    times: Option<&mut PhaseTimes>,
) -> Result<()> {
    let mut rows = Rows::new(x, y, group.total_rows(), group.widths())?;
    group.share_equal_rows(&mut rows);
    let backend = &mut *device.lock()?;
    let chunking = group.chunking(backend.scratch());
    rows.run(backend, chunking, times, |backend, chunk| group.queue(backend, chunk))
}
