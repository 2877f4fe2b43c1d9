//! Runs a few blocks of a huge shape on addresses with no memory behind them, where an index that wraps shows.
//!
//! A kernel passes only if those blocks run to their end. Three things bring that within reach: a grid-stride loop
//! gets a larger grid, nested loops are shortened, and a sum over the batch gets a shape with fewer, longer rows.
#![allow(unsafe_code)]

mod loops;
mod sample;
mod tensors;

use sample::{End, SparseLaunch};

use super::{
    file::{Kernel, KernelFile},
    geometry::{Direction, Scope},
};
use crate::{
    Error, Result,
    cell::{Dtype, PerInput, Shape},
    gpu::{Function, LaunchConfig, Module, Target},
};

/// Most kernels end well within this, and the rest are better served by another way.
const QUICK_INSTRUCTIONS: u64 = 3_000_000;
/// For each second of the time limit.
const INSTRUCTIONS_PER_SECOND: f64 = 1e8;
/// Its row tensors are as large as those of a shape with a huge batch, but no loop over one size is very long.
/// An odd batch also reaches the remainder of an unrolled loop.
const SQUARE: Shape = Shape::new(65_535, 61_000, 61_000);

/// One kernel under the check.
struct Candidate<'a> {
    file: &'a KernelFile,
    kernel: &'a Kernel,
    dtype: Dtype,
    /// With its nested loops shortened.
    shortened: &'a Function,
    /// The axes in which it strides by the size of its grid.
    strides: [bool; 3],
    instructions: u64,
}

impl KernelFile {
    /// Fails if an index wraps. Returns whether any kernel ran, which only the emulator's can.
    pub fn check_addresses(&self, shape: Shape, dtype: Dtype, scope: Scope) -> Result<bool> {
        let Target::Emulator { time_limit, .. } = self.target else { return Ok(false) };
        let launches = |direction| self.launches((scope, direction), shape, dtype, PerInput::all(true));
        let (Ok(forwards), Ok(backwards)) = (launches(Direction::Forward), launches(Direction::Backward)) else {
            return Ok(false);
        };
        // A few blocks of a cooperative grid or a cluster would wait for the rest.
        let mut kernels = [forwards.kernels, backwards.kernels].concat();
        kernels.retain(|kernel| !kernel.launch.has_waiting_blocks());
        let ptx = self.ptx.as_deref().filter(|_| !kernels.is_empty());
        // SAFETY: the image is PTX that ends with a zero.
        let load = |ptx| unsafe { Module::load(self.target, (loops::shorten(ptx) + "\0").as_bytes()) };
        let module = ptx.map(load).transpose()?;
        let mut has_run = false;
        let mut doubt = None;
        for kernel in kernels {
            let entry = kernel.launch.entry(dtype);
            let shortened = module.as_ref().map(|module| module.function(&entry)).transpose()?;
            let candidate = Candidate {
                file: self,
                kernel,
                dtype,
                shortened: shortened.as_ref().unwrap_or(&kernel.function),
                strides: ptx.map_or([false; 3], |ptx| loops::reads_grid_size(ptx, &entry)),
                instructions: (time_limit * INSTRUCTIONS_PER_SECOND) as u64,
            };
            match candidate.judge(shape) {
                Ok(ran) => has_run |= ran,
                // A later kernel's fault would say more.
                Err(error @ Error::NotJudged(_)) => doubt = doubt.or(Some(error)),
                Err(error) => return Err(error),
            }
        }
        doubt.map_or(Ok(has_run), Err)
    }
}

