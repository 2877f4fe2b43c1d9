//! The result file. docs/reference/results.md describes the format.

use std::{
    io::{self, Write},
    path::Path,
};

use serde::{Deserialize, Serialize};
use serde_json::error::Category;

use super::{Phase, Record, Results};
use crate::{Error, Result, files};

pub const FORMAT_VERSION: u64 = 1;
pub const MOST_BYTES: u64 = 512 << 20;
pub const MOST_RECORDS: usize = 50_000;
const MOST_PHASES: usize = 16;
const LONGEST_SECONDS: f64 = 1e9;
/// Upper bounds, but for a long message.
const BYTES_PER_SAMPLE: f64 = 24.0;
const BYTES_PER_RECORD: f64 = 2000.0;

/// Fails if a file of so many might be too large to read.
pub fn require_room(records: usize, samples: f64) -> Result<(), String> {
    require_readable(records, records as f64 * BYTES_PER_RECORD + samples * BYTES_PER_SAMPLE)
}

fn require_readable(records: usize, bytes: f64) -> Result<(), String> {
    if records > MOST_RECORDS || bytes > MOST_BYTES as f64 {
        let size = bytes / f64::from(1 << 20);
        let limit = MOST_BYTES >> 20;
        return Err(format!(
            "{records} records in {size:.0} MiB are too many for a result file, whose limits are {MOST_RECORDS} and \
             {limit} MiB; take fewer runs, shapes or processes"
        ));
    }
    Ok(())
}

/// It writes nothing that [`read`] would find too large.
pub fn write(results: &Results, mut out: impl Write) -> io::Result<()> {
    #[derive(Serialize)]
    struct Versioned<'a> {
        format_version: u64,
        #[serde(flatten)]
        results: &'a Results,
    }
    let text = serde_json::to_string(&Versioned { format_version: FORMAT_VERSION, results })? + "\n";
    require_readable(results.records.len(), text.len() as f64).map_err(io::Error::other)?;
    out.write_all(text.as_bytes())
}

pub fn read(path: &Path) -> Result<Results> {
    parse(&files::read_text(path, MOST_BYTES)?).map_err(|cause| Error::file(path, super::text::printable(&cause)))
}

pub fn parse(text: &str) -> Result<Results, String> {
    #[derive(Deserialize)]
    struct Header {
        format_version: Option<u64>,
    }
    match text.trim_start().chars().next() {
        None => return Err("the file is empty".into()),
        Some('{') => {}
        Some(_) => return Err("not a result file: expected the JSON object that --json writes".into()),
    }
    // The version comes first, since a newer file need not have today's layout.
    match serde_json::from_str::<Header>(text).map_err(|error| explain(error, text))?.format_version {
        Some(FORMAT_VERSION) => {}
        Some(newer) if newer > FORMAT_VERSION => {
            return Err(format!(
                "format version {newer} is newer than version {FORMAT_VERSION}, which this lltm-bench reads; upgrade it"
            ));
        }
        _ => return Err("not a result file: it has no `format_version` of 1 or more".into()),
    }
    let results: Results = serde_json::from_str(text).map_err(|error| explain(error, text))?;
    if results.records.len() > MOST_RECORDS {
        return Err(format!("{} records, and the limit is {MOST_RECORDS}", results.records.len()));
    }
    for (index, record) in results.records.iter().enumerate() {
        validate(record).map_err(|cause| format!("record {} ({}): {cause}", index + 1, record.name))?;
    }
    let mut rates =
        results.ceilings.iter().flat_map(|found| [found.flops_per_second, found.bytes_per_second]).flatten();
    match rates.find(|rate| *rate <= 0.0) {
        Some(rate) => Err(format!("a ceiling is {rate}, and must be above 0")),
        None => Ok(results),
    }
}

fn explain(error: serde_json::Error, text: &str) -> String {
    // A number that the cut splits after its `.` or `e` is reported as bad syntax.
    let end = (text.lines().count(), text.lines().last().map_or(0, str::len));
    let stops_in_a_number = text.ends_with(['.', 'e', 'E', '+', '-']) && (error.line(), error.column()) >= end;
    match error.classify() {
        category if category == Category::Eof || stops_in_a_number => format!("the file is cut off: {error}"),
        Category::Data => format!("not a result file: {error}"),
        _ => format!("not valid JSON: {error}"),
    }
}

fn validate(record: &Record) -> Result<(), String> {
    if record.phases.len() > MOST_PHASES {
        return Err(format!("{} phases, and the limit is {MOST_PHASES}", record.phases.len()));
    }
    let mut names = std::collections::HashSet::new();
    if let Some(repeat) = record.phases.iter().find(|phase| !names.insert(&phase.name)) {
        return Err(format!("two phases are named `{}`", repeat.name));
    }
    not_negative("numerical_error", record.numerical_error)?;
    if let Some(share) = record.core_wait.filter(|share| !(0.0..=1.0).contains(share)) {
        return Err(format!("`core_wait` is {share}; 0 to 1 are allowed"));
    }
    record.all_phases().try_for_each(validate_phase)
}

fn validate_phase(phase: &Phase) -> Result<(), String> {
    if let Some(sample) = phase.samples.iter().find(|sample| !(0.0..=LONGEST_SECONDS).contains(*sample)) {
        return Err(format!("`{}` has a sample of {sample:e} s; 0 to {LONGEST_SECONDS:e} are allowed", phase.name));
    }
    let counted = phase.processes.iter().try_fold(0usize, |sum, &count| sum.checked_add(count).filter(|_| count > 0));
    if !phase.processes.is_empty() && counted != Some(phase.samples.len()) {
        return Err(format!("the `processes` of `{}` do not add up to its samples", phase.name));
    }
    not_negative("flops", phase.flops).and(not_negative("bytes", phase.bytes))
}

fn not_negative(key: &str, value: Option<f64>) -> Result<(), String> {
    value.filter(|value| *value < 0.0).map_or(Ok(()), |value| Err(format!("`{key}` is {value}, below 0")))
}
