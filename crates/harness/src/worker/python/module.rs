//! The user's Python as an [`Implementation`].

use std::rc::Rc;

use tch::Device;

use super::{
    Entry, IdleWorker, Setup,
    exchange::Place,
    orders::{Order, Tensors},
    run_queue::RunQueue,
    session::Session,
};
use crate::{
    Error, Result,
    gpu::{
        self, Target,
        virtual_gpu::{Counters, Profile},
    },
    op::{Attempt, Call, Case, Defect, Fault, Identity, Implementation, Mode, NamedTensors, Op, Route, Stop, Value},
    timing::{Stopwatch, Workload},
    worker::placement::Pinned,
};

pub struct Module {
    pub(super) session: Rc<Session>,
    identity: Identity,
    target: Option<Target>,
    /// The inputs that have gradients.
    differentiable: Vec<String>,
    has_backward: bool,
}

impl Module {
    /// Runs the user's file, which may build an extension.
    pub fn start(setup: &Setup, entry: &Entry, op: &dyn Op) -> Result<Self> {
        Self::start_in(None, setup, entry, op)
    }

    pub fn start_in(idle: Option<IdleWorker>, setup: &Setup, entry: &Entry, op: &dyn Op) -> Result<Self> {
        let session = Session::start(setup, Some(entry), idle)?;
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
        let mut module = Self::in_session(Rc::new(session), &entry.title(), setup.target).of(op);
        module.identity.settings = settings;
        Ok(module)
    }

    pub(super) fn in_session(session: Rc<Session>, name: &str, target: Option<Target>) -> Self {
        let emulated = target.is_some_and(|target| target.device() == Device::Cpu || gpu::is_emulated(target.device()));
        let identity = Identity { name: name.into(), emulated, is_module: true, ..Identity::default() };
        Self { session, identity, target, differentiable: Vec::new(), has_backward: true }
    }

    pub(super) fn of(self, op: &dyn Op) -> Self {
        let differentiable: Vec<String> = op.signature().differentiable().into_iter().map(String::from).collect();
        Self { has_backward: !differentiable.is_empty(), differentiable, ..self }
    }

    /// Finds by one call whether it has a backward, and says why not. Any other fault is left for the check to meet.
    pub fn look_for_backward(&mut self, case: &Case) -> Result<Option<String>> {
        match self.call(&Call::through_autograd(case, &self.wanted())).err().map(Stop::into_fault).transpose()? {
            Some(Fault { defect: Defect::NoBackward, message }) => {
                self.has_backward = false;
                Ok(Some(message))
            }
            _ => Ok(None),
        }
    }

    /// The virtual GPU's counts of one forward and one backward.
    pub fn count(&self, case: &Case) -> Result<Profile> {
        let before = self.session.journal()?.profile;
        self.call(&Call::through_autograd(case, &self.wanted())).map_err(Error::from)?;
        Ok(since(self.session.journal()?.profile, &before))
    }

    fn wanted(&self) -> Vec<&str> {
        self.differentiable.iter().map(String::as_str).filter(|_| self.has_backward).collect()
    }

    /// `seed` is for any random numbers that the call draws.
    pub(super) fn call_with_seed(&self, call: &Call, seed: u64) -> Attempt<NamedTensors> {
        let exchange = &self.session.exchange;
        let (inputs, incoming) = self.send(call)?;
        let order = Order::Call {
            tensors: Tensors { inputs: &inputs, incoming: &incoming, wanted: call.wanted, gpu: self.gpu() },
            holds_streams: matches!(call.route, Route::OneStream),
            seed,
            hands_back: call.allocations.is_some(),
        };
        let results: Vec<Place> = self.session.ask(&order, elements(call.case))?;
        for place in inputs.iter().chain(&incoming) {
            call.allocations.map(|allocations| exchange.update(place, &allocations[&place.name])).transpose()?;
        }
        results.iter().map(|place| Ok((place.name.as_str(), exchange.receive(place)?))).collect()
    }

