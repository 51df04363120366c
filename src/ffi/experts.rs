//! Expert MLPs: one, a group, and a whole routed layer.

use std::ffi::c_int;
use std::sync::Arc;

use super::ColiCudaTensor;
use super::args::{Place, count_up_to, map_rows, positive, slice};
use super::guard::compute;
use super::handles::{TENSORS, View};
use crate::backend::cuda::params::MAX_EXPERTS;
use crate::error::{Error, Result};
use crate::operand::{Input, Output};
use crate::ops::moe::experts::{Expert, MAX_GROUP, total_rows};
use crate::ops::moe::routed::Routing;
use crate::tensor::Tensor;

type Tensors<'a> = View<'a, ColiCudaTensor, Tensor>;

/// `collect`, which for results would grow its vector step by step.
fn try_collect<T>(items: impl ExactSizeIterator<Item = Result<T>>) -> Result<Vec<T>> {
    let mut all = Vec::with_capacity(items.len());
    for item in items {
        all.push(item?);
    }
    Ok(all)
}

/// The gate, up and down tensors of an expert, kept alive for a call.
pub(super) struct Held(pub [Arc<Tensor>; 3]);

impl Held {
    fn new(tensors: &Tensors, [gate, up, down]: [*mut ColiCudaTensor; 3]) -> Result<Self> {
        Ok(Self([tensors.get("gate", gate)?, tensors.get("up", up)?, tensors.get("down", down)?]))
    }

    fn expert(&self) -> Result<Expert<'_>> {
        Expert::new(&self.0[0], &self.0[1], &self.0[2])
    }
}

pub(super) type Handles = *const *mut ColiCudaTensor;

/// The caller's arrays of gate, up and down handles.
pub(super) struct Table<'a>([&'a [*mut ColiCudaTensor]; 3]);

impl Table<'_> {
    /// # Safety
    /// Each array must be NULL or hold `count` handles.
    pub unsafe fn new([gates, ups, downs]: [Handles; 3], count: usize) -> Result<Self> {
        // SAFETY: the caller vouches for the lengths.
        unsafe {
            Ok(Self([
                slice("gates", gates, count)?,
                slice("ups", ups, count)?,
                slice("downs", downs, count)?,
            ]))
        }
    }

    pub fn hold(&self, tensors: &Tensors, index: usize) -> Result<Held> {
        Held::new(tensors, self.0.map(|handles| handles[index]))
            .map_err(|error| error.context(format_args!("expert {index}")))
    }
}

/// The experts of a group, kept alive for a call.
pub(super) struct HeldGroup(Vec<Held>);

impl HeldGroup {
    /// # Safety
    /// Each array must be NULL or hold `count` handles.
    pub unsafe fn new(arrays: [Handles; 3], count: c_int) -> Result<Self> {
        let count = count_up_to("count", count, MAX_GROUP)?;
        // SAFETY: the caller vouches for the lengths.
        let table = unsafe { Table::new(arrays, count) }?;
        let tensors = TENSORS.view();
        try_collect((0..count).map(|index| table.hold(&tensors, index))).map(Self)
    }

    /// Pairs each expert with the next of `values`.
    pub fn with<T>(
        &self,
        values: impl ExactSizeIterator<Item = Result<T>>,
    ) -> Result<Vec<(Expert<'_>, T)>> {
        try_collect(self.0.iter().zip(values).map(|(held, value)| Ok((held.expert()?, value?))))
    }

    /// Pairs each expert with its row count, and gives the shape of all their rows.
    ///
    /// # Safety
    /// `rows` must be NULL or hold a count for each expert.
    pub unsafe fn with_rows(&self, rows: *const c_int) -> Result<(Members<'_>, [usize; 2])> {
        // SAFETY: the caller vouches for the length.
        let rows = unsafe { slice("rows", rows, self.0.len()) }?;
        let members = self.with(rows.iter().map(|&rows| positive("every entry of rows", rows)))?;
        let shape = [total_rows(&members)?, members[0].0.width()];
        Ok((members, shape))
    }
}

type Members<'a> = Vec<(Expert<'a>, usize)>;

