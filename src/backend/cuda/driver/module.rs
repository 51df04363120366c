//! The embedded modules: loading them on a GPU, and launching their kernels.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{
    CUfunction, CUfunction_attribute, CUlaunchAttribute, CUlaunchAttributeID, CUlaunchConfig,
    CUmodule,
};

use super::api::{NOT_FOUND, UNSUPPORTED_PTX_VERSION, call};
use super::context::{Context, Handle, Stream};
use super::graph::{KernelNode, bytes_of};
use crate::backend::DeviceInfo;
use crate::backend::cuda::kernels::{self, Capabilities, ENTRIES, Launch, MODULES, Module};
use crate::backend::cuda::params::RING_SHARED_BYTES;
use crate::backend::scratch::ScratchSizes;
use crate::error::{Error, Result, ensure};
use crate::settings::{Config, Int4Mma, Tier};

/// The architectures that brought integer tensor cores, `cp.async`, and both `wgmma` and programmatic
/// dependent launch. Only Hopper itself has `wgmma`.
const TURING: i32 = 75;
const AMPERE: i32 = 80;
const HOPPER: i32 = 90;

/// The kernels that the driver picked for a GPU.
pub(crate) struct Kernels {
    context: Arc<Context>,
    modules: Vec<Handle<CUmodule>>,
    /// By [`kernels::Kernel::index`]. NULL where a module lacks a kernel, for this GPU or its format.
    functions: Vec<Handle<CUfunction>>,
    /// What the code was compiled for, which may be older than the GPU.
    arch: i32,
}

impl Kernels {
    pub fn check_built() -> Result<()> {
        if MODULES[0].image.0.is_empty() {
            return Err(Error::device(
                "this build has no GPU kernels: it was compiled with COLI_CUDA_ARCHS=none",
            ));
        }
        Ok(())
    }

    /// Loads every kernel now, because loading one later could fail on a full device.
    pub fn load(context: &Arc<Context>, info: &DeviceInfo) -> Result<Self> {
        let (modules, functions, arch) = Default::default();
        let mut loaded = Self { context: context.clone(), modules, functions, arch };
        MODULES.iter().try_for_each(|module| loaded.load_module(module, info))?;
        // Every architecture has this kernel.
        let has_it = |module: &Module| module.kernels.iter().any(|kernel| kernel.0 == c"quantize");
        let index = MODULES.iter().position(has_it).expect("a module has the quantize kernel");
        let function = loaded.find(loaded.modules[index].0, c"quantize")?;
        if function.is_null() {
            return Err(Error::device("the kernel image lacks \"quantize\""));
        }
        let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_PTX_VERSION;
        // SAFETY: the function is live, and the output is a live field.
        unsafe {
            call!(context.driver, cuFuncGetAttribute(&mut loaded.arch, attribute, function))
        }?;
        (0..MODULES.len()).try_for_each(|index| loaded.load_kernels(index))?;
        Ok(loaded)
    }

    fn load_module(&mut self, module: &Module, info: &DeviceInfo) -> Result<()> {
        let (driver, mut handle) = (self.context.driver, null_mut());
        // SAFETY: the image is a whole, aligned fatbin, and the output is a live local.
        let status =
            unsafe { (driver.cuModuleLoadData)(&mut handle, module.image.0.as_ptr().cast()) };
        match driver.check("cuModuleLoadData", status) {
            _ if status == UNSUPPORTED_PTX_VERSION => {
                return Err(driver.version()?.too_old_for_ptx());
            }
            Err(error) if !error.is_out_of_memory() => {
                let ((major, minor), built) = (info.capability, env!("COLI_CUDA_BUILT_ARCHS"));
                let what =
                    format!("no usable kernel image for sm_{major}{minor} in a build for {built}");
                return Err(Error::device(format!("{what}: {error}")));
            }
            result => result?,
        }
        self.modules.push(Handle(handle));
        Ok(())
    }

