//! Expert MLPs: one, a group, and a whole routed layer.

use std::ffi::c_int;
use std::sync::Arc;

use super::ColiCudaTensor;
use super::args::{Place, count_up_to, map_rows, positive, slice};
use super::guard::compute;
use super::state;
use crate::error::{Error, Result};
use crate::ops::experts::{Expert, MAX_GROUP};
use crate::ops::moe::{MAX_EXPERTS, Routing};
use crate::tensor::Tensor;

/// The gate, up and down tensors of an expert, kept alive for a call.
struct Held([Arc<Tensor>; 3]);

impl Held {
    fn new([gate, up, down]: [*mut ColiCudaTensor; 3]) -> Result<Self> {
        Ok(Self([
            state::tensor("gate", gate)?,
            state::tensor("up", up)?,
            state::tensor("down", down)?,
        ]))
    }

    fn expert(&self) -> Result<Expert<'_>> {
        Expert::new(&self.0[0], &self.0[1], &self.0[2])
    }
}

type Handles = *const *mut ColiCudaTensor;

/// The caller's arrays of gate, up and down handles.
struct Table<'a>([&'a [*mut ColiCudaTensor]; 3]);

impl Table<'_> {
    /// # Safety
    /// Each array must be NULL or hold `count` handles.
    unsafe fn new([gates, ups, downs]: [Handles; 3], count: usize) -> Result<Self> {
        // SAFETY: the caller vouches for the lengths.
        unsafe {
            Ok(Self([
                slice("gates", gates, count)?,
                slice("ups", ups, count)?,
                slice("downs", downs, count)?,
            ]))
        }
    }

    fn hold(&self, index: usize) -> Result<Held> {
        Held::new(self.0.map(|handles| handles[index]))
            .map_err(|error| Error::invalid(format!("expert {index}: {error}")))
    }
}

/// `y[s] = down (silu(gate x[s]) * (up x[s]))`, with `x` and `y` both `[S,D]`.
///
/// `gate` and `up` map `D` values to a hidden size and `down` maps back. They share a device and may
/// differ in format.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_expert_mlp(
    gate: *mut ColiCudaTensor,
    up: *mut ColiCudaTensor,
    down: *mut ColiCudaTensor,
    y: *mut f32,
    x: *const f32,
    S: c_int,
) -> c_int {
    compute("expert_mlp", || {
        let held = Held::new([gate, up, down])?;
        let (expert, rows) = (held.expert()?, positive("S", S)?);
        let widths = (expert.width(), expert.width());
        // SAFETY: the caller passes `S` rows of x and y.
        unsafe {
            map_rows(Place::Host, (x, y), rows, widths, |x, y| {
                crate::expert_mlp(expert, x, y, rows)
            })
        }
    })
}

/// Runs 1 to 64 experts of one shape on one device. Expert `c` owns the next `rows[c]` rows of `x`
/// and of `y`. Experts may repeat and formats may differ.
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
    compute("expert_group", || {
        let count = count_up_to("count", count, MAX_GROUP)?;
        // SAFETY: the caller passes `count` entries in each array.
        let (table, rows) =
            unsafe { (Table::new([gates, ups, downs], count)?, slice("rows", rows, count)?) };
        let held = (0..count).map(|index| table.hold(index)).collect::<Result<Vec<_>>>()?;
        let members = std::iter::zip(&held, rows)
            .map(|(held, &rows)| Ok((held.expert()?, positive("every entry of rows", rows)?)))
            .collect::<Result<Vec<_>>>()?;
        let total = members.iter().map(|&(_, rows)| rows).sum();
        let width = members[0].0.width();
        // SAFETY: the caller passes that many rows of x and y.
        unsafe {
            map_rows(Place::Host, (x, y), total, (width, width), |x, y| {
                crate::expert_group(&members, x, y)
            })
        }
    })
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
                held[index] = Some(table.hold(index)?);
            }
        }
        // With nothing routed, any live entry serves to give the width of the zero rows.
        if held.iter().all(Option::is_none)
            && let Some((index, entry)) =
                (0..count).find_map(|index| Some((index, table.hold(index).ok()?)))
        {
            held[index] = Some(entry);
        }
        let experts = held.iter().map(|held| held.as_ref().map(Held::expert).transpose());
        let experts = experts.collect::<Result<Vec<_>>>()?;
        let first = experts.iter().flatten().next();
        let width = first
            .ok_or_else(|| Error::invalid("every entry of the table is NULL or stale"))?
            .width();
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
