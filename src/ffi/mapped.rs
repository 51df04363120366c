//! Host memory that devices compute on in place.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};

use parking_lot::Mutex;

use super::args::{check_pointer, store};
use super::guard::value_or;
use super::memory::free_from;
use super::state;
use crate::MappedBuffer;

/// What `mapped_alloc` handed out, by host address. It outlives the runtime.
static MAPPED: Mutex<BTreeMap<u64, MappedBuffer>> = Mutex::new(BTreeMap::new());

/// Allocates zeroed, page-locked host memory, and returns its host address. NULL on failure.
///
/// `*address_dev` becomes its address on the device, which every call there accepts as device memory.
/// Once such a call is queued, the host must leave that memory alone until `coli_cuda_pipe_sync`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coli_cuda_mapped_alloc(
    device: c_int,
    address_dev: *mut *mut c_void,
    bytes: usize,
) -> *mut c_void {
    value_or("mapped_alloc", std::ptr::null_mut(), || {
        check_pointer("address_dev", address_dev.cast::<u8>(), 0)?;
        let buffer = state::device(device)?.alloc_mapped(bytes)?;
        let host = buffer.host;
        // SAFETY: the caller passes a place for a pointer.
        unsafe { store(address_dev, buffer.span().address.as_ptr()) };
        MAPPED.lock().insert(host.0, buffer);
        Ok(host.as_ptr())
    })
}

/// Frees `coli_cuda_mapped_alloc` memory, by its host address, once queued work is done with it, also
/// after `coli_cuda_shutdown`. NULL and any other pointer are ignored.
#[unsafe(no_mangle)]
pub extern "C" fn coli_cuda_mapped_free(device: c_int, p: *mut c_void) {
    free_from(&MAPPED, MappedBuffer::device, "mapped_free", device, p);
}
