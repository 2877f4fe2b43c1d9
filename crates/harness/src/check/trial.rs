//! The ways in which one case is put to an implementation.

use std::{cell::OnceCell, rc::Rc};

use super::{
    Agreement, Ledger, Reference,
    audit::KnownSet,
    guard::Misaligned,
    ledger::listed,
    stage::{Layout, Stage, Way},
};
use crate::{
    Error, Result,
    gpu::{
        emulator::{Observation, observe, take_warnings},
        virtual_gpu::{self, Approximation},
    },
    op::{Attempt, Case, Coverage, Defect, Fault, Implementation, Mode, Op, Role, Stop, StreamTest},
};

/// A whole network has hundreds of parameters, and each would cost a call.
const MOST_GRADIENTS_ALONE: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub enum Rigour {
    /// One guarded call.
    Once,
    /// Also new values in the same memory, and a call through autograd. This precedes every timing.
    Timing,
    /// Also gradients off, each gradient alone, another current stream, and misaligned and strided tensors.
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
    pub(super) second: Option<Reference>,
    /// Each with its name: the op's opening, and cases that judge an answer for which zeros would pass in the first.
    supplements: Vec<(String, Reference)>,
    /// Other parts of the op's domain, each with its name. They get one call, after the rest.
    variations: Vec<(String, Reference)>,
    /// For timed runs that differentiate a sum, and for the rest.
    known_sets: [OnceCell<Vec<KnownSet>>; 2],
    pub rigour: Rigour,
    pub passes: Passes,
}

/// A trial in which nothing was wrong.
#[derive(Debug, Default)]
pub struct Passed {
    /// How close the first call came.
    pub agreements: Vec<Agreement>,
    /// Of all its calls.
    pub ledger: Ledger,
    /// Each call that was refused, or that the reference fails too.
    pub caveats: Vec<String>,
    /// Why the case has no true answers, so that no call was made.
    pub unsolved: Option<String>,
}

impl Passed {
    pub fn judged(&self) -> impl Iterator<Item = &Agreement> {
        self.agreements.iter().filter(|agreement| agreement.coverage == Coverage::Judged)
    }

    /// Why this trial alone is no pass.
    pub fn why_not_judged(&self) -> Option<String> {
        self.unsolved.clone().or_else(|| self.ledger.why_not_judged())
    }
}

impl Trial {
    pub fn new(op: Rc<dyn Op>, case: Case, rigour: Rigour, passes: Passes) -> Result<Self> {
        let solved = |case| Reference::of(&*op, case);
        let opening = op.opening(&case)?.map(|(name, case)| solved(case).map(|reference| (name, reference)));
        let supplements = opening.transpose()?.into_iter().collect();
        let first = solved(case)?;
        let has_second = rigour > Rigour::Once && first.why_not_judged().is_none();
        let second = has_second.then(|| solved(op.other_values(&first.case)?)).transpose()?;
        let (variations, known_sets) = Default::default();
        let mut trial = Self { op, first, second, supplements, variations, known_sets, rigour, passes };
        // These have no other trial beside them.
        if matches!(rigour, Rigour::Timing | Rigour::Exhaustive) {
            trial.supplement()?;
        }
        Ok(trial)
    }

    /// A case for which the op has no true answers is left out.
    pub fn add_variation(&mut self, name: String, case: Case) -> Result<()> {
        let reference = Reference::of(&*self.op, case)?;
        self.variations.extend(reference.why_not_judged().is_none().then_some((name, reference)));
        Ok(())
    }

