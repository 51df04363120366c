//! The kernels of `kernels/library.cu`: their names, loading them, and launching them.

use std::collections::HashMap;
use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{
    CUfunction, CUfunction_attribute, CUlaunchAttribute, CUlaunchAttributeID, CUlaunchConfig,
    CUmodule,
};

use super::context::{Context, Handle, Stream};
use super::driver::{NOT_FOUND, call};
use super::layout::Codes;
use super::logits::TOP_K_SHARED_BYTES;
use super::params::*;
use crate::backend::DeviceInfo;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::settings::{Config, Int4Mma, Tier};

#[repr(align(64))]
struct Aligned<T: ?Sized>(T);

/// Empty in a build without nvcc.
static IMAGE: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")));

pub(super) const WARP_THREADS: u32 = 32;
/// Code built for this architecture or a later one can start before the previous kernel ends.
const DEPENDENT_LAUNCH_ARCH: i32 = 90;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kernel {
    RepackCodes,
    RepackE8,
    RepackFloats,
    RepackScales,
    Prepare,
    Combine,
    DenseOne,
    DenseFew,
    DenseMany,
    /// With the tokens per block.
    Portable(Codes, u32),
    /// With the tokens per block.
    Stream(Codes, u32),
    StreamS4,
    /// With the planes of activations that it reads.
    Mma(Codes, u32),
    MmaS4,
    /// With the limbs.
    Wgmma(Codes, u32),
    FoldOne,
    FoldMany,
    AttendAny,
    /// With the heads per block.
    Attend(u32),
    Merge,
    UnfoldOne,
    UnfoldMany,
    Map,
    Norm,
    Rope,
    Rotate,
    Router,
    Convolve,
    DeltaRule,
    RopeHeads,
    Softmax,
    SoftmaxSurvey,
    Spread,
    TopKNarrow,
    TopKPiece,
    NetworkFew,
    NetworkMany,
    /// With the rows per block.
    CausalPlain(u32),
    /// With the padded width of a head.
    CausalMma(u32),
    CausalMerge,
    ReadCeiling,
    MultiplyCeiling(Tier),
}

