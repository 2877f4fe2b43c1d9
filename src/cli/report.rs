//! `report`.

use std::{io::Write, path::PathBuf};

use super::{output, paths::OutputPath, tune::keep_sound};
use crate::{
    Error, Result, files,
    report::{
        html::{self, Source},
        json,
    },
    tune::{self, log, summary},
};

/// A browser struggles with the plots of more.
const MOST_RECORDS: usize = 2000;
const MOST_SEARCHES: usize = 200;

#[derive(clap::Args)]
pub struct Args {
    /// Result files, from --json, and tuning logs, from --log
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The page to write
    #[arg(short, long, value_name = "PAGE.html")]
    output: OutputPath,
}

pub fn run(args: Args) -> Result<()> {
    let mut sources = Vec::new();
    let mut records = 0;
    let mut entries: Option<Vec<_>> = None;
    for path in &args.files {
        if log::is_log(path) {
            entries.get_or_insert_default().extend(keep_sound(path, log::read(path)?));
            continue;
        }
        let results = json::read(path)?;
        records += results.records.len();
        if records > MOST_RECORDS {
            return Err(Error::file(path, format!("this makes {records} records, and a page holds {MOST_RECORDS}")));
        }
        sources.push(Source { name: short_name(path, &args.files), results });
    }
    let mut sections = if sources.is_empty() { Vec::new() } else { html::sections(&sources)? };
    if let Some(standings) = entries.map(tune::standings) {
        if standings.len() > MOST_SEARCHES {
            let count = standings.len();
            return Err(Error::Invalid(format!("the logs hold {count} searches, and a page holds {MOST_SEARCHES}")));
        }
        sections.push(html::tuning::section(standings.iter().map(summary::for_page).collect())?);
    }
    let page = html::page(&sections);
    files::write_atomically(&args.output, |file| file.write_all(page.as_bytes()))?;
    output::note(format!("wrote {}", args.output.display()));
    Ok(())
}

/// The file's name, or its whole path if another file has that name too.
fn short_name(path: &std::path::Path, all: &[PathBuf]) -> String {
    let is_unique = all.iter().filter(|other| other.file_name() == path.file_name()).count() == 1;
    path.file_name().filter(|_| is_unique).unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}