/// # Safety
/// Unless NULL, `x` and `y` must hold `S` rows.
unsafe fn run_single(
    handles: [*mut ColiCudaTensor; 3],
    rows: (*const f32, *mut f32),
    S: c_int,
) -> Result<()> {
    let held = Held::new(&TENSORS.view(), handles)?;
    let (expert, count) = (held.expert()?, positive("S", S)?);
    let widths = (expert.width(), expert.width());
    // SAFETY: the caller vouches for both arrays.
    unsafe {
        map_rows(Place::Host, rows, count, widths, |x, y| crate::expert_mlp(expert, x, y, count))
    }
}

/// # Safety
/// Unless NULL, each array must hold `count` entries, and `x` and `y` the rows that those name.
unsafe fn run_group(
    (arrays, rows, count): ([Handles; 3], *const c_int, c_int),
    x_and_y: (*const f32, *mut f32),
    run: impl FnOnce(&[(Expert, usize)], Input, Output) -> Result<()>,
) -> Result<()> {
    // SAFETY: the caller vouches for all arrays.
    unsafe {
        let held = HeldGroup::new(arrays, count)?;
        let (members, [total, width]) = held.with_rows(rows)?;
        map_rows(Place::Host, x_and_y, total, (width, width), |x, y| run(&members, x, y))
    }
}

/// `y[s] = down (silu(gate x[s]) * (up x[s]))`, with `x` and `y` both `[S,D]`.
///
/// `gate` and `up` map `D` values to a hidden size and `down` maps back. They share a device and may
/// differ in format. If `down` has format 6, the hidden vector is rotated as that format expects.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_expert_mlp(
    gate: *mut ColiCudaTensor,
    up: *mut ColiCudaTensor,
    down: *mut ColiCudaTensor,
    y: *mut f32,
    x: *const f32,
    S: c_int,
) -> c_int {
    // SAFETY: the caller passes `S` rows of x and y.
    compute("expert_mlp", || unsafe { run_single([gate, up, down], (x, y), S) })
}

/// `coli_cuda_expert_mlp`. The name permits 16-bit arithmetic, which this library does not need.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_shared_mlp_w4a16(
    gate: *mut ColiCudaTensor,
    up: *mut ColiCudaTensor,
    down: *mut ColiCudaTensor,
    y: *mut f32,
    x: *const f32,
    S: c_int,
) -> c_int {
    // SAFETY: the caller passes `S` rows of x and y.
    compute("shared_mlp_w4a16", || unsafe { run_single([gate, up, down], (x, y), S) })
}

/// Runs 1 to 64 experts of one shape on one device. Expert `c` owns the next `rows[c]` rows of `x`
/// and of `y`, up to 2^31 - 1 in all. Experts may repeat and formats may differ.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_expert_group(
    gates: *const *mut ColiCudaTensor,
    ups: *const *mut ColiCudaTensor,
    downs: *const *mut ColiCudaTensor,
    rows: *const c_int,
    count: c_int,
    y: *mut f32,
    x: *const f32,
) -> c_int {
    let group = ([gates, ups, downs], rows, count);
    // SAFETY: the caller passes arrays of the documented sizes.
    compute("expert_group", || unsafe { run_group(group, (x, y), crate::expert_group) })
}

/// `coli_cuda_expert_group`. With `pin_small_batch`, `COLI_CUDA_TC_INT4` and `COLI_CUDA_F16` do not
/// apply, so a row's bits never depend on the others.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_expert_group_pinned(
    gates: *const *mut ColiCudaTensor,
    ups: *const *mut ColiCudaTensor,
    downs: *const *mut ColiCudaTensor,
    rows: *const c_int,
    count: c_int,
    y: *mut f32,
    x: *const f32,
    pin_small_batch: c_int,
) -> c_int {
    let group = ([gates, ups, downs], rows, count);
    let run = if pin_small_batch == 0 { crate::expert_group } else { crate::expert_group_pinned };
    // SAFETY: the caller passes arrays of the documented sizes.
    compute("expert_group_pinned", || unsafe { run_group(group, (x, y), run) })
}

