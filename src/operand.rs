//! Arrays of floats on the host or on a device, as the operations take them.

use std::marker::PhantomData;

use crate::backend::{Address, Backend};
use crate::error::{Result, checked_size, ensure};

/// A range of device memory.
#[derive(Clone, Copy, Debug)]
pub struct DeviceSpan<'a> {
    pub(crate) address: Address,
    pub(crate) bytes: usize,
    owner: PhantomData<&'a ()>,
}

impl DeviceSpan<'_> {
    /// Memory from any allocator of the device's primary context.
    ///
    /// # Safety
    /// The range must stay allocated, and be used by nothing else, until the work queued on it
    /// has finished.
    pub unsafe fn from_raw(address: u64, bytes: usize) -> Self {
        Self { address: Address(address), bytes, owner: PhantomData }
    }

    /// Refuses memory that the device cannot reach, which would otherwise kill its context.
    pub(crate) fn check(&self, name: &str, backend: &mut dyn Backend) -> Result<()> {
        ensure!(
            backend.can_reach(self.address, self.bytes)?,
            "{name} ({} bytes at {:#x}) is not within an allocation of this device",
            self.bytes,
            self.address.0
        );
        Ok(())
    }
}

/// Floats that an operation reads.
#[derive(Clone, Copy, Debug)]
pub enum Input<'a> {
    /// Host memory, as bytes so that it need not be aligned.
    Host(&'a [u8]),
    /// Memory on the device that computes.
    Device(DeviceSpan<'a>),
}

/// Floats that an operation writes.
#[derive(Debug)]
pub enum Output<'a> {
    /// Host memory: the call returns when it is filled.
    Host(&'a mut [u8]),
    /// Memory on the device that computes: the call may return once the work is queued.
    Device(DeviceSpan<'a>),
}

impl<'a> From<&'a [f32]> for Input<'a> {
    fn from(values: &'a [f32]) -> Self {
        Self::Host(bytemuck::cast_slice(values))
    }
}

impl<'a> From<&'a mut [f32]> for Output<'a> {
    fn from(values: &'a mut [f32]) -> Self {
        Self::Host(bytemuck::cast_slice_mut(values))
    }
}

impl Input<'_> {
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            Self::Device(span) => span.bytes,
        }
    }

    /// Checks that this is exactly `rows` rows of `width` floats.
    pub(crate) fn check_shape(&self, name: &str, rows: usize, width: usize) -> Result<()> {
        ensure!(rows > 0, "{name} must have at least one row");
        let expected = checked_size(name, &[rows, width, size_of::<f32>()])?;
        let bytes = self.bytes();
        ensure!(
            bytes == expected,
            "{name} has {bytes} bytes, but {rows} x {width} floats take {expected}"
        );
        Ok(())
    }

    /// Checks that the device can use this as floats.
    pub(crate) fn check_memory(&self, name: &str, backend: &mut dyn Backend) -> Result<()> {
        let Self::Device(span) = self else {
            return Ok(());
        };
        ensure!(span.address.0.is_multiple_of(4), "{name} is not aligned to 4 bytes");
        span.check(name, backend)
    }
}

impl Output<'_> {
    /// Refuses a device output that overlaps an input, which kernels would race on.
    pub(crate) fn check_apart_from(&self, name: &str, input: &Input) -> Result<()> {
        if let (Self::Device(y), Input::Device(x)) = (self, input) {
            let apart = x.address + x.bytes <= y.address || y.address + y.bytes <= x.address;
            ensure!(apart, "{name} and the output overlap on the device");
        }
        Ok(())
    }

    pub(crate) fn as_input(&self) -> Input<'_> {
        match self {
            Self::Host(bytes) => Input::Host(bytes),
            Self::Device(span) => Input::Device(*span),
        }
    }
}
