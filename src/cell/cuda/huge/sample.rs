//! One kernel's sampled blocks at one shape.
#![allow(unsafe_code)]

use super::tensors::SparseArguments;
use crate::{
    Error, Result,
    cell::{Dtype, Shape, cuda::Direction},
    gpu::{
        Function, LaunchConfig, Target,
        emulator::{self, Observation},
        virtual_gpu::{FaultKind, Profiling, Sample},
    },
    interrupt,
};

/// Beside the last, whose indices are the largest. They meet the other jobs of a kernel that has several.
const OTHER_BLOCKS: u64 = 4;
/// Enough to tell a block that has work from one that has none.
const PROBE_INSTRUCTIONS: u64 = 200_000;
/// Along one axis of a stretched grid. A thread's number times any usual tile still fits 32 bits.
const MOST_THREADS: u32 = 1 << 24;
const MOST_BLOCKS: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
/// Instructions limit a sample, so that its outcome does not depend on the machine.
const UNLIMITED_SECONDS: f64 = 1e6;

#[derive(Clone, Copy)]
pub struct SparseLaunch<'a> {
    pub target: Target,
    pub function: &'a Function,
    pub direction: Direction,
    pub dtype: Dtype,
    pub shape: Shape,
    pub config: LaunchConfig,
    pub workspace_bytes: usize,
}

pub enum End {
    Finished {
        instructions: u64,
    },
    OutOfBudget,
    OutOfBounds(Error),
    /// A kernel may refuse such a shape, or need values where it finds zeros.
    Refused,
}

impl SparseLaunch<'_> {
    pub fn run(&self, instructions: u64) -> Result<End> {
        self.observe(Sample { instructions, other_blocks: OTHER_BLOCKS }, false).map(|(end, _)| end)
    }

    /// Whether the sampled blocks end without reading or writing any global memory.
    pub fn is_idle(&self) -> Result<bool> {
        let (end, requests) =
            self.observe(Sample { instructions: PROBE_INSTRUCTIONS, other_blocks: OTHER_BLOCKS }, true)?;
        Ok(matches!(end, End::Finished { .. }) && requests == 0)
    }

    /// With as many blocks as have work, along the axes in which the kernel strides by the size of its grid. A few
    /// rounds of a grid-stride loop then pass through the whole tensor. None if that is no larger.
    pub fn stretched(&self, strides: [bool; 3]) -> Result<Option<Self>> {
        let mut grid = <[u32; 3]>::from(self.config.grid_dim);
        for axis in (0..3).filter(|&axis| strides[axis]) {
            grid[axis] = self.most_busy_blocks(axis)?;
        }
        Ok((grid != <[u32; 3]>::from(self.config.grid_dim)).then(|| self.with_grid(grid)))
    }

    /// The last block has work if it has more to do than in a grid of twice the size.
    fn most_busy_blocks(&self, axis: usize) -> Result<u32> {
        let mut grid = <[u32; 3]>::from(self.config.grid_dim);
        let declared = grid[axis];
        let mut in_larger_grid = u64::MAX;
        grid[axis] = MOST_BLOCKS[axis].min(MOST_THREADS / <[u32; 3]>::from(self.config.block_dim)[axis]);
        while grid[axis] > declared {
            let last_block = Sample { instructions: PROBE_INSTRUCTIONS, other_blocks: 0 };
            match self.with_grid(grid).observe(last_block, false)?.0 {
                End::Finished { instructions } if instructions <= in_larger_grid => in_larger_grid = instructions,
                End::Refused => break,
                _ => return Ok(grid[axis]),
            }
            grid[axis] /= 2;
        }
        Ok(declared)
    }

    fn with_grid(&self, grid: [u32; 3]) -> Self {
        Self { config: LaunchConfig { grid_dim: grid.into(), ..self.config }, ..*self }
    }

    /// With `profiled`, the number is that of the requests for global memory.
    fn observe(&self, sample: Sample, profiled: bool) -> Result<(End, u64)> {
        interrupt::check()?;
        let SparseArguments { forward, backward, extents } =
            SparseArguments::new(self.shape, self.dtype, self.workspace_bytes);
        let profiling = if profiled { Profiling::Ptx } else { Profiling::Off };
        let observation = Observation { sampled: Some(sample), profiling, ..Observation::default() };
        let (launched, findings) = emulator::observe(observation, || {
            // SAFETY: the target is the emulator, every extent is sparse, and each pass gets its own struct.
            unsafe {
                self.target.declare(|| extents, UNLIMITED_SECONDS)?;
                match self.direction {
                    Direction::Forward => self.function.launch(self.config, &forward),
                    Direction::Backward => self.function.launch(self.config, &backward),
                }
            }
        })?;
        let is_out_of_bounds = || emulator::last_fault().is_some_and(|fault| fault.kind == FaultKind::IllegalAddress);
        let end = match launched {
            Ok(()) if findings.instructions >= sample.instructions => End::OutOfBudget,
            Ok(()) => End::Finished { instructions: findings.instructions },
            Err(fault) if is_out_of_bounds() => End::OutOfBounds(fault),
            Err(Error::Failed(_)) => End::Refused,
            Err(other) => return Err(other),
        };
        Ok((end, findings.profile.kernels.iter().map(|kernel| kernel.counters.global_requests).sum()))
    }
}
