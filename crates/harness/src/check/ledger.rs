//! Which answers have been judged, over any number of calls and cases.

use std::collections::BTreeMap;

use crate::op::{Coverage, Part};

/// How many answers a message names.
const MOST_NAMED: usize = 4;

/// The best coverage that each answer has had.
#[derive(Debug, Default)]
pub struct Ledger(BTreeMap<String, (Part, Coverage)>);

impl Ledger {
    pub fn enter(&mut self, name: &str, part: &Part, coverage: Coverage) {
        let (_, best) = self.0.entry(name.into()).or_insert_with(|| (part.clone(), coverage));
        *best = coverage.max(*best);
    }

    pub fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|(name, (part, coverage))| self.enter(name, part, *coverage));
    }

    /// The answers that a pass says too little about. A gradient may truly be zero, as a bias's is before a norm.
    pub fn gaps(&self) -> impl Iterator<Item = (&str, Coverage)> {
        let has_any = self.0.values().any(|(_, coverage)| *coverage == Coverage::Judged);
        let is_gap = move |part: &Part, coverage| match coverage {
            Coverage::Judged => false,
            Coverage::Zero => *part == Part::Forward || !has_any,
            _ => true,
        };
        self.0.iter().filter(move |(_, (part, best))| is_gap(part, *best)).map(|(name, (_, best))| (&**name, *best))
    }

    pub fn why_not_judged(&self) -> Option<String> {
        let Some((_, cause)) = self.gaps().next() else {
            return self.0.is_empty().then(|| "no answer was compared".into());
        };
        let names = listed(self.gaps().filter(|(_, other)| *other == cause).map(|(name, _)| name))?;
        Some(match cause {
            Coverage::Refused => format!("it refuses every call that asks for {names}"),
            Coverage::SharedWithReference => format!(
                "the reference fails too, and in the same way, at {names}. That is PyTorch's own error on this device \
                 and in this dtype; try another"
            ),
            Coverage::Zero => format!("zeros would pass for {names}, since the reference gives nothing else"),
            Coverage::ZerosWouldPass | Coverage::Judged => {
                format!("zeros would pass for most of {names}; try other inputs or sizes, or a finer --dtype")
            }
        })
    }

    /// The gradients that were zero in every case.
    pub fn zeros(&self) -> Option<String> {
        listed(self.0.iter().filter(|(_, (_, best))| *best == Coverage::Zero).map(|(name, _)| &**name))
    }
}

/// Nothing, if there are none.
pub fn listed<'a>(names: impl Iterator<Item = &'a str>) -> Option<String> {
    let names: Vec<String> = names.map(|name| format!("`{name}`")).collect();
    match names.len() {
        0 => None,
        1..=MOST_NAMED => Some(names.join(", ")),
        count => Some(format!("{} and {} more", names[..MOST_NAMED].join(", "), count - MOST_NAMED)),
    }
}
