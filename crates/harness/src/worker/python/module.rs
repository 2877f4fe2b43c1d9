//! The user's Python as an [`Implementation`].

use std::{cell::OnceCell, rc::Rc};

use tch::{Device, Kind};

use super::{
    Entry, IdleWorker, Setup,
    exchange::{Place, dtype_name},
    orders::{Called, Order, Tensors},
    session::{Session, is_emulated},
    timed::Runs,
};
use crate::{
    Error, Result,
    gpu::{Target, virtual_gpu::Profile},
    op::{
        Abilities, Attempt, Call, Case, Defect, Fault, Identity, Implementation, Mode, NamedTensors, Op, Route,
        Signature, Stop, TimedCalls, Timetable, Value,
    },
};

pub struct Module {
    pub(super) session: Rc<Session>,
    identity: Identity,
    target: Option<Target>,
    /// The inputs that have gradients.
    differentiable: Vec<String>,
    /// Why it has no backward, or nothing if it has one. The first call that wants gradients shows which.
    no_backward: OnceCell<Option<String>>,
}

impl Module {
    /// Runs the user's file, which may build an extension. It makes no call, so that the first one can be judged.
    pub fn start(setup: &Setup, entry: &Entry, op: &dyn Op) -> Result<Self> {
        Self::start_in(None, setup, entry, op)
    }

    pub fn start_in(idle: Option<IdleWorker>, setup: &Setup, entry: &Entry, op: &dyn Op) -> Result<Self> {
        let session = Session::start(setup, Some((entry, op.python_adapter())), idle)?;
        let is_in =
            |role: &str, name: &String| session.loaded.names.get(role).is_some_and(|names| names.contains(name));
        if let Some((name, _)) =
            setup.values.iter().find(|(name, _)| !is_in("reference", name) && !is_in("module", name))
        {
            let sizes: Vec<&str> = session.loaded.sizes.iter().map(|(name, _)| name.as_str()).collect();
            let known = if sizes.is_empty() { String::new() } else { format!("; the sizes are {}", sizes.join(", ")) };
            return Err(Error::Invalid(format!("--set: no file assigns `{name}` at module level{known}")));
        }
        // The reference's sizes make the shape. The rest configures the module.
        let own = setup.values.iter().filter(|(name, _)| session.loaded.sizes.iter().all(|(size, _)| size != name));
        let settings = own.map(|(name, value)| (name.clone(), Value::parse(value))).collect();
        session.construct()?;
        let mut module = Self::in_session(Rc::new(session), &entry.title(), setup.target, op.signature());
        module.identity.settings = settings;
        Ok(module)
    }

    pub(super) fn in_session(session: Rc<Session>, name: &str, target: Option<Target>, signature: &Signature) -> Self {
        let identity = Identity { name: name.into(), emulated: target.is_some_and(is_emulated), ..Identity::default() };
        let differentiable = signature.differentiable().into_iter().map(String::from).collect();
        Self { session, identity, target, differentiable, no_backward: OnceCell::new() }
    }

    /// Makes a call that is not judged, to learn whether it has a backward. A fault is left for the check to meet.
    pub fn look_for_backward(&self, case: &Case) -> Result<()> {
        self.call(&Call::through_autograd(case, &self.wanted())).err().map(Stop::into_fault).transpose().map(drop)
    }

    /// The virtual GPU's counts of one forward and one backward. A second call adds to them.
    pub fn count(&self, case: &Case) -> Result<Profile> {
        let wanted = self.wanted();
        let call = Call::through_autograd(case, &wanted);
        let (inputs, incoming) = self.send(&call)?;
        self.session
            .ask::<()>(&Order::Place { tensors: self.tensors(&call, &inputs, &incoming) }, self.elements(case))?;
        self.session.profile(|| {
            let no_backward = self.session.ask(&Order::Count {}, self.elements(case))?;
            // With `--sample`, no check has come before.
            if !wanted.is_empty() {
                self.no_backward.get_or_init(|| no_backward);
            }
            Ok(())
        })
    }

    fn wanted(&self) -> Vec<&str> {
        self.differentiable
            .iter()
            .map(String::as_str)
            .filter(|_| self.has_backward() && !self.session.setup.is_inference)
            .collect()
    }

