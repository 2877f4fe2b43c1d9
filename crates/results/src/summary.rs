//! What a reader wants from records: medians, speed-ups, rates and warnings.

use super::{
    Phase, Record, Results,
    statistics::{Design, Estimate, is_too_noisy, spread},
    table::Table,
    text::{duration, percent, printable, significant},
};

/// Speed-ups are against the implementation of this name.
pub const BASELINE: &str = "py";
/// The phase that [`with_both_passes`] adds.
pub const BOTH: &str = "both";

/// Whether `baseline` is the baseline's time for the same work as `record`, under the same conditions.
pub fn is_baseline_of(baseline: &Record, record: &Record) -> bool {
    baseline.name == BASELINE
        && baseline.is_timed()
        && !record.emulated
        && (&baseline.workload, &baseline.shape, baseline.steps) == (&record.workload, &record.shape, record.steps)
        && baseline.conditions() == record.conditions()
}

pub fn speed_up(baseline: &Record, phase: &Phase, design: Design) -> Option<Estimate> {
    Some(baseline.phase(&phase.name)?.over(phase, design))
}

/// Reasons not to trust a record's times.
pub fn warnings(record: &Record) -> Vec<String> {
    let subject = printable(&format!("{} {}", record.variant(), record.size()));
    let noisy: Vec<String> = (record.timed_phases().filter(|phase| !record.emulated && is_too_noisy(&phase.samples)))
        .map(|phase| format!("{} {}", phase.name, percent(Estimate::of_median(&phase.samples).relative_margin())))
        .collect();
    let mut warnings = Vec::new();
    if record.has_shared_cores() && !record.emulated {
        warnings.push(format!(
            "the cores were shared while {} was timed: our threads waited for one {} of the time. Its times, \
             speed-ups and shares of the ceiling mean little; stop other programs, or lower --threads",
            printable(&record.size()),
            percent(record.core_wait.unwrap_or_default())
        ));
    }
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

/// One row for each record and phase, and one for an op's two passes together. [`remarks`] says the rest.
pub fn table(results: &Results) -> Table {
    let records: Vec<Record> = results.records.iter().map(with_both_passes).collect();
    let shared = shared_conditions(&records);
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
    ])
    .keyed_by(4);
    for record in &records {
        let mut conditions = record.condition_list();
        conditions.retain(|condition| record.is_timed() && !shared.contains(condition));
        let subject = [record.variant(), record.size(), conditions.join(", ")];
        let error = record.numerical_error.map(|error| format!("{error:.1e}")).unwrap_or_default();
        let baseline = records.iter().find(|other| is_baseline_of(other, record));
        let ceiling = results.ceiling(record);
        let rate = |reached: Option<f64>, ceiling| rate(reached.filter(|_| !record.emulated), ceiling);
        if !record.is_timed() {
            table.row(subject.iter().cloned().chain(vec![String::new(); 7]).chain([error.clone(), note(record, &[])]));
        }
        for phase in record.timed_phases() {
            let median = Estimate::of_median(&phase.samples);
            let ratio = baseline.and_then(|baseline| speed_up(baseline, phase, Design::InTurns));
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

/// What [`table`] leaves out, each said once: the conditions, the ceilings, and why records have no times.
pub fn remarks(results: &Results) -> Vec<String> {
    let shared = shared_conditions(&results.records);
    let mut remarks = Vec::from_iter((!shared.is_empty()).then(|| format!("conditions: {}", shared.join(", "))));
    for ceiling in &results.ceilings {
        let rates = [(ceiling.flops_per_second, "GFLOP/s"), (ceiling.bytes_per_second, "GB/s from memory")];
        let rates = rates.into_iter().filter_map(|(rate, unit)| Some(format!("{} {unit}", significant(rate? / 1e9))));
        let rates = rates.collect::<Vec<_>>().join(", ");
        remarks.push(format!("ceilings (100%) of {} in {}: {rates}", ceiling.device, ceiling.dtype));
    }
    remarks.extend(results.records.iter().find_map(empty_kernel_remark));
    for record in &results.records {
        let failed =
            record.failed.as_ref().map(|cause| format!("{} {} failed: {cause}", record.variant(), record.size()));
        let skipped = record.skipped.as_ref().map(|reason| format!("{} skipped: {reason}", record.variant()));
        for remark in failed.into_iter().chain(skipped).chain(forward_only_remark(record)) {
            if !remarks.contains(&remark) {
                remarks.push(remark);
            }
        }
    }
    remarks
}

fn forward_only_remark(record: &Record) -> Option<String> {
    let is_forward_only = record.has_passes() && record.is_timed() && record.samples("backward").is_empty();
    match record.mode.as_str() {
        _ if !is_forward_only => None,
        "inference" => None,
        "no-grad" => Some("only forward is timed, with gradients off, since an implementation has no backward".into()),
        _ => Some(format!("{} has no backward; only forward is checked and timed", record.variant())),
    }
}

/// The least that the record's clock can read.
pub fn empty_kernel_remark(record: &Record) -> Option<String> {
    let samples = Some(&record.empty_kernel.as_ref()?.samples).filter(|samples| !samples.is_empty())?;
    let seconds = duration(Estimate::of_median(samples).value);
    let clock = record.clock.name();
    Some(format!("baseline: an empty kernel takes {seconds} by the {clock} clock{}", record.caveat()))
}

/// Those of every record that has times.
fn shared_conditions(records: &[Record]) -> Vec<String> {
    let lists = records.iter().filter(|record| record.is_timed()).map(Record::condition_list);
    lists.reduce(|shared, list| shared.into_iter().filter(|part| list.contains(part)).collect()).unwrap_or_default()
}

/// With a phase `both`: forward plus backward, run by run.
pub fn with_both_passes(record: &Record) -> Record {
    let mut record = record.clone();
    if let [forward, backward] = &record.phases[..]
        && record.has_passes()
        && forward.samples.len() == backward.samples.len()
    {
        let sum = |first: Option<f64>, second: Option<f64>| Some(first? + second?);
        record.phases.push(Phase {
            name: BOTH.into(),
            samples: forward.samples.iter().zip(&backward.samples).map(|(first, second)| first + second).collect(),
            processes: forward.processes.clone(),
            passes: forward.passes,
            flops: sum(forward.flops, backward.flops),
            bytes: sum(forward.bytes, backward.bytes),
        });
    }
    record
}

/// In thousands of millions, with its share of the ceiling.
fn rate(reached: Option<f64>, ceiling: Option<f64>) -> String {
    let Some(reached) = reached else { return String::new() };
    let share = ceiling.map(|ceiling| format!(" ({:.0}%)", 100.0 * reached / ceiling)).unwrap_or_default();
    significant(reached / 1e9) + &share
}

fn note(record: &Record, samples: &[f64]) -> String {
    let notes = [
        record.failed.is_some().then_some("failed"),
        record.skipped.is_some().then_some("skipped"),
        (record.emulated && !samples.is_empty()).then_some("emulated"),
        record.throttled.then_some("throttled"),
        (record.has_shared_cores() && !record.emulated).then_some("shared"),
        is_too_noisy(samples).then_some("noisy"),
    ];
    notes.into_iter().flatten().collect::<Vec<_>>().join("; ")
}