/// The arguments of a routed layer, apart from its rows.
struct Layer {
    arrays: [Handles; 3],
    count: c_int,
    expert_ids: *const c_int,
    route_weights: *const f32,
    top_k: c_int,
}

impl Layer {
    /// # Safety
    /// Every pointer must be NULL or valid for the size that the other arguments imply.
    unsafe fn run(&self, place: Place, rows: (*const f32, *mut f32), S: c_int) -> Result<()> {
        let count = count_up_to("count", self.count, MAX_EXPERTS)?;
        let top_k = count_up_to("top_k", self.top_k, MAX_EXPERTS)?;
        let tokens = positive("S", S)?;
        // SAFETY: the caller vouches for the lengths.
        let (table, ids, weights) = unsafe {
            (
                Table::new(self.arrays, count)?,
                slice("expert_ids", self.expert_ids, tokens * top_k)?,
                slice("route_weights", self.route_weights, tokens * top_k)?,
            )
        };
        // Only routed entries are looked up, so a large table costs a decode step nothing.
        let mut held: Vec<Option<Held>> = std::iter::repeat_with(|| None).take(count).collect();
        for index in ids.iter().map(|&id| id as usize).filter(|&index| index < count) {
            if held[index].is_none() {
                held[index] = Some(table.hold(&TENSORS.view(), index)?);
            }
        }
        // With nothing routed, any live entry serves to give the width of the zero rows.
        if held.iter().all(Option::is_none)
            && let Some((index, entry)) =
                (0..count).find_map(|index| Some((index, table.hold(&TENSORS.view(), index).ok()?)))
        {
            held[index] = Some(entry);
        }
        let experts =
            try_collect(held.iter().map(|held| held.as_ref().map(Held::expert).transpose()))?;
        let first = experts.iter().flatten().next();
        let width =
            first.ok_or_else(|| Error::stale("every entry of the table is NULL or stale"))?.width();
        let routing = Routing { ids, weights, top_k };
        // SAFETY: the caller passes `S` rows of x and y at `place`.
        unsafe {
            map_rows(place, rows, tokens, (width, width), |x, y| {
                crate::moe(&experts, routing, x, y, tokens)
            })
        }
    }
}

/// A routed layer: `y[s]` is the sum over `k` of `route_weights[s][k] * E(x[s])`, where `E` is entry
/// `expert_ids[s][k]` of the table and both arrays are `[S,top_k]`.
///
/// An id of -1 is skipped and an id may repeat. The table holds up to 4096 experts of one shape in
/// any formats, may have NULL entries that no id names, and may span devices, which then work at the
/// same time. Each device adds its picks in the order of `k`; devices are added by ordinal.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_moe(
    gates: *const *mut ColiCudaTensor,
    ups: *const *mut ColiCudaTensor,
    downs: *const *mut ColiCudaTensor,
    count: c_int,
    expert_ids: *const c_int,
    route_weights: *const f32,
    top_k: c_int,
    y: *mut f32,
    x: *const f32,
    S: c_int,
) -> c_int {
    let layer = Layer { arrays: [gates, ups, downs], count, expert_ids, route_weights, top_k };
    // SAFETY: the caller passes arrays of the documented sizes.
    compute("moe", || unsafe { layer.run(Place::Host, (x, y), S) })
}

/// `coli_cuda_moe` with `x_dev` and `y_dev` on the one device of the routed experts. Queued.
///
/// `expert_ids` and `route_weights` are host memory, consumed before the call returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_pipe_moe(
    gates: *const *mut ColiCudaTensor,
    ups: *const *mut ColiCudaTensor,
    downs: *const *mut ColiCudaTensor,
    count: c_int,
    expert_ids: *const c_int,
    route_weights: *const f32,
    top_k: c_int,
    y_dev: *mut f32,
    x_dev: *const f32,
    S: c_int,
) -> c_int {
    let layer = Layer { arrays: [gates, ups, downs], count, expert_ids, route_weights, top_k };
    // SAFETY: the caller passes arrays of the documented sizes.
    compute("pipe_moe", || unsafe { layer.run(Place::Device, (x_dev, y_dev), S) })
}