/// The kernels that have one instance: each with its name and its threads per block.
const SINGLE_KERNELS: &[(Kernel, &str, u32)] = &[
    (Kernel::Map, "map", FLAT_THREADS),
    (Kernel::Prepare, "prepare", PREPARE_MAX_THREADS),
    (Kernel::Norm, "norm_rows", TEAM_MAX_THREADS),
    (Kernel::Rope, "rope", FLAT_THREADS),
    (Kernel::Combine, "combine", FLAT_THREADS),
    (Kernel::Rotate, "rotate", ROTATE_THREADS),
    (Kernel::Router, "router", FLAT_THREADS),
    (Kernel::Convolve, "convolve", FLAT_THREADS),
    (Kernel::DeltaRule, "delta_rule", FLAT_THREADS),
    (Kernel::DenseOne, "dense_one", DENSE_ROW_WARPS * WARP_THREADS),
    (Kernel::DenseFew, "dense_few", DENSE_ROW_WARPS * WARP_THREADS),
    (Kernel::DenseMany, "dense_many", DENSE_TILE_THREADS),
    (Kernel::StreamS4, "stream4_s4", STREAM_WARPS * WARP_THREADS),
    (Kernel::MmaS4, "mma1_s4", MMA_WARPS * WARP_THREADS),
    (Kernel::FoldOne, "fold_one", FOLD_THREADS),
    (Kernel::FoldMany, "fold_many", DENSE_TILE_THREADS),
    (Kernel::AttendAny, "attend_any", ATTEND_THREADS),
    (Kernel::Attend(16), "attend_16", ATTEND_THREADS),
    (Kernel::Attend(32), "attend_32", ATTEND_THREADS),
    (Kernel::Merge, "merge", MERGE_THREADS),
    (Kernel::UnfoldOne, "unfold_one", FOLD_THREADS),
    (Kernel::UnfoldMany, "unfold_many", DENSE_TILE_THREADS),
    (Kernel::RopeHeads, "rope_heads", FLAT_THREADS),
    (Kernel::Softmax, "softmax_rows", TEAM_MAX_THREADS),
    (Kernel::SoftmaxSurvey, "softmax_survey", TEAM_MAX_THREADS),
    (Kernel::Spread, "spread", TEAM_MAX_THREADS),
    (Kernel::TopKNarrow, "top_k_narrow", FLAT_THREADS),
    (Kernel::TopKPiece, "top_k_piece", TOP_K_THREADS),
    (Kernel::NetworkFew, "network_few", NETWORK_THREADS),
    (Kernel::NetworkMany, "network_many", NETWORK_THREADS),
    (Kernel::CausalPlain(4), "causal_plain_4", CAUSAL_PLAIN_THREADS),
    (Kernel::CausalPlain(8), "causal_plain_8", CAUSAL_PLAIN_THREADS),
    (Kernel::CausalMma(64), "causal_mma_64", CAUSAL_MMA_THREADS),
    (Kernel::CausalMma(128), "causal_mma_128", CAUSAL_MMA_THREADS),
    (Kernel::CausalMma(256), "causal_mma_256", CAUSAL_MMA_THREADS),
    (Kernel::CausalMerge, "causal_merge", CAUSAL_MERGE_WARPS * WARP_THREADS),
    (Kernel::RepackCodes, "repack_code_rows", FLAT_THREADS),
    (Kernel::RepackE8, "repack_e8_rows", FLAT_THREADS),
    (Kernel::RepackFloats, "repack_float_rows", FLAT_THREADS),
    (Kernel::RepackScales, "repack_scale_rows", FLAT_THREADS),
    (Kernel::ReadCeiling, "ceiling_read", FLAT_THREADS),
    (Kernel::MultiplyCeiling(Tier::Portable), "ceiling_portable", FLAT_THREADS),
    (Kernel::MultiplyCeiling(Tier::Mma), "ceiling_mma", FLAT_THREADS),
    (Kernel::MultiplyCeiling(Tier::Wgmma), "ceiling_wgmma", FLAT_THREADS),
];

impl Kernel {
    fn all() -> Vec<Self> {
        use Kernel::*;
        let mut all: Vec<_> = SINGLE_KERNELS.iter().map(|&(kernel, ..)| kernel).collect();
        for codes in Codes::INTEGER {
            all.extend([
                Portable(codes, 2),
                Portable(codes, 4),
                Stream(codes, 2),
                Stream(codes, 4),
            ]);
            all.extend([Mma(codes, 2), Mma(codes, 3), Wgmma(codes, 2), Wgmma(codes, 3)]);
        }
        all.extend([Stream(Codes::Fp8, 2), Stream(Codes::Fp8, 4), Mma(Codes::Fp8, HALF_PLANES)]);
        all
    }

    fn listed(self) -> (&'static str, u32) {
        let entry = SINGLE_KERNELS.iter().find(|&&(kernel, ..)| kernel == self);
        entry.map(|&(_, name, threads)| (name, threads)).expect("single kernels are listed")
    }

    fn name(self) -> String {
        match self {
            Self::Portable(codes, tokens) => format!("portable{tokens}_{codes}"),
            Self::Stream(codes, tokens) => format!("stream{tokens}_{codes}"),
            Self::Mma(codes, planes) => format!("mma{planes}_{codes}"),
            Self::Wgmma(codes, limbs) => format!("wgmma{limbs}_{codes}"),
            _ => self.listed().0.to_owned(),
        }
    }

    /// Blocks of a tiled product kernel that share an SM.
    pub fn tiled_blocks(self) -> u32 {
        match self {
            Self::Mma(..) | Self::MmaS4 => MMA_BLOCKS,
            _ => 1,
        }
    }

