//! A GPU's primary context, and the streams and events in it.
//!
//! Methods here and in `memory` and `kernels` expect the context to be entered. Drops enter it
//! themselves, since they can happen anywhere.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{
    CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE, CUcontext, CUdevice_attribute,
    CUevent, CUevent_flags, CUmemorytype, CUpointer_attribute, CUstream, CUstream_flags,
};

use super::driver::{Driver, NOT_READY, Status, call};
use crate::backend::{Address, DeviceInfo, Mark, MemInfo};
use crate::error::Result;

/// A driver handle.
#[derive(Clone, Copy)]
pub(super) struct Handle<T>(pub T);

// SAFETY: the driver's handles are not tied to a thread, and its functions are thread-safe.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<*mut T> {}

pub(super) struct Context {
    pub driver: &'static Driver,
    /// The driver's number for the GPU.
    pub gpu: c_int,
    handle: Handle<CUcontext>,
}

/// While this lives the context is current. The host's own comes back after it.
pub(super) struct Entered(&'static Driver);

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: undoes the push in `enter`; the output is a live temporary.
        unsafe { (self.0.cuCtxPopCurrent_v2)(&mut null_mut()) };
    }
}

impl Context {
    pub fn retain(ordinal: c_int) -> Result<Arc<Self>> {
        let driver = Driver::get()?;
        let (mut gpu, mut handle) = (0, null_mut());
        // SAFETY: the outputs are live locals.
        unsafe {
            call!(driver, cuDeviceGet(&mut gpu, ordinal))?;
            call!(driver, cuDevicePrimaryCtxRetain(&mut handle, gpu))?;
        }
        Ok(Arc::new(Self { driver, gpu, handle: Handle(handle) }))
    }

    pub fn enter(&self) -> Result<Entered> {
        // SAFETY: we hold a reference on the context.
        unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.handle.0)) }?;
        Ok(Entered(self.driver))
    }

    /// Runs a driver call that frees something. If the context is gone, so is the thing.
    pub fn release(&self, free: impl FnOnce(&Driver) -> Status) {
        if let Ok(_entered) = self.enter() {
            free(self.driver);
        }
    }

    fn attribute(&self, attribute: CUdevice_attribute) -> Result<u32> {
        let mut value = 0;
        // SAFETY: the output is a live local.
        unsafe { call!(self.driver, cuDeviceGetAttribute(&mut value, attribute, self.gpu)) }?;
        Ok(value as u32)
    }

    /// The GPU's description, without a tier or a page size.
    pub fn describe(&self) -> Result<DeviceInfo> {
        use CUdevice_attribute::*;
        let mut name = [0u8; 256];
        // SAFETY: the driver writes at most the given length.
        unsafe { call!(self.driver, cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.gpu)) }?;
        Ok(DeviceInfo {
            name: CStr::from_bytes_until_nul(&name)
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned(),
            total_bytes: self.mem_info()?.total,
            capability: (
                self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            multiprocessors: self.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            tier: None,
            integrated: self.attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            page_bytes: None,
        })
    }

    pub fn l2_bytes(&self) -> Result<usize> {
        Ok(self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize)
    }

    pub fn mem_info(&self) -> Result<MemInfo> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the outputs are live locals.
        unsafe { call!(self.driver, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(MemInfo { free, total })
    }

    pub fn sync(&self) -> Result<()> {
        // SAFETY: takes no argument.
        unsafe { call!(self.driver, cuCtxSynchronize()) }
    }

    pub fn pin(&self, host: Address, bytes: usize) -> Result<()> {
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the driver checks the range, and neither reads nor writes it.
        unsafe { call!(self.driver, cuMemHostRegister_v2(host.as_ptr(), bytes, flags)) }
    }

    pub fn unpin(&self, host: Address) {
        // SAFETY: `pin` registered this address, and queued work is finished before it goes.
        self.release(|driver| unsafe {
            (driver.cuCtxSynchronize)();
            (driver.cuMemHostUnregister)(host.as_ptr())
        });
    }

    /// The rest of the allocation, of this GPU or of pinned host memory, that holds `address`.
    pub fn reach(&self, address: Address) -> Result<Option<usize>> {
        use CUpointer_attribute::*;
        const WANTED: [CUpointer_attribute; 4] = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let (mut kind, mut gpu, mut start, mut size) = (0u32, 0 as c_int, 0u64, 0usize);
        let mut outputs: [*mut c_void; 4] = [
            (&raw mut kind).cast(),
            (&raw mut gpu).cast(),
            (&raw mut start).cast(),
            (&raw mut size).cast(),
        ];
        // SAFETY: each output has its attribute's type. An unknown address gives zeros.
        unsafe {
            call!(
                self.driver,
                cuPointerGetAttributes(4, WANTED.as_ptr(), outputs.as_mut_ptr(), address.0)
            )
        }?;
        let ours =
            kind == CUmemorytype::CU_MEMORYTYPE_HOST as u32 || (kind != 0 && gpu == self.gpu);
        Ok(address.bytes_until(Address(start) + size).filter(|_| ours))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: balances the retain. Everything in the context held an `Arc` of it.
        unsafe { (self.driver.cuDevicePrimaryCtxRelease_v2)(self.gpu) };
    }
}

