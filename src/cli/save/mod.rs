//! `--json` and `--csv`.

mod provenance;

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use super::output;
use crate::{
    Error, Result, files, interrupt,
    report::{Ceiling, Record, Results, csv, json, summary},
};

#[derive(clap::Args, Debug, Clone, Default)]
pub struct SaveArgs {
    /// Save the results, with every sample, as JSON
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Save the results as CSV
    #[arg(long, value_name = "FILE")]
    pub csv: Option<PathBuf>,
}

/// Keeps the files up to date as records arrive, so that a run that dies loses nothing finished.
pub struct Saver {
    args: SaveArgs,
    results: Results,
    holds_warnings: bool,
}

impl Saver {
    /// Checks the paths, and turns Ctrl-C into an error that the sampler returns.
    pub fn new(args: SaveArgs, seed: u64) -> Result<Self> {
        args.json.iter().chain(&args.csv).try_for_each(|path| files::check_writable(path))?;
        if let (Some(json), Some(csv)) = (&args.json, &args.csv)
            && is_same_file(json, csv)
        {
            return Err(Error::file(json, "--json and --csv need a file each"));
        }
        interrupt::watch();
        Ok(Self { args, results: provenance::empty_results(seed), holds_warnings: false })
    }

    /// Refuses at once what might be too large for `compare` and `report` to read.
    pub fn require_room(&self, records: usize, samples: f64) -> Result<()> {
        let check = |path: &PathBuf| json::require_room(records, samples).map_err(|cause| Error::file(path, cause));
        self.args.json.iter().try_for_each(check)
    }

    /// Saves the records, and warns of those whose times cannot be trusted.
    pub fn add(&mut self, records: impl IntoIterator<Item = Record>) -> Result<()> {
        let known = self.records().len();
        self.results.records.extend(records);
        if !self.holds_warnings {
            warn(&self.records()[known..]);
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
        warn(self.records());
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
        // Both are tried, since they may be on different disks.
        let json = self
            .args
            .json
            .as_ref()
            .map_or(Ok(()), |path| files::write_atomically(path, |file| json::write(&self.results, file)));
        let csv = (self.args.csv.as_ref())
            .map_or(Ok(()), |path| files::write_atomically(path, |file| csv::write(self.records(), file)));
        json.and(csv)
    }
}

fn warn(records: &[Record]) {
    let mut said = HashSet::new();
    let warnings = records.iter().flat_map(summary::warnings).filter(|warning| said.insert(warning.clone()));
    warnings.for_each(|warning| output::note(format!("warning: {warning}")));
}

/// Whether two paths lead to one file, which need not exist yet.
pub fn is_same_file(first: &Path, second: &Path) -> bool {
    let resolve = |path: &Path| {
        let path = std::path::absolute(path).ok()?;
        path.canonicalize().ok().or_else(|| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?)))
    };
    resolve(first).is_some_and(|first| Some(first) == resolve(second))
}
