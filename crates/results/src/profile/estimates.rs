//! Estimated times as a table, with what limits each kernel and how far they can be trusted.

use lltm_estimate::{Hardware, MeasuredError};
use lltm_protocol::{Card, Estimate, KernelProfile, Limiter, LineProfile, Profile};

use super::label;
use crate::{
    table::Table,
    text::{duration, significant},
};

const MOST_EXPLAINED_KERNELS: usize = 6;
const MOST_NAMED_LINES: usize = 3;
/// A kernel or a line with less of the time than this is not worth a remark.
const NOTABLE_SHARE: f64 = 0.05;

/// What stands beside every estimate.
pub fn disclaimer(card: Card) -> String {
    format!("estimated for {}, not measured", card.name)
}

fn share(part: f64, whole: f64) -> String {
    format!("{:.0}%", 100.0 * part / whole)
}

/// The longest first.
pub fn by_time(profile: &Profile) -> Vec<(&KernelProfile, &Estimate)> {
    let mut kernels: Vec<_> =
        profile.kernels.iter().filter_map(|kernel| Some((kernel, kernel.estimate.as_ref()?))).collect();
    kernels.sort_by(|first, second| second.1.estimated_seconds.total_cmp(&first.1.estimated_seconds));
    kernels
}

pub fn table(profile: &Profile) -> Table {
    let mut table = Table::new(["kernel", "estimate", "share", "limited by"]);
    let total = profile.estimated_seconds();
    for (kernel, estimate) in by_time(profile) {
        let mark = if estimate.is_roofline { " (library: roofline only)" } else { "" };
        let seconds = estimate.estimated_seconds;
        table.row([
            label(kernel),
            duration(seconds),
            share(seconds, total),
            format!("{}{mark}", estimate.limiter.name()),
        ]);
    }
    table.row(["total".into(), duration(total)]);
    table
}

/// The lines that take the most of what limits the kernel, each with its share.
pub fn limiting_lines(kernel: &KernelProfile) -> Vec<(&LineProfile, f64)> {
    let total: f64 = kernel.lines.iter().filter_map(|line| line.limiting_seconds).sum();
    let mut lines: Vec<_> =
        kernel.lines.iter().filter_map(|line| Some((line, line.limiting_seconds? / total))).collect();
    lines.sort_by(|first, second| second.1.total_cmp(&first.1));
    lines
}

fn remedy(limiter: Limiter) -> &'static str {
    match limiter {
        Limiter::Issue => "run fewer instructions",
        Limiter::FloatPipe | Limiter::HalfPipe | Limiter::TensorPipe => "only less arithmetic, or narrower, can help",
        Limiter::IntegerPipe => "compute fewer indices and comparisons",
        Limiter::DoublePipe => "look for a constant or a call that is f64 by accident",
        Limiter::SpecialPipe => "use fewer divisions, transcendental functions and conversions",
        Limiter::SharedMemory => "remove conflicts, or reuse more in registers",
        Limiter::L1 => "coalesce and widen accesses, or reuse more in registers",
        Limiter::L2 => "reuse more within a block",
        Limiter::Dram => "move fewer bytes",
        Limiter::Latency => "keep more warps or more independent loads in flight",
        Limiter::TooFewBlocks => "split the work over more blocks",
        Limiter::Launch => "fuse it with its neighbours, or replay a graph",
    }
}

/// A sentence for each kernel that matters.
pub fn causes(profile: &Profile) -> Vec<String> {
    let least = NOTABLE_SHARE * profile.estimated_seconds();
    let notable =
        by_time(profile).into_iter().filter(|(_, found)| !found.is_roofline && found.estimated_seconds >= least);
    let sentence = |(kernel, estimate): (&KernelProfile, &Estimate)| {
        let lines =
            limiting_lines(kernel).into_iter().take(MOST_NAMED_LINES).filter(|(_, part)| *part >= NOTABLE_SHARE);
        let places: Vec<String> =
            lines.map(|(line, part)| format!("{}:{} ({})", line.file, line.line, share(part, 1.0))).collect();
        let limiter = estimate.limiter;
        let at = if places.is_empty() || limiter == Limiter::Launch {
            String::new()
        } else {
            format!(", at {}", places.join(", "))
        };
        format!("{} is limited by {}{at}: {}", kernel.name, limiter.name(), remedy(limiter))
    };
    notable.take(MOST_EXPLAINED_KERNELS).map(sentence).collect()
}

/// The card's own, or else the largest of any card.
fn error_of(card: Card) -> (f64, Option<MeasuredError>) {
    let own = Hardware::of(card).and_then(|hardware| hardware.measured_error);
    let all = Hardware::ALL.into_iter().filter_map(|hardware| hardware.measured_error);
    (own.map_or_else(|| all.map(|error| error.median).fold(0.0, f64::max), |error| error.median), own)
}

pub fn accuracy(card: Card) -> String {
    let model = card.model;
    match error_of(card) {
        (median, Some(MeasuredError { recordings, kernels, .. })) => format!(
            "The model's median error on the {model} is {}, over {recordings} recorded times of {kernels} kernel{}.",
            share(median, 1.0),
            if kernels == 1 { "" } else { "s" }
        ),
        (worst, None) => format!(
            "The {model} has no recordings, so the model's error on it is not known. On other cards its median is up to {}.",
            share(worst, 1.0)
        ),
    }
}

/// Which of two is likely faster.
pub fn verdict(card: Card, sides: [(&str, &Profile); 2]) -> String {
    let mut sides = sides.map(|(name, profile)| (name, profile.estimated_seconds()));
    sides.sort_by(|first, second| first.1.total_cmp(&second.1));
    let [(faster, least), (slower, most)] = sides;
    if least == 0.0 {
        return format!("{faster} ran no kernel, so the two are not compared.");
    }
    let (error, _) = error_of(card);
    let times = format!("{} against {} for {slower}, {}", duration(least), duration(most), disclaimer(card));
    if most > least * (1.0 + error) {
        format!("{faster} is likely faster, by {}x: {times}", significant(most / least))
    } else {
        format!("The difference is within the model's error of {}: {faster} takes {times}", share(error, 1.0))
    }
}
