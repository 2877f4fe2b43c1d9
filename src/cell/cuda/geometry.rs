//! Turns a declared launch into sizes for one shape, within what a GPU accepts.

use super::declarations::Definition;
use crate::expression::Expression;
use crate::{
    Error, Result,
    cell::{Dtype, PerInput, Shape},
    gpu::{Cooperation, LaunchConfig, Limits},
    torch,
};

pub const VARIABLES: [&str; 13] = [
    "batch",
    "features",
    "state",
    "element_bytes",
    "wants_input",
    "wants_weights",
    "wants_bias",
    "wants_old_h",
    "steps",
    "architecture",
    "multiprocessors",
    "shared_limit",
    "tf32",
];
/// In version 1 of the contract, the rest are free names for parameters.
pub const VARIABLES_IN_VERSION_1: usize = 8;

/// An H100's. A card with less refuses the launch itself.
const MOST_SHARED_BYTES: i64 = 227 << 10;
/// More need a permission that only some cards give.
const MOST_CLUSTER_BLOCKS: i64 = 8;
const MOST_WORKSPACE_BYTES: i64 = 1 << 40;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Direction {
    Forward,
    Backward,
}

/// How much of a pass a launch is part of.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scope {
    /// A step but for its products.
    Gates,
    Step,
    Sequence,
}

#[derive(Debug, Clone)]
pub struct Launch {
    pub kernel: String,
    pub direction: Direction,
    pub scope: Scope,
    pub dtypes: Vec<Dtype>,
    pub is_cooperative: bool,
    /// These are all over [`Variables`].
    pub(super) block: Vec<Expression>,
    pub(super) grid: Vec<Expression>,
    pub(super) shared: Option<Expression>,
    pub(super) workspace: Option<Expression>,
    pub(super) condition: Option<Expression>,
    pub(super) cluster: Option<Expression>,
}

/// What a launch's sizes depend on.
pub struct Variables {
    dtype: Dtype,
    /// Of [`VARIABLES`], and then of the file's definitions. One that overflows is None, and may go unused.
    values: Vec<Option<i64>>,
}

impl Variables {
    pub fn new(shape: Shape, dtype: Dtype, wanted: PerInput<bool>, limits: Limits, definitions: &[Definition]) -> Self {
        let sizes = [shape.batch, shape.features, shape.state, dtype.bytes()].map(|size| size as i64);
        let wants = [wanted.input, wanted.weights, wanted.bias, wanted.old_h].map(i64::from);
        let device = [limits.architecture, limits.multiprocessors, limits.shared_bytes].map(i64::from);
        let steps = [shape.step_count() as i64];
        let tf32 = [torch::tf32_is_chosen().into()];
        let mut values: Vec<_> = [&sizes[..], &wants, &steps, &device, &tf32].concat().into_iter().map(Some).collect();
        definitions.iter().for_each(|definition| values.push(definition.value.evaluate(&values)));
        Self { dtype, values }
    }
}

impl Launch {
    /// The kernel's symbol.
    pub fn entry(&self, dtype: Dtype) -> String {
        format!("{}_{dtype}", self.kernel)
    }

    /// Whether it has the dtype, and its condition holds.
    pub fn applies(&self, variables: &Variables) -> Result<bool> {
        let holds = |condition: &Expression| {
            let value = condition.evaluate(&variables.values);
            value
                .map(|value| value != 0)
                .ok_or_else(|| self.refusal("its condition overflows or divides by zero".into()))
        };
        Ok(self.dtypes.contains(&variables.dtype) && self.condition.as_ref().map_or(Ok(true), holds)?)
    }

    /// Whether its blocks ask for more shared memory than there is.
    pub fn exceeds(&self, variables: &Variables, limits: Limits) -> bool {
        let bytes = self.shared.as_ref().and_then(|shared| shared.evaluate(&variables.values));
        bytes.is_some_and(|bytes| bytes > i64::from(limits.shared_bytes).min(MOST_SHARED_BYTES))
    }

    pub fn block(&self, variables: &Variables) -> Result<(u32, u32, u32)> {
        let block = self.sizes("block", &self.block, &variables.values, 1, [1024, 1024, 64])?;
        let threads = block.iter().product::<i64>();
        if threads > 1024 {
            return Err(self.refusal(format!("its block has {threads} threads, and the limit is 1024")));
        }
        Ok(block.map(|size| size as u32).into())
    }

    pub fn config(&self, variables: &Variables) -> Result<LaunchConfig> {
        let block_dim = self.block(variables)?;
        let shared_mem_bytes = self.bytes("shared memory", &self.shared, variables, MOST_SHARED_BYTES)? as u32;
        let grid = self.sizes("grid", &self.grid, &variables.values, 0, [i32::MAX.into(), 65_535, 65_535])?;
        Ok(LaunchConfig { grid_dim: grid.map(|size| size as u32).into(), block_dim, shared_mem_bytes })
    }

    /// Whether a block may wait for another.
    pub fn has_waiting_blocks(&self) -> bool {
        self.is_cooperative || self.cluster.is_some()
    }

    pub fn cooperation(&self, variables: &Variables) -> Result<Cooperation> {
        if self.cluster.is_none() {
            return Ok(if self.is_cooperative { Cooperation::Grid } else { Cooperation::None });
        }
        let [blocks, ..] =
            self.sizes("cluster", self.cluster.as_slice(), &variables.values, 1, [MOST_CLUSTER_BLOCKS; 3])?;
        match self.config(variables)?.grid_dim.0 {
            across if across % blocks as u32 == 0 => Ok(Cooperation::Cluster(blocks as u32)),
            across => {
                Err(self.refusal(format!("its grid x is {across}, which is not a multiple of its cluster, {blocks}")))
            }
        }
    }

    pub fn workspace_bytes(&self, variables: &Variables) -> Result<usize> {
        self.bytes("workspace", &self.workspace, variables, MOST_WORKSPACE_BYTES)
    }

    fn bytes(&self, what: &str, given: &Option<Expression>, variables: &Variables, most: i64) -> Result<usize> {
        let [bytes, ..] = self.sizes(what, given.as_slice(), &variables.values, 0, [most; 3])?;
        Ok(if given.is_some() { bytes as usize } else { 0 })
    }

    fn sizes(
        &self,
        what: &str,
        given: &[Expression],
        values: &[Option<i64>],
        least: i64,
        most: [i64; 3],
    ) -> Result<[i64; 3]> {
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
            sizes[axis] = size;
        }
        Ok(sizes)
    }

    fn refusal(&self, cause: String) -> Error {
        Error::Failed(format!("kernel {} cannot launch: {cause}", self.kernel))
    }
}