    fn send(&self, Call { case, allocations, .. }: &Call) -> Result<(Vec<Place>, Vec<Place>)> {
        let exchange = &self.session.exchange;
        exchange.clear()?;
        Ok((exchange.send(&case.inputs, *allocations)?, exchange.send(&case.incoming, *allocations)?))
    }

    fn gpu(&self) -> Option<usize> {
        self.target.map(|target| if let Target::Gpu(index) = target { index } else { 0 })
    }
}

fn elements(case: &Case) -> f64 {
    case.tensors().map(|(_, tensor)| tensor.numel() as f64).sum()
}

impl Implementation for Module {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn device(&self) -> Device {
        Device::Cpu
    }

    fn target(&self) -> Option<Target> {
        self.target
    }

    fn call(&self, call: &Call) -> Attempt<NamedTensors> {
        self.call_with_seed(call, self.session.setup.seed)
    }

    fn workload(&self, case: &Case, mode: Mode) -> Result<Box<dyn Workload + '_>> {
        let wanted = self.wanted();
        let (inputs, incoming) = self.send(&Call::through_autograd(case, &wanted))?;
        let tensors = Tensors { inputs: &inputs, incoming: &incoming, wanted: &wanted, gpu: self.gpu() };
        let order = Order::Prepare { tensors, is_direct: mode == Mode::Direct, has_backward: self.has_backward };
        self.session.ask::<()>(&order, elements(case))?;
        Ok(Box::new(Runs {
            session: &self.session,
            elements: elements(case),
            queue: RunQueue::default(),
            pinned: None,
        }))
    }

    fn has_backward(&self) -> bool {
        self.has_backward
    }

    fn why_lost(&self) -> Option<String> {
        self.session.fatal_fault().map(|fault| format!("its process has ended, since {}", fault.message))
    }
}

/// Runs that the worker makes and times itself, a turn at a time.
struct Runs<'a> {
    session: &'a Session,
    elements: f64,
    queue: RunQueue,
    pinned: Option<Pinned>,
}

impl Workload for Runs<'_> {
    fn run(&mut self, watch: &mut Stopwatch) -> Result<()> {
        let (clock, passes) = (watch.clock_kind(), watch.passes());
        let order = |runs| Ok(self.session.ask(&Order::Run { clock, passes, runs }, self.elements * passes as f64)?);
        self.queue.take(&["forward", "backward"], watch, order)
    }

    fn announce(&mut self, runs: usize) {
        self.queue.announce(runs);
    }

    fn process(&self) -> Option<u32> {
        Some(self.session.id)
    }

    fn suspend(&mut self) {
        self.pinned.get_or_insert_with(|| Pinned::new(self.session.id));
        self.session.suspend();
    }
}

/// What was counted after `before`.
fn since(mut total: Profile, before: &Profile) -> Profile {
    for kernel in &mut total.kernels {
        let Some(earlier) = before.kernels.iter().find(|earlier| earlier.name == kernel.name) else { continue };
        kernel.launches -= earlier.launches;
        kernel.counters = difference(kernel.counters, earlier.counters);
        for line in &mut kernel.lines {
            let same = earlier.lines.iter().find(|same| (&same.file, same.line) == (&line.file, line.line));
            line.counters = difference(line.counters, same.map_or_else(Counters::default, |same| same.counters));
        }
        kernel.lines.retain(|line| line.counters != Counters::default());
    }
    total.kernels.retain(|kernel| kernel.launches > 0);
    total
}

fn difference(total: Counters, part: Counters) -> Counters {
    Counters {
        instructions: total.instructions - part.instructions,
        thread_instructions: total.thread_instructions - part.thread_instructions,
        divergent_branches: total.divergent_branches - part.divergent_branches,
        global_requests: total.global_requests - part.global_requests,
        global_sectors: total.global_sectors - part.global_sectors,
        ideal_global_sectors: total.ideal_global_sectors - part.ideal_global_sectors,
        written_global_sectors: total.written_global_sectors - part.written_global_sectors,
        shared_wavefronts: total.shared_wavefronts - part.shared_wavefronts,
        ideal_shared_wavefronts: total.ideal_shared_wavefronts - part.ideal_shared_wavefronts,
        barriers: total.barriers - part.barriers,
    }
}
