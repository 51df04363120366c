//! The kernels, typed by their parameter blocks, and which of them a device may use.
//!
//! `build.rs` declares a constant for each `KERNEL` line in `kernels/`, under its name in capitals.

use std::ffi::CStr;
use std::fmt;
use std::marker::PhantomData;

use super::params::*;
use crate::backend::scratch::ScratchSizes;
use crate::settings::Tier;

include!(concat!(env!("OUT_DIR"), "/kernels.rs"));

/// The names of the kernels that a module has, for each architecture that it is compiled for.
pub type Entries = &'static [(i32, &'static [&'static str])];
/// Those of each of [`MODULES`].
pub static ENTRIES: &[Entries] = include!(concat!(env!("OUT_DIR"), "/entries.rs"));

#[repr(align(64))]
pub struct Aligned<T: ?Sized>(pub T);

/// One translation unit.
pub struct Module {
    /// A fatbin. It is empty in a build without kernels.
    pub image: &'static Aligned<[u8]>,
    /// Their names, and their dynamic shared memory.
    pub kernels: &'static [(&'static CStr, u32)],
}

/// A kernel that takes a `P`.
pub struct Kernel<P> {
    /// Its place among the kernels of all [`MODULES`].
    pub index: usize,
    threads: u32,
    shared_bytes: u32,
    params: PhantomData<fn(P)>,
}

impl<P> Kernel<P> {
    const fn new(index: usize, threads: u32, shared_bytes: u32) -> Self {
        Self { index, threads, shared_bytes, params: PhantomData }
    }

    /// With the most threads and shared memory that it is declared for.
    pub fn on(self, blocks: usize) -> Launch<P> {
        Launch { kernel: self, blocks, threads: self.threads, shared_bytes: self.shared_bytes }
    }

    /// Gives each row the threads that hold it in registers, and returns their log2 too.
    pub fn on_rows(self, rows: usize, width: usize) -> (Launch<P>, u32) {
        let row_threads = threads_to_hold(width).min(ROW_MAX_THREADS);
        let threads = row_threads.max(FLAT_THREADS);
        let blocks = rows.div_ceil((threads / row_threads) as usize);
        (Launch { threads, ..self.on(blocks) }, row_threads.ilog2())
    }

    /// [`Self::on_rows`] with a block, of a warp to `limit` threads, for each row.
    pub fn on_blocks(self, blocks: usize, width: usize, limit: u32) -> (Launch<P>, u32) {
        let threads = threads_to_hold(width).clamp(WARP_THREADS, limit);
        (Launch { threads, ..self.on(blocks) }, threads.ilog2())
    }
}

fn threads_to_hold(values: usize) -> u32 {
    (values as u32).div_ceil(ROW_THREAD_COLS).next_power_of_two()
}

/// `entries`, continued with zeros to the length of a parameter block's array.
pub fn padded<T: Copy + Default, const N: usize>(entries: &[T]) -> [T; N] {
    let mut array = [T::default(); N];
    array[..entries.len()].copy_from_slice(entries);
    array
}

// Deriving these would demand them of `P`.
impl<P> Copy for Kernel<P> {}

impl<P> Clone for Kernel<P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P> PartialEq for Kernel<P> {
    fn eq(&self, other: &Self) -> bool {
        self.index == other.index
    }
}

impl<P> fmt::Debug for Kernel<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut all = MODULES.iter().flat_map(|module| module.kernels);
        all.nth(self.index).map_or(c"", |kernel| kernel.0).fmt(f)
    }
}

/// A kernel that each format's module has an instance of.
pub struct FormatKernel<P>(Kernel<P>);

impl<P> FormatKernel<P> {
    const fn new(index: usize, threads: u32, shared_bytes: u32) -> Self {
        Self(Kernel::new(index, threads, shared_bytes))
    }

    pub fn of(self, coding: Coding) -> Kernel<P> {
        Kernel { index: self.0.index + coding as usize * KERNELS_PER_FORMAT, ..self.0 }
    }
}

pub struct Launch<P> {
    pub kernel: Kernel<P>,
    pub blocks: usize,
    pub threads: u32,
    pub shared_bytes: u32,
}

/// The GEMM kernels that a format is compiled for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GemmKernels {
    /// None of its own: the f32 kernels read it.
    Floats,
    /// Those for three limbs, which also take activations that have fewer.
    ThreeLimbs,
    /// Those for three limbs and for two.
    TwoLimbs,
    /// Also those for 4-bit tensor cores.
    Int4,
    /// Those for f16 tensor cores.
    Halves,
}

/// A row of `kernels/formats/list.h`, which explains the fields.
pub struct Resident {
    pub coding: Coding,
    pub kernels: GemmKernels,
    pub wgmma: WgmmaLoop,
    pub bits: u32,
    pub group_cols: u32,
    pub scale_bytes: u32,
    pub sub_scale_bits: u32,
    pub offset_cols: u32,
}

impl Layout {
    pub fn resident(&self) -> &'static Resident {
        &RESIDENTS[self.coding as usize]
    }
}

impl Coding {
    pub fn resident(self) -> &'static Resident {
        &RESIDENTS[self as usize]
    }
}

/// What the planners may use on a device.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    pub tier: Tier,
    /// Whether the tiled `mma.sync` kernels may run. Turing has only the GEMV.
    pub tiled_mma: bool,
    /// Whether int4 activations use 4-bit tensor cores.
    pub s4: bool,
    /// Whether a kernel may start while the one before it runs.
    pub overlaps_launches: bool,
    pub multiprocessors: usize,
    /// How much of L2 may hold weights that were asked for ahead of their kernel.
    pub l2_prefetch_bytes: usize,
    pub scratch: ScratchSizes,
    /// Whether every value of the E8 grid, with either sign, fits a byte.
    pub signed_grid: bool,
    /// Whether the FP8 table is E4M3, which kernels convert without looking it up.
    pub e4m3: bool,
}

#[cfg(test)]
impl Capabilities {
    /// Those of an H100 with the usual tables.
    pub fn of_tier(tier: Tier) -> Self {
        Self {
            tier,
            tiled_mma: tier >= Tier::Mma,
            s4: false,
            overlaps_launches: true,
            multiprocessors: 132,
            l2_prefetch_bytes: 25 << 20,
            scratch: ScratchSizes::FULL,
            signed_grid: true,
            e4m3: true,
        }
    }
}
