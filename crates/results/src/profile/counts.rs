//! The emulator's counts as tables, and where they show waste.

use lltm_protocol::{Counters, KernelProfile, LineProfile, Profile};

use super::{label, own_kernels};
use crate::table::Table;

const MOST_FINDINGS: usize = 8;
/// A line within this ratio of its ideal is not worth a remark.
const NOTABLE_RATIO: f64 = 1.25;
/// Nor is one whose waste is less than this share of the whole count.
const NOTABLE_SHARE: f64 = 0.01;

pub fn total(profile: &Profile) -> Counters {
    let mut total = Counters::default();
    profile.kernels.iter().for_each(|kernel| total += kernel.counters);
    total
}

/// `1024 (2.0x)`, against the ideal.
pub fn against_ideal(count: u64, ideal: u64) -> String {
    if ideal == 0 { count.to_string() } else { format!("{count} ({:.1}x)", count as f64 / ideal as f64) }
}

/// The share of a warp's lanes that took part in its instructions.
fn lanes_in_use(counters: &Counters) -> f64 {
    counters.thread_instructions as f64 / (32 * counters.instructions).max(1) as f64
}

pub fn kernels(profile: &Profile) -> Table {
    let mut table = Table::new(["kernel", "instr.", "lanes", "sectors", "wavefronts", "barriers"]);
    let rows = own_kernels(profile).map(|kernel| (label(kernel), kernel.counters));
    for (name, counters) in rows.chain([("total".into(), total(profile))]) {
        table.row([
            name,
            counters.instructions.to_string(),
            format!("{:.0}%", 100.0 * lanes_in_use(&counters)),
            against_ideal(counters.global_sectors, counters.ideal_global_sectors),
            against_ideal(counters.shared_wavefronts, counters.ideal_shared_wavefronts),
            counters.barriers.to_string(),
        ]);
    }
    table
}

/// It has no rows where the machine code was not at hand.
pub fn machine_code(profile: &Profile) -> Table {
    let mut table = Table::new(["kernel", "machine instr.", "registers", "local bytes", "local accesses", "occupancy"]);
    for kernel @ KernelProfile { counters, .. } in &profile.kernels {
        let Some(resources) = kernel.resources else { continue };
        table.row([
            label(kernel),
            counters.machine_instructions.to_string(),
            resources.registers.to_string(),
            resources.local_bytes.to_string(),
            counters.local_accesses.to_string(),
            format!("{:.0}%", 100.0 * resources.occupancy),
        ]);
    }
    table
}

/// The totals of two files, each with its name.
pub fn side_by_side(sides: [(&str, &Profile); 2]) -> Table {
    let mut table = Table::new(["", sides[0].0, sides[1].0, "second / first"]);
    let [first, second] = sides.map(|(_, profile)| {
        let counters = total(profile);
        [
            ("launches", own_kernels(profile).map(|kernel| kernel.launches).sum()),
            ("instructions", counters.instructions),
            ("divergent branches", counters.divergent_branches),
            ("global requests", counters.global_requests),
            ("global sectors", counters.global_sectors),
            ("ideal global sectors", counters.ideal_global_sectors),
            ("shared wavefronts", counters.shared_wavefronts),
            ("ideal shared wavefronts", counters.ideal_shared_wavefronts),
            ("barriers", counters.barriers),
            ("machine instructions", counters.machine_instructions),
        ]
    });
    for ((name, first), (_, second)) in first.into_iter().zip(second) {
        let ratio = (first > 0).then(|| format!("{:.2}", second as f64 / first as f64));
        table.row([name.into(), first.to_string(), second.to_string(), ratio.unwrap_or_default()]);
    }
    table
}

/// `8` or `1.5`.
fn times(ratio: f64) -> String {
    format!("{ratio:.1}").trim_end_matches(".0").into()
}

/// Sentences on the lines that waste the most, by their share of the whole count.
pub fn waste(profile: &Profile) -> Vec<String> {
    let whole = total(profile);
    let mut findings = Vec::new();
    for kernel in &profile.kernels {
        for LineProfile { file, line, counters, .. } in &kernel.lines {
            let mut note = |count: u64, ideal: u64, of_all: u64, say: &dyn Fn(String) -> String| {
                let ratio = count as f64 / ideal as f64;
                let share = count.saturating_sub(ideal) as f64 / of_all as f64;
                if ratio >= NOTABLE_RATIO && share >= NOTABLE_SHARE {
                    findings.push((share, format!("{file}:{line} {}, in {}", say(times(ratio)), kernel.name)));
                }
            };
            let Counters { global_sectors: sectors, shared_wavefronts: wavefronts, instructions, .. } = *counters;
            let verb = match counters.written_global_sectors {
                0 => "reads",
                written if written == sectors => "writes",
                _ => "reads and writes",
            };
            note(sectors, counters.ideal_global_sectors, whole.global_sectors, &|ratio| {
                format!("{verb} {ratio} times the sectors it needs ({sectors})")
            });
            note(wavefronts, counters.ideal_shared_wavefronts, whole.shared_wavefronts, &|ratio| {
                format!("takes {ratio} times the shared wavefronts it needs ({wavefronts})")
            });
            note(instructions, counters.thread_instructions.div_ceil(32), whole.instructions, &|_| {
                format!("runs {instructions} instructions with {:.0}% of the lanes", 100.0 * lanes_in_use(counters))
            });
        }
    }
    findings.sort_by(|first, second| second.0.total_cmp(&first.0));
    findings.into_iter().take(MOST_FINDINGS).map(|(_, sentence)| sentence).collect()
}
