//! The primitives that a backend provides. Everything above this layer is written once.
//!
//! Calls take effect in call order, whether or not they wait. Arguments arrive validated.

pub(crate) mod activation;
pub(crate) mod alarm;
pub(crate) mod attention;
pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod recorder;
pub(crate) mod routed;
pub(crate) mod scratch;

use self::attention::AttentionRequest;
use self::recorder::Keep;
use self::scratch::ScratchSizes;
use crate::address::Address;
use crate::error::Result;
use crate::formats::{Spec, Tables};
use crate::settings::{Precision, Tier};

/// Host transfers that can be under way at once: one each copying in, computing and copying out.
pub(crate) const STAGING_SLOTS: usize = 3;
/// A further staging slot, for the expert group that stays in flight while other calls use the rest.
pub(crate) const ISSUE_SLOT: usize = STAGING_SLOTS;
/// What packed memory is rounded to. It keeps every tile within whole cache lines.
pub(crate) const PACKED_ALIGNMENT: usize = 256;
/// Row numbers in one [`Gemms`] request stay below this, so that kernels take them as 16 bits.
pub(crate) const MAX_REQUEST_ROWS: usize = 1 << 16;

/// What a device is and how it will compute.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product name.
    pub name: String,
    /// Bytes of device memory.
    pub total_bytes: usize,
    /// Compute capability as (major, minor); zeros on the CPU backend.
    pub capability: (u32, u32),
    /// Streaming multiprocessors; zero on the CPU backend.
    pub multiprocessors: usize,
    /// The kernels in use; `None` on the CPU backend.
    pub tier: Option<Tier>,
    /// Whether the GPU shares the host's memory.
    pub integrated: bool,
    /// The unit in which memory for tensors is taken, where they cannot be packed end to end.
    pub(crate) page_bytes: Option<usize>,
}

impl DeviceInfo {
    /// The device memory that `bytes` of tensor data take, averaged over many tensors.
    pub fn footprint(&self, bytes: usize) -> usize {
        let aligned = packed_bytes(bytes);
        match self.page_bytes {
            Some(page) if aligned > page => {
                aligned.checked_next_multiple_of(page).unwrap_or(aligned)
            }
            Some(page) if aligned > 0 => page / (page / aligned),
            _ => aligned,
        }
    }
}

/// `bytes`, rounded up as packed memory is.
pub(crate) fn packed_bytes(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(PACKED_ALIGNMENT).unwrap_or(bytes)
}

/// Device memory as the driver reports it.
#[derive(Clone, Copy, Debug)]
pub struct MemInfo {
    /// Bytes not allocated by any process.
    pub free: usize,
    /// Bytes in all.
    pub total: usize,
}

/// The rates that bound every call, as measured on one GPU.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Roofline {
    /// Bytes per second that a kernel reads from device memory.
    pub memory: f64,
    /// Bytes per second from pinned host memory to the device.
    pub bus: f64,
    /// 8-bit operations per second, two to a multiply-add, of the tier's widest instruction.
    pub int8: f64,
}

/// A resident matrix, in a layout that only its backend knows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Weights {
    pub spec: Spec,
    pub address: Address,
}

/// One matrix applied to a run of rows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Job {
    pub weights: Weights,
    pub input_row: usize,
    pub output_row: usize,
    pub rows: usize,
}

/// GEMMs with matrices of one input width, in any mix of formats. A job's output rows are as wide as
/// its matrix makes them.
pub(crate) struct Gemms<'a> {
    /// At least one. Neighbours that read the same rows share the work of rounding them.
    pub jobs: &'a [Job],
    pub input: Address,
    /// The floats from one input row to the next, if they are not dense.
    pub input_stride: Option<usize>,
    /// If set, and there is no gate, rows are normed first.
    pub norm: Option<RmsNorm>,
    /// If set, a row is `silu(gate row) * input row`.
    pub gate: Option<Address>,
    pub output: Address,
    pub precision: Precision,
}

impl<'a> Gemms<'a> {
    /// On dense rows, as they stand.
    pub fn new(jobs: &'a [Job], input: Address, output: Address, precision: Precision) -> Self {
        let (input_stride, norm) = (None, None);
        Self { jobs, input, input_stride, norm, gate: None, output, precision }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct RmsNorm {
    pub weight: Address,
    pub eps: f32,
}

/// A linear layer on one row, as `ops::linear` defines it.
pub(crate) struct LinearRow<'a> {
    pub input: Address,
    pub norm: Option<RmsNorm>,
    /// With their biases.
    pub matrices: &'a [(Weights, Option<Address>)],
    pub activation: Option<activation::GateActivation>,
    pub output: Address,
    pub accumulates: bool,
    pub precision: Precision,
}

/// What a staging slot carries to the device and back.
pub(crate) struct Transfer<'a> {
    pub input: &'a [u8],
    /// How many times the work will read each input row.
    pub input_reads: usize,
    pub output_bytes: usize,
}