    fn supplement(&mut self) -> Result<()> {
        let wanted = self.op.signature().differentiable();
        let enter = |ledger: &mut Ledger, reference: &Reference| {
            for answer in reference.asked_for(self.passes, &wanted) {
                ledger.enter(&answer.name, &answer.part, answer.coverage);
            }
            ledger.gaps().count()
        };
        let mut ledger = Ledger::default();
        let solved = [&self.first].into_iter().chain(&self.second).chain(self.supplements.iter().map(|(_, one)| one));
        let mut gaps = solved.fold(0, |_, reference| enter(&mut ledger, reference));
        let others = if gaps > 0 { self.op.clearer_values(&self.first.case)? } else { Vec::new() };
        for (name, case) in others {
            let reference = Reference::of(&*self.op, case)?;
            let left = enter(&mut ledger, &reference);
            if left < gaps {
                self.supplements.push((name, reference));
            }
            gaps = left;
            if gaps == 0 {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn known_sets(&self, mode: Mode) -> Result<&[KnownSet]> {
        let place = &self.known_sets[usize::from(mode == Mode::Autograd)];
        if let Some(sets) = place.get() {
            return Ok(sets);
        }
        let sets = KnownSet::both(self, mode)?;
        Ok(place.get_or_init(|| sets))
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

    /// Adds to a wrong answer what is likely to have caused it.
    pub fn explain(&self, implementation: &dyn Implementation, mut fault: Fault) -> Result<Fault> {
        if !matches!(fault.defect, Defect::Answer(_)) {
            return Ok(fault);
        }
        if !implementation.abilities().has_own_process {
            return self.blame_approximations(implementation, fault);
        }
        let inputs = &self.op.signature().inputs;
        let is_trained = inputs.iter().any(|input| input.role == Role::Parameter && input.is_differentiable);
        if is_trained && !implementation.has_backward() {
            fault.message +=
                "\n  It has no backward. If it is meant for inference, and packs its weights once, add --inference.";
        }
        Ok(fault)
    }

    /// Says so if the approximate instructions of this process's emulator are the cause.
    fn blame_approximations(&self, implementation: &dyn Implementation, mut fault: Fault) -> Result<Fault> {
        if !implementation.identity().emulated {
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
        let first = &self.first;
        let abilities = implementation.abilities();
        let passed = Passed { unsolved: first.why_not_judged().map(String::from), ..Passed::default() };
        let mut found = Findings { keeps_going, is_over: passed.unsolved.is_some(), passed, faults: Vec::new() };
        // Any call may show that it has no backward.
        let has_backward = || self.passes != Passes::Forward && implementation.has_backward();
        let all = || if has_backward() { self.op.signature().differentiable() } else { Vec::new() };
        let stage = |case, layout| Stage::new(implementation, &*self.op, case, layout, self.passes);
        for (name, other) in &self.supplements {
            let context = format!("in {name}: ");
            found.call(&context, || stage(&other.case, Layout::default())?.call(other, &all(), Way::Direct))?;
        }
        if found.is_over {
            return Ok(found);
        }
        let mut usual = stage(&first.case, Layout::default())?;
        if first.case.conditions.is_eval && !all().is_empty() {
            // Eval mode is mostly run without gradients, and may have no backward, as cuDNN's recurrences have none.
            found.passed.agreements = found.call("with gradients off: ", || usual.call(first, &[], Way::Direct))?;
            if !found.offer("gradients in eval mode", || usual.call(first, &all(), Way::Direct))? {
                for answer in first.asked_for(self.passes, &all()) {
                    found.passed.ledger.enter(&answer.name, &answer.part, Coverage::Refused);
                }
                return Ok(found);
            }
        } else {
            found.passed.agreements = found.call("", || usual.call(first, &all(), Way::Direct))?;
        }
        let Some(second) = &self.second else { return Ok(found) };

        let all = &all();
        // New values, since memory that is read too early may still hold the last call's answer.
        let (context, way) = match abilities.holds_streams {
            true => (
                "on a second call, with new values and other streams held back: ",
                Way::Streams(StreamTest::OthersHeld),
            ),
            false => ("on a second call, with new values: ", Way::Direct),
        };
        found.call(context, || usual.refill(&second.case)?.call(second, all, way))?;
        let in_layout = |layout| stage(&first.case, layout)?.call(first, all, Way::Direct);
        let strided_gradients = Layout { strided_gradients: true, ..Layout::default() };
        if found.is_over {
            return Ok(found);
        }
        usual.refill(&first.case)?;
        if abilities.holds_streams {
            let context = "with inputs that are still on their way on the current stream, which it must wait for: ";
            found.call(context, || usual.call(first, all, Way::Streams(StreamTest::LateInputs)))?;
        }
        if abilities.has_direct_calls {
            found.call("through autograd: ", || usual.call(first, all, Way::Autograd))?;
        } else if !all.is_empty() {
            // The gradient of a sum, which is what gets timed, is strided.
            found.call("with strided gradients: ", || in_layout(strided_gradients))?;
        }
        if abilities.has_own_process && !all.is_empty() {
            let context = "with another forward between its forward and its backward: ";
            found.call(context, || usual.call(first, all, Way::Interleaved))?;
        }
        for (name, other) in &self.variations {
            let call = || stage(&other.case, Layout::default())?.call(other, all, Way::Direct);
            found.call(&format!("in {name}: "), call)?;
        }
        if self.rigour < Rigour::Full {
            return Ok(found);
        }

        found.call("with gradients off: ", || usual.call(first, &[], Way::Direct))?;
        for name in all.iter().take(MOST_GRADIENTS_ALONE).filter(|_| all.len() > 1) {
            let context = format!("with only `{name}` requiring a gradient: ");
            found.call(&context, || usual.call(first, &[name], Way::Direct))?;
        }
        if abilities.holds_streams {
            let context = "with a current stream that is not the default one, which its kernels must be launched on: ";
            found.call(context, || usual.call(first, all, Way::Streams(StreamTest::SideStream)))?;
        }
        if abilities.may_refuse_layouts {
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
        let mut verdicts = Vec::new();
        let mut agreements = Vec::new();
        if self.is_over {
            return Ok(agreements);
        }
        let called = if self.keeps_going {
            let (called, found) = observe(Observation { keeps_going: true, ..Observation::default() }, call)?;
            verdicts.extend(found.survived.into_iter().map(|fault| Err(Fault::from(fault).into())));
            called
        } else {
            take_warnings()?;
            let called = call();
            self.passed.caveats.extend(take_warnings()?.iter().map(warning));
            called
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
        for Agreement { name, part, coverage, .. } in &agreements {
            self.passed.ledger.enter(name, part, *coverage);
        }
        let shared = agreements.iter().filter(|agreement| agreement.coverage == Coverage::SharedWithReference);
        if let Some(names) = listed(shared.map(|agreement| &*agreement.name)) {
            let call = if context.is_empty() {
                "a call".into()
            } else {
                format!("the call {}", context.trim_end_matches(": "))
            };
            let caveat =
                format!("The reference fails {call} too, and in the same way, so {names} is not judged there.");
            self.passed.caveats.push(caveat);
        }
        self.is_over |= !self.keeps_going && !self.faults.is_empty();
        Ok(agreements)
    }

    /// A call that may be refused. An exception is no wrong answer. Returns whether it was taken.
    fn offer(&mut self, what: &str, call: impl FnOnce() -> Verdicts) -> Result<bool> {
        let mut refusal = None;
        self.call(&format!("with {what}: "), || match call() {
            Err(Stop::Fault(Fault { defect: Defect::Exception { .. } | Defect::NoBackward, message })) => {
                refusal = Some(format!("It refuses {what}: {}", message.lines().next().unwrap_or_default()));
                Ok(Vec::new())
            }
            other => other,
        })?;
        let is_taken = refusal.is_none();
        self.passed.caveats.extend(refusal);
        Ok(is_taken)
    }
}

/// It names no thread or byte, so that every case gives the same words.
fn warning(found: &virtual_gpu::Fault) -> String {
    format!("Warning: a {} at {}:{}, which a card survives.", found.kind.name(), found.file, found.line)
}

/// Adds the circumstances to a failure.
pub fn when(context: &str) -> impl Fn(Error) -> Error {
    move |error| if let Error::Failed(text) = error { Error::Failed(format!("{context}: {text}")) } else { error }
}
