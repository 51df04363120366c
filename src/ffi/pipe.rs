//! Device memory, and operations on device pointers.

use std::ffi::{c_int, c_void};

use super::ColiCudaTensor;
use super::args::{Place, check_pointer, map_rows, positive, slice, slice_mut, span};
use super::guard::{compute, status, value_or};
use super::state::{self, BUFFERS};
use crate::error::ensure;

/// Allocates device memory that `coli_cuda_stats` does not count. NULL on failure.
#[unsafe(no_mangle)]
pub extern "C" fn coli_cuda_pipe_alloc(device: c_int, bytes: usize) -> *mut c_void {
    value_or("pipe_alloc", std::ptr::null_mut(), || {
        let buffer = state::device(device)?.alloc(bytes)?;
        let address = buffer.address();
        BUFFERS.lock().insert(address, buffer);
        Ok(address as *mut c_void)
    })
}

/// Frees `coli_cuda_pipe_alloc` memory once queued work is done with it, also after
/// `coli_cuda_shutdown`. NULL and any other pointer are ignored.
#[unsafe(no_mangle)]
pub extern "C" fn coli_cuda_pipe_free(device: c_int, p: *mut c_void) {
    if p.is_null() {
        return;
    }
    status("pipe_free", || {
        let mut buffers = BUFFERS.lock();
        let owner = buffers.get(&(p as u64)).map(|buffer| buffer.device().ordinal());
        ensure!(owner == Some(device), "{p:p} is not a live allocation of device {device}");
        let buffer = buffers.remove(&(p as u64));
        // Freeing waits for the device, which must not hold up the others.
        drop(buffers);
        drop(buffer);
        Ok(())
    });
}

/// Copies host memory `src` to device memory `dst`. Queued: `src` may be reused on return.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_pipe_upload(
    device: c_int,
    dst: *mut c_void,
    src: *const c_void,
    bytes: usize,
) -> c_int {
    status("pipe_upload", || {
        check_pointer("src", src.cast::<u8>(), bytes)?;
        // SAFETY: the caller passes `bytes` bytes on each side.
        let (target, source) =
            unsafe { (span("dst", dst.cast(), bytes)?, slice("src", src.cast(), bytes)?) };
        state::device(device)?.write(target, source)
    })
}

/// Copies device memory `src` to host memory `dst`, and waits. The source comes first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_pipe_download(
    device: c_int,
    src: *const c_void,
    dst: *mut c_void,
    bytes: usize,
) -> c_int {
    status("pipe_download", || {
        // SAFETY: the caller passes `bytes` bytes on each side.
        let (source, target) =
            unsafe { (span("src", src.cast(), bytes)?, slice_mut("dst", dst.cast(), bytes)?) };
        state::device(device)?.read(source, target)
    })
}

/// Waits for all work on a device, and reports a failure of any of it.
#[unsafe(no_mangle)]
pub extern "C" fn coli_cuda_pipe_sync(device: c_int) -> c_int {
    status("pipe_sync", || state::device(device)?.sync())
}

/// `y_dev[S,O] = x_dev[S,I] W^T`, with both arrays on the device of `t`. Queued.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_pipe_gemm(
    t: *mut ColiCudaTensor,
    y_dev: *mut f32,
    x_dev: *const f32,
    S: c_int,
) -> c_int {
    compute("pipe_gemm", || {
        let (tensor, rows) = (state::tensor("t", t)?, positive("S", S)?);
        let widths = (tensor.spec().cols(), tensor.spec().rows());
        // SAFETY: the caller passes `S` rows of x and y.
        unsafe {
            map_rows(Place::Device, (x_dev, y_dev), rows, widths, |x, y| {
                crate::matmul(&tensor, x, y, rows)
            })
        }
    })
}
