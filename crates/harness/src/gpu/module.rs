//! Loaded device code, and launches of its kernels.
#![allow(unsafe_code)]

use std::{
    ffi::CStr,
    ptr,
    sync::{Arc, OnceLock},
};

use cudarc::{
    driver::{
        CudaContext, CudaFunction, CudaModule, CudaStream, DeviceRepr, DriverError, LaunchConfig, PushKernelArg,
        result,
        sys::{
            self, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUresult,
        },
    },
    nvrtc::Ptx,
};

use super::{Target, fault};
use crate::{Error, Result};

/// A kernel may have 48 KiB without asking, static and dynamic together. Half of that is left for the static part.
const SHARED_BYTES_WITHOUT_OPT_IN: u32 = 24 << 10;

/// A device that is shared through MPS may have no cooperative launches at all.
const NO_ROOM: [CUresult; 4] = [
    CUresult::CUDA_ERROR_INVALID_CLUSTER_SIZE,
    CUresult::CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,
    CUresult::CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
    CUresult::CUDA_ERROR_NOT_SUPPORTED,
];

/// Which blocks of a launch run at once, and so may wait for each other.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cooperation {
    None,
    Grid,
    /// So many along x.
    Cluster(u32),
}

pub struct Module {
    target: Target,
    context: Arc<CudaContext>,
    module: Arc<CudaModule>,
}

impl Module {
    /// # Safety
    /// The image is a whole fatbin or cubin, or PTX that ends with a zero: the driver is not told its length.
    pub unsafe fn load(target: Target, image: &[u8]) -> Result<Self> {
        let context = target.context()?;
        // SAFETY: there are no extents. This chooses the emulator's card.
        unsafe { target.declare(Vec::new, 0.0) }?;
        let module =
            context.load_module(Ptx::from_binary(image.into())).map_err(|cause| target.explain(cause.into()))?;
        Ok(Self { target, module, context })
    }

    pub fn function(&self, entry: &str) -> Result<Function> {
        let missing = |cause| Error::Invalid(format!("the entry point {entry} is missing ({cause:?})"));
        let function = self.module.load_function(entry).map_err(|cause| self.target.explain(missing(cause.0)))?;
        Ok(Function {
            target: self.target,
            context: self.context.clone(),
            entry: entry.into(),
            function,
            most_shared_bytes: OnceLock::new(),
        })
    }
}

/// One kernel. It keeps its module loaded.
pub struct Function {
    target: Target,
    context: Arc<CudaContext>,
    entry: Arc<str>,
    function: CudaFunction,
    /// Dynamic, once a launch has had to ask.
    most_shared_bytes: OnceLock<Result<u32, DriverError>>,
}

#[repr(transparent)]
struct Argument<T>(T);

// SAFETY: only `Function::launch` makes one, and its caller vouches for the layout.
unsafe impl<T: Copy> DeviceRepr for Argument<T> {}

impl Function {
    /// Queues the kernel on libtorch's current stream.
    ///
    /// # Safety
    /// The kernel takes one parameter, laid out as `T`. What it points to stays valid until the kernel has run.
    pub unsafe fn launch<T: Copy>(&self, config: LaunchConfig, argument: &T) -> Result<()> {
        // SAFETY: the caller vouches for the argument.
        unsafe { self.try_launch(config, Cooperation::None, argument) }?
    }

