//! Turns a declared launch into sizes for one shape, within what a GPU accepts.

use super::expression::Expression;
use crate::{
    Error, Result,
    cell::{Dtype, PerInput, Shape},
    gpu::LaunchConfig,
};

pub const SHAPE_VARIABLES: [&str; 8] =
    ["batch", "features", "state", "element_bytes", "wants_input", "wants_weights", "wants_bias", "wants_old_h"];

/// An H100's. A card with less refuses the launch itself.
const MOST_SHARED_BYTES: i64 = 227 << 10;

#[derive(Debug, Clone)]
pub struct Launch {
    pub kernel: String,
    /// Over the parameters.
    pub(super) block: Vec<Expression>,
    /// These two are over [`SHAPE_VARIABLES`] and then the parameters.
    pub(super) grid: Vec<Expression>,
    pub(super) shared: Vec<Expression>,
}

/// The values of [`SHAPE_VARIABLES`], and then of the parameters.
pub fn variables(shape: Shape, dtype: Dtype, wanted: PerInput<bool>, parameters: &[i64]) -> Vec<i64> {
    let sizes = [shape.batch, shape.features, shape.state, dtype.bytes()].map(|size| size as i64);
    let wants = [wanted.input, wanted.weights, wanted.bias, wanted.old_h].map(i64::from);
    sizes.into_iter().chain(wants).chain(parameters.iter().copied()).collect()
}

impl Launch {
    /// The kernel's symbol.
    pub fn entry(&self, dtype: Dtype) -> String {
        format!("{}_{dtype}", self.kernel)
    }

    pub fn config(&self, variables: &[i64]) -> Result<LaunchConfig> {
        let block = self.sizes("block", &self.block, &variables[SHAPE_VARIABLES.len()..], 1, [1024, 1024, 64])?;
        let threads = block.0 * block.1 * block.2;
        if threads > 1024 {
            return Err(self.refusal(format!("its block has {threads} threads, and the limit is 1024")));
        }
        let shared = self.sizes("shared memory", &self.shared, variables, 0, [MOST_SHARED_BYTES; 3])?;
        Ok(LaunchConfig {
            grid_dim: self.sizes("grid", &self.grid, variables, 0, [i32::MAX.into(), 65_535, 65_535])?,
            block_dim: block,
            shared_mem_bytes: if self.shared.is_empty() { 0 } else { shared.0 },
        })
    }

    fn sizes(
        &self,
        what: &str,
        given: &[Expression],
        values: &[i64],
        least: i64,
        most: [i64; 3],
    ) -> Result<(u32, u32, u32)> {
        let mut sizes = [1; 3];
        for (axis, expression) in given.iter().enumerate() {
            let name = || if given.len() == 1 { what.into() } else { format!("{what} {}", ["x", "y", "z"][axis]) };
            let size = expression.evaluate(values);
            let size = size.ok_or_else(|| self.refusal(format!("its {} overflows or divides by zero", name())))?;
            if !(least..=most[axis]).contains(&size) {
                return Err(self.refusal(format!(
                    "its {} is {size}, and {least} to {} is allowed",
                    name(),
                    most[axis]
                )));
            }
            sizes[axis] = size as u32;
        }
        Ok(sizes.into())
    }

    fn refusal(&self, cause: String) -> Error {
        Error::Failed(format!("kernel {} cannot launch: {cause}", self.kernel))
    }
}
