//! The evidence that two phases give, whether they come from two files or were timed in turns.

use super::verdict::{Doubt, Drift, Evidence};
use crate::{
    Phase, Record,
    statistics::{Design, Estimate, calmest_stretch, median},
};

/// How much two processes may differ, unseen by either.
const ONE_PROCESS: f64 = 0.20;
/// Processes that run one after another share the machine's state.
const SEVERAL_PROCESSES: f64 = 0.05;
/// Two modules have a process each, with its own layout of memory.
const TWO_MODULES: f64 = 0.02;

/// Everything comes as `[old, new]`. `noise` replaces the allowance.
pub fn apart<'a>(
    records: [&'a Record; 2],
    phases: [&Phase; 2],
    drift: Option<Drift>,
    noise: Option<f64>,
) -> Evidence<'a> {
    let levels = phases.map(calm_levels);
    let (allowance, unseen) =
        if have_processes(phases) { (SEVERAL_PROCESSES, Doubt::Noise) } else { (ONE_PROCESS, Doubt::OneProcess) };
    let times = levels.each_ref().map(|levels| Estimate::of_ratio(levels, &[1.0], Design::Apart).value);
    let evidence =
        Evidence { records, times, ratio: new_over_old(&levels), allowance: noise.unwrap_or(allowance), unseen, drift };
    if phases[0].samples == phases[1].samples && drift.is_none_or(|drift| drift.ratio == 1.0) {
        // One measurement, read twice.
        return Evidence { ratio: Estimate { value: 1.0, log_margin: 0.0 }, allowance: 0.0, ..evidence };
    }
    evidence
}

/// Everything comes as `[first, second]`.
pub fn in_turns<'a>(records: [&'a Record; 2], phases @ [first, second]: [&Phase; 2]) -> Evidence<'a> {
    let shares_a_process = records.iter().all(|record| record.kernel_hash.is_some());
    Evidence {
        records,
        times: phases.map(|phase| median(&phase.samples)),
        ratio: second.over(first, Design::InTurns),
        allowance: if shares_a_process || have_processes(phases) { 0.0 } else { TWO_MODULES },
        unseen: Doubt::OneProcess,
        drift: None,
    }
}

/// Nothing, unless both records have a control that did the same work in the same way.
pub fn drift([old, new]: [&Record; 2]) -> Option<Drift> {
    let change = |before: &Option<Phase>, after: &Option<Phase>| {
        let phases @ [before, after] = [before.as_ref()?, after.as_ref()?];
        let is_alike = before.name == after.name && old.device == new.device && old.threads == new.threads;
        let has_samples = phases.iter().all(|phase| !phase.samples.is_empty());
        (is_alike && has_samples).then(|| new_over_old(&phases.map(calm_levels)).value)
    };
    let layer = change(&old.control, &new.control)?;
    Some(match change(&old.product_control, &new.product_control) {
        Some(product) => Drift { ratio: (layer * product).sqrt(), sensitivity: 1 },
        // The layer mostly feels one core, while work on several threads waits for the slowest.
        None => Drift { ratio: layer, sensitivity: 2 },
    })
}

fn new_over_old([old, new]: &[Vec<f64>; 2]) -> Estimate {
    Estimate::of_ratio(new, old, Design::Apart)
}

fn have_processes(phases: [&Phase; 2]) -> bool {
    phases.iter().all(|phase| phase.processes.len() > 1)
}

/// One for each process; or the calmest samples themselves, if there is only one process.
fn calm_levels(phase: &Phase) -> Vec<f64> {
    match &phase.by_process()[..] {
        [only] => calmest_stretch(only).to_vec(),
        several => several.iter().map(|samples| median(calmest_stretch(samples))).collect(),
    }
}
