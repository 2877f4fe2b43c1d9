//! One loaded kernel file: which of its launches apply, their scratch memory, and launching them.
#![allow(unsafe_code)]

use std::ptr;

use tch::Tensor;

use super::{
    Source,
    addresses::Addresses,
    contract::LltmScratch,
    declarations::Definition,
    geometry::{Direction, Launch, Scope, Variables},
};
use crate::{
    Error, Result,
    cell::{Call, Dtype, PerInput, Shape},
    gpu::{
        Function, LaunchConfig, Limits, Module, Target,
        virtual_gpu::control::{Extent, ExtentContents},
    },
    torch::View,
};

/// Kernels count the columns of a row in 32 bits.
const MOST_SIZE: usize = 1 << 28;
/// The emulator's time for one multiply-add, with a wide margin for checks and for wasteful kernels.
const EMULATED_SECONDS_PER_PRODUCT: f64 = 3e-6;
/// However short its sum, a gate may be given a whole warp.
const EMULATED_SECONDS_PER_GATE: f64 = 1e-4;
const WORKSPACE_ALIGNMENT: usize = 16;

/// A declared launch in one dtype.
pub struct Kernel {
    pub launch: Launch,
    dtype: Dtype,
    pub function: Function,
}

pub struct KernelFile {
    pub target: Target,
    /// What the emulator runs, unless the build has compiled the file.
    pub ptx: Option<String>,
    pub fingerprint: Option<String>,
    pub limits: Limits,
    /// Of the contract.
    pub version: i64,
    definitions: Vec<Definition>,
    kernels: Vec<Kernel>,
}

/// The launches of one scope and direction that apply to a problem, in order.
pub struct Launches<'a> {
    pub file: &'a KernelFile,
    pub kernels: Vec<&'a Kernel>,
    variables: Variables,
}

impl KernelFile {
    pub fn load(target: Target, source: &Source) -> Result<Self> {
        let image = source.image(target)?;
        let in_file = |cause| match cause {
            Error::Invalid(cause) => Error::Invalid(format!("{}: {cause}", source.name())),
            other => other,
        };
        // SAFETY: the image is a compiler's whole output, with a zero added to PTX.
        let module = unsafe { Module::load(target, &image.bytes) }.map_err(in_file)?;
        let each = source.launches().iter().flat_map(|launch| launch.dtypes.iter().map(move |&dtype| (launch, dtype)));
        let kernel = |(launch, dtype): (&Launch, Dtype)| {
            Ok(Kernel {
                launch: launch.clone(),
                dtype,
                function: module.function(&launch.entry(dtype)).map_err(in_file)?,
            })
        };
        Ok(Self {
            target,
            ptx: image.ptx,
            fingerprint: image.fingerprint,
            limits: Limits::of(target)?,
            version: source.declarations.version(),
            definitions: source.declarations.definitions.clone(),
            kernels: each.map(kernel).collect::<Result<_>>()?,
        })
    }

    pub fn launches(
        &self,
        role: (Scope, Direction),
        shape: Shape,
        dtype: Dtype,
        wanted: PerInput<bool>,
    ) -> Result<Launches<'_>> {
        let variables = Variables::new(shape, dtype, wanted, self.limits, &self.definitions);
        let mut kernels = Vec::new();
        for kernel in
            self.kernels.iter().filter(|one| one.dtype == dtype && (one.launch.scope, one.launch.direction) == role)
        {
            kernels.extend(kernel.launch.applies(&variables)?.then_some(kernel));
        }
        Ok(Launches { file: self, kernels, variables })
    }
}

