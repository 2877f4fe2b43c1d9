//! Loaded device code, and launches of its kernels.
#![allow(unsafe_code)]

use std::{ffi::CStr, sync::Arc};

use cudarc::{
    driver::{
        CudaContext, CudaFunction, CudaModule, DeviceRepr, LaunchConfig, PushKernelArg, sys::CUfunction_attribute,
    },
    nvrtc::Ptx,
};

use super::{Target, fault};
use crate::{Error, Result};

/// A kernel may have 48 KiB without asking, static and dynamic together. Half of that is left for the static part.
const SHARED_BYTES_WITHOUT_OPT_IN: u32 = 24 << 10;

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
        Ok(Function { target: self.target, context: self.context.clone(), entry: entry.into(), function })
    }
}

/// One kernel. It keeps its module loaded.
pub struct Function {
    target: Target,
    context: Arc<CudaContext>,
    entry: Arc<str>,
    function: CudaFunction,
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
        let refusal =
            |cause| self.target.explain(Error::Failed(format!("launching {}: {}", self.entry, Error::from(cause))));
        if config.shared_mem_bytes > SHARED_BYTES_WITHOUT_OPT_IN {
            self.context.bind_to_thread()?;
            let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            self.function.set_attribute(attribute, config.shared_mem_bytes as i32).map_err(refusal)?;
        }
        let stream = self.target.stream(&self.context)?;
        fault::noting_launch(self.target, Some(&self.entry), || {
            // SAFETY: the caller vouches for the argument.
            unsafe { stream.launch_builder(&self.function).arg(&Argument(*argument)).launch(config) }
                .map(drop)
                .map_err(refusal)
        })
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
