//! The backend for NVIDIA GPUs.

mod alloc;
mod attention;
mod driver;
mod gemm;
pub(crate) mod kernels;
pub(crate) mod params;
mod recording;
mod roofline;
mod state;
mod transfer;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use self::alloc::heap::Heap;
use self::driver::api::Driver;
use self::driver::context::Context;
use self::driver::memory::{DeviceMemory, PinnedMemory};
use self::driver::module::Kernels;
pub(crate) use self::gemm::grid::MAX_ARRIVALS;
use self::params::Layout;
pub(crate) use self::state::DeviceState;
use super::attention::AttentionRequest;
use super::scratch::{DRIVER_PAGE_BYTES, ScratchSizes};
use super::{
    Backend, DeviceInfo, EventHandle, Gemms, LinearRow, MemInfo, Op, Roofline, Transfer, Weights,
};
use crate::address::Address;
use crate::error::{Error, Result};
use crate::formats::{Spec, Tables};
use crate::settings::Config;

pub(crate) struct CudaBackend {
    context: Arc<Context>,
    info: DeviceInfo,
    /// `None` once closed.
    state: Option<DeviceState>,
    /// `None` where the platform cannot provide it. Each tensor is then an allocation of its own.
    heap: Option<Heap>,
    allocations: BTreeMap<Address, DeviceMemory>,
    mapped: BTreeMap<Address, PinnedMemory>,
    tables: Tables,
}

impl CudaBackend {
    pub fn gpu_count() -> Result<usize> {
        Kernels::check_built()?;
        Driver::get()?.gpu_count()
    }

    pub fn open(gpu: i32, config: &Config) -> Result<Self> {
        let context = Context::retain(gpu)?;
        let _entered = context.enter()?;
        let mut info = context.describe()?;
        let state = DeviceState::new(&context, &info, config)?;
        info.tier = Some(state.capabilities.tier);
        let heap = Heap::new(&context, info.total_bytes).ok();
        info.page_bytes = heap.is_none().then_some(DRIVER_PAGE_BYTES);
        context.enable_peer_access();
        let (allocations, mapped, tables) = Default::default();
        Ok(Self { context, info, state: Some(state), heap, allocations, mapped, tables })
    }

    /// The memory from `alloc` or `alloc_mapped` that holds `address`.
    fn own_allocation(&self, address: Address) -> Option<Range<Address>> {
        let device = self.allocations.range(..=address).next_back();
        let mapped = self.mapped.range(..=address).next_back();
        let nearest = [
            device.map(|(&start, memory)| start..start + memory.bytes),
            mapped.map(|(&start, memory)| start..start + memory.bytes),
        ];
        nearest.into_iter().flatten().find(|allocation| allocation.contains(&address))
    }

    /// Runs `work` with our context current, whatever the host has selected on this thread.
    ///
    /// A failure waits for whatever was queued. That could otherwise arrive in a staging slot later
    /// on, where the next call would take it for its own result. If that wait fails too, no work
    /// runs before one succeeds.
    fn run<T>(&mut self, work: impl FnOnce(&mut DeviceState) -> Result<T>) -> Result<T> {
        let closed = || Error::invalid("the device has been shut down");
        let state = self.state.as_mut().ok_or_else(closed)?;
        self.context.settle()?;
        let result = self.context.enter_to_queue().and_then(|_entered| work(state));
        result.inspect_err(|_| drop(self.context.drain()))
    }
}

impl Backend for CudaBackend {
    fn info(&self) -> DeviceInfo {
        self.info.clone()
    }

    fn mem_info(&mut self) -> Result<MemInfo> {
        let _entered = self.context.enter()?;
        self.context.mem_info()
    }

    fn measure_roofline(&mut self) -> Result<Option<Roofline>> {
        self.run(|state| state.measure_roofline().map(Some))
    }

    fn close(&mut self) {
        self.state = None;
    }

    fn share(&self, pieces: usize, work: &(dyn Fn(usize) + Sync)) {
        match &self.state {
            Some(state) => state.pool.share(pieces, work),
            None => (0..pieces).for_each(work),
        }
    }

    fn alloc(&mut self, bytes: usize) -> Result<Address> {
        if bytes > self.info.total_bytes {
            return Err(Error::out_of_memory(bytes));
        }
        self.context.settle()?;
        let _entered = self.context.enter()?;
        let memory = DeviceMemory::new(&self.context, bytes)?;
        let address = memory.address;
        self.allocations.insert(address, memory);
        Ok(address)
    }

