//! The log: JSON Lines that any number of processes append to. Every line stands alone.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::Entry;
use crate::{Error, Result};

const FORMAT: &str = "lltm-tuning";
const VERSION: u32 = 1;
const LINE_START: &str = r#"{"format":"lltm-tuning""#;
const MOST_BYTES: u64 = 512 << 20;

#[derive(Serialize, Deserialize)]
struct Line<T> {
    format: String,
    version: u32,
    #[serde(flatten)]
    content: T,
}

#[derive(Deserialize)]
struct Anything {}

#[derive(Default)]
pub struct Contents {
    pub entries: Vec<Entry>,
    /// Lines that were cut off or cannot be understood.
    pub damaged: usize,
}

pub fn is_log(path: &Path) -> bool {
    head(path).is_some_and(|head| head.lines().any(|line| line.starts_with(LINE_START) || version_of(line).is_some()))
}

/// A log may also be empty, or hold only the stump of its first line.
fn may_be_log(path: &Path) -> bool {
    is_log(path) || head(path).is_some_and(|head| LINE_START.starts_with(head.trim_end()))
}

fn head(path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    path.is_file().then(|| File::open(path))?.ok()?.take(1 << 16).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn version_of(line: &str) -> Option<u32> {
    serde_json::from_str::<Line<Anything>>(line).ok().filter(|line| line.format == FORMAT).map(|line| line.version)
}

pub fn read(path: &Path) -> Result<Contents> {
    if fs::metadata(path).map_err(|cause| Error::file(path, cause))?.len() > MOST_BYTES {
        return Err(Error::file(path, format!("larger than the limit of {} MiB", MOST_BYTES >> 20)));
    }
    if !may_be_log(path) {
        return Err(Error::file(path, "not a tuning log"));
    }
    let bytes = fs::read(path).map_err(|cause| Error::file(path, cause))?;
    let mut contents = Contents::default();
    for line in String::from_utf8_lossy(&bytes).lines().filter(|line| !line.trim().is_empty()) {
        // `cat` glues one log's first line to the stump that ends another.
        let start = line.rfind(LINE_START).unwrap_or(0);
        contents.damaged += usize::from(start > 0);
        match (version_of(&line[start..]), serde_json::from_str::<Line<Entry>>(&line[start..])) {
            (Some(VERSION), Ok(line)) => contents.entries.push(line.content),
            (Some(version), _) if version > VERSION => {
                return Err(Error::file(path, format!("its version is {version}, not {VERSION}; upgrade lltm-bench")));
            }
            _ => contents.damaged += 1,
        }
    }
    Ok(contents)
}

pub struct Log {
    path: PathBuf,
    file: File,
}

impl Log {
    /// Makes the file if it is missing, and returns what it holds.
    pub fn open(path: &Path) -> Result<(Self, Contents)> {
        if path.exists() && !may_be_log(path) {
            return Err(Error::file(path, "not a tuning log, so it is left as it is; give --log another name"));
        }
        let file = File::options().read(true).append(true).create(true).open(path);
        let file = file.map_err(|cause| Error::Invalid(format!("cannot write {}: {cause}", path.display())))?;
        Ok((Self { path: path.into(), file }, read(path)?))
    }

    pub fn append(&self, entry: &Entry) -> Result<()> {
        // Some cluster file systems have no locks. Each line is still a single appending write.
        let _ = self.file.lock();
        let written = self.write(entry);
        let _ = self.file.unlock();
        written.map_err(|cause| Error::Invalid(format!("cannot write {}: {cause}", self.path.display())))
    }

    fn write(&self, entry: &Entry) -> io::Result<()> {
        let mut last = [b'\n'];
        if let Some(offset) = self.file.metadata()?.len().checked_sub(1) {
            self.file.read_exact_at(&mut last, offset)?;
        }
        let line = serde_json::to_string(&Line { format: FORMAT.into(), version: VERSION, content: entry })?;
        let end_of_stump = if last == [b'\n'] { "" } else { "\n" };
        (&self.file).write_all(format!("{end_of_stump}{line}\n").as_bytes())
    }
}