    fn threads(self) -> u32 {
        match self {
            Self::Portable(..) | Self::Stream(..) => STREAM_WARPS * WARP_THREADS,
            Self::Mma(..) => MMA_WARPS * WARP_THREADS,
            Self::Wgmma(..) => WGMMA_THREADS,
            _ => self.listed().1,
        }
    }

    /// Dynamic shared memory for each block.
    fn shared_bytes(self) -> u32 {
        match self {
            Self::Mma(..) | Self::MmaS4 => MMA_SHARED_BYTES,
            Self::Wgmma(..) => WGMMA_SHARED_BYTES,
            Self::Attend(_) => ATTEND_SHARED_BYTES,
            Self::CausalMma(_) => CAUSAL_SHARED_BYTES,
            Self::TopKPiece => TOP_K_SHARED_BYTES,
            _ => 0,
        }
    }

    pub fn on(self, blocks: usize) -> Launch {
        Launch { kernel: self, blocks, threads: self.threads(), shared_bytes: self.shared_bytes() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Launch {
    pub kernel: Kernel,
    pub blocks: usize,
    pub threads: u32,
    pub shared_bytes: u32,
}

/// What the planners may use on a device.
#[derive(Clone, Copy, Debug)]
pub(super) struct Abilities {
    pub tier: Tier,
    /// Whether the tiled `mma.sync` kernels may run. Turing has only the streaming one.
    pub tiled_mma: bool,
    /// Whether int4 activations use 4-bit tensor cores.
    pub s4: bool,
    pub multiprocessors: usize,
    /// Whether every value of the E8 grid, with either sign, fits a byte.
    pub signed_grid: bool,
    /// Whether the FP8 table is E4M3, which kernels convert without looking it up.
    pub e4m3: bool,
}

#[cfg(test)]
impl Abilities {
    /// Those of an H100 with the usual tables.
    pub fn of_tier(tier: Tier) -> Self {
        let tiled_mma = tier >= Tier::Mma;
        Self { tier, tiled_mma, s4: false, multiprocessors: 132, signed_grid: true, e4m3: true }
    }
}

/// The kernels of the image that the driver picked for a GPU.
pub(super) struct Kernels {
    context: Arc<Context>,
    module: Handle<CUmodule>,
    functions: HashMap<Kernel, Handle<CUfunction>>,
    dependent_launch: bool,
}

impl Kernels {
    pub fn check_built() -> Result<()> {
        if IMAGE.0.is_empty() {
            return Err(Error::device(
                "this build has no GPU kernels: it was compiled without nvcc",
            ));
        }
        Ok(())
    }

    /// Loads every kernel now, because loading one later could fail on a full device.
    pub fn load(context: &Arc<Context>, info: &DeviceInfo) -> Result<Self> {
        let driver = context.driver;
        let mut module = null_mut();
        // SAFETY: the image is a whole, aligned fatbin, and the output is a live local.
        unsafe { call!(driver, cuModuleLoadData(&mut module, IMAGE.0.as_ptr().cast())) }.map_err(
            |error| {
                if error.kind() == ErrorKind::OutOfMemory {
                    return error;
                }
                let ((major, minor), built) = (info.capability, env!("COLI_CUDA_BUILT_ARCHS"));
                let what =
                    format!("no usable kernel image for sm_{major}{minor} in a build for {built}");
                Error::device(format!("{what}: {error}"))
            },
        )?;
        let mut kernels = Self {
            context: context.clone(),
            module: Handle(module),
            functions: HashMap::new(),
            dependent_launch: false,
        };
        for kernel in Kernel::all() {
            kernels.look_up(kernel)?;
        }
        if kernels.functions.contains_key(&Kernel::MultiplyCeiling(Tier::Wgmma)) {
            for kernel in [Kernel::Attend(16), Kernel::Attend(32)] {
                kernels.allow_shared_bytes(kernel, ATTEND_SHARED_BYTES + ATTEND_MERGED_BYTES)?;
            }
        }
        let mut arch = 0;
        let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_PTX_VERSION;
        // SAFETY: the function is live, and the output is a live local.
        unsafe {
            call!(
                driver,
                cuFuncGetAttribute(&mut arch, attribute, kernels.function(Kernel::Prepare)?)
            )
        }?;
        kernels.dependent_launch = arch >= DEPENDENT_LAUNCH_ARCH;
        Ok(kernels)
    }

    fn look_up(&mut self, kernel: Kernel) -> Result<()> {
        let driver = self.context.driver;
        let name = CString::new(kernel.name()).unwrap_or_default();
        let mut function = null_mut();
        // SAFETY: the module is live, the name is a C string, and the output is a live local.
        match unsafe { (driver.cuModuleGetFunction)(&mut function, self.module.0, name.as_ptr()) } {
            NOT_FOUND => return Ok(()),
            status => driver.check("cuModuleGetFunction", status)?,
        }
        self.functions.insert(kernel, Handle(function));
        self.allow_shared_bytes(kernel, kernel.shared_bytes())
    }

    fn allow_shared_bytes(&self, kernel: Kernel, bytes: u32) -> Result<()> {
        let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is live.
        unsafe {
            call!(
                self.context.driver,
                cuFuncSetAttribute(self.function(kernel)?, attribute, bytes as i32)
            )
        }
    }

    fn function(&self, kernel: Kernel) -> Result<CUfunction> {
        let found = self.functions.get(&kernel).map(|handle| handle.0);
        found.ok_or_else(|| Error::device(format!("the kernel image lacks {}", kernel.name())))
    }

    /// The best that the image allows, unless `config` asks for less.
    pub fn abilities(&self, info: &DeviceInfo, config: &Config) -> Result<Abilities> {
        let has = |kernel| self.functions.contains_key(&kernel);
        let best =
            [Tier::Wgmma, Tier::Mma].into_iter().find(|&tier| has(Kernel::MultiplyCeiling(tier)));
        let best = best.unwrap_or(Tier::Portable);
        let tier = config.tier.unwrap_or(best);
        ensure!(
            tier <= best,
            "{} cannot run the {} tier: its best is {}",
            info.name,
            tier.name(),
            best.name()
        );
        let native_s4 = info.capability < (9, 0);
        Ok(Abilities {
            tier,
            tiled_mma: tier >= Tier::Mma && has(Kernel::MmaS4),
            s4: tier >= Tier::Mma
                && config.int4_mma.map_or(native_s4, |choice| choice == Int4Mma::S4),
            multiprocessors: info.multiprocessors,
            signed_grid: false,
            e4m3: false,
        })
    }

    /// Queues a kernel. `params` must be the block that `kernels/library.cu` declares for it.
    pub fn launch<P>(&self, stream: &Stream, launch: Launch, params: &P) -> Result<()> {
        ensure!(
            launch.blocks <= i32::MAX as usize,
            "the call needs more blocks than a launch allows"
        );
        // SAFETY: all zeros is a valid attribute: the one that is ignored.
        let mut overlap: CUlaunchAttribute = unsafe { std::mem::zeroed() };
        overlap.id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let config = CUlaunchConfig {
            gridDimX: launch.blocks as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes,
            hStream: stream.handle.0,
            attrs: &mut overlap,
            numAttrs: self.dependent_launch.into(),
        };
        let function = self.function(launch.kernel)?;
        let mut argument = std::ptr::from_ref(params).cast_mut().cast();
        // SAFETY: the kernel takes one `P`, which the driver copies before it returns.
        unsafe {
            call!(
                self.context.driver,
                cuLaunchKernelEx(&config, function, &mut argument, null_mut())
            )
        }
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and queued work is finished before it goes.
        self.context.release(|driver| unsafe {
            (driver.cuCtxSynchronize)();
            (driver.cuModuleUnload)(self.module.0)
        });
    }
}
