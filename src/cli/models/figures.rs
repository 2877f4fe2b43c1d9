//! The printed block and the CSV layout.

use std::{io, path::Path};

use super::job::Job;
use crate::{
    Result, files,
    models::{BACKWARD, FORWARD, INFERENCE, TRAIN},
    report::{Record, csv::inert, statistics::mean},
};

pub fn block(job: &Job, record: &Record) -> String {
    let seconds = |phase| mean(record.samples(phase));
    let figures = [
        ("Forward Pass", seconds(FORWARD)),
        ("Backward Pass", seconds(BACKWARD)),
        ("Total", seconds(FORWARD) + seconds(BACKWARD)),
        ("Inference", seconds(INFERENCE)),
    ];
    let lines = figures.map(|(name, seconds)| format!("{name} Time : {}ms{}", milliseconds(seconds), record.caveat()));
    format!("********** Model {} **********\n{}", job.title(), lines.join("\n"))
}

/// As Python prints `round(value, 4)`.
fn milliseconds(seconds: f64) -> String {
    let text = format!("{:.4}", 1e3 * seconds);
    let text = text.trim_end_matches('0');
    if text.ends_with('.') { format!("{text}0") } else { text.to_owned() }
}

/// `records` has a place for each job. What failed or has not run yet is an empty cell.
pub fn write_csv(path: &Path, jobs: &[Job], records: &[Option<Record>]) -> Result<()> {
    files::write_atomically(path, |file| csv(file, jobs, records))
}

fn csv(file: impl io::Write, jobs: &[Job], records: &[Option<Record>]) -> io::Result<()> {
    const PHASES: [&str; 2] = [INFERENCE, TRAIN];
    let batches = jobs.iter().take_while(|job| job.subject.name() == jobs[0].subject.name()).count();
    let mut writer = csv::Writer::from_writer(file);
    let columns = jobs[..batches].iter().flat_map(|job| PHASES.map(|it| format!("{it}, batch_size: {}", job.batch())));
    writer.write_record([String::new(), "model_names".into()].into_iter().chain(columns))?;
    for (row, (jobs, records)) in jobs.chunks(batches).zip(records.chunks(batches)).enumerate() {
        let cells = records.iter().flat_map(|record| PHASES.map(|phase| cell(record.as_ref(), phase)));
        let caveat = records.iter().flatten().next().map(Record::caveat).unwrap_or_default();
        writer.write_record([row.to_string(), inert(jobs[0].subject.label()) + &caveat].into_iter().chain(cells))?;
    }
    writer.flush()
}

fn cell(record: Option<&Record>, phase: &str) -> String {
    let samples = record.map(|record| record.samples(phase)).filter(|samples| !samples.is_empty());
    samples.map(|samples| mean(samples).to_string()).unwrap_or_default()
}

#[cfg(test)]
mod tests;
