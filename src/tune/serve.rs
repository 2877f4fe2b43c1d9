//! The worker's side: it checks and times what it is told to, and is the only process that runs candidates.

use std::{
    cell::OnceCell,
    io::{self, BufRead},
    os::{fd::AsFd, unix::net::UnixStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
        mpsc::{self, Receiver},
    },
    thread,
    time::Duration,
};

use signal_hook::low_level;
use tch::Device;

use super::{
    Fault, Pass, Subject,
    protocol::{Effort, Job, Measured, Order, Reply, send},
};
use crate::{
    Error, Result,
    bench::{CellWorkload, Mode},
    cell::{Cell, Dtype, Shape},
    check::{Passes, Recipe, Rigour, Trial, Verified, when},
    counts::Counts,
    gpu::{
        self,
        virtual_gpu::{Counters, FaultKind},
    },
    interrupt,
    report::{
        Phase, profile,
        statistics::{median, minimum},
    },
    timing::{Clock, Runs, Sampling, UNQUEUEABLE, Workload, measure},
};

const HEARTBEAT: Duration = Duration::from_millis(100);
const GLANCE: Sampling = Sampling { warm_up_seconds: 0.001, runs: Runs::Budget { seconds: 0.006, least: 3, most: 50 } };
const SCREEN: Sampling = Sampling { warm_up_seconds: 0.0, runs: Runs::Budget { seconds: 0.04, least: 7, most: 500 } };
/// As many as an interval has blocks.
const FINAL_ROUNDS: usize = 10;
const MOST_RUNS_IN_A_ROUND: usize = 2000;

/// Answers the search that holds the other end of stdin.
pub fn serve(subject: &Subject, shapes: &[Shape], dtype: Dtype, seed: u64) -> Result<()> {
    let line = Line::connect().map_err(|cause| Error::Invalid(format!("a worker needs a socket: {cause}")))?;
    // If memory runs out, the kernel should end this process and not the search.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    let mut next = line.orders.recv().ok();
    while let Some(&shape) =
        next.and_then(|order| if let Order::Open(place) = order { shapes.get(place) } else { None })
    {
        next = serve_shape(&line, subject, shape, dtype, seed).unwrap_or_else(|error| {
            line.reply(&match error {
                Error::Unavailable(cause) => Reply::Unavailable(cause),
                other => Reply::Refused(other.to_string()),
            });
            line.orders.recv().ok()
        });
    }
    Ok(())
}

/// Returns the order that is not for this shape.
fn serve_shape(line: &Line, subject: &Subject, shape: Shape, dtype: Dtype, seed: u64) -> Result<Option<Order>> {
    let key = Box::new(subject.key(shape, dtype)?);
    let trial = Recipe::new(shape, dtype, Rigour::Timing).trial(seed, Passes::Both)?;
    if subject.device() != Device::Cpu {
        // Loading cuBLAS takes seconds, which must not count against the first candidate.
        trial.run(&Cell::naive(subject.device()))?;
    }
    let (default_cell, default) = (OnceCell::new(), OnceCell::new());
    let bench = Bench { line, subject, trial: &trial, default_cell: &default_cell, default: &default };
    line.reply(&Reply::Opened { key, architecture: subject.architecture()? });
    loop {
        let job = match line.orders.recv().ok() {
            Some(Order::Run(job)) => job,
            other => return Ok(other),
        };
        let measured = bench.run(&job).map_err(gpu::blame_unseen_fault);
        let has_run = line.is_running.swap(false, Ordering::Relaxed);
        line.reply(&match measured {
            Ok(measured) => Reply::Done(measured),
            Err(Error::Unavailable(cause)) => Reply::Unavailable(cause),
            Err(Error::Invalid(cause)) if cause == UNQUEUEABLE => Reply::Refused(cause),
            Err(error) => Reply::Failed(
                if has_run { classify(&error, subject.device()) } else { Fault::Compile },
                error.to_string(),
            ),
        });
    }
}

fn classify(error: &Error, device: Device) -> Fault {
    let (Error::Failed(_), None) = (error, gpu::known_fault(device)) else { return Fault::Crash };
    match gpu::emulator::last_fault().map(|fault| fault.kind) {
        Some(FaultKind::TimeLimit | FaultKind::Deadlock) => Fault::Hang,
        Some(FaultKind::Crash | FaultKind::Assertion) => Fault::Crash,
        _ => Fault::Wrong,
    }
}

struct Bench<'a, 'b> {
    line: &'a Line,
    subject: &'a Subject,
    trial: &'a Trial,
    /// The default runs beside every candidate, but is built and checked once.
    default_cell: &'a OnceCell<Result<Cell>>,
    default: &'b OnceCell<Result<Verified<'a>>>,
}

