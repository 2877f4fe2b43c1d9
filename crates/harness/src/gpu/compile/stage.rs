//! A temporary folder with all that a compiler needs.

use std::{
    env,
    fs::{self, File},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use super::Unit;
use crate::{Error, Result};

const PREFIX: &str = "lltm-bench-compile-";
const SOURCE: &str = "kernel.cu";
/// The emulator knows this name, and leaves the lines of these headers out of its reports.
const HEADERS: &str = "system-include";
const BESIDE: &str = "beside";

pub struct Stage {
    folder: tempfile::TempDir,
    /// It tells other runs that the folder is in use.
    _lock: File,
}

impl Stage {
    pub fn new(unit: &Unit, text: &str) -> Result<Self> {
        remove_abandoned();
        let make = || {
            let folder = tempfile::Builder::new().prefix(PREFIX).tempdir()?;
            let lock = File::open(&folder)?;
            // Where there are no locks, no other run can take one and remove the folder.
            let _ = lock.lock();
            fs::create_dir(folder.path().join(HEADERS))?;
            fs::write(folder.path().join(SOURCE), text)?;
            // nvcc hands its arguments to a shell, so it gets the user's folder through a link with a plain name.
            if let Some(beside) = std::path::absolute(unit.path)?.parent() {
                symlink(beside, folder.path().join(BESIDE))?;
            }
            Ok::<_, std::io::Error>(Self { folder, _lock: lock })
        };
        let stage = make().map_err(|cause| Error::file(&env::temp_dir(), cause))?;
        stage.add_headers(unit.headers).map(|()| stage)
    }

    pub fn add_headers(&self, headers: &[(&str, &str)]) -> Result<()> {
        headers.iter().try_for_each(|(name, text)| {
            let path = self.path().join(HEADERS).join(name);
            fs::write(&path, text).map_err(|cause| Error::file(&path, cause))
        })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn source(&self) -> PathBuf {
        self.path().join(SOURCE)
    }

    pub fn include_folders(&self) -> [PathBuf; 2] {
        [HEADERS, BESIDE].map(|name| self.path().join(name))
    }
}

/// Those of runs that were killed. The source is written after the lock is taken.
fn remove_abandoned() {
    for entry in fs::read_dir(env::temp_dir()).into_iter().flatten().flatten() {
        let is_stage = entry.file_name().to_string_lossy().starts_with(PREFIX) && entry.path().join(SOURCE).exists();
        if is_stage && File::open(entry.path()).is_ok_and(|folder| folder.try_lock().is_ok()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}
