//! Carries the rows of host-pointer calls to the device and back.
//!
//! Large transfers use the copy engines on streams of their own, so they overlap the kernels.
//! For small ones the engines' latency would dominate, so kernels read and write pinned memory
//! directly, and the host polls for each piece of the output.

use std::ops::Range;
use std::sync::Arc;

use super::copy_pool::CopyPool;
use super::poll;
use super::upload_ring::Ring;
use crate::address::Address;
use crate::backend::cuda::driver::context::{Context, Event, Stream};
use crate::backend::cuda::driver::memory::{PinnedMemory, Scratch};
use crate::backend::scratch::ISSUE_SLOT_BYTES;
use crate::backend::{STAGING_SLOTS, Transfer};
use crate::error::Result;

/// The most that kernels move over the bus themselves, each way.
const DIRECT_BYTES: usize = 1 << 20;
/// A copied output comes in up to this many parts, so that the host starts on the first early.
const MAX_PARTS: usize = 4;
const MIN_PART_BYTES: usize = 1 << 20;

/// Where a staging slot's output is.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    Nowhere,
    /// Kernels write pinned memory.
    Direct,
    /// The same, and it was marked unwritten first.
    Polled,
    /// Kernels write device memory, and a copy engine brings it.
    Copied,
}

struct Slot {
    host_input: PinnedMemory,
    host_output: PinnedMemory,
    device_input: Scratch,
    device_output: Scratch,
    /// The point after which the device is done with a staging slot whose output is not copied.
    finished: Event,
    /// The points at which the parts of a copied output have arrived.
    arrived: Vec<Event>,
    has_input: bool,
    route: Route,
    output_bytes: usize,
    /// Of a polled output.
    piece_bytes: Option<usize>,
}

impl Slot {
    fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        Ok(Self {
            host_input: PinnedMemory::new(context, DIRECT_BYTES)?,
            host_output: PinnedMemory::new(context, bytes)?,
            device_input: Scratch::new(context, bytes)?,
            device_output: Scratch::new(context, bytes)?,
            finished: Event::new(context)?,
            arrived: (0..MAX_PARTS).map(|_| Event::new(context)).collect::<Result<_>>()?,
            has_input: false,
            route: Route::Nowhere,
            output_bytes: 0,
            piece_bytes: None,
        })
    }

    fn request_output(&mut self, source: Address, bytes: usize, stream: &Stream) -> Result<()> {
        for (part, arrived) in parts(bytes).zip(&mut self.arrived) {
            self.host_output.receive(part.clone(), source + part.start, stream)?;
            arrived.record(stream)?;
        }
        Ok(())
    }

    fn take_output(&mut self, target: &mut [u8], pool: &CopyPool) -> Result<()> {
        for (part, arrived) in parts(target.len()).zip(&mut self.arrived) {
            arrived.wait()?;
            pool.copy_out(&mut target[part.clone()], self.host_output.slice(part));
        }
        Ok(())
    }
}

fn parts(bytes: usize) -> impl Iterator<Item = Range<usize>> {
    let step = bytes.div_ceil(MAX_PARTS).next_multiple_of(MIN_PART_BYTES).max(1);
    (0..bytes).step_by(step).map(move |start| start..bytes.min(start + step))
}

pub(crate) struct Staging {
    inbound: Ring,
    outbound: Stream,
    link: Event,
    slots: Vec<Slot>,
    slot_bytes: usize,
    pool: Arc<CopyPool>,
}

impl Staging {
    pub fn new(context: &Arc<Context>, pool: Arc<CopyPool>, slot_bytes: usize) -> Result<Self> {
        let sizes = [slot_bytes; STAGING_SLOTS].into_iter().chain([ISSUE_SLOT_BYTES]);
        Ok(Self {
            inbound: Ring::new(Stream::independent(context)?, pool.clone())?,
            outbound: Stream::independent(context)?,
            link: Event::new(context)?,
            slots: sizes.map(|bytes| Slot::new(context, bytes)).collect::<Result<_>>()?,
            slot_bytes,
            pool,
        })
    }

