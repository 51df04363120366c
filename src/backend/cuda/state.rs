//! Everything that an open GPU needs to compute, and that shutdown releases.
//!
//! Scratch is allocated up front, because hosts fill the rest of the device with weights and expect
//! to go on computing. It grows only for the unusual calls that `docs/api.md` lists.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::driver::context::{Context, Event, Stream};
use super::driver::memory::{DeviceMemory, Scratch};
use super::driver::module::Kernels;
use super::gemm::grid::MAX_ARRIVALS;
use super::gemm::rings::Rings;
use super::kernels::{Capabilities, Launch};
use super::params::DeviceTables;
use super::transfer::copies::SmallUploads;
use super::transfer::copy_pool::CopyPool;
use super::transfer::staging::Staging;
use super::transfer::upload_ring::Ring;
use crate::backend::DeviceInfo;
use crate::backend::scratch::INTERIM_BYTES;
use crate::error::Result;
use crate::formats::Tables;
use crate::settings::Config;

pub(crate) struct DeviceState {
    kernels: Kernels,
    pub capabilities: Capabilities,
    /// The one stream on which all kernels run.
    pub main: Ring,
    pub staging: Staging,
    pub small_uploads: SmallUploads,
    pub pool: Arc<CopyPool>,
    pub scratch: Scratch,
    pub workspace: Scratch,
    pub interim: Scratch,
    /// What those three have been at any launch of the recording that is under way.
    pub recorded_scratch: RefCell<Vec<Arc<DeviceMemory>>>,
    /// Those of the latest launch, if it has any.
    pub latest_rings: Cell<Option<Rings>>,
    /// A [`DeviceTables`].
    pub tables: DeviceMemory,
    /// What other devices wait for.
    pub event: Event,
    /// Counters for split tiles, which kernels leave at zero. Dropped after `main`, which uses one.
    pub arrivals: DeviceMemory,
}

impl DeviceState {
    pub fn new(context: &Arc<Context>, info: &DeviceInfo, config: &Config) -> Result<Self> {
        let kernels = Kernels::load(context, info)?;
        let capabilities = kernels.capabilities(info, config)?;
        let sizes = capabilities.scratch;
        let pool = CopyPool::shared(config.copy_threads);
        let arrival_bytes = MAX_ARRIVALS * size_of::<u32>();
        let arrivals = DeviceMemory::new(context, arrival_bytes)?;
        let mut state = Self {
            capabilities,
            kernels,
            main: Ring::new(Stream::ordered(context, arrivals.address)?, pool.clone())?,
            staging: Staging::new(context, pool.clone(), sizes.slot)?,
            small_uploads: SmallUploads::new(context)?,
            pool,
            scratch: Scratch::new(context, sizes.kernels)?,
            workspace: Scratch::new(context, sizes.workspace)?,
            interim: Scratch::new(context, INTERIM_BYTES)?,
            recorded_scratch: RefCell::default(),
            latest_rings: Cell::default(),
            tables: DeviceMemory::new(context, size_of::<DeviceTables>())?,
            event: Event::new(context)?,
            arrivals,
        };
        state.main.stream.zero(state.arrivals.address, arrival_bytes)?;
        state.write_tables(&Tables::default())?;
        Ok(state)
    }

    pub fn launch<P>(&self, launch: Launch<P>, params: &P) -> Result<()> {
        self.latest_rings.set(None);
        if self.main.stream.is_recording() {
            self.keep_scratch();
        }
        self.kernels.launch(&self.main.stream, launch, params)
    }

    /// For `rehearse_and_run` in a kernel of so many blocks: 1 if they will all start early.
    pub fn rehearsals(&self, blocks: usize) -> u32 {
        let small = blocks <= 2 * self.capabilities.multiprocessors;
        (small && self.kernels.overlap() && self.main.stream.is_recording()).into()
    }

    fn keep_scratch(&self) {
        let mut kept = self.recorded_scratch.borrow_mut();
        for Scratch(memory) in [&self.scratch, &self.workspace, &self.interim] {
            if !kept.iter().any(|other| Arc::ptr_eq(other, memory)) {
                kept.push(memory.clone());
            }
        }
    }
}
