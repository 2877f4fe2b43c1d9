//! A standing as words and tables, for the terminal and for the report page.

use std::collections::BTreeMap;

use super::{Finalist, Outcome, Resources, Standing, Tried};
use crate::report::{
    html::tuning::Search,
    profile::{counts::against_ideal, estimates},
    table::Table,
    text::{duration, percent, printable},
};

const MOST_RANKED_ROWS: usize = 10;
const MOST_FAILURE_ROWS: usize = 40;
const MOST_CAUSE_LETTERS: usize = 200;

pub fn title(standing: &Standing) -> String {
    printable(&format!("{}: {}", standing.key, standing.pass.name()))
}

/// `31 of 35 candidates: 30 timed (12 stopped early), 1 wrong`.
pub fn counts(standing: &Standing, size: Option<usize>) -> String {
    let mut counts = BTreeMap::new();
    for tried in &standing.candidates {
        *counts.entry(tried.fault().map(|found| found.0)).or_insert(0) += 1;
    }
    let parts = counts.into_iter().map(|(fault, count)| match (fault, standing.stopped_early()) {
        (Some(fault), _) => format!("{count} {}", fault.name()),
        (None, _) if standing.key.clock.is_none() => format!("{count} verified"),
        (None, 0) => format!("{count} timed"),
        (None, early) => format!("{count} timed ({early} stopped early)"),
    });
    let tried = standing.candidates.len();
    let out_of = size.map(|size| format!(" of {size}")).unwrap_or_default();
    format!("{tried}{out_of} candidates: {}", parts.collect::<Vec<_>>().join(", ")).trim_end_matches(": ").into()
}

pub fn verdict(standing: &Standing) -> String {
    let ties = standing.finalists.iter().filter(|finalist| finalist.leads && !finalist.chosen).count();
    let tied = match ties {
        0 => String::new(),
        1 => ", tied with 1 other".into(),
        _ => format!(", tied with {ties} others"),
    };
    printable(&match standing.chosen() {
        Some(chosen) if chosen.settings.is_empty() => "The default stays: nothing beats it beyond the noise.".into(),
        Some(Finalist { settings, speed_up: Some(gain), .. }) => {
            format!("Chosen: {settings}, {gain:.2}x as fast as the default{tied}.")
        }
        Some(Finalist { settings, .. }) => format!("Chosen: {settings}{tied}. The default fails."),
        None if standing.all().all(|tried| tried.fault().is_some()) => "Nothing passed the check.".into(),
        None if let Some((best, estimate)) = standing.by_estimate().first() => {
            let (name, label) = (name(&best.settings), estimates::disclaimer(estimate.card));
            let accuracy = estimates::accuracy(estimate.card);
            format!("Likely fastest: {name}. Times are {label}, so no winner is stored. {accuracy}")
        }
        None if standing.key.clock.is_none() => "The emulator gives no GPU time, so nothing is ranked.".into(),
        None => "No final was held, so this order is rough and nothing is chosen.".into(),
    })
}

/// The finalists, or else the best of the search. On the emulator, all that are right.
fn ranking(standing: &Standing) -> Table {
    let header = ["rank", "time", "speed-up", "95% interval", "registers", "shared", "spills", "occupancy", "settings"];
    let mut table = Table::new(header);
    let mut add =
        |rank: String, settings: &str, seconds: Option<f64>, gain: Option<f64>, interval: Option<[f64; 2]>| {
            let times = [
                seconds.map(duration),
                gain.map(|gain| format!("{gain:.2}x")),
                interval.map(|[low, high]| format!("{low:.2} to {high:.2}")),
            ];
            let resources = standing.find(settings).and_then(|tried| tried.resources).map(resource_cells);
            let cells = [rank].into_iter().chain(times.map(Option::unwrap_or_default));
            table.row(cells.chain(resources.unwrap_or_default()).chain([name(settings).into()]));
        };
    let leaders = standing.finalists.iter().filter(|finalist| finalist.leads).count();
    let (first, rest) = standing.finalists.iter().partition::<Vec<_>, _>(|finalist| finalist.leads);
    for (place, finalist) in first.into_iter().chain(rest).enumerate() {
        let rank = if finalist.leads && leaders > 1 { "1=".into() } else { (place + 1).to_string() };
        add(rank, &finalist.settings, Some(finalist.seconds), finalist.speed_up, finalist.interval);
    }
    for (place, tried) in standing.ranked().into_iter().enumerate().filter(|_| standing.finalists.is_empty()) {
        if place < MOST_RANKED_ROWS || tried.settings.is_empty() {
            add((place + 1).to_string(), &tried.settings, tried.seconds(), tried.speed_up(), None);
        }
    }
    let mut verified: Vec<&Tried> = standing.all().filter(|tried| tried.outcome == Outcome::Verified).collect();
    verified.retain(|tried| tried.resources.is_some() || tried.estimate.is_none());
    verified.sort_by_key(|tried| &tried.settings);
    verified.into_iter().for_each(|tried| add(String::new(), &tried.settings, None, None, None));
    table.without_empty_columns()
}

