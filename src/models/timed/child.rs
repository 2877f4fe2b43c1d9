//! Runs each job in a worker of its own, so that a crash or the out-of-memory killer takes only
//! that job, and so that its peak memory is its own. The worker gets the parent's arguments and `--job INDEX`.

use std::{os::unix::process::ExitStatusExt, process::ExitStatus};

use serde::{Deserialize, Serialize};
use signal_hook::consts::SIGKILL;
use tch::Device;

use super::{Plan, job::Job};
use crate::{
    Error, Result, gpu, models,
    op::{Defect, Fault, Stop},
    report::{Phase, Record},
    timing::Progress,
    worker::{Line, Prints, Timeouts, Worker, this_command},
};

/// For loading a model, or for one run of it.
pub const TIME_LIMIT: f64 = 3600.0;

#[derive(Serialize, Deserialize)]
pub struct Measured {
    pub phases: Vec<Phase>,
    pub core_wait: Option<f64>,
    pub peak_memory_bytes: Option<f64>,
}

/// Starts the job. With `--paced`, it also lets each later run begin.
#[derive(Serialize, Deserialize)]
enum Order {
    Go,
}

/// The worker's side.
pub fn serve(job: &Job, plan: &Plan, device: Device, is_paced: bool) -> Result<()> {
    models::keep_freed_memory();
    let line = Line::<Order>::connect()?;
    line.next_order();
    line.start_running();
    let mut percent_sent = None;
    let outcome = job.measure(plan, device, &mut |progress| {
        // Each message wakes the parent, which would disturb very short runs.
        let percent = Some(100 * progress.runs_done / progress.runs_planned);
        if std::mem::replace(&mut percent_sent, percent) != percent {
            line.report(progress);
            if is_paced {
                line.next_order();
            }
        }
    });
    line.answer(outcome.map_err(|error| gpu::blame_fault(device, error).into()));
    Ok(())
}

/// The parent's side: the samples of so many processes, in `untimed`.
pub fn measure(
    index: usize,
    untimed: &Record,
    processes: usize,
    tick: &mut dyn FnMut(Option<(usize, usize)>),
) -> Result<Record> {
    let mut next = || {
        let Measured { phases, core_wait, peak_memory_bytes } = run(index, tick)?;
        Ok(Record { phases, core_wait, peak_memory_bytes, ..untimed.clone() })
    };
    let mut record = next()?;
    (1..processes).try_for_each(|_| next().map(|other| record.absorb(other))).map(|()| record)
}

/// `tick` is called now and then with the runs done and planned, once those are known.
fn run(index: usize, tick: &mut dyn FnMut(Option<(usize, usize)>)) -> Result<Measured> {
    let mut worker = Worker::start(this_command(&format!("--job={index}")), Prints::Shown)?;
    let mut show =
        |progress: Option<Progress>| tick(progress.map(|progress| (progress.runs_done, progress.runs_planned)));
    worker.ask_with_progress(&Order::Go, Timeouts::of(TIME_LIMIT), &mut show).map_err(|stop| match stop {
        Stop::Fault(Fault { defect: Defect::Death { status }, .. }) => cause_of_death(ExitStatus::from_raw(status)),
        Stop::Fault(Fault { defect: Defect::Hang, .. }) => Error::Failed("it made no progress for an hour".into()),
        other => other.into(),
    })
}

fn cause_of_death(status: ExitStatus) -> Error {
    Error::Failed(match status.signal() {
        Some(SIGKILL) => "killed by SIGKILL, most likely for lack of memory; try a smaller batch or image".into(),
        _ => format!("its process ended without a result ({status})"),
    })
}
