//! What a ratio of times shows, and why it may show nothing. docs/methods/timing.md gives the rules.

use crate::{Record, statistics::Estimate};

/// Beyond this drift, the two runs had different machines for all practical purposes.
const MOST_DRIFT: f64 = 2.0;
/// Keeps the allowance for waiting finite.
const MOST_CORE_WAIT: f64 = 0.99;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Faster,
    Slower,
    Same,
    Unclear,
}

impl Verdict {
    pub const ALL: [Self; 4] = [Self::Faster, Self::Slower, Self::Same, Self::Unclear];

    pub fn name(self) -> &'static str {
        match self {
            Self::Faster => "faster",
            Self::Slower => "slower",
            Self::Same => "same",
            Self::Unclear => "unclear",
        }
    }
}

/// Why a verdict is unclear.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    Emulated,
    Throttled,
    SharedCores,
    Drift,
    FewRuns,
    OneProcess,
    Noise,
}

impl Doubt {
    pub fn name(self) -> &'static str {
        match self {
            Self::Emulated => "emulated",
            Self::Throttled => "throttled",
            Self::SharedCores => "shared",
            Self::Drift => "drift",
            Self::FewRuns => "few runs",
            Self::OneProcess => "1 process",
            Self::Noise => "noise",
        }
    }

    /// The cause, and what would settle it.
    pub fn explanation(self) -> &'static str {
        match self {
            Self::Emulated => "emulated times say nothing about a GPU. Use a card, or compare counts with `profile`.",
            Self::Throttled => "the GPU lowered its clock. Let it cool, or lock its clock, and measure again.",
            Self::SharedCores => "other programs had the cores. Stop them, or measure with fewer --threads.",
            Self::Drift => "the machine's speed changed between the runs. Time both in turns, with `all --versus`.",
            Self::FewRuns => "one run has no interval. Take more --runs.",
            Self::OneProcess => {
                "one process cannot show how much processes differ. Measure both with --processes 5, or more."
            }
            Self::Noise => "the times vary too much for this threshold. Take more --runs or --processes.",
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Change {
    /// Seconds: old, then new.
    pub times: [f64; 2],
    /// New time over old, as measured.
    pub ratio: f64,
    pub interval: [f64; 2],
    /// The controls' new time over their old.
    pub drift: Option<f64>,
    pub verdict: Verdict,
    pub doubt: Option<Doubt>,
    /// It is unclear, but slower by its own interval, which has no room for the state of the machine.
    pub looks_slower: bool,
}

/// How the machine's own speed changed.
#[derive(Debug, Clone, Copy)]
pub struct Drift {
    /// The controls' new time over their old.
    pub ratio: f64,
    /// The work may follow that ratio up to this power.
    pub sensitivity: i32,
}

pub struct Evidence<'a> {
    pub records: [&'a Record; 2],
    pub times: [f64; 2],
    pub ratio: Estimate,
    /// For differences that the samples cannot show, as a fraction.
    pub allowance: f64,
    /// What an unclear verdict is put down to, if the samples alone would have made one.
    pub unseen: Doubt,
    pub drift: Option<Drift>,
}

impl Evidence<'_> {
    /// Each doubt only widens the interval, so none can make a verdict or reverse one.
    pub fn weigh(self, threshold: f64) -> Change {
        let ratio = self.ratio.value;
        let drift = self.drift.map(|drift| drift.ratio);
        let allowed = self.ratio.widened(self.allowance.ln_1p());
        let [low, high] = [allowed.low(), allowed.high()];
        let effect = self.drift.map_or(1.0, |drift| drift.ratio.powi(drift.sensitivity));
        let drifted = [low.min(low / effect), high.max(high / effect)];
        let shared = self.records.into_iter().filter(|record| record.has_shared_cores());
        let stretch =
            1.0 / (1.0 - shared.filter_map(|record| record.core_wait).fold(0.0, f64::max).min(MOST_CORE_WAIT));
        let interval = [drifted[0] / stretch, drifted[1] * stretch];

        let is_unclear = |interval| judge(ratio, interval, threshold) == Verdict::Unclear;
        let any = |holds: fn(&Record) -> bool| self.records.into_iter().any(holds);
        let doubts = [
            (Doubt::Emulated, any(|record| record.emulated)),
            (Doubt::Throttled, any(|record| record.throttled)),
            // A thread that spins for one that has no core can stall for hundreds of times its work.
            (Doubt::SharedCores, any(|record| record.has_shared_cores() && record.threads != 1)),
            (Doubt::SharedCores, stretch > 1.0 && is_unclear(interval)),
            (Doubt::Drift, drift.is_some_and(|drift| drift.ln().abs() > MOST_DRIFT.ln())),
            (Doubt::FewRuns, !self.ratio.is_bounded()),
            (Doubt::Noise, is_unclear([self.ratio.low(), self.ratio.high()])),
            (self.unseen, is_unclear([low, high])),
            (Doubt::Drift, is_unclear(interval)),
        ];
        let doubt = doubts.into_iter().find_map(|(doubt, holds)| holds.then_some(doubt));
        let verdict = doubt.map_or_else(|| judge(ratio, interval, threshold), |_| Verdict::Unclear);
        // One run has no interval, so its ratio is all there is to go by.
        let own = if self.ratio.is_bounded() { [low, high] } else { [ratio / (1.0 + self.allowance), ratio] };
        let looks_slower = doubt.is_some() && judge(ratio, own, threshold) == Verdict::Slower;
        Change { times: self.times, ratio, interval, drift, verdict, doubt, looks_slower }
    }
}

fn judge(ratio: f64, [low, high]: [f64; 2], threshold: f64) -> Verdict {
    let limit = 1.0 + threshold;
    let is_within = |value: f64, factor: f64| (1.0 / factor..=factor).contains(&value);
    if ratio > limit && low > 1.0 {
        Verdict::Slower
    } else if ratio < 1.0 / limit && high < 1.0 {
        Verdict::Faster
    } else if is_within(ratio, limit) && is_within(low, limit * limit) && is_within(high, limit * limit) {
        Verdict::Same
    } else {
        Verdict::Unclear
    }
}
