//! Runs a few blocks of a huge shape on addresses with no memory behind them, where an index that wraps shows.
#![allow(unsafe_code)]

use super::{
    contract::{LltmBackward, LltmForward, LltmGradient, LltmScratch},
    file::{KernelFile, Launches},
    geometry::{Direction, Scope},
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

struct Tensors {
    dtype: Dtype,
    extents: Vec<Extent>,
}

impl Tensors {
    fn add(&mut self, name: &str, elements: usize) -> *mut u8 {
        self.add_bytes(name, elements * self.dtype.bytes())
    }

    fn add_bytes(&mut self, name: &str, bytes: usize) -> *mut u8 {
        let start = (self.extents.len() as u64 + 1) * TENSOR_SPACING;
        self.extents.push(Extent {
            name: format!("`{name}`"),
            start,
            bytes: bytes as u64,
            contents: ExtentContents::Sparse,
        });
        start as *mut u8
    }
}

impl KernelFile {
    /// Fails if an access is out of bounds. Returns whether any kernel ran, which only the emulator's can.
    pub fn check_addresses(&self, shape: Shape, dtype: Dtype, scope: Scope) -> Result<bool> {
        if self.target.device().is_cuda() {
            return Ok(false);
        }
        let launches = |direction| self.launches((scope, direction), shape, dtype, PerInput::all(true));
        let (Ok(forwards), Ok(backwards)) = (launches(Direction::Forward), launches(Direction::Backward)) else {
            return Ok(false);
        };
        let (Shape { batch, features, state, .. }, mut tensors) = (shape, Tensors { dtype, extents: Vec::new() });
        let [forward_scratch, backward_scratch] = [&forwards, &backwards].map(|launches| LltmScratch {
            workspace: tensors.add_bytes("workspace", launches.workspace_bytes(&launches.kernels).unwrap_or(0)).cast(),
            ..LltmScratch::default()
        });
        let (cells, parameters) = (batch * state, 3 * state * shape.depth());
        let forward = LltmForward {
            input: tensors.add("input", batch * features),
            weights: tensors.add("weights", parameters),
            bias: tensors.add("bias", 3 * state),
            old_h: tensors.add("old_h", cells),
            old_cell: tensors.add("old_cell", cells),
            new_h: tensors.add("new_h", cells),
            new_cell: tensors.add("new_cell", cells),
            saved: tensors.add_bytes("saved", 4 * cells * dtype.of_sums().bytes()),
            scratch: forward_scratch,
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
            scratch: backward_scratch,
            ..LltmBackward::default()
        };
        let (ran, findings) =
            emulator::observe(Observation { sampled: Some(INSTRUCTIONS), ..Observation::default() }, || {
                // SAFETY: the target is the emulator, every extent is sparse, and each pass gets its own struct.
                unsafe {
                    self.target.declare(|| tensors.extents, 0.0)?;
                    forwards.sample(&forward)?;
                    backwards.sample(&backward)
                }
            })?;
        ran.map(|()| findings.instructions > 0)
    }
}

impl Launches<'_> {
    /// A kernel may refuse such a shape, or need values where it finds zeros, so no other failure counts.
    ///
    /// # Safety
    /// `arguments` is the struct that they were declared with, and the emulator has been told that all of its
    /// tensors are sparse.
    unsafe fn sample(&self, arguments: &impl Copy) -> Result<()> {
        // A few blocks of a cooperative grid would wait for the rest.
        for kernel in self.kernels.iter().filter(|kernel| !kernel.launch.is_cooperative) {
            let Ok(Some(config)) = self.config(kernel) else { continue };
            // SAFETY: the arguments are the kernel's own struct, and the emulator touches no memory through them.
            let launched = unsafe { kernel.function.launch(config, arguments) };
            if launched.is_err() && emulator::last_fault().is_some_and(|fault| fault.kind == FaultKind::IllegalAddress)
            {
                return launched;
            }
        }
        Ok(())
    }
}
