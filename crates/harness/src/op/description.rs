//! An op, as the checker and the clocks see it.

use tch::{Kind, Tensor};

use super::{Case, Dimensions, Implementation};
use crate::Result;

pub trait Op {
    /// What records call the workload.
    fn name(&self) -> String;

    fn signature(&self) -> &Signature;

    /// What messages call the case.
    fn label(&self, case: &Case) -> String {
        case.to_string()
    }

    /// The reference's answers in f64, and how far from them a right implementation may be.
    fn solve(&self, case: &Case) -> Result<Solution>;

    /// Other values of the same shapes, which an answer remembered from `case` does not fit.
    fn other_values(&self, case: &Case) -> Result<Case>;

    /// A part of the case whose tolerance is much tighter than the whole one's, and what to call it.
    fn opening(&self, _case: &Case) -> Result<Option<(String, Case)>> {
        Ok(None)
    }

    /// Other cases of the same sizes, each with its name, for when zeros would pass for an answer of this one.
    fn clearer_values(&self, _case: &Case) -> Result<Vec<(String, Case)>> {
        Ok(Vec::new())
    }

    /// The user's reference, as it runs. Another implementation is not blamed for an error that it shares with this.
    fn own_implementation(&self) -> Option<&dyn Implementation> {
        None
    }

    /// How the Python worker calls a module, for an op that has no reference in Python.
    fn python_adapter(&self) -> Option<Adapter> {
        None
    }

    /// Dimensions that [`crop`](Self::crop) can cut these down to, boldest first.
    fn smaller(&self, _dimensions: &Dimensions) -> Vec<Dimensions> {
        Vec::new()
    }

    fn crop(&self, case: &Case, _dimensions: &Dimensions) -> Result<Case> {
        case.map(|_, tensor| Ok(tensor.shallow_clone()))
    }

    fn costs(&self, _case: &Case) -> Option<Costs> {
        None
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Adapter {
    /// A module beside the package `worker`. It defines `Adapter`, which is a `Subject` of `worker/subject.py`.
    pub source: &'static str,
    /// What the user's file calls its implementation, unless the user says otherwise.
    pub usual_name: &'static str,
}

#[derive(Debug, Clone, Default)]
pub struct Signature {
    pub inputs: Vec<Input>,
    pub outputs: Vec<Output>,
}

#[derive(Debug, Clone, serde::Deserialize)]
pub struct Input {
    pub name: String,
    pub role: Role,
    pub is_differentiable: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, serde::Deserialize)]
pub enum Role {
    Argument,
    Parameter,
    /// A buffer that training updates, such as running statistics. It is an answer too.
    State,
    /// Any other buffer.
    Buffer,
}

#[derive(Debug, Clone)]
pub struct Output {
    pub name: String,
    /// The name of its incoming gradient, if it can have one.
    pub incoming: Option<String>,
}

impl Signature {
    pub fn differentiable(&self) -> Vec<&str> {
        self.inputs.iter().filter(|input| input.is_differentiable).map(|input| input.name.as_str()).collect()
    }

    /// Absent for an incoming gradient.
    pub fn role(&self, name: &str) -> Option<Role> {
        self.inputs.iter().find(|input| input.name == name).map(|input| input.role)
    }
}

pub fn gradient_name(input: &str) -> String {
    format!("d_{input}")
}

pub enum Solution {
    Answers(Vec<Expected>),
    /// Why the case cannot tell a right implementation from a wrong one.
    NotJudged(String),
}

/// One true answer.
pub struct Expected {
    pub name: String,
    pub part: Part,
    /// In f64, unless they are integers.
    pub values: Tensor,
    /// What an implementation must return.
    pub kind: Kind,
    /// One for each element.
    pub tolerances: Vec<f64>,
    pub coverage: Coverage,
}

impl Expected {
    /// With the same tolerances.
    pub fn with_values(&self, values: &Tensor) -> Self {
        Self {
            name: self.name.clone(),
            part: self.part.clone(),
            values: values.shallow_clone(),
            kind: self.kind,
            tolerances: self.tolerances.clone(),
            coverage: self.coverage,
        }
    }
}

/// What agreeing with an answer proves, from least to most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Coverage {
    /// The implementation raised an exception where it may.
    Refused,
    /// It is truly zero.
    Zero,
    /// Of most elements that are not truly zero.
    ZerosWouldPass,
    /// It is wrong, and so is the op's own implementation.
    SharedWithReference,
    Judged,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Part {
    /// An output, or a buffer after the call.
    Forward,
    /// The gradient of this input.
    Gradient(String),
}

#[derive(Debug, Clone, Copy)]
pub struct Costs {
    pub forward: Cost,
    pub backward: Cost,
}

#[derive(Debug, Clone, Copy)]
pub struct Cost {
    pub flops: f64,
    /// The fewest that must be read and written.
    pub bytes: f64,
}
