//! The page's section on profiles.

use lltm_estimate::Hardware;
use lltm_protocol::{Card, KernelProfile, LineProfile, Profile, control::Precision};
use plotters::prelude::Ranged;

use super::{
    Axis, Block, Section,
    plot::{self, Mark, Series},
};
use crate::{
    Result,
    profile::{self, Part, counts::against_ideal, estimates},
    table::Table,
    text::significant,
};

const GIGA: f64 = 1e9;
const MOST_KERNELS: usize = 20;
const MOST_LINES: usize = 15;

/// A profile, and what the page calls its file.
pub struct Named {
    pub name: String,
    pub profile: Profile,
}

/// `source` gives the text of a line, if its file can be found.
pub fn section(profiles: &[Named], source: &mut dyn FnMut(&LineProfile) -> Option<String>) -> Result<Section> {
    let mut blocks = Vec::new();
    for Named { name, profile } in profiles {
        blocks.push(Block::Heading(name.clone()));
        for part in profile::parts(profile).into_iter().chain([profile::caveat(&[profile])]) {
            match part {
                Part::Text(text) => blocks.extend(text.lines().map(|line| Block::Text(line.into()))),
                Part::Table(table) => blocks.push(Block::Table(table)),
                Part::Remarks(remarks) => blocks.extend(remarks.into_iter().map(Block::Text)),
            }
        }
        blocks.extend(profile.card.map(|card| roofline(card, profile)).transpose()?.flatten());
        let mut kernels: Vec<_> = profile::own_kernels(profile).collect();
        let weight = |kernel: &KernelProfile| {
            kernel.estimate.as_ref().map_or(kernel.counters.instructions as f64, |found| found.estimated_seconds)
        };
        kernels.sort_by(|first, second| weight(second).total_cmp(&weight(first)));
        for kernel in kernels.into_iter().take(MOST_KERNELS) {
            blocks.extend([Block::Heading(format!("Lines of {}", kernel.name)), Block::Table(lines(kernel, source))]);
        }
    }
    Ok(Section { title: "Profiles".into(), blocks })
}

fn lines(kernel: &KernelProfile, source: &mut dyn FnMut(&LineProfile) -> Option<String>) -> Table {
    let limiter = kernel.estimate.as_ref().map_or("", |estimate| estimate.limiter.name());
    let share = format!("share of the limit ({limiter})");
    let mut table = Table::new(["line", &share, "instr.", "machine instr.", "sectors", "wavefronts", "source"]);
    let total: f64 = kernel.lines.iter().filter_map(|line| line.limiting_seconds).sum();
    let weight = |line: &LineProfile| (line.limiting_seconds.unwrap_or(0.0).to_bits(), line.counters.instructions);
    let mut lines: Vec<&LineProfile> = kernel.lines.iter().collect();
    lines.sort_by_key(|line| std::cmp::Reverse(weight(line)));
    for line @ LineProfile { counters, .. } in lines.into_iter().take(MOST_LINES) {
        table.row([
            format!("{}:{}", line.file, line.line),
            line.limiting_seconds.map_or_else(String::new, |seconds| format!("{:.0}%", 100.0 * seconds / total)),
            counters.instructions.to_string(),
            kernel.resources.map_or_else(String::new, |_| counters.machine_instructions.to_string()),
            against_ideal(counters.global_sectors, counters.ideal_global_sectors),
            against_ideal(counters.shared_wavefronts, counters.ideal_shared_wavefronts),
            source(line).unwrap_or_default(),
        ]);
    }
    table.without_empty_columns()
}

fn roofline(card: Card, profile: &Profile) -> Result<Option<Block>> {
    let mut series = Vec::new();
    for (colour, (kernel, estimate)) in estimates::by_time(profile).into_iter().take(MOST_KERNELS).enumerate() {
        let point = (estimate.flops / estimate.bytes, estimate.flops / estimate.estimated_seconds / GIGA);
        let mark = if estimate.is_roofline { Mark::Rings } else { Mark::Dots };
        if point.0.is_normal() && point.1.is_normal() {
            series.push(Series { label: kernel.name.clone(), colour, mark, points: vec![point] });
        }
    }
    let Some(hardware) = Hardware::of(card).filter(|_| !series.is_empty()) else { return Ok(None) };
    let bandwidth = hardware.attainable_bandwidth() / GIGA;
    let peaks = [("f32", Precision::F32), ("f16 tensor cores", Precision::F16)];
    let peaks = peaks.map(|(name, precision)| (name, hardware.peak(card, precision).0 / GIGA));
    let intensities = series.iter().map(|series| series.points[0].0);
    let x = Axis::logarithmic("operations per byte", intensities.chain(peaks.map(|(_, peak)| peak / bandwidth)));
    for (name, peak) in peaks {
        let corners = [x.range().start, peak / bandwidth, x.range().end];
        let points = corners.map(|at| (at, peak.min(bandwidth * at))).into();
        series.push(Series { label: format!("ceiling: {name}"), colour: 0, mark: Mark::Roof, points });
    }
    let y = Axis::logarithmic("estimated GFLOP/s", series.iter().flat_map(|series| &series.points).map(|at| at.1));
    let caption = format!(
        "Speeds are {}; rings are libraries' calls. The sloping roof is DRAM's {} GB/s, which data that stays in L2 can exceed.",
        estimates::disclaimer(card),
        significant(bandwidth)
    );
    Ok(Some(Block::Figure { svg: plot::series(&series, x, y, &[])?, caption }))
}
