//! Functions that engines link against, and whose "absent" answer they accept.

use std::ffi::{c_int, c_void};

use super::ColiCudaTensor;
use super::guard::status;
use crate::error::Error;

/// colibri's table of whole-layer operations, which this library does not have.
pub struct ColiCudaChainOps {}
/// colibri's table for a second expert cache, which this library does not have.
pub struct CuTierOps {}

/// The block length of a supported GGUF block format. Always 0: none is supported.
#[unsafe(no_mangle)]
pub extern "C" fn coli_cuda_block_elems(fmt: c_int) -> c_int {
    let _ = fmt;
    0
}

/// Would place a GGUF block tensor in the caller's device memory. Always fails.
#[unsafe(no_mangle)]
pub extern "C" fn coli_cuda_tensor_upload_at(
    tensor: *mut *mut ColiCudaTensor,
    dev: *mut c_void,
    cap: usize,
    weights: *const c_void,
    fmt: c_int,
    I: c_int,
    O: c_int,
    device: c_int,
) -> c_int {
    let _ = (tensor, dev, cap, weights, I, O, device);
    status("tensor_upload_at", || {
        Err(Error::invalid(format!(
            "format {fmt}: only GGUF block formats can be placed, and none is supported"
        )))
    })
}

/// Whether experts use a layout that only colibri's chain knows. Always 0.
#[unsafe(no_mangle)]
pub extern "C" fn coli_cuda_planar_rows(device: c_int, D: c_int, I: c_int) -> c_int {
    let _ = (device, D, I);
    0
}

/// Always NULL, which colibri reads as absent.
#[unsafe(no_mangle)]
pub extern "C" fn coli_cuda_chain_ops() -> *const ColiCudaChainOps {
    std::ptr::null()
}

/// Always NULL, which colibri reads as absent.
#[unsafe(no_mangle)]
pub extern "C" fn coli_cuda_tier_ops() -> *const CuTierOps {
    std::ptr::null()
}