    pub fn stage(
        &mut self,
        slot: usize,
        transfer: &Transfer,
        main: &Stream,
    ) -> Result<(Address, Address)> {
        let slot = &mut self.slots[slot];
        // A call that ended before it collected has an output on its way, which would pass for ours.
        if slot.route != Route::Nowhere {
            main.context.drain()?;
        }
        let input_bytes = transfer.input.len();
        (slot.has_input, slot.route) = (input_bytes > 0, Route::Nowhere);
        if input_bytes + transfer.output_bytes == 0 {
            return Ok(Default::default());
        }
        slot.finished.wait()?;

        let input = if input_bytes * transfer.input_reads <= DIRECT_BYTES {
            self.pool.copy(slot.host_input.slice(0..input_bytes), transfer.input);
            slot.host_input.address
        } else {
            let target = slot.device_input.at_least(input_bytes)?;
            self.inbound.send(target, transfer.input)?;
            main.wait_stream(&self.inbound.stream, &mut self.link)?;
            target
        };

        slot.output_bytes = transfer.output_bytes;
        slot.piece_bytes = poll::shared_piece_bytes(transfer, &self.pool);
        slot.host_output.grow_to(transfer.output_bytes)?;
        let output;
        (slot.route, output) = match transfer.output_bytes {
            0 => (Route::Nowhere, Address::default()),
            1..=DIRECT_BYTES => (Route::Direct, slot.host_output.address),
            bytes => (Route::Copied, slot.device_output.at_least(bytes)?),
        };
        Ok((input, output))
    }

    /// Call before queuing the first kernel that writes `output`. If that is a staging slot's direct output,
    /// this marks it unwritten, at a time when the GPU is usually busy with earlier kernels.
    pub fn before_writing(&mut self, output: Address) {
        for slot in &mut self.slots {
            if slot.route == Route::Direct && slot.host_output.address == output {
                let output = slot.host_output.slice(0..slot.output_bytes);
                poll::mark_unwritten(output, slot.piece_bytes, &self.pool);
                slot.route = Route::Polled;
            }
        }
    }

    /// Whether kernels would read this input over the bus.
    pub fn is_direct_input(&self, input: Address) -> bool {
        self.slots.iter().any(|slot| slot.host_input.address == input)
    }

    pub fn send_back(&mut self, slot: usize, main: &Stream) -> Result<()> {
        let slot = &mut self.slots[slot];
        match slot.route {
            Route::Copied => {
                self.outbound.wait_stream(main, &mut self.link)?;
                slot.request_output(slot.device_output.address, slot.output_bytes, &self.outbound)?;
                self.outbound.flush()?;
            }
            // Once the whole output has arrived, the input has been read too.
            Route::Polled => {}
            Route::Nowhere if !slot.has_input => return Ok(()),
            Route::Nowhere | Route::Direct => slot.finished.record(main)?,
        }
        // The host goes on to poll, or to work of its own. Neither would start the kernels.
        main.flush()
    }

    pub fn collect(&mut self, slot: usize, target: &mut [u8], main: &Stream) -> Result<()> {
        let slot = &mut self.slots[slot];
        match std::mem::replace(&mut slot.route, Route::Nowhere) {
            Route::Nowhere => Ok(()),
            Route::Polled => {
                poll::take(&slot.host_output, target, slot.piece_bytes, main, &self.pool)
            }
            Route::Copied => slot.take_output(target, &self.pool),
            Route::Direct => {
                slot.finished.wait()?;
                self.pool.copy_out(target, slot.host_output.slice(0..target.len()));
                Ok(())
            }
        }
    }

    /// Copies from the device through the staging slots, which must be idle.
    pub fn download(&mut self, source: Address, target: &mut [u8], main: &Stream) -> Result<()> {
        let (total, step) = (target.len(), self.slot_bytes);
        let request = |slot: &mut Slot, index: usize| {
            let start = total.min(index * step);
            slot.request_output(source + start, step.min(total - start), main)
        };
        for (index, slot) in self.slots[..STAGING_SLOTS].iter_mut().enumerate() {
            request(slot, index)?;
        }
        for (index, target) in target.chunks_mut(step).enumerate() {
            let slot = &mut self.slots[index % STAGING_SLOTS];
            slot.take_output(target, &self.pool)?;
            request(slot, index + STAGING_SLOTS)?;
        }
        Ok(())
    }
}
