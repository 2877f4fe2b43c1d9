//! The search's worker, which it replaces whenever a candidate fails.

use std::process::Command;

use super::{
    Fault, Key,
    protocol::{Job, Opened, Order, Verdict},
};
use crate::{
    Error, Result,
    check::when,
    op::{Defect, Stop},
    worker::{Prints, Timeouts, Worker},
};

/// For loading libraries and kernels, and for the reference.
const SECONDS_TO_GET_READY: f64 = 600.0;

pub struct Runner {
    /// Starts a process that calls [`serve`](super::serve).
    command: Command,
    worker: Option<Worker>,
    /// The open shape's place in the list, and its key.
    open: Option<(usize, Key)>,
}

impl Runner {
    pub fn new(command: Command) -> Self {
        Self { command, worker: None, open: None }
    }

    /// The search itself stays off the GPU, so it learns of it here.
    pub fn open(&mut self, place: usize) -> Result<Opened> {
        let opened = self.worker()?.ask(&Order::Open(place), Timeouts::of(SECONDS_TO_GET_READY));
        let opened: Opened = opened.map_err(Error::from).map_err(when("the worker did not get ready"))?;
        self.open = Some((place, opened.key.clone()));
        Ok(opened)
    }

    /// `time_limit` is for each call of a candidate, not for the job.
    pub fn run(&mut self, job: Job, time_limit: f64) -> Result<Verdict> {
        if let Some((place, key)) = self.open.clone().filter(|_| self.worker.is_none())
            && self.open(place)?.key != key
        {
            return Err(Error::Invalid(format!("{} or its compiler changed during the search", key.name)));
        }
        let timeouts = Timeouts { at_first: SECONDS_TO_GET_READY.max(time_limit), later: time_limit };
        let verdict: Verdict = match self.worker()?.ask(&Order::Run(job), timeouts) {
            Ok(verdict) => verdict,
            Err(Stop::Fault(fault)) if fault.defect == Defect::Hang => Err((Fault::Hang, fault.message)),
            Err(Stop::Fault(fault)) => Err((Fault::Crash, fault.message)),
            Err(Stop::Error(error)) => return Err(error),
        };
        // A GPU's fault sticks to its process, and a stray write may have hit anything.
        self.worker.take_if(|_| verdict.is_err());
        Ok(verdict)
    }

    fn worker(&mut self) -> Result<&mut Worker> {
        Ok(match &mut self.worker {
            Some(worker) => worker,
            none => none.insert(Worker::start(copy_of(&self.command), Prints::Hidden)?),
        })
    }
}

/// Starting a worker uses its command up.
fn copy_of(command: &Command) -> Command {
    let mut copy = Command::new(command.get_program());
    copy.args(command.get_args()).envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    copy
}