pub(super) struct Stream {
    pub context: Arc<Context>,
    pub handle: Handle<CUstream>,
}

impl Stream {
    /// A stream that is ordered with the default stream, where hosts make their own copies.
    pub fn ordered(context: &Arc<Context>) -> Result<Self> {
        Self::new(context, CUstream_flags::CU_STREAM_DEFAULT)
    }

    pub fn independent(context: &Arc<Context>) -> Result<Self> {
        Self::new(context, CUstream_flags::CU_STREAM_NON_BLOCKING)
    }

    fn new(context: &Arc<Context>, flags: CUstream_flags) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the output is a live local.
        unsafe { call!(context.driver, cuStreamCreate(&mut handle, flags as u32)) }?;
        Ok(Self { context: context.clone(), handle: Handle(handle) })
    }

    pub fn sync(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(self.context.driver, cuStreamSynchronize(self.handle.0)) }
    }

    pub fn is_idle(&self) -> Result<bool> {
        let driver = self.context.driver;
        // SAFETY: the stream is live.
        match unsafe { (driver.cuStreamQuery)(self.handle.0) } {
            NOT_READY => Ok(false),
            status => driver.check("cuStreamQuery", status).map(|()| true),
        }
    }

    /// Makes later work on this stream wait for what `other` has queued so far.
    pub fn follow(&self, other: &Stream, link: &mut Event) -> Result<()> {
        link.record(other)?;
        self.wait_for(link.mark())
    }

    /// The mark may come from another context.
    pub fn wait_for(&self, mark: Mark) -> Result<()> {
        // SAFETY: the stream is live, and so is the event for as long as its mark may be used.
        unsafe {
            call!(self.context.driver, cuStreamWaitEvent(self.handle.0, mark.0 as CUevent, 0))
        }
    }

    /// The driver tells the devices from the addresses, and goes through the host if it must.
    pub fn copy(&self, target: Address, source: Address, bytes: usize) -> Result<()> {
        // SAFETY: touches only device memory, which the driver checks.
        unsafe {
            call!(self.context.driver, cuMemcpyAsync(target.0, source.0, bytes, self.handle.0))
        }
    }

    pub fn zero(&self, target: Address, bytes: usize) -> Result<()> {
        // SAFETY: writes only device memory, which the driver checks.
        unsafe { call!(self.context.driver, cuMemsetD8Async(target.0, 0, bytes, self.handle.0)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and is not used again.
        self.context.release(|driver| unsafe { (driver.cuStreamDestroy_v2)(self.handle.0) });
    }
}

/// A point in a stream.
pub(super) struct Event {
    context: Arc<Context>,
    handle: Handle<CUevent>,
    pending: bool,
}

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let mut handle = null_mut();
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the output is a live local.
        unsafe { call!(context.driver, cuEventCreate(&mut handle, flags)) }?;
        Ok(Self { context: context.clone(), handle: Handle(handle), pending: false })
    }

    pub fn record(&mut self, stream: &Stream) -> Result<()> {
        self.pending = true;
        // SAFETY: the event and the stream are live.
        unsafe { call!(self.context.driver, cuEventRecord(self.handle.0, stream.handle.0)) }
    }

    pub fn mark(&self) -> Mark {
        Mark(self.handle.0 as usize)
    }

    /// Waits for the latest record. Free if it has been waited for.
    pub fn wait(&mut self) -> Result<()> {
        if self.pending {
            // SAFETY: the event is live.
            unsafe { call!(self.context.driver, cuEventSynchronize(self.handle.0)) }?;
            self.pending = false;
        }
        Ok(())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and is not used again.
        self.context.release(|driver| unsafe { (driver.cuEventDestroy_v2)(self.handle.0) });
    }
}