    /// With `rounding`, results are stored as a card's kernels store them in that type.
    pub(super) fn call_rounding(&self, call: &Call, rounding: Option<Kind>) -> Attempt<NamedTensors> {
        let exchange = &self.session.exchange;
        let (inputs, incoming) = self.send(call)?;
        let order = Order::Call {
            tensors: self.tensors(call, &inputs, &incoming),
            streams: if let Route::Streams(test) = call.route { Some(test) } else { None },
            is_interleaved: matches!(call.route, Route::Interleaved),
            rounding: rounding.and_then(dtype_name),
            hands_back: call.allocations.is_some(),
        };
        let Called { results, no_backward } = self.session.ask(&order, self.elements(call.case))?;
        for place in inputs.iter().chain(&incoming) {
            call.allocations.map(|allocations| exchange.update(place, &allocations[&place.name])).transpose()?;
        }
        if !call.wanted.is_empty() {
            let had_backward = self.no_backward.get_or_init(|| no_backward.clone()).is_none();
            if let Some(reason) = no_backward.filter(|_| had_backward) {
                return Err(Fault::new(Defect::NoBackward, reason).into());
            }
        }
        Ok(exchange.receive_all(&results)?)
    }

    fn tensors<'a>(&self, call: &'a Call, inputs: &'a [Place], incoming: &'a [Place]) -> Tensors<'a> {
        let gpu = self.target.map(|target| if let Target::Gpu(index) = target { index } else { 0 });
        Tensors { inputs, incoming, wanted: call.wanted, gpu, conditions: &call.case.conditions }
    }

    /// What a call's time limit grows with.
    fn elements(&self, case: &Case) -> f64 {
        self.session.loaded.elements + case.tensors().map(|(_, tensor)| tensor.numel() as f64).sum::<f64>()
    }

    fn send(&self, Call { case, allocations, .. }: &Call) -> Result<(Vec<Place>, Vec<Place>)> {
        let exchange = &self.session.exchange;
        exchange.clear()?;
        Ok((exchange.send(&case.inputs, *allocations)?, exchange.send(&case.incoming, *allocations)?))
    }
}

impl Implementation for Module {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn abilities(&self) -> Abilities {
        Abilities {
            has_direct_calls: false,
            holds_streams: self.target.is_some(),
            may_refuse_layouts: true,
            checks_allocations: self.identity.emulated,
            has_own_process: true,
        }
    }

    fn device(&self) -> Device {
        Device::Cpu
    }

    fn target(&self) -> Option<Target> {
        self.target
    }

    fn call(&self, call: &Call) -> Attempt<NamedTensors> {
        self.call_rounding(call, None)
    }

    fn timed_calls(&self, Timetable { case, sets, scaled, mode }: &Timetable) -> Result<Box<dyn TimedCalls + '_>> {
        let wanted = if mode.has_backward() { self.wanted() } else { Vec::new() };
        let call = Call::through_autograd(case, &wanted);
        let (inputs, incoming) = self.send(&call)?;
        let sets = sets.iter().map(|set| self.session.exchange.send(set, None)).collect::<Result<Vec<_>>>()?;
        let tensors = self.tensors(&call, &inputs, &incoming);
        let order = Order::Prepare { tensors, sets: &sets, scaled, is_direct: *mode == Mode::Direct };
        self.session.ask::<()>(&order, self.elements(case))?;
        Ok(Box::new(Runs::new(&self.session, self.elements(case))))
    }

    fn has_backward(&self) -> bool {
        !self.differentiable.is_empty() && self.no_backward.get().is_none_or(Option::is_none)
    }

    fn remarks(&self) -> Vec<String> {
        self.no_backward
            .get()
            .into_iter()
            .flatten()
            .map(|reason| format!("Gradients were asked for, but {reason}."))
            .collect()
    }

    fn kernels_run(&self) -> Option<Vec<String>> {
        let has_journal = matches!(self.target, Some(Target::Emulator { .. }));
        let launches = self.session.journal().ok().filter(|_| has_journal)?.launches;
        Some(launches.into_iter().filter(|launch| launch.refused.is_none()).map(|launch| launch.kernel).collect())
    }

    fn why_lost(&self) -> Option<String> {
        self.session.fatal_fault().map(|fault| format!("its process has ended, since {}", fault.message))
    }
}