/// The order by estimated time.
fn estimates(standing: &Standing) -> Table {
    let mut table = Table::new(["rank", "estimate", "speed-up", "limited by", "settings"]);
    let default = standing.default.as_ref().and_then(|default| default.estimate);
    for (place, (tried, estimate)) in standing.by_estimate().into_iter().enumerate() {
        let gain = default.map(|default| format!("{:.2}x", default.estimated_seconds / estimate.estimated_seconds));
        table.row([
            (place + 1).to_string(),
            duration(estimate.estimated_seconds),
            gain.unwrap_or_default(),
            estimate.limiter.name().into(),
            name(&tried.settings).into(),
        ]);
    }
    table.without_empty_columns()
}

/// All that are not empty.
pub fn tables(standing: &Standing) -> Vec<Table> {
    let all = [ranking(standing), counters(standing), estimates(standing), failures(standing)];
    all.into_iter().filter(|table| !table.rows.is_empty()).collect()
}

/// What the emulator counted, with sectors and wavefronts against their ideals.
fn counters(standing: &Standing) -> Table {
    let mut counted: Vec<_> = standing.all().filter_map(|tried| Some((&tried.settings, tried.counters?))).collect();
    counted.sort_by_key(|&(settings, _)| settings);
    let mut table = Table::new(["instructions", "sectors", "wavefronts", "barriers", "settings"]);
    for (settings, counters) in counted {
        table.row([
            counters.instructions.to_string(),
            against_ideal(counters.global_sectors, counters.ideal_global_sectors),
            against_ideal(counters.shared_wavefronts, counters.ideal_shared_wavefronts),
            counters.barriers.to_string(),
            name(settings).into(),
        ]);
    }
    table
}

fn resource_cells(Resources { registers, shared_bytes, spill_bytes, occupancy }: Resources) -> [String; 4] {
    [registers.to_string(), format!("{shared_bytes} B"), format!("{spill_bytes} B"), percent(occupancy)]
}

fn failures(standing: &Standing) -> Table {
    let mut failed: Vec<_> = standing.all().filter_map(|tried| Some((tried.fault()?, name(&tried.settings)))).collect();
    failed.sort_by_key(|&((fault, _), settings)| (fault, settings));
    let mut table = Table::new(["failure", "settings", "cause"]);
    for ((fault, cause), settings) in failed.iter().take(MOST_FAILURE_ROWS) {
        table.row([fault.name(), settings, &gist(cause)]);
    }
    if failed.len() > MOST_FAILURE_ROWS {
        table.row([format!("and {} more", failed.len() - MOST_FAILURE_ROWS)]);
    }
    table
}

pub fn name(settings: &str) -> &str {
    if settings.is_empty() { "default" } else { settings }
}

/// One line of a cause. The log has the whole.
pub fn gist(cause: &str) -> String {
    let line = cause.lines().find(|line| line.contains("error")).or(cause.lines().next()).unwrap_or_default();
    let ellipsis = if line.chars().count() > MOST_CAUSE_LETTERS { "..." } else { "" };
    line.chars().take(MOST_CAUSE_LETTERS).chain(ellipsis.chars()).collect()
}

pub fn for_page(standing: &Standing) -> Search {
    let has_speed_ups = standing.default_is_timed();
    let value = |tried: &Tried| if has_speed_ups { tried.speed_up() } else { tried.seconds() };
    let Standing { key, .. } = standing;
    Search {
        title: title(standing),
        notes: format!("{}. {} Source {}; {}.", counts(standing, None), verdict(standing), key.source, key.compiler),
        has_speed_ups,
        values: standing.candidates.iter().map(value).collect(),
        tables: tables(standing),
    }
}
