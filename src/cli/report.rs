//! `report`.

use std::{collections::HashMap, io::Write, path::PathBuf};

use super::{output, paths::OutputPath, tune::keep_sound};
use crate::{
    Error, Result,
    cell::cuda,
    files,
    report::{
        html::{self, Source, profile::Named},
        json, profile,
    },
    tune::{self, log, summary},
};

/// A browser struggles with the plots of more.
const MOST_RECORDS: usize = 2000;
const MOST_SEARCHES: usize = 200;

#[derive(clap::Args)]
pub struct Args {
    /// Result files and profiles, from --json, and tuning logs, from --log
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The page to write
    #[arg(short, long, value_name = "PAGE.html")]
    output: OutputPath,
    /// Where a profile's source files are, beside its own folder and the current one; may be repeated
    #[arg(long, value_name = "FOLDER")]
    source: Vec<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let mut sources = Vec::new();
    let mut profiles = Vec::new();
    let mut folders = args.source.clone();
    let mut records = 0;
    let mut entries: Option<Vec<_>> = None;
    for path in &args.files {
        if log::is_log(path) {
            entries.get_or_insert_default().extend(keep_sound(path, log::read(path)?));
            continue;
        }
        if profile::is_profile(path) {
            profiles.push(Named { name: short_name(path, &args.files), profile: profile::read(path)? });
            folders.extend(path.parent().map(Into::into));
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
    if !profiles.is_empty() {
        folders.push(".".into());
        let mut texts = HashMap::new();
        sections.push(html::profile::section(&profiles, &mut |line| {
            let text = texts.entry(line.file.clone()).or_insert_with(|| source_text(&line.file, &folders));
            Some(text.as_ref()?.lines().nth((line.line as usize).checked_sub(1)?)?.trim().into())
        })?);
    }
    let page = html::page(&sections);
    files::write_atomically(&args.output, |file| file.write_all(page.as_bytes()))?;
    output::note(format!("wrote {}", args.output.display()));
    Ok(())
}

/// A profile may come from anyone, so it can name only source files, and only in these folders.
fn source_text(name: &str, folders: &[PathBuf]) -> Option<String> {
    const EXTENSIONS: [&str; 7] = ["cu", "cuh", "h", "hpp", "cpp", "inl", "py"];
    const MOST_BYTES: u64 = 16 << 20;
    let is_source = !name.contains('/') && name.rsplit_once('.').is_some_and(|(_, own)| EXTENSIONS.contains(&own));
    let path = folders.iter().map(|folder| folder.join(name)).find(|path| is_source && path.is_file());
    let own = path.and_then(|path| files::read_bytes(&path, MOST_BYTES).ok());
    own.map(|bytes| String::from_utf8_lossy(&bytes).into()).or_else(|| cuda::built_in_text(name).map(Into::into))
}

/// The file's name, or its whole path if another file has that name too.
fn short_name(path: &std::path::Path, all: &[PathBuf]) -> String {
    let is_unique = all.iter().filter(|other| other.file_name() == path.file_name()).count() == 1;
    path.file_name().filter(|_| is_unique).unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}
