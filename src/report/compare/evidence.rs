//! The evidence that two phases give, whether they come from two files or were timed in turns.

use super::verdict::{Doubt, Evidence};
use crate::report::{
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
    controls: Option<[&Phase; 2]>,
    noise: Option<f64>,
) -> Evidence<'a> {
    let ratio = |[old, new]: &[Vec<f64>; 2]| Estimate::of_ratio(new, old, Design::Apart);
    let levels = phases.map(calm_levels);
    let drift = controls.map(|controls| ratio(&controls.map(calm_levels)).value);
    let (allowance, unseen) =
        if have_processes(phases) { (SEVERAL_PROCESSES, Doubt::Noise) } else { (ONE_PROCESS, Doubt::OneProcess) };
    let times = levels.each_ref().map(|levels| Estimate::of_ratio(levels, &[1.0], Design::Apart).value);
    let evidence =
        Evidence { records, times, ratio: ratio(&levels), allowance: noise.unwrap_or(allowance), unseen, drift };
    if phases[0].samples == phases[1].samples && drift.is_none_or(|drift| drift == 1.0) {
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
