//! What the harness knows of an op: named tensors, a reference, costs, and implementations.

#[cfg(feature = "runner")]
mod case;
#[cfg(feature = "runner")]
mod description;
#[cfg(feature = "runner")]
mod fault;
mod identity;
#[cfg(feature = "runner")]
mod implementation;
#[cfg(feature = "runner")]
mod random;
mod settings;

pub use identity::Identity;
pub use settings::{Parameter, Settings, Value};
use tch::{Device, Tensor};

#[cfg(feature = "runner")]
pub use self::{
    case::{Case, Conditions, Dimensions, NamedTensors, holds_fractions},
    description::{
        Adapter, Cost, Costs, Coverage, Expected, Input, Op, Output, Part, Role, Signature, Solution, gradient_name,
    },
    fault::{Attempt, Defect, Fault, Stop},
    implementation::{Abilities, Call, Feed, Implementation, Mode, Route, StreamTest, TimedCalls, Timetable},
    random::Random,
};
use crate::Result;
pub use crate::torch::{Dtype, Precision, kind_name};

/// Where an implementation's results come from. The checker supplies poisoned and guarded ones.
pub trait Allocator {
    /// A new contiguous tensor with arbitrary contents. Any other layout fails the call.
    fn empty(&self, name: &'static str, sizes: &[usize], dtype: Dtype, device: Device) -> Result<Tensor>;
}
