//! What the C ABI keeps between calls: the runtime, and the objects behind handles.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use parking_lot::{Mutex, RwLock};
use slotmap::{DefaultKey, Key, KeyData, SlotMap};

use super::ColiCudaTensor;
use super::args::null_argument;
use crate::device::{Device, DeviceBuffer};
use crate::error::{Error, Result};
use crate::runtime::Runtime;
use crate::tensor::Tensor;

pub(super) static RUNTIME: RwLock<Option<Runtime>> = RwLock::new(None);

/// What `pipe_alloc` handed out, by address. It outlives the runtime.
pub(super) static BUFFERS: Mutex<BTreeMap<u64, DeviceBuffer>> = Mutex::new(BTreeMap::new());

/// A handle is a slot and its generation, so a freed one is recognised and never reaches memory.
/// Calls hold their own reference: freeing a tensor that another thread is using is safe.
static TENSORS: LazyLock<RwLock<SlotMap<DefaultKey, Arc<Tensor>>>> = LazyLock::new(RwLock::default);

/// Looks at the open devices. There are none before `init`.
pub(super) fn with_devices<T>(look: impl FnOnce(&[Device]) -> T) -> T {
    look(RUNTIME.read().as_ref().map_or(&[], Runtime::devices))
}

pub(super) fn device(ordinal: i32) -> Result<Device> {
    let runtime = RUNTIME.read();
    let runtime =
        runtime.as_ref().ok_or_else(|| Error::invalid("not initialised: call init first"))?;
    runtime.device(ordinal).cloned()
}

/// Live generations are odd. The slot map would take an even one for its odd neighbour.
fn key(handle: *const ColiCudaTensor) -> DefaultKey {
    let data = KeyData::from_ffi(handle as u64);
    if data.as_ffi() == handle as u64 { data.into() } else { DefaultKey::null() }
}

fn stale(name: &str) -> Error {
    Error::invalid(format!("{name} is a stale handle: it was freed, or never came from an upload"))
}

pub(super) fn register(tensor: Tensor) -> *mut ColiCudaTensor {
    TENSORS.write().insert(Arc::new(tensor)).data().as_ffi() as *mut ColiCudaTensor
}

pub(super) fn unregister(handle: *const ColiCudaTensor) -> Result<Arc<Tensor>> {
    TENSORS.write().remove(key(handle)).ok_or_else(|| stale("tensor"))
}

pub(super) fn tensor(name: &str, handle: *const ColiCudaTensor) -> Result<Arc<Tensor>> {
    if handle.is_null() {
        return Err(null_argument(name));
    }
    TENSORS.read().get(key(handle)).cloned().ok_or_else(|| stale(name))
}
