//! `--json` and `--csv`.

mod provenance;

use std::path::{Path, PathBuf};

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
        Ok(Self { args, results: provenance::empty_results(seed) })
    }

    /// Saves the records, and warns of those whose times cannot be trusted.
    pub fn add(&mut self, records: impl IntoIterator<Item = Record>) -> Result<()> {
        for record in records {
            summary::warnings(&record).iter().for_each(|warning| output::note(format!("warning: {warning}")));
            self.results.records.push(record);
        }
        self.save()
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
        let json = self.args.json.as_ref().map_or(Ok(()), |path| self.save_json(path));
        let csv = (self.args.csv.as_ref())
            .map_or(Ok(()), |path| files::write_atomically(path, |file| csv::write(self.records(), file)));
        json.and(csv)
    }

    fn save_json(&self, path: &Path) -> Result<()> {
        files::write_atomically(path, |file| json::write(&self.results, file))?;
        if self.records().len() > json::MOST_RECORDS || path.metadata().is_ok_and(|file| file.len() > json::MOST_BYTES)
        {
            output::note(format!("warning: {} is too large for `compare` and `report` to read", path.display()));
        }
        Ok(())
    }
}

/// Whether two paths lead to one file, which need not exist yet.
pub fn is_same_file(first: &Path, second: &Path) -> bool {
    let resolve = |path: &Path| {
        let path = std::path::absolute(path).ok()?;
        path.canonicalize().ok().or_else(|| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?)))
    };
    resolve(first).is_some_and(|first| Some(first) == resolve(second))
}
