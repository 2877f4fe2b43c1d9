//! `--processes`: the same command in more processes, whose samples join this one's.

use super::{
    options::whole,
    output,
    save::{SaveArgs, Saver},
};
use crate::{
    Error, Result,
    report::Record,
    worker::{Line, Patience, Prints, Worker, this_command},
};

const MOST_PROCESSES: usize = 1000;

#[derive(clap::Args, Debug, Clone, Copy)]
pub struct ProcessArgs {
    /// Take the samples in this many fresh processes, one after another, so that a verdict knows how much they differ
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = process_count, allow_negative_numbers = true)]
    pub processes: usize,
    /// Be one of those, and report to the first.
    #[arg(long, hide = true)]
    pub worker: bool,
}

pub fn process_count(text: &str) -> Result<usize, String> {
    let count = whole::<1>(text).ok().filter(|count| *count <= MOST_PROCESSES);
    count.ok_or_else(|| format!("expected a whole number from 1 to {MOST_PROCESSES}"))
}

impl ProcessArgs {
    /// Measures here, and then in each other process. What is finished is saved, and warned of, in any case.
    pub fn gather(self, saver: &mut Saver, measure: impl FnOnce(&mut Saver) -> Result<()>) -> Result<()> {
        if self.processes == 1 {
            return measure(saver);
        }
        saver.with_warnings_last(|saver| {
            measure(saver)?;
            let bar = output::progress_bar(self.processes, "processes");
            for _ in 1..self.processes {
                if has_failure(saver.records()) {
                    break;
                }
                bar.inc(1);
                let mut worker = Worker::start(&mut this_command("--worker"), Prints::Hidden)?;
                // It has the time limits of this process for all that can hang.
                saver.absorb(worker.ask(&(), Patience::of(f64::INFINITY)).map_err(Error::from)?)?;
            }
            Ok(())
        })
    }
}

/// The side of a later process.
pub fn serve(measure: impl FnOnce(&mut Saver) -> Result<()>) -> Result<()> {
    let (line, mut saver) = (Line::<()>::connect()?, Saver::new(SaveArgs::default(), 0)?);
    line.next_order();
    let outcome = measure(&mut saver).or_else(|error| if has_failure(saver.records()) { Ok(()) } else { Err(error) });
    line.answer(outcome.map(|()| saver.records()).map_err(Into::into));
    Ok(())
}

fn has_failure(records: &[Record]) -> bool {
    records.iter().any(|record| record.failed.is_some())
}