    /// The inner error says that the device has no room for the launch. Nothing has then been queued.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    pub unsafe fn try_launch<T: Copy>(
        &self,
        config: LaunchConfig,
        cooperation: Cooperation,
        argument: &T,
    ) -> Result<Result<()>> {
        let refusal =
            |cause| self.target.explain(Error::Failed(format!("launching {}: {}", self.entry, Error::from(cause))));
        if config.shared_mem_bytes > SHARED_BYTES_WITHOUT_OPT_IN {
            let most = *self.most_shared_bytes.get_or_init(|| self.allow_most_shared_memory());
            let most = most.map_err(refusal)?;
            if config.shared_mem_bytes > most {
                let entry = &self.entry;
                let bytes = config.shared_mem_bytes;
                let cause = format!("it asks for {bytes} bytes of shared memory, and may have {most}");
                return Ok(Err(Error::Failed(format!("launching {entry}: {cause}"))));
            }
        }
        let stream = self.target.stream(&self.context)?;
        let argument = Argument(*argument);
        let mut has_no_room = false;
        let launched = fault::noting_launch(self.target, Some(&self.entry), || {
            let mut launch = stream.launch_builder(&self.function);
            launch.arg(&argument);
            // SAFETY: the caller vouches for the argument.
            let queued = unsafe {
                match cooperation {
                    Cooperation::None => launch.launch(config).map(drop),
                    Cooperation::Grid => launch.launch_cooperative(config).map(drop),
                    Cooperation::Cluster(blocks) => self.launch_clusters(config, blocks, &stream, &argument),
                }
            };
            has_no_room = queued.as_ref().is_err_and(|cause| NO_ROOM.contains(&cause.0));
            queued.map_err(refusal)
        });
        if has_no_room { Ok(launched) } else { launched.map(Ok) }
    }

    /// # Safety
    /// As for [`launch`](Self::launch).
    unsafe fn launch_clusters<T>(
        &self,
        config: LaunchConfig,
        blocks: u32,
        stream: &CudaStream,
        argument: &Argument<T>,
    ) -> Result<(), DriverError> {
        self.context.bind_to_thread()?;
        // SAFETY: it is plain data.
        let mut cluster: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        cluster.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        (cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z) = (blocks, 1, 1);
        let LaunchConfig { grid_dim, block_dim, shared_mem_bytes } = config;
        let config = sys::CUlaunchConfig {
            gridDimX: grid_dim.0,
            gridDimY: grid_dim.1,
            gridDimZ: grid_dim.2,
            blockDimX: block_dim.0,
            blockDimY: block_dim.1,
            blockDimZ: block_dim.2,
            sharedMemBytes: shared_mem_bytes,
            hStream: stream.cu_stream(),
            attrs: &raw mut cluster,
            numAttrs: 1,
        };
        let mut arguments = [ptr::from_ref(argument).cast_mut().cast()];
        // SAFETY: the caller vouches for the argument, which the driver only copies.
        unsafe { sys::cuLaunchKernelEx(&config, self.function.cu_function(), arguments.as_mut_ptr(), ptr::null_mut()) }
            .result()
    }

    /// The limit belongs to the function and not to a launch, so one thread's must never lower another's.
    fn allow_most_shared_memory(&self) -> Result<u32, DriverError> {
        self.context.bind_to_thread()?;
        let for_block = self.context.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let most = for_block - self.function.shared_size_bytes()?;
        self.function.set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)?;
        Ok(most as u32)
    }

    /// Queues the clearing of device memory, ahead of this kernel's next launch.
    ///
    /// # Safety
    /// That many bytes at `start` are the caller's, and stay valid until the work has run.
    pub unsafe fn clear(&self, start: *mut u8, bytes: usize) -> Result<()> {
        let stream = self.target.stream(&self.context)?;
        self.context.bind_to_thread()?;
        // SAFETY: the caller vouches for the memory.
        Ok(unsafe { result::memset_d8_async(start as _, 0, bytes, stream.cu_stream()) }?)
    }
}

/// One warp that does nothing.
pub struct EmptyKernel(Function);

impl EmptyKernel {
    /// PTX this old is taken by every driver and every card.
    const PTX: &CStr = c".version 6.3\n.target sm_50\n.address_size 64\n\
        .visible .entry empty(.param .u32 unused)\n{\n  ret;\n}\n";

    pub fn load(target: Target) -> Result<Self> {
        // SAFETY: the image is PTX that ends with a zero.
        unsafe { Module::load(target, Self::PTX.to_bytes_with_nul()) }?.function("empty").map(Self)
    }

    pub fn launch(&self) -> Result<()> {
        let config = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (32, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: its one parameter is a u32, and it touches no memory.
        unsafe { self.0.launch(config, &0_u32) }
    }
}
