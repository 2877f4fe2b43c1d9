//! One row for each record and phase. Columns may be added at the end, and never move.

use std::io::{self, Write};

use super::{
    Phase, Record,
    statistics::{Estimate, mean, minimum, spread},
};

/// The header and the content of each column.
fn columns(record: &Record, phase: &Phase) -> impl Iterator<Item = (&'static str, String)> {
    let optional = |text: &Option<String>| inert(text.as_deref().unwrap_or_default());
    let median = Estimate::of_median(&phase.samples);
    [
        ("workload", inert(&record.workload)),
        ("name", inert(&record.name)),
        ("shape", inert(&record.shape)),
        ("steps", record.steps.map(|steps| steps.to_string()).unwrap_or_default()),
        ("dtype", inert(&record.dtype)),
        ("device", inert(&record.device)),
        ("threads", record.threads.to_string()),
        ("mode", inert(&record.mode)),
        ("clock", record.clock.name().into()),
        ("emulated", record.emulated.to_string()),
        ("throttled", record.throttled.to_string()),
        ("phase", inert(&phase.name)),
        ("runs", phase.samples.len().to_string()),
        ("min_s", number(minimum(&phase.samples))),
        ("mean_s", number(mean(&phase.samples))),
        ("median_s", number(median.value)),
        ("median_low_s", number(median.is_bounded().then(|| median.low()))),
        ("median_high_s", number(median.is_bounded().then(|| median.high()))),
        ("spread", number(spread(&phase.samples))),
        ("flops_per_second", number(phase.flops_per_second())),
        ("bytes_per_second", number(phase.bytes_per_second())),
        ("numerical_error", number(record.numerical_error)),
        ("peak_memory_bytes", number(record.peak_memory_bytes)),
        ("instruction_set", optional(&record.instruction_set)),
        ("kernel_hash", optional(&record.kernel_hash)),
        ("configuration", optional(&record.configuration)),
        ("skipped", optional(&record.skipped)),
        ("failed", optional(&record.failed)),
        ("tf32", record.tf32.map(|allowed| allowed.to_string()).unwrap_or_default()),
        ("core_wait", number(record.core_wait)),
        ("processes", phase.by_process().len().to_string()),
    ]
    .into_iter()
}

pub fn write(records: &[Record], out: impl Write) -> io::Result<()> {
    let untimed = [Phase::default()];
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record(columns(&Record::default(), &untimed[0]).map(|(header, _)| header))?;
    for record in records {
        for phase in if record.phases.is_empty() { &untimed[..] } else { &record.phases } {
            writer.write_record(columns(record, phase).map(|(_, content)| content))?;
        }
    }
    writer.flush()
}

/// Text that a spreadsheet will not run as a formula.
pub fn inert(text: &str) -> String {
    let is_formula = text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula { format!("'{text}") } else { text.into() }
}

fn number(value: impl Into<Option<f64>>) -> String {
    value.into().filter(|value| value.is_finite()).map(|value| format!("{value:?}")).unwrap_or_default()
}
