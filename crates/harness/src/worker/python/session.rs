//! One Python worker with the user's files loaded, and the account of how it ended, if it has.

use std::{
    cell::RefCell,
    fs::{self, File},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::ExitStatus,
    thread,
    time::Duration,
};

use lltm_system::{process::Signal, scratch::ScratchFolder};
use serde::de::DeserializeOwned;

use super::{
    Entry,
    exchange::Exchange,
    idle::IdleWorker,
    interpreter::unpack_adapter,
    orders::{Fitted, Loaded, Order, Values},
};
use crate::{
    Error, Result,
    gpu::{
        Target,
        emulator::Observation,
        virtual_gpu::{Journal, Options, Profile},
    },
    op::{Adapter, Attempt, Defect, Fault, Stop},
    worker::{Timeouts, Worker},
};

/// Beside the time limit. Starting, and a first call, load libraries and make a GPU's context.
const SECONDS_TO_GET_READY: f64 = 25.0;
/// What each element of a case adds to the time limit.
const SECONDS_PER_ELEMENT: f64 = 1e-5;
const SECONDS_PER_ELEMENT_WHEN_EMULATED: f64 = 1e-3;
/// For a hung worker to write where it is.
const TRACING: Duration = Duration::from_millis(300);
const SMALLER_SIZES: &str = "make the sizes smaller, with --set or the shape's flags";

/// What all workers of one command share.
#[derive(Clone)]
pub struct Setup {
    pub interpreter: Option<PathBuf>,
    pub reference: Option<Entry>,
    /// Module-level names, and the Python literals that replace their values.
    pub values: Vec<(String, String)>,
    /// Absent for the CPU. For the emulator, the worker gets a virtual GPU.
    pub target: Option<Target>,
    pub time_limit: f64,
    pub seed: u64,
    /// What [`Module::count`](super::Module::count) asks of the virtual GPU.
    pub observation: Observation,
    /// Forward alone, in eval mode, with weights that are fixed before the module is built.
    pub is_inference: bool,
    /// The reference's sizes may be made smaller, if a check of them would take too much memory or time.
    pub may_shrink: bool,
    /// It is a benchmark's peer. A call may overwrite the last one's results, as a CUDA graph does, and it may be timed
    /// as one program of its own.
    pub is_peer: bool,
    /// The module is a file from `torch.export`.
    pub is_exported: bool,
    /// It is to be timed against another worker, so the two should differ in nothing but their files.
    pub is_rival: bool,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            interpreter: None,
            reference: None,
            values: Vec::new(),
            target: None,
            time_limit: Target::DEFAULT_TIME_LIMIT,
            seed: 0,
            observation: Observation::default(),
            is_inference: false,
            may_shrink: false,
            is_peer: false,
            is_exported: false,
            is_rival: false,
        }
    }
}

pub struct Session {
    /// Or why it is gone.
    worker: RefCell<Result<Worker, Fault>>,
    pub id: u32,
    pub setup: Setup,
    pub exchange: Exchange,
    pub loaded: Loaded,
    /// The user's files, of which the last is the one under test.
    paths: Vec<String>,
    /// After the worker, which writes to it.
    folder: ScratchFolder,
}

impl Session {
    /// With no module, the reference is what runs.
    pub fn start(setup: &Setup, module: Option<(&Entry, Option<Adapter>)>, idle: Option<IdleWorker>) -> Result<Self> {
        let (module, adapter) = module.unzip();
        let adapter = adapter.flatten();
        let paths: Vec<String> = setup.reference.iter().chain(module).map(|entry| entry.path.clone()).collect();
        paths.iter().map(Path::new).try_for_each(require_python_file)?;
        let IdleWorker { worker, folder, fallback_packages } = idle.map_or_else(|| IdleWorker::start(setup), Ok)?;
        adapter.map(|adapter| unpack_adapter(adapter.source, folder.path())).transpose()?;
        let id = worker.id();
        let exchange = Exchange::create(folder.path())?;
        let loaded = Loaded::default();
        let mut session =
            Self { worker: RefCell::new(Ok(worker)), id, setup: setup.clone(), exchange, loaded, paths, folder };
        let order = Order::Load {
            reference: setup.reference.as_ref().map(|entry| entry.or_named("Model")),
            module: module.map(|entry| entry.or_named(adapter.map_or("ModelNew", |adapter| adapter.usual_name))),
            values: &setup.values,
            is_inference: setup.is_inference,
            is_peer: setup.is_peer,
            has_gpu: setup.target.is_some(),
            emulates_tf32: module.is_some() && setup.is_emulated(),
            is_exported: setup.is_exported,
            tf32: crate::torch::tf32_is_chosen(),
            threads: tch::get_num_threads(),
            seed: setup.seed,
            exchange: &session.exchange.path,
            trace: &session.trace_path(),
            fallback_packages: fallback_packages.as_deref(),
        };
        session.loaded = session.ask_within(&order, setup.time_limit + SECONDS_TO_GET_READY)?;
        Ok(session)
    }

