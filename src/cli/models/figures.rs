//! The printed block and the CSV layout.

use std::{io, path::Path};

use super::args::without_repeats;
use crate::{
    Result, files,
    models::{BACKWARD, FORWARD, INFERENCE, TRAIN, timed::Job},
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
    Ok(files::write_atomically(path, |file| csv(file, jobs, records))?)
}

fn csv(file: impl io::Write, jobs: &[Job], records: &[Option<Record>]) -> io::Result<()> {
    const PHASES: [&str; 2] = [INFERENCE, TRAIN];
    let batches = without_repeats(jobs.iter().map(Job::batch));
    let mut writer = csv::Writer::from_writer(file);
    let columns = batches.iter().flat_map(|batch| PHASES.map(|phase| format!("{phase}, batch_size: {batch}")));
    writer.write_record([String::new(), "model_names".into()].into_iter().chain(columns))?;
    let outcomes: Vec<(&Job, Option<&Record>)> = jobs.iter().zip(records.iter().map(Option::as_ref)).collect();
    for (row, own) in outcomes.chunk_by(|one, other| one.0.subject.name() == other.0.subject.name()).enumerate() {
        let at = |batch: &i64| own.iter().find(|(job, _)| job.batch() == *batch).and_then(|(_, record)| *record);
        let cells = batches.iter().flat_map(|batch| PHASES.map(|phase| cell(at(batch), phase)));
        let caveat = own.iter().find_map(|(_, record)| *record).map(Record::caveat).unwrap_or_default();
        writer.write_record([row.to_string(), inert(own[0].0.subject.label()) + &caveat].into_iter().chain(cells))?;
    }
    writer.flush()
}

fn cell(record: Option<&Record>, phase: &str) -> String {
    let samples = record.map(|record| record.samples(phase)).filter(|samples| !samples.is_empty());
    samples.map(|samples| mean(samples).to_string()).unwrap_or_default()
}

#[cfg(test)]
mod tests;
