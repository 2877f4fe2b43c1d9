//! The ways in which one case is put to an implementation.

use std::rc::Rc;

use super::{
    Agreement, Reference,
    guard::Misaligned,
    stage::{Layout, Stage, Way},
};
use crate::{
    Error, Result,
    gpu::{
        emulator::{Observation, observe},
        virtual_gpu::Approximation,
    },
    op::{Attempt, Case, Defect, Fault, Implementation, Op, Stop},
};

/// A whole network has hundreds of parameters, and each would cost a call.
const MOST_GRADIENTS_ALONE: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub enum Rigour {
    /// One guarded call.
    Once,
    /// Also new values in the same memory, and a call through autograd. This precedes every timing.
    Timing,
    /// Also gradients off, each gradient alone, and misaligned and strided tensors.
    Full,
    /// Also each tensor misaligned alone, since a kernel may test some pointers and then trust the rest.
    Exhaustive,
}

/// Which answers are compared.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Passes {
    Forward,
    Backward,
    Both,
}

/// A case, ready to be put to any number of implementations.
pub struct Trial {
    pub op: Rc<dyn Op>,
    pub first: Reference,
    /// Other values of the same shape, which a stale answer does not fit.
    second: Option<Reference>,
    opening: Option<(String, Reference)>,
    pub rigour: Rigour,
    pub passes: Passes,
}

/// A trial in which nothing was wrong.
#[derive(Debug, Default)]
pub struct Passed {
    /// How close the first call came.
    pub agreements: Vec<Agreement>,
    /// Each layout that a module answered with an exception.
    pub refusals: Vec<String>,
    unjudged: Option<String>,
}

impl Passed {
    pub fn judged(&self) -> impl Iterator<Item = &Agreement> {
        self.agreements.iter().filter(|agreement| !agreement.is_vacuous)
    }

    pub fn why_not_judged(&self) -> Option<&str> {
        self.unjudged.as_deref().or(self.judged().next().is_none().then_some("zeros would pass"))
    }
}

impl Trial {
    pub fn new(op: Rc<dyn Op>, case: Case, rigour: Rigour, passes: Passes) -> Result<Self> {
        let solved = |case| Reference::of(&*op, case);
        let opening = op.opening(&case)?.map(|(name, case)| solved(case).map(|reference| (name, reference)));
        let (opening, first) = (opening.transpose()?, solved(case)?);
        let has_second = rigour > Rigour::Once && first.why_not_judged().is_none();
        let second = has_second.then(|| solved(op.other_values(&first.case)?)).transpose()?;
        Ok(Self { op, first, second, opening, rigour, passes })
    }

    /// A wrong answer or a fault is [`Error::Failed`].
    pub fn run(&self, implementation: &dyn Implementation) -> Result<Passed> {
        self.first_fault(implementation)?.map_err(|fault| Error::Failed(fault.message))
    }

    pub fn first_fault(&self, implementation: &dyn Implementation) -> Result<Result<Passed, Fault>> {
        let Findings { passed, faults, .. } = self.examine(implementation, false)?;
        Ok(faults.into_iter().next().map_or(Ok(passed), Err))
    }

    /// The emulator goes on from faults, and every call is made that can be.
    pub fn all_faults(&self, implementation: &dyn Implementation) -> Result<Vec<Fault>> {
        Ok(self.examine(implementation, true)?.faults)
    }

    /// Adds to a wrong answer that the emulator's approximate instructions are its cause, if they are.
    pub fn blame_approximations(&self, implementation: &dyn Implementation, mut fault: Fault) -> Result<Fault> {
        let identity = implementation.identity();
        if !matches!(fault.defect, Defect::Answer(_)) || !identity.emulated || identity.is_module {
            return Ok(fault);
        }
        let (verdict, found) =
            observe(Observation { exact: true, ..Observation::default() }, || self.first_fault(implementation))?;
        if let (Ok(_), Some(Approximation { instruction, place, bound })) = (verdict?, found.approximations.first()) {
            fault.message += &format!(
                "\n  It is right when approximate instructions are exact. The coarsest is `{instruction}` at {place}, \
                 which may err by {bound:.1e}."
            );
        }
        Ok(fault)
    }