impl Launches<'_> {
    /// None for an empty grid.
    pub fn config(&self, kernel: &Kernel) -> Result<Option<LaunchConfig>> {
        let config = kernel.launch.config(&self.variables)?;
        Ok((!<[u32; 3]>::from(config.grid_dim).contains(&0)).then_some(config))
    }

    pub fn workspace_bytes(&self, kernels: &[&Kernel]) -> Result<usize> {
        kernels.iter().try_fold(0, |most, kernel| Ok(kernel.launch.workspace_bytes(&self.variables)?.max(most)))
    }

    /// Runs them all.
    ///
    /// # Safety
    /// `arguments` gives the struct that they were declared with, for the shape and dtype of `tensors`. Its addresses
    /// come from `tensors`, whose tensors outlive this call.
    pub unsafe fn run_all<T: Copy>(
        &self,
        call: &Call,
        tensors: &Addresses,
        arguments: impl Fn(LltmScratch) -> T,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.run(&self.kernels, call, tensors, arguments) }?
    }

    /// Runs the first that the device has room for, and returns whether there was one.
    ///
    /// # Safety
    /// As for [`run_all`](Self::run_all).
    pub unsafe fn run_first<T: Copy>(
        &self,
        call: &Call,
        tensors: &Addresses,
        arguments: impl Fn(LltmScratch) -> T,
    ) -> Result<bool> {
        for &kernel in self.kernels.iter().filter(|kernel| !kernel.launch.exceeds(&self.variables, self.file.limits)) {
            // SAFETY: the caller vouches for the arguments.
            if self.config(kernel)?.is_some() && unsafe { self.run(&[kernel], call, tensors, &arguments) }?.is_ok() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The inner error is that of [`Function::try_launch`].
    ///
    /// # Safety
    /// As for [`run_all`](Self::run_all).
    unsafe fn run<T: Copy>(
        &self,
        kernels: &[&Kernel],
        call: &Call,
        tensors: &Addresses,
        arguments: impl Fn(LltmScratch) -> T,
    ) -> Result<Result<()>> {
        let shape = tensors.shape;
        if shape.batch.max(shape.depth()).max(shape.step_count()) > MOST_SIZE {
            return Err(Error::Invalid(format!(
                "{shape} is too large: T, B and S+F may be at most {MOST_SIZE} for CUDA"
            )));
        }
        let has_arrivals = kernels.iter().any(|kernel| kernel.launch.is_cooperative);
        let scratch = Scratch::new(call, self.workspace_bytes(kernels)?, has_arrivals)?;
        let gates = 3.0 * shape.rows() as f64 * shape.state as f64;
        let allowance = gates * (EMULATED_SECONDS_PER_GATE + shape.depth() as f64 * EMULATED_SECONDS_PER_PRODUCT);
        // SAFETY: the extents are those of the pass's tensors and its scratch, which outlive this call.
        unsafe { self.file.target.declare(|| [tensors.extents(), scratch.extents()].concat(), allowance) }?;
        let arguments = arguments(scratch.pointers);
        for &kernel @ Kernel { launch, function, .. } in kernels {
            let Some(config) = self.config(kernel)? else { continue };
            // SAFETY: the caller vouches for the arguments, and the counter is the scratch's. libtorch reuses their
            // memory only for later work on this same stream.
            let launched = unsafe {
                if launch.is_cooperative {
                    function.clear(scratch.pointers.arrivals.cast(), size_of::<u32>())?;
                }
                function.try_launch(config, launch.cooperation(&self.variables)?, &arguments)?
            };
            if launched.is_err() {
                return Ok(launched);
            }
        }
        Ok(Ok(()))
    }
}

/// One allocation: the counter of `lltm_grid_sync`, and then the workspace.
struct Scratch {
    _memory: Option<Tensor>,
    pointers: LltmScratch,
    workspace_bytes: usize,
}

impl Scratch {
    fn new(call: &Call, workspace_bytes: usize, has_arrivals: bool) -> Result<Self> {
        if workspace_bytes == 0 && !has_arrivals {
            return Ok(Self { _memory: None, pointers: LltmScratch::default(), workspace_bytes });
        }
        let words = (2 * WORKSPACE_ALIGNMENT + workspace_bytes).div_ceil(Dtype::F32.bytes());
        let memory = call.empty_of(Dtype::F32, "workspace", &[words])?;
        let start = View::of(&memory)?.data::<u8>().map_addr(|address| address.next_multiple_of(WORKSPACE_ALIGNMENT));
        let pointers = LltmScratch {
            workspace: if workspace_bytes > 0 {
                start.wrapping_add(WORKSPACE_ALIGNMENT).cast()
            } else {
                ptr::null_mut()
            },
            arrivals: if has_arrivals { start.cast() } else { ptr::null_mut() },
        };
        Ok(Self { _memory: Some(memory), pointers, workspace_bytes })
    }

    fn extents(&self) -> Vec<Extent> {
        let parts = [
            ("`workspace`", self.pointers.workspace as u64, self.workspace_bytes, ExtentContents::Uninitialised),
            ("`arrivals`", self.pointers.arrivals as u64, size_of::<u32>(), ExtentContents::Initialised),
        ];
        let extent = |(name, start, bytes, contents): (&str, _, _, _)| Extent {
            name: name.into(),
            start,
            bytes: bytes as u64,
            contents,
        };
        parts.into_iter().map(extent).filter(|extent| extent.start != 0).collect()
    }
}