impl Bench<'_, '_> {
    fn run(&self, job: &Job) -> Result<Measured> {
        let build = |settings: &str| self.subject.cell(&settings.parse()?);
        let others = job.settings.iter().filter(|settings| !settings.is_empty());
        let cells = others.map(|settings| build(settings)).collect::<Result<Vec<_>>>()?;
        let default_cell = (job.settings.first().is_some_and(String::is_empty))
            .then(|| self.default_cell.get_or_init(|| build("")).as_ref().map_err(Clone::clone))
            .transpose()?;
        self.line.is_running.store(true, Ordering::Relaxed);
        self.line.reply(&Reply::Alive);

        let default = default_cell
            .map(|cell| self.default.get_or_init(|| Verified::new(cell, self.trial)).as_ref().map_err(Clone::clone))
            .transpose()?;
        let others = cells.iter().map(|cell| Verified::new(cell, self.trial)).collect::<Result<Vec<_>>>()?;
        let verified: Vec<&Verified> = default.into_iter().chain(&others).collect();
        let clock = || self.subject.clock(job.clock);
        match job.effort {
            Effort::CheckOnly => Ok(Measured::default()),
            Effort::Count => {
                let counters = verified.last().map(|candidate| count(candidate, job.pass)).transpose()?;
                Ok(Measured { counters, ..Measured::default() })
            }
            Effort::Screen { cutoff } => screen(&verified, job.pass, &mut *clock()?, cutoff),
            Effort::Final { seconds } => {
                let measured = final_rounds(&verified, job.pass, &mut *clock()?, seconds)?;
                for finalist in &verified {
                    finalist.check_again().map_err(when(&finalist.cell().identity().settings.to_string()))?;
                }
                Ok(measured)
            }
        }
    }
}

fn count(verified: &Verified, pass: Pass) -> Result<Counters> {
    let counts = Counts::of(verified)?;
    Ok(profile::total(&match pass {
        Pass::Forward => counts.forward,
        Pass::Backward => counts.backward,
        Pass::Both => counts.both(),
    }))
}

fn screen(verified: &[&Verified], pass: Pass, clock: &mut dyn Clock, cutoff: Option<f64>) -> Result<Measured> {
    let mut workloads = workloads(verified)?;
    let samples = sample(&mut workloads, pass, clock, &GLANCE)?;
    if let (Some(cutoff), [default, candidate]) = (cutoff, &samples[..])
        && median(default) / minimum(candidate) < cutoff
    {
        return Ok(Measured { samples, stopped_early: true, counters: None });
    }
    Ok(Measured { samples: sample(&mut workloads, pass, clock, &SCREEN)?, stopped_early: false, counters: None })
}

/// Where tensors lie in memory changes a time by a few percent, so each round places them afresh in another order.
fn final_rounds(verified: &[&Verified], pass: Pass, clock: &mut dyn Clock, seconds: f64) -> Result<Measured> {
    // A GPU's events leave out most of the time that a run takes, so the first round goes by a budget of real time.
    let budget = Runs::Budget { seconds: seconds / FINAL_ROUNDS as f64, least: 2, most: MOST_RUNS_IN_A_ROUND };
    let mut sampling = Sampling { warm_up_seconds: 0.01, runs: budget };
    let (mut order, mut samples) = (verified.to_vec(), vec![Vec::new(); verified.len()]);
    for round in 0..FINAL_ROUNDS {
        for (place, found) in sample(&mut workloads(&order)?, pass, clock, &sampling)?.into_iter().enumerate() {
            sampling = Sampling { warm_up_seconds: 0.0, runs: Runs::Exactly(found.len()) };
            samples[(place + round) % verified.len()].extend(found);
        }
        order.rotate_left(1);
    }
    Ok(Measured { samples, stopped_early: false, counters: None })
}

fn workloads<'a>(verified: &[&Verified<'a>]) -> Result<Vec<CellWorkload<'a>>> {
    verified.iter().map(|verified| CellWorkload::new(verified, Mode::Direct)).collect()
}

fn sample(cells: &mut [CellWorkload], pass: Pass, clock: &mut dyn Clock, sampling: &Sampling) -> Result<Vec<Vec<f64>>> {
    let mut workloads: Vec<&mut dyn Workload> = cells.iter_mut().map(|cell| cell as _).collect();
    let total = |phases: Vec<Phase>| {
        let counted = phases.into_iter().filter(|phase| pass == Pass::Both || phase.name == pass.name());
        let add = |one: Vec<f64>, other: Vec<f64>| one.iter().zip(other).map(|(one, other)| one + other).collect();
        counted.map(|phase| phase.samples).reduce(add).unwrap_or_default()
    };
    Ok(measure(&mut workloads, clock, sampling, &mut |_| {})?.into_iter().map(total).collect())
}

/// The connection to the search.
struct Line {
    orders: Receiver<Order>,
    socket: Arc<Mutex<UnixStream>>,
    /// Candidates are built, and now under the time limit.
    is_running: Arc<AtomicBool>,
}

impl Line {
    fn connect() -> io::Result<Self> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket.local_addr()?;
        let (sender, orders) = mpsc::channel();
        thread::spawn(move || {
            let received = io::stdin().lock().lines().map_while(|line| serde_json::from_str(&line.ok()?).ok());
            received.for_each(|order| drop(sender.send(order)));
            // However the search ends, its socket closes. The usual exit would wait for a hung kernel.
            low_level::exit(0);
        });
        let line = Self { orders, socket: Arc::new(Mutex::new(socket)), is_running: Arc::default() };
        let (socket, is_running) = (line.socket.clone(), line.is_running.clone());
        thread::spawn(move || {
            loop {
                let before = interrupt::checks();
                thread::sleep(HEARTBEAT);
                let Ok(socket) = socket.lock() else { return };
                if is_running.load(Ordering::Relaxed) && interrupt::checks() != before {
                    let _ = send(&socket, &Reply::Alive);
                }
            }
        });
        Ok(line)
    }

    fn reply(&self, reply: &Reply) {
        // If the search is gone, the reading thread ends this process.
        let _ = self.socket.lock().map(|socket| send(&socket, reply));
    }
}