impl<'a> Candidate<'a> {
    /// Returns whether it ran.
    fn judge(&self, shape: Shape) -> Result<bool> {
        let Some(declared) = self.launch(shape, &self.kernel.function) else { return Ok(false) };
        match declared.run(QUICK_INSTRUCTIONS)? {
            End::Finished { .. } => return self.require_work(&declared).map(|()| true),
            End::OutOfBounds(fault) => return Err(fault),
            End::Refused => return Ok(false),
            End::OutOfBudget => {}
        }
        let shortened = SparseLaunch { function: self.shortened, ..declared };
        let stretched = shortened.stretched(self.strides)?;
        let square = self.launch(SQUARE, self.shortened).filter(|_| shape.batch > SQUARE.batch);
        let square = square.map(|square| square.stretched(self.strides).map(|more| more.unwrap_or(square)));
        let attempts = [
            (stretched, QUICK_INSTRUCTIONS),
            (square.transpose()?, self.instructions),
            (stretched, self.instructions),
            (Some(shortened), self.instructions),
        ];
        for (launch, instructions) in attempts {
            let Some(launch) = launch else { continue };
            match launch.run(instructions)? {
                End::Finished { .. } if !launch.is_idle()? => return Ok(true),
                End::OutOfBounds(_) if !self.is_sound_when_smaller(&launch)? => {}
                // Running it again makes its fault the emulator's last.
                End::OutOfBounds(_) => {
                    if let End::OutOfBounds(fault) = launch.run(instructions)? {
                        return Err(Error::Failed(format!("{fault}\n  {}", how_it_ran(&launch, &declared))));
                    }
                }
                _ => {}
            }
        }
        Err(Error::NotJudged(format!(
            "kernel {} is not judged at {shape}, where a 32-bit index would wrap: a few of its blocks did not end within \
             {} million instructions. Raise --time-limit, or leave such shapes out with --skip-huge",
            self.kernel.launch.entry(self.dtype),
            self.instructions / 1_000_000
        )))
    }

    /// As the file declares it. None if it has no such launch.
    fn launch(&self, shape: Shape, function: &'a Function) -> Option<SparseLaunch<'a>> {
        let scope = self.kernel.launch.scope;
        let direction = self.kernel.launch.direction;
        let launches = self.file.launches((scope, direction), shape, self.dtype, PerInput::all(true)).ok()?;
        launches.kernels.iter().find(|&&kernel| std::ptr::eq(kernel, self.kernel))?;
        Some(SparseLaunch {
            target: self.file.target,
            function,
            direction,
            dtype: self.dtype,
            shape,
            config: launches.config(self.kernel).ok()??,
            workspace_bytes: launches.workspace_bytes(&launches.kernels).ok()?,
        })
    }

    /// A count that has wrapped is negative, so that a bound such as `i < batch * state` stops every thread.
    fn require_work(&self, launch: &SparseLaunch) -> Result<()> {
        let Some(smaller) = self.launch(below_the_wrap(launch.shape), launch.function) else { return Ok(()) };
        if !launch.is_idle()? || smaller.is_idle()? {
            return Ok(());
        }
        Err(Error::Failed(format!(
            "kernel {} touches no memory, though it does at {}; a count of elements has probably overflowed",
            self.kernel.launch.entry(self.dtype),
            smaller.shape
        )))
    }

    /// If not, the fault may come of the larger grid or the shorter loops, and not of the shape.
    fn is_sound_when_smaller(&self, launch: &SparseLaunch) -> Result<bool> {
        let smaller = SparseLaunch { shape: below_the_wrap(launch.shape), ..*launch };
        let own_grid = self.launch(smaller.shape, launch.function).map_or(launch.config, |own| own.config);
        let pick =
            |axis: usize| <[u32; 3]>::from(if self.strides[axis] { launch.config } else { own_grid }.grid_dim)[axis];
        let config = LaunchConfig { grid_dim: [0, 1, 2].map(pick).into(), ..own_grid };
        Ok(!matches!(SparseLaunch { config, ..smaller }.run(self.instructions)?, End::OutOfBounds(_)))
    }
}

/// As like the shape as it can be, with under 2³¹ elements in every tensor.
fn below_the_wrap(shape: Shape) -> Shape {
    let Shape { batch, features, state, .. } = shape;
    let state = state.min(if features >= state { 18_000 } else { 26_000 });
    Shape::new(batch.min((1 << 29) / state - 1), features.min(state), state)
}

fn how_it_ran(launch: &SparseLaunch, declared: &SparseLaunch) -> String {
    let grid = launch.config.grid_dim;
    let shape = launch.shape;
    if shape == declared.shape && grid == declared.config.grid_dim {
        "Its inner loops were shortened, to get there sooner.".into()
    } else {
        format!("It ran at {shape} in a grid of {grid:?}, to get there sooner.")
    }
}
