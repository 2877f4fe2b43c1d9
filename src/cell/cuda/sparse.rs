//! Runs a few blocks of a huge shape on addresses with no memory behind them, where an index that wraps shows.
#![allow(unsafe_code)]

use super::launcher::{
    Kernel, Launcher,
    contract::{LltmBackward, LltmForward, LltmGradient},
};
use crate::{
    Result,
    cell::{Dtype, PerInput, Shape},
    gpu::{
        emulator::{self, Observation},
        virtual_gpu::{
            FaultKind,
            control::{Extent, ExtentContents},
        },
    },
};

/// For each launch. A thread that strides over the rows of a capped grid needs many to reach the last.
const INSTRUCTIONS: u64 = 24_000_000;
/// Far more than the largest tensor, and far below the addresses that a process has.
const TENSOR_SPACING: u64 = 1 << 40;
const DTYPE: Dtype = Dtype::F32;

#[derive(Default)]
struct Tensors(Vec<Extent>);

impl Tensors {
    fn add(&mut self, name: &str, elements: usize) -> *mut u8 {
        let (start, bytes) = ((self.0.len() as u64 + 1) * TENSOR_SPACING, (elements * DTYPE.bytes()) as u64);
        self.0.push(Extent { name: format!("`{name}`"), start, bytes, contents: ExtentContents::Sparse });
        start as *mut u8
    }
}

impl Launcher {
    /// Fails if an access is out of bounds. Returns whether any kernel ran, which only the emulator's can.
    pub fn check_addresses(&self, shape: Shape) -> Result<bool> {
        if self.target.device().is_cuda() {
            return Ok(false);
        }
        let (Shape { batch, features, state, .. }, mut tensors) = (shape, Tensors::default());
        let (cells, parameters) = (batch * state, 3 * state * shape.depth());
        let forward = LltmForward {
            input: tensors.add("input", batch * features),
            weights: tensors.add("weights", parameters),
            bias: tensors.add("bias", 3 * state),
            old_h: tensors.add("old_h", cells),
            old_cell: tensors.add("old_cell", cells),
            new_h: tensors.add("new_h", cells),
            new_cell: tensors.add("new_cell", cells),
            saved: tensors.add("saved", 4 * cells),
            batch: batch as i32,
            features: features as i32,
            state: state as i32,
            ..LltmForward::default()
        };
        let [grad_h, grad_cell] = ["grad_h", "grad_cell"].map(|name| LltmGradient {
            data: tensors.add(name, cells),
            row_stride: state as i64,
            column_stride: 1,
            ..LltmGradient::default()
        });
        let backward = LltmBackward {
            input: forward.input,
            weights: forward.weights,
            old_h: forward.old_h,
            saved: forward.saved,
            grad_h,
            grad_cell,
            d_gates: tensors.add("d_gates", 3 * cells),
            d_input: tensors.add("d_input", batch * features),
            d_weights: tensors.add("d_weights", parameters),
            d_bias: tensors.add("d_bias", 3 * state),
            d_old_h: tensors.add("d_old_h", cells),
            d_old_cell: tensors.add("d_old_cell", cells),
            batch: forward.batch,
            features: forward.features,
            state: forward.state,
            ..LltmBackward::default()
        };
        let (ran, findings) =
            emulator::observe(Observation { sampled: Some(INSTRUCTIONS), ..Observation::default() }, || {
                // SAFETY: the target is the emulator, every extent is sparse, and each pass gets its own struct.
                unsafe {
                    self.target.declare(|| tensors.0, 0.0)?;
                    self.sample(&self.forward, shape, &forward)?;
                    self.sample(&self.backward, shape, &backward)
                }
            })?;
        ran.map(|()| findings.instructions > 0)
    }

    /// A kernel may refuse such a shape, or need values where it finds zeros, so no other failure counts.
    ///
    /// # Safety
    /// `arguments` is the struct that `kernels` were declared with, and the emulator has been told that all of its
    /// tensors are sparse.
    unsafe fn sample(&self, kernels: &[Kernel], shape: Shape, arguments: &impl Copy) -> Result<()> {
        for kernel in kernels {
            let Ok(Some(config)) = self.config(kernel, shape, DTYPE, PerInput::all(true)) else { continue };
            // SAFETY: the arguments are the kernel's own struct, and the emulator touches no memory through them.
            let launched = unsafe { kernel.function(DTYPE).launch(config, arguments) };
            if launched.is_err() && emulator::last_fault().is_some_and(|fault| fault.kind == FaultKind::IllegalAddress)
            {
                return launched;
            }
        }
        Ok(())
    }
}
