//! Records that may share a plot: one machine, one workload, one clock and the same conditions.

use super::Source;
use crate::{Ceiling, Phase, Record};

pub struct Group<'a> {
    pub title: String,
    pub entries: Vec<Entry<'a>>,
}

pub struct Entry<'a> {
    pub record: &'a Record,
    pub source: &'a Source,
    /// The record's name, with its file if several files have the same record.
    pub series: String,
    /// The same for a series throughout the page.
    pub colour: usize,
}

pub fn group(sources: &[Source]) -> Vec<Group<'_>> {
    let mut groups: Vec<Group> = Vec::new();
    for source in sources {
        for record in &source.results.records {
            let title = format!("{}: {} ({})", record.workload, record.conditions(), source.results.machine);
            let entry = Entry { record, source, series: record.variant(), colour: 0 };
            match groups.iter_mut().find(|group| group.title == title) {
                Some(group) => group.entries.push(entry),
                None => groups.push(Group { title, entries: vec![entry] }),
            }
        }
    }
    groups.iter_mut().for_each(Group::bring_repeats_together);
    groups.iter_mut().for_each(Group::name_files_of_repeats);
    let series = distinct(groups.iter().flat_map(|group| &group.entries).map(|entry| entry.series.clone()));
    for entry in groups.iter_mut().flat_map(|group| &mut group.entries) {
        entry.colour = series.iter().position(|name| *name == entry.series).unwrap_or(0);
    }
    groups
}

impl Group<'_> {
    pub fn phase_names(&self) -> Vec<&str> {
        distinct(self.entries.iter().flat_map(|entry| entry.record.timed_phases()).map(|phase| phase.name.as_str()))
    }

    /// The entries that timed a phase.
    pub fn timed(&self, name: &str) -> Vec<(&Entry<'_>, &Phase)> {
        self.entries.iter().filter_map(|entry| Some((entry, entry.record.phase(name)?))).collect()
    }

    pub fn ceiling(&self) -> Option<&Ceiling> {
        self.entries.iter().find_map(|entry| entry.source.results.ceiling(entry.record))
    }

    /// Each record's place is that of its shape, and then of its name.
    fn bring_repeats_together(&mut self) {
        let places = |keys: Vec<String>| keys.into_iter().zip(0..).collect::<std::collections::HashMap<_, usize>>();
        let sizes = places(distinct(self.entries.iter().map(|entry| entry.record.size())));
        let names = places(distinct(self.entries.iter().map(|entry| entry.series.clone())));
        self.entries.sort_by_cached_key(|entry| (sizes[&entry.record.size()], names[&entry.series]));
    }

    fn name_files_of_repeats(&mut self) {
        let mut seen = std::collections::HashSet::new();
        let repeats = self.entries.iter().filter(|entry| !seen.insert((entry.series.clone(), entry.record.size())));
        let repeated = distinct(repeats.map(|entry| entry.series.clone()));
        for entry in self.entries.iter_mut().filter(|entry| repeated.contains(&entry.series)) {
            entry.series = format!("{} [{}]", entry.series, entry.source.name);
        }
    }
}

impl Entry<'_> {
    pub fn label(&self) -> String {
        format!("{} {}", self.series, self.record.size())
    }
}

/// In order of first appearance.
pub fn distinct<T: Clone + Eq + std::hash::Hash>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut seen = std::collections::HashSet::new();
    items.into_iter().filter(|item| seen.insert(item.clone())).collect()
}