    /// Counts the reference's elements, and returns the sizes that it has had to shrink.
    pub fn fit(&mut self, most_elements: f64) -> Result<Values> {
        let order =
            Order::Fit { may_shrink: self.setup.may_shrink, most_elements, is_emulated: self.setup.is_emulated() };
        let Fitted { shrunk, sizes, elements } = self.study(&order)?;
        self.loaded.sizes = sizes;
        self.loaded.elements = elements;
        Ok(shrunk)
    }

    /// For an order that builds the reference and runs it several times.
    pub fn study<Answer: DeserializeOwned>(&self, order: &Order) -> Result<Answer> {
        Ok(self.ask_within(order, self.limit(10.0 * self.loaded.elements) + SECONDS_TO_GET_READY)?)
    }

    pub fn construct(&self) -> Result<()> {
        let elements = self.loaded.elements;
        Ok(self.ask_within(&Order::Construct {}, self.limit(elements) + SECONDS_TO_GET_READY)?)
    }

    /// `elements` is the size of the tensors that it is about.
    pub fn ask<Answer: DeserializeOwned>(&self, order: &Order, elements: f64) -> Attempt<Answer> {
        self.ask_within(order, self.limit(elements))
    }

    fn limit(&self, elements: f64) -> f64 {
        match self.setup.target {
            // The emulator names a hung kernel and its line, so it should get there first.
            Some(Target::Emulator { .. }) => {
                2.0 * self.setup.launch_limit() + elements * SECONDS_PER_ELEMENT_WHEN_EMULATED
            }
            Some(target) if crate::gpu::is_emulated(target.device()) => {
                2.0 * Options::default().time_limit + elements * SECONDS_PER_ELEMENT_WHEN_EMULATED
            }
            Some(Target::Gpu(_)) => self.setup.time_limit + SECONDS_TO_GET_READY + elements * SECONDS_PER_ELEMENT,
            None => self.setup.time_limit + elements * SECONDS_PER_ELEMENT,
        }
    }

    fn ask_within<Answer: DeserializeOwned>(&self, order: &Order, seconds: f64) -> Attempt<Answer> {
        let mut state = self.worker.borrow_mut();
        let worker = state.as_mut().map_err(|fault| fault.clone())?;
        let outcome = worker.ask(order, Timeouts::of(seconds));
        // The user's code may have hidden a kernel's fault, or have made an exception of it.
        let mut faults = self.journal()?.faults.into_iter();
        let fatal = match (faults.next(), outcome) {
            (Some(lack), _) if lack.is_limitation() => {
                return Err(Error::Invalid(format!("not supported by the emulator: {lack}")).into());
            }
            (Some(fault), _) => fault.into(),
            (None, Err(Stop::Fault(fault))) => match fault.defect {
                Defect::Hang => {
                    worker.signal(Signal::USR1);
                    thread::sleep(TRACING);
                    Fault { message: format!("{}: {}", self.last_place(), fault.message), ..fault }
                }
                Defect::Death { status } => self.account_for_death(ExitStatus::from_raw(status))?,
                Defect::Launch => self.name_refused_launch(fault)?,
                _ => return Err(fault.into()),
            },
            (None, other) => return other,
        };
        *state = Err(fatal.clone());
        Err(fatal.into())
    }

