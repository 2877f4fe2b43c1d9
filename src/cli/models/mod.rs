//! `lltm-bench models`.

mod args;
mod figures;
mod progress;

use std::fs;

pub use args::{Args, ModelList};
use progress::{Forecast, Status};
use tch::Device;

use super::output::{self, Terminal};
use crate::{
    Error, Result, interrupt, memory,
    models::timed::{Job, Subject, child},
    report::{Record, statistics::mean},
    run::Machine,
    runner::{ResultFiles, Saver},
};

/// Four samples, in memory and as JSON, in both processes.
const BYTES_PER_RUN: f64 = 256.0;

pub fn run(args: Args) -> Result<()> {
    let mut jobs = args.jobs()?;
    let plan = args.plan();
    let device = Machine::from(&args.machine).apply()?;
    if let Some(index) = args.job {
        let job = jobs.get(index).ok_or_else(|| Error::Invalid(format!("there is no job {index}")))?;
        return child::serve(job, &plan, device, args.paced);
    }
    let runs = args.runs.unwrap_or(args::MOST_RUNS);
    let all_runs = runs as f64 * jobs.len() as f64 * args.processes as f64;
    memory::require(&format!("--runs {runs}"), all_runs * BYTES_PER_RUN, memory::available())?;
    // The CSV has a layout of its own.
    let saver = Saver::new(ResultFiles { json: args.json.as_deref().map(Into::into), csv: None }, plan.seed, &Terminal);
    saver.require_room(jobs.len(), 4.0 * all_runs)?;
    check_files(&args)?;
    for own in jobs.chunk_by_mut(|one, other| one.subject.name() == other.subject.name()) {
        if plan.has_examples(&own[0].subject) {
            let shape = own[0].subject.example_shape(&plan, device)?;
            own.iter_mut().for_each(|job| job.shape.extend_from_slice(&shape[job.shape.len()..]));
        }
    }
    let records = vec![None; jobs.len()];
    let mut results = Results { args: &args, jobs: &jobs, device, saver, records, failures: Vec::new() };

    // Refusals come first, so that nobody waits minutes to learn of one.
    let mut indices = Vec::new();
    for (index, job) in jobs.iter().enumerate() {
        match job.check(device) {
            Ok(()) => indices.push(index),
            Err(cause) => results.fail(index, cause)?,
        }
    }
    let queue: Vec<&Job> = indices.iter().map(|&index| &jobs[index]).collect();
    let mut forecast = Forecast::new(plan.runs);
    for (position, &index) in indices.iter().enumerate() {
        interrupt::check()?;
        let mut status = Status::start(&queue, position, &forecast);
        let untimed = jobs[index].record(&plan, device);
        let outcome = child::measure(index, &untimed, args.processes, &mut |runs| status.update(runs));
        drop(status);
        match outcome {
            Ok(record) => {
                forecast.learn(&jobs[index], record.phases.iter().map(|phase| mean(&phase.samples)).sum());
                results.succeed(index, record)?;
            }
            Err(Error::Interrupted) => return Err(Error::Interrupted),
            Err(cause) => results.fail(index, cause)?,
        }
    }
    results.verdict()
}

/// A mistyped path or the wrong weights stop the command before anything is timed.
fn check_files(args: &Args) -> Result<()> {
    let subjects = args.subjects()?;
    for path in subjects.iter().filter_map(Subject::file) {
        if !fs::metadata(path).map_err(|cause| Error::file(path, cause))?.is_file() {
            return Err(Error::file(path, "not a regular file"));
        }
    }
    match (args.weights.as_deref(), &subjects[..]) {
        (None, _) => Ok(()),
        (_, [only @ Subject::BuiltIn(_)]) => only.load(&args.plan(), Device::Cpu).map(drop),
        _ => Err(Error::Invalid("--weights needs --model to name exactly one built-in model".into())),
    }
}

/// Prints and saves each job's outcome as it arrives.
struct Results<'a> {
    args: &'a Args,
    jobs: &'a [Job],
    device: Device,
    saver: Saver<'a>,
    /// A place for each job.
    records: Vec<Option<Record>>,
    failures: Vec<(usize, Error)>,
}

impl Results<'_> {
    fn succeed(&mut self, index: usize, record: Record) -> Result<()> {
        let block = figures::block(&self.jobs[index], &record);
        // Whoever sees the figures can count on the files, and a full disk does not hide the figures.
        let saved = self.save(index, record);
        output::line(block).and(saved)
    }

    fn fail(&mut self, index: usize, cause: Error) -> Result<()> {
        output::note(format!("{} failed: {cause}", self.jobs[index].title()));
        let record =
            Record { failed: Some(cause.to_string()), ..self.jobs[index].record(&self.args.plan(), self.device) };
        self.failures.push((index, cause));
        self.save(index, record)
    }

    fn save(&mut self, index: usize, record: Record) -> Result<()> {
        self.records[index] = Some(record.clone());
        self.saver.add([record])?;
        self.args.csv.iter().try_for_each(|path| figures::write_csv(path, self.jobs, &self.records))
    }

    /// Exit code 1 if a process died, and 2 if the failures were all refusals.
    fn verdict(&self) -> Result<()> {
        if self.failures.is_empty() {
            return Ok(());
        }
        let titles: Vec<String> = self.failures.iter().map(|(index, _)| self.jobs[*index].title()).collect();
        let summary = format!("{} of {} failed: {}", titles.len(), self.jobs.len(), titles.join(", "));
        let died = self.failures.iter().any(|(_, cause)| matches!(cause, Error::Failed(_)));
        Err(if died { Error::Failed(summary) } else { Error::Invalid(summary) })
    }
}
