//! `report`.

use std::{io::Write, path::PathBuf};

use super::{output, save::is_same_file};
use crate::{
    Error, Result, files,
    report::{
        html::{self, Source},
        json,
    },
};

/// A browser struggles with the plots of more.
const MOST_RECORDS: usize = 2000;

#[derive(clap::Args)]
pub struct Args {
    /// Result files, from --json
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The page to write
    #[arg(short, long, value_name = "PAGE.html")]
    output: PathBuf,
}

pub fn run(args: Args) -> Result<()> {
    files::check_writable(&args.output)?;
    let mut sources = Vec::new();
    let mut records = 0;
    for path in &args.files {
        if is_same_file(path, &args.output) {
            return Err(Error::file(path, "--output would overwrite this result file"));
        }
        let results = json::read(path)?;
        records += results.records.len();
        if records > MOST_RECORDS {
            return Err(Error::file(path, format!("this makes {records} records, and a page holds {MOST_RECORDS}")));
        }
        sources.push(Source { name: short_name(path, &args.files), results });
    }
    let page = html::page(&html::sections(&sources)?);
    files::write_atomically(&args.output, |file| file.write_all(page.as_bytes()))?;
    output::note(format!("wrote {}", args.output.display()));
    Ok(())
}

/// The file's name, or its whole path if another file has that name too.
fn short_name(path: &std::path::Path, all: &[PathBuf]) -> String {
    let is_unique = all.iter().filter(|other| other.file_name() == path.file_name()).count() == 1;
    path.file_name().filter(|_| is_unique).unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}