    /// It asks for none that the build knows to be absent, since debuggers report every failed call.
    fn load_kernels(&mut self, index: usize) -> Result<()> {
        let entries = ENTRIES[index].iter().find(|(arch, _)| *arch == self.arch);
        for &(name, shared_bytes) in MODULES[index].kernels {
            let is_named = |entry: &&str| entry.as_bytes() == name.to_bytes();
            let present = entries.is_none_or(|(_, names)| names.iter().any(is_named));
            let function =
                if present { self.find(self.modules[index].0, name)? } else { null_mut() };
            if !function.is_null() && shared_bytes > 0 {
                self.allow_shared_bytes(function, shared_bytes)?;
            }
            self.functions.push(Handle(function));
        }
        Ok(())
    }

    /// NULL if the module lacks it.
    fn find(&self, module: CUmodule, name: &CStr) -> Result<CUfunction> {
        let (driver, mut function) = (self.context.driver, null_mut());
        // SAFETY: the module is live, the name is a C string, and the output is a live local.
        match unsafe { (driver.cuModuleGetFunction)(&mut function, module, name.as_ptr()) } {
            NOT_FOUND => Ok(null_mut()),
            status => driver.check("cuModuleGetFunction", status).map(|()| function),
        }
    }

    fn function<P>(&self, kernel: kernels::Kernel<P>) -> Result<CUfunction> {
        let function = Some(self.functions[kernel.index].0).filter(|function| !function.is_null());
        function.ok_or_else(|| Error::device(format!("the kernel image lacks {kernel:?}")))
    }

    fn allow_shared_bytes(&self, function: CUfunction, bytes: u32) -> Result<()> {
        use CUfunction_attribute::*;
        let set = |attribute, value: u32| {
            // SAFETY: the function is live.
            unsafe {
                call!(self.context.driver, cuFuncSetAttribute(function, attribute, value as i32))
            }
        };
        if bytes == RING_SHARED_BYTES {
            // An SM changes its split of L1 and shared memory only when it is idle.
            set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
        }
        set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes)
    }

    /// The best that the code allows, unless `config` asks for less.
    pub fn capabilities(&self, info: &DeviceInfo, config: &Config) -> Result<Capabilities> {
        let best = match self.arch {
            HOPPER => Tier::Wgmma,
            TURING.. => Tier::Mma,
            _ => Tier::Portable,
        };
        let tier = config.tier.unwrap_or(best);
        ensure!(
            tier <= best,
            "{} cannot run the {} tier: its best is {}",
            info.name,
            tier.name(),
            best.name()
        );
        let native_s4 = info.capability < (9, 0);
        Ok(Capabilities {
            tier,
            tiled_mma: tier >= Tier::Mma && self.arch >= AMPERE,
            s4: tier >= Tier::Mma
                && config.int4_mma.map_or(native_s4, |choice| choice == Int4Mma::S4),
            overlaps_launches: self.overlap(),
            multiprocessors: info.multiprocessors,
            // Older GPUs lack the bulk prefetch, and would spend a request on every line.
            l2_prefetch_bytes: if self.arch >= HOPPER { self.context.l2_bytes()? / 2 } else { 0 },
            scratch: ScratchSizes::new(info.total_bytes, config.scratch_mib),
            signed_grid: false,
            e4m3: false,
        })
    }

    /// Whether a kernel starts while the one before it runs.
    pub fn overlap(&self) -> bool {
        self.arch >= HOPPER
    }

    pub fn launch<P>(&self, stream: &Stream, launch: Launch<P>, params: &P) -> Result<()> {
        ensure!(
            launch.blocks <= i32::MAX as usize,
            "the call needs more blocks than a launch allows"
        );
        let function = self.function(launch.kernel)?;
        let overlaps = self.overlap();
        if let Some(recorded) = &mut *stream.recorded.borrow_mut() {
            recorded.push(KernelNode {
                function: Handle(function),
                blocks: launch.blocks as u32,
                threads: launch.threads,
                shared_bytes: launch.shared_bytes,
                overlaps,
                params: bytes_of(params),
            });
            return Ok(());
        }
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
            numAttrs: overlaps.into(),
        };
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
        let _ = self.context.sync();
        for module in &self.modules {
            // SAFETY: the module is ours, and queued work is finished.
            self.context.release(|driver| unsafe { (driver.cuModuleUnload)(module.0) });
        }
    }
}
