//! All that goes into a compilation beside the file's own text, as the compiler itself tells it.

use std::{
    ffi::OsString,
    fs,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use super::cache::{hash, hash_bytes};

#[derive(Debug, PartialEq)]
pub struct Inputs {
    /// Those of the compiler's stages, and so also those that the environment adds.
    flags: String,
    /// In the order in which they are included.
    headers: Vec<Header>,
}

#[derive(Debug, PartialEq)]
struct Header {
    /// Within the stage, if it is there.
    path: PathBuf,
    /// Absent if it cannot be read.
    hash: Option<String>,
}

impl Inputs {
    pub fn new(flags: String, headers: impl Iterator<Item = PathBuf>, stage: &Path) -> Self {
        let header = |path: PathBuf| Header {
            hash: path.is_file().then(|| fs::read(&path).ok()).flatten().map(|bytes| hash_bytes(&bytes)),
            path: path.strip_prefix(stage).unwrap_or(&path).into(),
        };
        Self { flags, headers: headers.map(header).collect() }
    }

    /// It has no paths in it, so it stays the same when the folder moves, and on a machine that is set up alike.
    pub fn fingerprint(&self) -> String {
        let headers = self.headers.iter().filter_map(|header| header.hash.as_deref());
        hash(&[self.flags.as_str()].into_iter().chain(headers).collect::<Vec<_>>())
    }

    /// With the paths, which compiled code names. None if a change to some header would go unseen.
    pub fn cache_key(&self) -> Option<String> {
        self.headers.iter().all(|header| header.hash.is_some()).then(|| format!("{self:?}"))
    }
}

/// From what `nvcc --dryrun` prints: its stages' commands, without the names of files and programs.
pub fn flags_of_stages(dry_run: &str) -> String {
    let is_assignment = |line: &&str| line.split(' ').next().is_some_and(|first| first.contains('='));
    let commands = dry_run.lines().filter_map(|line| line.strip_prefix("#$ ")).filter(|line| !is_assignment(line));
    let is_definition = |word: &str| word.contains('=') && !word.replace('"', "").contains("=/");
    let is_flag = |word: &&str| !word.contains("tmpxft_") && (!word.contains('/') || is_definition(word));
    commands.flat_map(str::split_whitespace).filter(is_flag).collect::<Vec<_>>().join(" ")
}

/// From the rule that `nvcc -M` writes, which has one on each line after the first, with only its spaces escaped.
pub fn prerequisites(rule: &[u8]) -> impl Iterator<Item = PathBuf> {
    let path = |line: &[u8]| {
        let line = line.strip_suffix(b" \\").unwrap_or(line).trim_ascii_start();
        PathBuf::from(OsString::from_vec(line.iter().copied().filter(|&byte| byte != b'\\').collect()))
    };
    rule.split(|&byte| byte == b'\n').skip(1).filter(|line| !line.is_empty()).map(path)
}

/// From PTX's `.file` directives: the files that gave it code.
pub fn source_files(ptx: &str) -> impl Iterator<Item = PathBuf> {
    ptx.lines().filter_map(|line| line.trim_start().strip_prefix(".file")?.split('"').nth(1)).map(PathBuf::from)
}
