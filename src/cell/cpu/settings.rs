//! What `--config` can force, and what `tune cpp` searches.

use super::{
    kernels::simd::InstructionSet,
    plan::{Forced, Method, library_is_faster},
    split::Axis,
};
use crate::{
    Result,
    cell::{Parameter, Problem, Settings},
    torch,
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Plan {
    Auto,
    /// Our own kernels. One step forward can be told which.
    Fused(Option<Method>),
    /// libtorch's GEMM, and our pointwise pass.
    Library,
}

impl Plan {
    pub fn uses_library(self, problem: Problem) -> bool {
        self == Self::Library || (self == Self::Auto && library_is_faster(problem))
    }
}

const PLANS: [(&str, Plan); 6] = [
    ("auto", Plan::Auto),
    ("library", Plan::Library),
    ("fused", Plan::Fused(None)),
    ("dot", Plan::Fused(Some(Method::Dot))),
    ("lanes", Plan::Fused(Some(Method::Lanes))),
    ("panels", Plan::Fused(Some(Method::Panels))),
];
const BACKWARD_PLANS: &[(&str, Plan)] = PLANS.split_at(3).0;
const AXES: [(&str, Option<Axis>); 3] = [("auto", None), ("rows", Some(Axis::Rows)), ("columns", Some(Axis::Columns))];

/// The values that the `ISA` setting can take on this CPU, widest first.
pub fn instruction_sets() -> Vec<&'static str> {
    InstructionSet::available().into_iter().map(|set| set.0).collect()
}

/// What `tune cpp` searches.
pub fn parameters() -> Vec<Parameter> {
    let most = torch::threads();
    let threads = || ["auto".into()].into_iter().chain((0..=most.ilog2()).map(|power| (1 << power).to_string()));
    let axes = AXES.map(|axis| axis.0);
    vec![
        Parameter::new("FORWARD_PLAN", ["auto", "dot", "lanes", "panels", "library"]),
        Parameter::new("FORWARD_SPLIT", axes),
        Parameter::new("FORWARD_THREADS", threads()),
        Parameter::new("BACKWARD_PLAN", BACKWARD_PLANS.iter().map(|plan| plan.0)),
        Parameter::new("BACKWARD_SPLIT", axes),
        Parameter::new("BACKWARD_THREADS", threads()),
        Parameter::new("BACKWARD_DEPTH_BLOCK", ["auto", "64", "128", "256"]),
        Parameter::new("BACKWARD_COLUMN_BLOCK", ["auto", "192", "384", "768"]),
    ]
}

/// The tunable parameters, and `ISA`.
pub fn settable() -> Vec<Parameter> {
    [parameters(), vec![Parameter::new("ISA", instruction_sets())]].concat()
}

pub struct PassSettings {
    pub plan: Plan,
    pub forced: Forced,
}

impl PassSettings {
    pub fn forward(settings: &Settings) -> Result<Self> {
        Self::of(settings, "FORWARD", &PLANS)
    }

    pub fn backward(settings: &Settings) -> Result<Self> {
        Self::of(settings, "BACKWARD", BACKWARD_PLANS)
    }

    fn of(settings: &Settings, pass: &str, plans: &[(&str, Plan)]) -> Result<Self> {
        let number =
            |name, most| settings.number(&format!("{pass}_{name}"), 1..=most).map(|found| found.map(|n| n as usize));
        let plan = settings.choice(&format!("{pass}_PLAN"), plans)?;
        let forced = Forced {
            method: if let Plan::Fused(method) = plan { method } else { None },
            axis: settings.choice(&format!("{pass}_SPLIT"), &AXES)?,
            threads: number("THREADS", 1024)?,
            kc: number("DEPTH_BLOCK", 4096)?,
            nc: number("COLUMN_BLOCK", 4096)?,
        };
        Ok(Self { plan, forced })
    }
}
