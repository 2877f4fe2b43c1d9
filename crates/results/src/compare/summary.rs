//! A comparison as a table and a few lines.

use std::collections::BTreeSet;

use super::{Comparison, Timing, Verdict};
use crate::{
    table::Table,
    text::{duration, interval, significant},
};

impl Comparison<'_> {
    /// `sides` are the titles of the two times.
    pub fn table(&self, [old, new]: [&str; 2]) -> Table {
        let mixed = self.timings.windows(2).any(|pair| pair[0].record.conditions() != pair[1].record.conditions());
        let header =
            ["name", "shape", "conditions", "phase", old, new, "control", "ratio", "95% interval", "verdict", "why"];
        let mut table = Table::new(header).keyed_by(4);
        for Timing { record, phase, change } in &self.timings {
            table.row([
                record.variant(),
                record.size(),
                if mixed || record.emulated { record.conditions() } else { record.clock.name().to_owned() + " clock" },
                phase.clone(),
                duration(change.times[0]),
                duration(change.times[1]),
                change.drift.map(significant).unwrap_or_default(),
                significant(change.ratio),
                interval(change.interval),
                change.verdict.name().into(),
                change.doubt.map(|doubt| doubt.name().into()).unwrap_or_default(),
            ]);
        }
        table.without_empty_columns()
    }

    /// Such as `2 slower, 4 same`.
    pub fn counts(&self) -> String {
        let found = Verdict::ALL.into_iter().filter(|verdict| self.count(*verdict) > 0);
        found.map(|verdict| format!("{} {}", self.count(verdict), verdict.name())).collect::<Vec<_>>().join(", ")
    }

    /// What the table leaves out: each doubt's cause and remedy, the faults, and what was not compared.
    pub fn remarks(&self) -> Vec<String> {
        let doubts: BTreeSet<_> = self.timings.iter().filter_map(|timing| timing.change.doubt).collect();
        let doubts = doubts.into_iter().map(|doubt| format!("{}: {}", doubt.name(), doubt.explanation()));
        doubts.chain(self.faults.iter().chain(&self.left_out).cloned()).collect()
    }

    /// For `--versus`: a sentence for each shape, from its last phase, which is both passes together.
    pub fn conclusions(&self) -> Vec<String> {
        let sentence = |timings: &[Timing]| {
            let Timing { record, change, .. } = timings.last()?;
            let relation = match change.verdict {
                Verdict::Faster => "is faster than",
                Verdict::Slower => "is slower than",
                Verdict::Same => "is as fast as",
                Verdict::Unclear => "cannot be told from",
            };
            Some(format!("At {}, {} {relation} {}.", record.size(), record.name, record.versus.as_ref()?))
        };
        self.timings.chunk_by(|one, other| std::ptr::eq(one.record, other.record)).filter_map(sentence).collect()
    }
}