/// A point in a device's work. It lasts until that device records its next one, or closes.
#[derive(Clone, Copy)]
pub(crate) struct EventHandle(pub usize);

/// A queued step on arrays, which brings its own code for each backend. It owns its data and is
/// `Clone`, so that it can be recorded.
pub(crate) trait Op: Keep {
    /// The start of each tensor or other handle that it uses, whose end makes a recording stale.
    fn residents(&self) -> Vec<Address> {
        Vec::new()
    }
    /// The reference: plain loops in f64, written to be obviously right.
    fn cpu(&self);
    /// Launches its kernels. It takes any scratch first, since running out of it starts it again.
    fn cuda(&self, gpu: &mut cuda::DeviceState) -> Result<()>;
}

/// One device. The owner serialises all calls.
pub(crate) trait Backend: Send {
    fn info(&self) -> DeviceInfo;
    fn mem_info(&mut self) -> Result<MemInfo>;
    fn measure_roofline(&mut self) -> Result<Option<Roofline>>;
    /// Releases scratch. Only the methods that free or unpin may follow.
    fn close(&mut self);
    /// Calls `work` once for each of `pieces`, on whatever host threads the backend has.
    fn share(&self, pieces: usize, work: &(dyn Fn(usize) + Sync));

    /// Memory for the caller, who may hand it to other libraries.
    fn alloc(&mut self, bytes: usize) -> Result<Address>;
    /// Zeroed host memory that kernels reach: its address on the host, and the one to use and free.
    fn alloc_mapped(&mut self, bytes: usize) -> Result<(Address, Address)>;
    fn free(&mut self, address: Address);
    /// Memory that only this library uses, without the driver's rounding.
    fn alloc_packed(&mut self, bytes: usize) -> Result<Address>;
    fn free_packed(&mut self, address: Address, bytes: usize);
    /// The bytes from `address` on that kernels may touch, or `None` if it is not device memory.
    /// Counting may stop once there are `wanted`.
    fn allocation_extent(&mut self, address: Address, wanted: usize) -> Result<Option<usize>>;
    fn scratch(&self) -> ScratchSizes;
    /// Scratch for the layer above. Its content lasts until the next call to this.
    fn workspace(&mut self, bytes: usize) -> Result<Address>;
    /// More of the same, for what must outlast a step that uses the workspace.
    fn interim(&mut self, bytes: usize) -> Result<Address>;
    /// Page-locks host memory for every device.
    fn pin(&mut self, host: Address, bytes: usize) -> Result<()>;
    fn unpin(&mut self, host: Address);

    fn tables(&self) -> &Tables;
    fn set_tables(&mut self, tables: Tables) -> Result<()>;
    /// The size of a matrix in this backend's layout.
    fn resident_bytes(&self, spec: Spec) -> usize;
    /// Takes the caller's packing, and has finished on return.
    fn write_weights(&mut self, target: Weights, weights: &[u8], scales: &[u8]) -> Result<()>;

    /// The source is free for reuse on return.
    fn upload(&mut self, target: Address, source: &[u8]) -> Result<()>;
    fn download(&mut self, source: Address, target: &mut [u8]) -> Result<()>;
    /// Copies between any two devices, in this one's order.
    fn copy_across(&mut self, target: Address, source: Address, bytes: usize) -> Result<()>;
    /// Waits for all our work on the device, and for the host's legacy default stream.
    fn sync(&mut self) -> Result<()>;
    /// Sees to it that queued work starts, for a host that will not wait for it soon.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }
    /// The end of the work queued so far.
    fn record_event(&mut self) -> Result<EventHandle>;
    /// Makes later work wait for another device's event. The host does not wait.
    fn wait_event(&mut self, event: EventHandle) -> Result<()>;

    /// Loads an idle staging slot. Returns where the work finds its input and leaves its output.
    fn stage(&mut self, slot: usize, transfer: &Transfer) -> Result<(Address, Address)>;
    /// Starts the output's way back, after the work queued so far, and flushes both.
    fn send_back(&mut self, slot: usize) -> Result<()>;
    /// Waits for the output, after which the staging slot is idle.
    fn collect(&mut self, slot: usize, target: &mut [u8]) -> Result<()>;

    fn gemms(&mut self, request: &Gemms) -> Result<()>;
    /// Gives the bits of `gemms` and an epilogue in fewer launches, or returns false and does nothing.
    fn fused_linear(&mut self, _request: &LinearRow) -> Result<bool> {
        Ok(false)
    }
    fn attention(&mut self, request: &AttentionRequest) -> Result<()>;
    fn apply(&mut self, op: &dyn Op) -> Result<()>;
}
