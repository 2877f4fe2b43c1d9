//! Temporary folders that outlive a killed run only until the next one.

use std::{
    env,
    fs::{self, File},
    io,
    path::Path,
};

use tempfile::TempDir;

const PREFIX: &str = "lltm-";
/// It is made once the lock is held, and tells our folders from others with such a name.
const MARK: &str = ".lltm-scratch";

/// A folder in `TMPDIR`, which is removed when this is dropped.
pub struct ScratchFolder {
    folder: TempDir,
    /// It tells other runs that the folder is in use.
    _lock: File,
}

impl ScratchFolder {
    /// `purpose` goes into its name.
    pub fn new(purpose: &str) -> io::Result<Self> {
        remove_abandoned();
        let folder = tempfile::Builder::new().prefix(&format!("{PREFIX}{purpose}-")).tempdir()?;
        let lock = File::open(&folder)?;
        // Where there are no locks, no other run can take one and remove the folder.
        let _ = lock.lock();
        File::create(folder.path().join(MARK))?;
        Ok(Self { folder, _lock: lock })
    }

    /// It is absolute.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

fn remove_abandoned() {
    for entry in fs::read_dir(env::temp_dir()).into_iter().flatten().flatten() {
        let is_ours = entry.file_name().to_string_lossy().starts_with(PREFIX) && entry.path().join(MARK).exists();
        if is_ours && File::open(entry.path()).is_ok_and(|folder| folder.try_lock().is_ok()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}
