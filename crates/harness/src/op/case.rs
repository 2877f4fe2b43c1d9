//! The tensors that an implementation is checked on.

use std::{fmt, ops::Index, path::Path};

use tch::{Kind, Tensor};

use super::{Precision, kind_name};
use crate::{Result, tensors};

/// In the order in which they were added.
#[derive(Debug, Default)]
pub struct NamedTensors(Vec<(String, Tensor)>);

impl NamedTensors {
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.iter().find_map(|(own, tensor)| (own == name).then_some(tensor))
    }

    /// In the place of one with that name, or else last.
    pub fn insert(&mut self, name: &str, tensor: Tensor) {
        match self.0.iter_mut().find(|(own, _)| own == name) {
            Some((_, place)) => *place = tensor,
            None => self.0.push((name.into(), tensor)),
        }
    }

    pub fn retain(&mut self, keeps: impl Fn(&str) -> bool) {
        self.0.retain(|(name, _)| keeps(name));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.0.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn shallow_clone(&self) -> Self {
        self.iter().map(|(name, tensor)| (name, tensor.shallow_clone())).collect()
    }

    pub fn map(&self, mut change: impl FnMut(&str, &Tensor) -> Result<Tensor>) -> Result<Self> {
        self.iter().map(|(name, tensor)| Ok((name, change(name, tensor)?))).collect()
    }
}

impl<Name: Into<String>> FromIterator<(Name, Tensor)> for NamedTensors {
    fn from_iter<Pairs: IntoIterator<Item = (Name, Tensor)>>(pairs: Pairs) -> Self {
        Self(pairs.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect())
    }
}

/// For a name that the op's own code has put there.
impl Index<&str> for NamedTensors {
    type Output = Tensor;

    fn index(&self, name: &str) -> &Tensor {
        self.get(name).unwrap_or_else(|| panic!("the op has no tensor `{name}`"))
    }
}

/// The sizes that make one problem of an op.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Dimensions {
    pub sizes: Vec<(String, usize)>,
    /// The length of a sequence, for an op that is applied over time.
    pub steps: Option<usize>,
}

impl Dimensions {
    pub fn get(&self, name: &str) -> Option<usize> {
        self.sizes.iter().find_map(|(own, size)| (own == name).then_some(*size))
    }

    /// The sizes, joined by `x`.
    pub fn label(&self) -> String {
        self.sizes.iter().map(|(_, size)| size.to_string()).collect::<Vec<_>>().join("x")
    }

    /// As `--set` takes them. Sizes named `shape[0]` and `shape[1]` make the tuple `shape`.
    pub fn named(&self) -> String {
        let stem = |name: &str| name.split('[').next().unwrap_or_default().to_owned();
        let assignment = |axes: &[(String, usize)]| {
            let sizes: Vec<String> = axes.iter().map(|(_, size)| size.to_string()).collect();
            let value = if sizes.len() == 1 { sizes.concat() } else { format!("({})", sizes.join(",")) };
            format!("{}={value}", stem(&axes[0].0))
        };
        let groups = self.sizes.chunk_by(|(one, _), (next, _)| stem(one) == stem(next));
        groups.map(assignment).collect::<Vec<_>>().join(",")
    }
}

impl fmt::Display for Dimensions {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.label())?;
        self.steps.map_or(Ok(()), |steps| write!(out, " over {steps} steps"))
    }
}

/// What the user's Python must be told beside a case's tensors.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize)]
pub struct Conditions {
    /// Its modules are called after `.eval()`.
    pub is_eval: bool,
    /// Module-level sizes that differ from the user's, as `--set` gives them.
    pub values: Vec<(String, String)>,
}

/// Floating-point tensors of whole numbers may be labels or masks.
pub fn holds_fractions(tensor: &Tensor) -> Result<bool> {
    Ok(tensor.is_floating_point() && !tensor.f_equal(&tensor.f_round()?)?)
}

/// Tensors that fit together. They are contiguous and on the CPU, unless they have been staged for a call.
#[derive(Debug)]
pub struct Case {
    pub inputs: NamedTensors,
    /// The gradients of the outputs that are used.
    pub incoming: NamedTensors,
    pub dimensions: Dimensions,
    pub conditions: Conditions,
}

impl Case {
    /// A file of a case in eval mode has a tensor of this name.
    pub const EVAL_KEY: &str = "eval-mode";

    pub fn new(inputs: NamedTensors, incoming: NamedTensors, dimensions: Dimensions) -> Self {
        Self { inputs, incoming, dimensions, conditions: Conditions::default() }
    }

    pub fn shallow_clone(&self) -> Self {
        self.with_tensors(self.inputs.shallow_clone(), self.incoming.shallow_clone())
    }

    fn with_tensors(&self, inputs: NamedTensors, incoming: NamedTensors) -> Self {
        Self { inputs, incoming, dimensions: self.dimensions.clone(), conditions: self.conditions.clone() }
    }

    pub fn tensors(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.inputs.iter().chain(self.incoming.iter())
    }

    /// The coarsest floating-point type among the inputs, or f32 if they have none.
    pub fn kind(&self) -> Kind {
        let floats = self.inputs.iter().filter_map(|(_, tensor)| Some((tensor.kind(), Precision::of(tensor.kind())?)));
        floats
            .max_by(|(_, one), (_, other)| one.epsilon.total_cmp(&other.epsilon))
            .map_or(Kind::Float, |(kind, _)| kind)
    }

    pub fn map(&self, mut change: impl FnMut(&str, &Tensor) -> Result<Tensor>) -> Result<Self> {
        let inputs = self.inputs.map(&mut change)?;
        Ok(self.with_tensors(inputs, self.incoming.map(change)?))
    }

    /// With every floating-point tensor converted.
    pub fn to_kind(&self, kind: Kind) -> Result<Self> {
        self.map(|_, tensor| Ok(tensor.f_to_kind(if tensor.is_floating_point() { kind } else { tensor.kind() })?))
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let mark = self.conditions.is_eval.then(|| Tensor::f_from_slice(&[true])).transpose()?;
        tensors::write(path, &self.tensors().chain(mark.iter().map(|mark| (Self::EVAL_KEY, mark))).collect::<Vec<_>>())
    }
}

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} {}", self.dimensions, kind_name(self.kind()))
    }
}
