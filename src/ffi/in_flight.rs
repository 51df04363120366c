//! Expert groups that one call starts and another finishes.

use std::ffi::c_int;

use super::ColiCudaTensor;
use super::args::{Place, copied_floats, count_up_to, positive, slice, words};
use super::experts::HeldGroup;
use super::guard::{status, value_or};
use super::state;
use crate::error::Result;
use crate::runtime::MAX_DEVICES;

/// Starts `coli_cuda_expert_group` on up to 1024 rows, and returns without waiting for it.
///
/// A device has one group in flight at a time. Any other call may come before the take.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_expert_group_issue(
    gates: *const *mut ColiCudaTensor,
    ups: *const *mut ColiCudaTensor,
    downs: *const *mut ColiCudaTensor,
    rows: *const c_int,
    count: c_int,
    x: *const f32,
) -> c_int {
    // SAFETY: the caller passes arrays of the documented sizes.
    status("expert_group_issue", || unsafe {
        let held = HeldGroup::new([gates, ups, downs], count)?;
        let (members, shape) = held.with_rows(rows)?;
        crate::expert_group_issue(&members, Place::Host.array("x", x, shape)?.input()?)
    })
}

/// Waits for a device's group in flight. NULL if there is none or it failed.
///
/// The rows belong to the library, and last until the device's next issue or `coli_cuda_shutdown`.
#[unsafe(no_mangle)]
pub extern "C" fn coli_cuda_expert_group_take(device: c_int) -> *const f32 {
    value_or("expert_group_take", std::ptr::null(), || {
        crate::expert_group_take(&state::device(device)?, <[f32]>::as_ptr)
    })
}

/// `partial_slot_dev` = the sum, in order, of `weights[c]` times expert `c` of one row. Queued.
///
/// Both device arrays are on `home_device`. The 1 to 64 experts may be on another, which then works
/// at the same time: leave the slot alone until `coli_cuda_expert_group_resident_take`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_expert_group_resident_issue(
    gates: *const *mut ColiCudaTensor,
    ups: *const *mut ColiCudaTensor,
    downs: *const *mut ColiCudaTensor,
    weights: *const f32,
    count: c_int,
    home_device: c_int,
    x_src_dev: *const f32,
    partial_slot_dev: *mut f32,
) -> c_int {
    // SAFETY: the caller passes arrays of the documented sizes.
    status("expert_group_resident_issue", || unsafe {
        let held = HeldGroup::new([gates, ups, downs], count)?;
        let weights = copied_floats("weights", weights, count as usize)?;
        let members = held.with(weights.into_iter().map(Ok))?;
        let row = [1, members[0].0.width()];
        let x = words("x_src_dev", x_src_dev, row)?;
        let slot = words("partial_slot_dev", partial_slot_dev, row)?;
        crate::resident_issue(&members, &state::device(home_device)?, x, slot)
    })
}

/// `acc_dev[D]` = the sum, in order, of the `n_issued` rows of `slots_dev`, once the latest resident
/// issue of each of `devices` is done. Fails if one of them has never issued. Queued.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_expert_group_resident_take(
    home_device: c_int,
    devices: *const c_int,
    n_issued: c_int,
    slots_dev: *mut f32,
    acc_dev: *mut f32,
    D: c_int,
) -> c_int {
    // SAFETY: the caller passes arrays of the documented sizes.
    status("expert_group_resident_take", || unsafe {
        let (count, width) = (count_up_to("n_issued", n_issued, MAX_DEVICES)?, positive("D", D)?);
        let devices = slice("devices", devices, count)?.iter().copied().map(state::device);
        let devices = devices.collect::<Result<Vec<_>>>()?;
        let slots = words("slots_dev", slots_dev, [count, width])?;
        let sum = words("acc_dev", acc_dev, [1, width])?;
        crate::resident_take(&state::device(home_device)?, &devices, slots, sum)
    })
}