    fn examine(&self, implementation: &dyn Implementation, keeps_going: bool) -> Result<Findings> {
        let (first, signature) = (&self.first, self.op.signature());
        let passed = Passed { unjudged: first.why_not_judged().map(String::from), ..Passed::default() };
        let mut found = Findings { keeps_going, is_over: passed.unjudged.is_some(), passed, faults: Vec::new() };
        let passes = if implementation.has_backward() { self.passes } else { Passes::Forward };
        let all = &if passes == Passes::Forward { Vec::new() } else { signature.differentiable() };
        let stage = |case, layout| Stage::new(implementation, signature, case, layout, passes);
        if let Some((name, opening)) = &self.opening {
            let context = format!("in {name}: ");
            found.call(&context, || stage(&opening.case, Layout::default())?.call(opening, all, Way::Direct))?;
        }
        if found.is_over {
            return Ok(found);
        }
        let mut usual = stage(&first.case, Layout::default())?;
        found.passed.agreements = found.call("", || usual.call(first, all, Way::Direct))?;
        let Some(second) = &self.second else { return Ok(found) };

        let is_module = implementation.identity().is_module;
        // New values, since memory that is read too early may still hold the last call's answer.
        let (context, way) = match is_module && implementation.target().is_some() {
            true => ("on a second call, with new values and other streams held back: ", Way::OneStream),
            false => ("on a second call, with new values: ", Way::Direct),
        };
        found.call(context, || usual.refill(&second.case)?.call(second, all, way))?;
        let in_layout = |layout| stage(&first.case, layout)?.call(first, all, Way::Direct);
        let strided_gradients = Layout { strided_gradients: true, ..Layout::default() };
        if found.is_over {
            return Ok(found);
        }
        usual.refill(&first.case)?;
        if is_module {
            // The gradient of a sum, which is what gets timed, is strided.
            found.call("with strided gradients: ", || in_layout(strided_gradients))?;
        } else {
            found.call("through autograd: ", || usual.call(first, all, Way::Autograd))?;
        }
        if self.rigour < Rigour::Full {
            return Ok(found);
        }

        found.call("with gradients off: ", || usual.call(first, &[], Way::Direct))?;
        for name in all.iter().take(MOST_GRADIENTS_ALONE).filter(|_| all.len() > 1) {
            let context = format!("with only `{name}` requiring a gradient: ");
            found.call(&context, || usual.call(first, &[name], Way::Direct))?;
        }
        if is_module {
            let misaligned = Layout { misaligned: Misaligned::All, ..Layout::default() };
            found.offer("misaligned tensors", || in_layout(misaligned))?;
            found.offer("non-contiguous inputs", || {
                in_layout(Layout { strided_arguments: true, ..Layout::default() })
            })?;
            return Ok(found);
        }
        let context = "with misaligned tensors and strided gradients: ";
        found.call(context, || in_layout(Layout { misaligned: Misaligned::All, ..strided_gradients }))?;
        let inputs = first.case.inputs.iter().map(|(name, _)| name);
        let names = inputs.chain(first.expected().iter().map(|expected| expected.name.as_str()));
        for name in names.filter(|_| self.rigour == Rigour::Exhaustive) {
            let layout = Layout { misaligned: Misaligned::Only(name), ..Layout::default() };
            found.call(&format!("with only `{name}` misaligned: "), || in_layout(layout))?;
        }
        Ok(found)
    }
}

/// What one call comes to.
type Verdicts = Attempt<Vec<Attempt<Agreement>>>;

struct Findings {
    keeps_going: bool,
    /// No more calls are made.
    is_over: bool,
    passed: Passed,
    faults: Vec<Fault>,
}

impl Findings {
    /// Makes a call, and notes its faults after `context`.
    fn call(&mut self, context: &str, call: impl FnOnce() -> Verdicts) -> Result<Vec<Agreement>> {
        let (mut verdicts, mut agreements) = (Vec::new(), Vec::new());
        if self.is_over {
            return Ok(agreements);
        }
        let called = if self.keeps_going {
            let (called, found) = observe(Observation { keeps_going: true, ..Observation::default() }, call)?;
            verdicts.extend(found.survived.into_iter().map(|fault| Err(Fault::from(fault).into())));
            called
        } else {
            call()
        };
        self.is_over = called.is_err();
        verdicts.extend(called.unwrap_or_else(|stop| vec![Err(stop)]));
        for verdict in verdicts {
            match verdict {
                Ok(agreement) => agreements.push(agreement),
                Err(stop) => {
                    let Fault { defect, message } = stop.into_fault()?;
                    self.faults.push(Fault::new(defect, format!("{context}{message}")));
                }
            }
        }
        self.is_over |= !self.keeps_going && !self.faults.is_empty();
        Ok(agreements)
    }

    /// A call in a layout that may be refused. An exception is no wrong answer.
    fn offer(&mut self, layout: &str, call: impl FnOnce() -> Verdicts) -> Result<()> {
        let mut refusal = None;
        self.call(&format!("with {layout}: "), || match call() {
            Err(Stop::Fault(Fault { defect: Defect::Exception { .. }, message })) => {
                refusal = Some(format!("It refuses {layout}: {}", message.lines().next().unwrap_or_default()));
                Ok(Vec::new())
            }
            other => other,
        })?;
        self.passed.refusals.extend(refusal);
        Ok(())
    }
}

/// Adds the circumstances to a failure.
pub fn when(context: &str) -> impl Fn(Error) -> Error {
    move |error| if let Error::Failed(text) = error { Error::Failed(format!("{context}: {text}")) } else { error }
}
