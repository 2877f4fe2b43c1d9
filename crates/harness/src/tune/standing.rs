//! What the results of one search add up to, and who wins.

use std::collections::{BTreeMap, HashMap};

use super::{Entry, Estimated, Event, Finalist, Key, Outcome, Pass, Tried};
use crate::report::statistics::{Design, Estimate, median};

/// A gain must be surely above this. The best of several equals looks a little faster than it is.
const LEAST_GAIN: f64 = 1.02;

pub struct Standing {
    pub key: Key,
    pub pass: Pass,
    pub default: Option<Tried>,
    /// In the order of trial, each once.
    pub candidates: Vec<Tried>,
    /// Empty unless a final came after the last candidate.
    pub finalists: Vec<Finalist>,
    places: HashMap<String, usize>,
}

/// One for each key and pass, grouped by device.
pub fn standings(entries: impl IntoIterator<Item = Entry>) -> Vec<Standing> {
    let mut found = BTreeMap::new();
    for Entry { key, pass, event } in entries {
        found.entry((key.clone(), pass)).or_insert_with(|| Standing::new(key, pass)).add(event);
    }
    found.into_values().collect()
}

impl Standing {
    pub fn new(key: Key, pass: Pass) -> Self {
        Self { key, pass, default: None, candidates: Vec::new(), finalists: Vec::new(), places: HashMap::new() }
    }

    /// A later result replaces an earlier one.
    pub fn add(&mut self, event: Event) {
        match event {
            Event::Default(tried) => {
                if tried.fault().is_some() {
                    self.finalists.clear();
                }
                self.default = Some(tried);
            }
            Event::Final { finalists } => self.finalists = finalists,
            Event::Candidate(tried) => {
                self.finalists.clear();
                match self.places.get(&tried.settings) {
                    Some(&place) => self.candidates[place] = tried,
                    None => {
                        self.places.insert(tried.settings.clone(), self.candidates.len());
                        self.candidates.push(tried);
                    }
                }
            }
        }
    }

    pub fn without_times(self) -> Self {
        Self {
            default: self.default.as_ref().map(Tried::without_times),
            candidates: self.candidates.iter().map(Tried::without_times).collect(),
            finalists: Vec::new(),
            ..self
        }
    }

    pub fn find(&self, settings: &str) -> Option<&Tried> {
        if settings.is_empty() { self.default.as_ref() } else { Some(&self.candidates[*self.places.get(settings)?]) }
    }

    pub fn all(&self) -> impl Iterator<Item = &Tried> {
        self.default.iter().chain(&self.candidates)
    }

    pub fn default_is_timed(&self) -> bool {
        self.default.as_ref().is_some_and(|default| default.seconds().is_some())
    }

    /// Those that were timed, fastest first. A speed-up still holds when the machine's speed drifts, so it comes first.
    pub fn ranked(&self) -> Vec<&Tried> {
        let mut timed: Vec<&Tried> = self.all().filter(|tried| tried.seconds().is_some()).collect();
        let gain = |tried: &Tried| tried.speed_up().unwrap_or(0.0);
        let seconds = |tried: &Tried| tried.seconds().unwrap_or(0.0);
        timed.sort_by(|one, other| gain(other).total_cmp(&gain(one)).then(seconds(one).total_cmp(&seconds(other))));
        timed
    }

    /// Those that have an estimate, the least first.
    pub fn by_estimate(&self) -> Vec<(&Tried, Estimated)> {
        let mut estimated: Vec<_> = self.all().filter_map(|tried| Some((tried, tried.estimate?))).collect();
        estimated.sort_by(|one, other| one.1.estimated_seconds.total_cmp(&other.1.estimated_seconds));
        estimated
    }

    pub fn stopped_early(&self) -> usize {
        self.candidates
            .iter()
            .filter(|tried| matches!(tried.outcome, Outcome::Timed { stopped_early: true, .. }))
            .count()
    }

    pub fn chosen(&self) -> Option<&Finalist> {
        self.finalists.iter().find(|finalist| finalist.chosen)
    }

    /// The settings that are chosen, or else those with the least estimate.
    pub fn leader(&self) -> Option<&str> {
        let by_estimate = || self.by_estimate().first().map(|(tried, _)| &*tried.settings);
        self.chosen().map(|chosen| &*chosen.settings).or_else(by_estimate)
    }
}

/// Whether `own` is slower than `other` by more than counts as a gain. Their samples were taken in turns.
pub fn loses(own: &[f64], other: &[f64]) -> bool {
    Estimate::of_ratio(own, other, Design::InTurns).value > LEAST_GAIN
}

/// Ranks settings by samples that were taken in turns. The default's settings are empty.
pub fn judge(sampled: &[(&str, &[f64])]) -> Vec<Finalist> {
    let default = sampled.iter().find(|(settings, _)| settings.is_empty()).map(|found| found.1);
    let Some(yardstick) = default.or(sampled.first().map(|found| found.1)) else { return Vec::new() };
    let mut ranked: Vec<_> = sampled
        .iter()
        .map(|&(settings, own)| (settings, own, Estimate::of_ratio(yardstick, own, Design::InTurns)))
        .collect();
    ranked.sort_by(|one, other| other.2.value.total_cmp(&one.2.value));
    let fastest = ranked[0].1;
    let chosen =
        ranked.iter().find(|found| default.is_none() || found.2.low() > LEAST_GAIN).map_or("", |found| found.0);
    let finalist = |&(settings, own, gain): &(&str, &[f64], Estimate)| Finalist {
        settings: settings.into(),
        seconds: median(own),
        speed_up: default.map(|_| gain.value),
        interval: (default.is_some() && !settings.is_empty() && gain.is_bounded()).then(|| [gain.low(), gain.high()]),
        leads: Estimate::of_ratio(own, fastest, Design::InTurns).low() <= LEAST_GAIN,
        chosen: settings == chosen,
    };
    ranked.iter().map(finalist).collect()
}
