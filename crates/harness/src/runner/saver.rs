//! The records of a run, and their files.

use std::{collections::HashSet, path::PathBuf};

use super::{Observer, provenance};
use crate::{
    Error, Result, files, interrupt,
    report::{Ceiling, Record, Results, csv, json, summary},
};

#[derive(Debug, Clone, Default)]
pub struct ResultFiles {
    pub json: Option<PathBuf>,
    pub csv: Option<PathBuf>,
}

/// Keeps the files up to date as records arrive, so that a run that dies loses nothing finished.
pub struct Saver<'a> {
    files: ResultFiles,
    results: Results,
    observer: &'a dyn Observer,
    holds_warnings: bool,
}

impl<'a> Saver<'a> {
    /// Turns Ctrl-C into an error that the sampler returns.
    pub fn new(files: ResultFiles, seed: u64, observer: &'a dyn Observer) -> Self {
        interrupt::watch();
        Self { files, results: provenance::empty_results(seed), observer, holds_warnings: false }
    }

    /// Refuses at once what might be too large for `compare` and `report` to read.
    pub fn require_room(&self, records: usize, samples: f64) -> Result<()> {
        let check = |path: &PathBuf| json::require_room(records, samples).map_err(|cause| Error::file(path, cause));
        self.files.json.iter().try_for_each(check)
    }

    /// Saves the records, and warns of those whose times cannot be trusted.
    pub fn add(&mut self, records: impl IntoIterator<Item = Record>) -> Result<()> {
        let known = self.records().len();
        self.results.records.extend(records);
        if !self.holds_warnings {
            self.warn(&self.records()[known..]);
        }
        self.save()
    }

    /// Joins another process's records to these, in order.
    pub fn absorb(&mut self, records: Vec<Record>) -> Result<()> {
        if self
            .records()
            .iter()
            .zip(&records)
            .any(|(own, other)| own.label() != other.label() || own.kernel_hash != other.kernel_hash)
        {
            return Err(Error::Invalid("a later process measured something else; did a file change meanwhile?".into()));
        }
        self.results.records.iter_mut().zip(records).for_each(|(own, other)| own.absorb(other));
        self.save()
    }

    /// For records that are not final when they are added.
    pub fn with_warnings_last(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.holds_warnings = true;
        let outcome = work(self);
        self.holds_warnings = false;
        self.warn(self.records());
        outcome
    }

    pub fn records(&self) -> &[Record] {
        &self.results.records
    }

    pub fn results(&self) -> &Results {
        &self.results
    }

    pub fn set_ceilings(&mut self, ceilings: Vec<Ceiling>) -> Result<()> {
        self.results.ceilings = ceilings;
        self.save()
    }

    fn save(&self) -> Result<()> {
        let save_json = |path: &PathBuf| files::write_atomically(path, |file| json::write(&self.results, file));
        let save_csv = |path: &PathBuf| files::write_atomically(path, |file| csv::write(self.records(), file));
        // Both are tried, since they may be on different disks.
        let json = self.files.json.iter().try_for_each(save_json);
        let csv = self.files.csv.iter().try_for_each(save_csv);
        Ok(json.and(csv)?)
    }

    fn warn(&self, records: &[Record]) {
        let mut said = HashSet::new();
        let warnings = records.iter().flat_map(summary::warnings).filter(|warning| said.insert(warning.clone()));
        warnings.for_each(|warning| self.observer.warn(&warning));
    }
}
