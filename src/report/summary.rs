//! What a reader wants from records: medians, speed-ups, rates and warnings.

use super::{
    Phase, Record, Results,
    statistics::{Estimate, is_too_noisy, spread},
    table::Table,
    text::{duration, percent, printable, significant},
};

/// Speed-ups are against the implementation of this name.
pub const BASELINE: &str = "py";

/// Whether `baseline` is the baseline's time for the same work as `record`, under the same conditions.
pub fn is_baseline_of(baseline: &Record, record: &Record) -> bool {
    baseline.name == BASELINE
        && baseline.is_timed()
        && !record.emulated
        && (&baseline.workload, &baseline.shape, baseline.steps) == (&record.workload, &record.shape, record.steps)
        && baseline.conditions() == record.conditions()
}

pub fn speed_up(baseline: &Record, phase: &Phase) -> Option<Estimate> {
    let samples = Some(baseline.samples(&phase.name)).filter(|samples| !samples.is_empty())?;
    Some(Estimate::of_median(samples).over(Estimate::of_median(&phase.samples)))
}

/// Reasons not to trust a record's times.
pub fn warnings(record: &Record) -> Vec<String> {
    let subject = printable(&format!("{} {}", record.variant(), record.size()));
    let noisy: Vec<String> = (record.timed_phases().filter(|phase| !record.emulated && is_too_noisy(&phase.samples)))
        .map(|phase| format!("{} {}", phase.name, percent(Estimate::of_median(&phase.samples).relative_margin())))
        .collect();
    let mut warnings = Vec::new();
    if !noisy.is_empty() {
        warnings.push(format!(
            "{subject} is too noisy to trust (uncertainty of the median: {}); take more runs, or stop other programs",
            noisy.join(", ")
        ));
    }
    if record.throttled {
        warnings.push(format!("the GPU was throttled while {subject} was timed"));
    }
    warnings
}

/// One row for each record and phase. The conditions get a column only if they differ between records.
pub fn table(results: &Results) -> Table {
    let records = &results.records;
    let mixed = records.windows(2).any(|pair| pair[0].conditions() != pair[1].conditions());
    let mut table = Table::new([
        "name",
        "shape",
        "conditions",
        "phase",
        "median",
        "+/-",
        "spread",
        "speed-up",
        "GFLOP/s",
        "GB/s",
        "error",
        "note",
    ]);
    for record in records {
        let subject = [record.variant(), record.size(), if mixed { record.conditions() } else { String::new() }];
        let error = record.numerical_error.map(|error| format!("{error:.1e}")).unwrap_or_default();
        let baseline = records.iter().find(|other| is_baseline_of(other, record));
        let ceiling = results.ceiling(record);
        if !record.is_timed() {
            table.row(subject.iter().cloned().chain(vec![String::new(); 7]).chain([error.clone(), note(record, &[])]));
        }
        for phase in record.timed_phases() {
            let median = Estimate::of_median(&phase.samples);
            let ratio = baseline.and_then(|baseline| speed_up(baseline, phase));
            table.row(subject.iter().cloned().chain([
                phase.name.clone(),
                duration(median.value),
                percent(median.relative_margin()),
                percent(spread(&phase.samples)),
                ratio.map(|ratio| format!("{}x", significant(ratio.value))).unwrap_or_default(),
                rate(phase.flops_per_second(), ceiling.and_then(|ceiling| ceiling.flops_per_second)),
                rate(phase.bytes_per_second(), ceiling.and_then(|ceiling| ceiling.bytes_per_second)),
                error.clone(),
                note(record, &phase.samples),
            ]));
        }
    }
    table.without_empty_columns()
}

/// In thousands of millions, with its share of the ceiling.
fn rate(reached: Option<f64>, ceiling: Option<f64>) -> String {
    let Some(reached) = reached else { return String::new() };
    let share = ceiling.map(|ceiling| format!(" ({:.0}%)", 100.0 * reached / ceiling)).unwrap_or_default();
    significant(reached / 1e9) + &share
}

fn note(record: &Record, samples: &[f64]) -> String {
    let notes = [
        record.failed.as_ref().map(|cause| format!("failed: {cause}")),
        record.skipped.as_ref().map(|reason| format!("skipped: {reason}")),
        (record.emulated && !samples.is_empty()).then(|| "emulated on CPU, not GPU time".into()),
        record.throttled.then(|| "throttled".into()),
        is_too_noisy(samples).then(|| "noisy".into()),
    ];
    notes.into_iter().flatten().collect::<Vec<_>>().join("; ")
}
