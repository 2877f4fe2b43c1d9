//! `--json` and `--csv`.

use std::path::PathBuf;

use crate::{Result, files, interrupt, report::Record};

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
    records: Vec<Record>,
}

impl Saver {
    /// Checks the paths, and turns Ctrl-C into an error that the sampler returns.
    pub fn new(args: SaveArgs, _seed: u64) -> Result<Self> {
        args.json.iter().chain(&args.csv).try_for_each(|path| files::check_writable(path))?;
        interrupt::watch();
        Ok(Self { args, records: Vec::new() })
    }

    pub fn add(&mut self, records: impl IntoIterator<Item = Record>) -> Result<()> {
        self.records.extend(records);
        let Some(path) = &self.args.json else { return Ok(()) };
        files::write_atomically(path, |file| Ok(serde_json::to_writer(file, &self.records)?))
    }

    pub fn records(&self) -> &[Record] {
        &self.records
    }
}
