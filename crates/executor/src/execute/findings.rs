//! What a launch has found and gone on from.

use std::collections::HashMap;

use lltm_protocol::Severity;

use crate::{Fault, FaultKind};

/// Findings with equal keys are counted, and described only once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub kind: FaultKind,
    pub severity: Severity,
    /// The operation that is blamed.
    pub pc: usize,
    /// The earlier operation of a race.
    pub other_pc: Option<usize>,
}

impl Key {
    pub fn new(kind: FaultKind, pc: usize) -> Self {
        Self { kind, severity: kind.usual_severity(), pc, other_pc: None }
    }
}

#[derive(Default)]
pub struct Findings {
    /// In the order in which they were found.
    found: Vec<(Key, Fault)>,
    places: HashMap<Key, usize>,
}

impl Findings {
    pub fn is_empty(&self) -> bool {
        self.found.is_empty()
    }

    /// Counts it if it is known, and says whether it was.
    pub fn count_again(&mut self, key: Key, count: u64) -> bool {
        self.places.get(&key).map(|&place| self.found[place].1.count += count).is_some()
    }

    pub fn add(&mut self, key: Key, fault: Fault) {
        if !self.count_again(key, fault.count) {
            self.places.insert(key, self.found.len());
            self.found.push((key, Fault { severity: key.severity, ..fault }));
        }
    }

    pub fn append(&mut self, later: Self) {
        later.found.into_iter().for_each(|(key, fault)| self.add(key, fault));
    }

    /// One for each defect.
    pub fn into_faults(self) -> Vec<Fault> {
        // A read that came too early finds nothing there yet, and the missing barrier is the cause.
        let races = self.found.iter().filter(|(key, _)| key.kind == FaultKind::Race && key.severity == Severity::Fault);
        let early_reads: Vec<usize> = races.filter_map(|(key, _)| key.other_pc).collect();
        let mut faults: Vec<Fault> = Vec::new();
        let grave = self.found.iter().filter(|(key, _)| key.severity == Severity::Fault);
        let grave: Vec<Key> = grave.map(|&(key, _)| Key { severity: Severity::Warning, ..key }).collect();
        for (key, fault) in self.found.into_iter().filter(|(key, _)| !grave.contains(key)) {
            match faults.iter_mut().find(|known| known.is_same_defect(&fault)) {
                _ if key.kind == FaultKind::Uninitialised && early_reads.contains(&key.pc) => {}
                Some(known) => known.count += fault.count,
                None => faults.push(fault),
            }
        }
        faults
    }
}
