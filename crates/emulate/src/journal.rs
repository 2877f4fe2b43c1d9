//! What the processes of one session report.

use std::{
    fs::{self, File},
    path::Path,
};

use lltm_protocol::{
    Fault, Profile,
    control::{FAULTS_FILE, PROFILE_EXTENSION, SETUP_FILE, UNAVAILABLE_FILE},
};

use crate::{Error, Result};

/// What the processes of one session have left in its journal.
pub struct Journal {
    pub faults: Vec<Fault>,
    pub profile: Profile,
}

impl Journal {
    pub fn read(folder: &Path) -> Result<Self> {
        let entries = fs::read_dir(folder).map_err(|cause| Error::file(folder, cause))?;
        let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        paths.sort();
        let mut journal = Self { faults: Vec::new(), profile: Profile::default() };
        for path in paths {
            let text = || fs::read_to_string(&path).map_err(|cause| Error::file(&path, cause));
            let damaged = |cause| Error::file(&path, cause);
            if path.ends_with(FAULTS_FILE) {
                for line in text()?.lines() {
                    journal.faults.push(serde_json::from_str(line).map_err(damaged)?);
                }
            } else if path.extension().is_some_and(|extension| extension == PROFILE_EXTENSION) {
                journal.profile.add(serde_json::from_str(&text()?).map_err(damaged)?);
            }
        }
        match fs::read_to_string(folder.join(UNAVAILABLE_FILE)) {
            Ok(message) if journal.faults.iter().all(Fault::is_limitation) => Err(Error::Unavailable(message)),
            _ => Ok(journal),
        }
    }

    /// Whether a process is waiting for PyTorch's hooks to be compiled. That time must not count towards a hang.
    pub fn is_setting_up(folder: &Path) -> bool {
        File::open(folder.join(SETUP_FILE)).is_ok_and(|file| file.try_lock().is_err())
    }
}