    fn alloc_mapped(&mut self, bytes: usize) -> Result<(Address, Address)> {
        self.context.settle()?;
        let _entered = self.context.enter()?;
        let mut memory = PinnedMemory::new(&self.context, bytes)?;
        let host = memory.slice(0..bytes);
        host.fill(0);
        let addresses = (Address(host.as_mut_ptr() as u64), memory.address);
        self.mapped.insert(memory.address, memory);
        Ok(addresses)
    }

    fn free(&mut self, address: Address) {
        self.allocations.remove(&address);
        self.mapped.remove(&address);
    }

    fn alloc_packed(&mut self, bytes: usize) -> Result<Address> {
        let _entered = self.context.enter()?;
        match &mut self.heap {
            Some(heap) => heap.alloc(bytes),
            None => self.alloc(bytes),
        }
    }

    fn free_packed(&mut self, address: Address, bytes: usize) {
        match &mut self.heap {
            Some(heap) => heap.free(address, bytes),
            None => self.free(address),
        }
    }

    fn allocation_extent(&mut self, address: Address, wanted: usize) -> Result<Option<usize>> {
        // Our own allocations are quicker to look up than the driver's.
        match self.own_allocation(address) {
            Some(allocation) => Ok(address.bytes_until(allocation.end)),
            None => {
                let _entered = self.context.enter_to_queue()?;
                self.context.allocation_extent(address, wanted)
            }
        }
    }

    fn scratch(&self) -> ScratchSizes {
        self.state.as_ref().map(|state| state.capabilities.scratch).unwrap_or_default()
    }

    fn workspace(&mut self, bytes: usize) -> Result<Address> {
        self.run(|state| state.workspace.at_least(bytes))
    }

    fn interim(&mut self, bytes: usize) -> Result<Address> {
        self.run(|state| state.interim.at_least(bytes))
    }

    fn pin(&mut self, host: Address, bytes: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        self.context.pin(host, bytes)
    }

    fn unpin(&mut self, host: Address) {
        self.context.unpin(host);
    }

    fn tables(&self) -> &Tables {
        &self.tables
    }

    fn set_tables(&mut self, tables: Tables) -> Result<()> {
        self.run(|state| state.write_tables(&tables))?;
        self.tables = tables;
        Ok(())
    }

    fn resident_bytes(&self, spec: Spec) -> usize {
        // A short E8 block needs less than the caller packs, but hosts count on at least that.
        Layout::of(spec).bytes().max(spec.bytes())
    }

    fn write_weights(&mut self, target: Weights, weights: &[u8], scales: &[u8]) -> Result<()> {
        self.run(|state| state.write_weights(target, weights, scales))
    }

    fn upload(&mut self, target: Address, source: &[u8]) -> Result<()> {
        self.run(|state| state.upload(target, source))
    }

    fn download(&mut self, source: Address, target: &mut [u8]) -> Result<()> {
        self.run(|state| state.download(source, target))
    }

    fn copy_across(&mut self, target: Address, source: Address, bytes: usize) -> Result<()> {
        self.run(|state| state.main.stream.copy(target, source, bytes))
    }

    fn record_event(&mut self) -> Result<EventHandle> {
        self.run(|state| state.event.record(&state.main.stream).map(|()| state.event.handle()))
    }

    fn wait_event(&mut self, event: EventHandle) -> Result<()> {
        self.run(|state| state.main.stream.wait_event(event))
    }

    fn sync(&mut self) -> Result<()> {
        self.context.sync()?;
        if let Some(state) = &mut self.state {
            state.small_uploads.clear();
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        if !self.context.driver.holds_launches_back {
            return Ok(());
        }
        self.run(|state| state.main.stream.flush())
    }

    fn stage(&mut self, slot: usize, transfer: &Transfer) -> Result<(Address, Address)> {
        self.run(|state| state.staging.stage(slot, transfer, &state.main.stream))
    }

    fn send_back(&mut self, slot: usize) -> Result<()> {
        self.run(|state| state.staging.send_back(slot, &state.main.stream))
    }

    fn collect(&mut self, slot: usize, target: &mut [u8]) -> Result<()> {
        self.run(|state| state.staging.collect(slot, target, &state.main.stream))
    }

    fn gemms(&mut self, request: &Gemms) -> Result<()> {
        self.run(|state| state.gemms(request))
    }

    fn fused_linear(&mut self, request: &LinearRow) -> Result<bool> {
        self.run(|state| state.fused_linear(request))
    }

    fn attention(&mut self, request: &AttentionRequest) -> Result<()> {
        self.run(|state| state.attention(request))
    }

    fn apply(&mut self, op: &dyn Op) -> Result<()> {
        self.run(|state| op.cuda(state))
    }
}