    fn name_refused_launch(&self, mut fault: Fault) -> Result<Fault> {
        for launch in self.journal()?.launches {
            if let Some(shape) = launch.refused {
                fault.message += &format!("\n  The launch of kernel {} was refused: {shape}.", launch.kernel);
            }
        }
        Ok(fault)
    }

    fn account_for_death(&self, status: ExitStatus) -> Result<Fault> {
        let place = self.last_place();
        if status.signal() == Some(libc::SIGKILL) {
            let cause = "killed by SIGKILL, most likely for lack of memory";
            return Err(Error::Invalid(format!("{place}: {cause}; {SMALLER_SIZES}")));
        }
        if !self.trace_path().exists() {
            let remedy = "choose Python 3.10 or newer with --python";
            return Err(Error::Unavailable(format!("the Python worker did not start ({status}); {remedy}")));
        }
        Ok(Fault::new(Defect::Death { status: status.into_raw() }, format!("{place}: its process crashed ({status})")))
    }

    pub fn suspend(&self) {
        self.worker.borrow_mut().iter_mut().for_each(Worker::suspend);
    }

    /// The fault that ended the worker, if one has.
    pub fn fatal_fault(&self) -> Option<Fault> {
        self.worker.borrow().as_ref().err().cloned()
    }

    /// Empty unless there is a virtual GPU.
    pub fn journal(&self) -> Result<Journal> {
        let has_its_own = matches!(self.setup.target, Some(Target::Emulator { .. }));
        Ok(if has_its_own { Journal::read(self.folder.path())? } else { Journal::default() })
    }

    /// The profile of all that has been run this way.
    pub fn profile(&self, work: impl FnOnce() -> Result<()>) -> Result<Profile> {
        Journal::pause_profile(self.folder.path(), false)?;
        let worked = work();
        Journal::pause_profile(self.folder.path(), true)?;
        worked.and_then(|()| Ok(Profile { card: self.setup.observation.card, ..self.journal()?.profile }))
    }

    fn trace_path(&self) -> PathBuf {
        self.folder.path().join("trace")
    }

    /// The innermost line of the user's files in the stacks that Python's `faulthandler` has written.
    fn last_place(&self) -> String {
        let trace = fs::read_to_string(self.trace_path()).unwrap_or_default();
        let place = |frame: &str| {
            let (file, rest) = frame.trim_start().strip_prefix("File \"")?.split_once("\", line ")?;
            let path = self.paths.iter().find(|path| as_traced(path) == file)?;
            Some(format!("{path}:{}", rest.split(' ').next()?))
        };
        trace.lines().find_map(place).or(self.paths.last().cloned()).unwrap_or_default()
    }
}

impl Setup {
    pub(super) fn is_emulated(&self) -> bool {
        self.target.is_some_and(is_emulated)
    }

    /// A module's kernels get no allowance for their shape, so by default they get the limit of `emulate`.
    pub(super) fn launch_limit(&self) -> f64 {
        if self.time_limit == Target::DEFAULT_TIME_LIMIT { Options::default().time_limit } else { self.time_limit }
    }
}

/// Whether a worker with this target has a virtual GPU.
pub(super) fn is_emulated(target: Target) -> bool {
    matches!(target, Target::Emulator { .. }) || crate::gpu::is_emulated(target.device())
}

/// `faulthandler` writes ASCII.
fn as_traced(path: &str) -> String {
    let escape = |letter: char| match u32::from(letter) {
        0x20..0x7f => letter.to_string(),
        code @ ..0x100 => format!("\\x{code:02x}"),
        code @ ..0x1_0000 => format!("\\u{code:04x}"),
        code => format!("\\U{code:08x}"),
    };
    path.chars().map(escape).collect()
}

fn require_python_file(path: &Path) -> Result<()> {
    if !fs::metadata(path).map_err(|cause| Error::file(path, cause))?.is_file() {
        return Err(Error::file(path, "not a regular file; expected FILE.py[:NAME]"));
    }
    if path.extension().is_some_and(|extension| ["cu", "cpp", "so"].iter().any(|other| extension == *other)) {
        return Err(Error::file(path, "expected the Python file that loads it; a kernel file goes with --kernel"));
    }
    File::open(path).map(drop).map_err(|cause| Error::file(path, cause))
}
