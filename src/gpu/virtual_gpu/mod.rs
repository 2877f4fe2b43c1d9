//! The virtual GPU, which is built from `emulator/` and carried in this program.

mod environment;
mod toolkit;

// The plain data that the emulator and this crate share.
#[path = "../../../emulator/card.rs"]
mod card;
#[path = "../../../emulator/control.rs"]
pub mod control;
#[path = "../../../emulator/fault.rs"]
mod fault;
#[path = "../../../emulator/launch.rs"]
mod launch;
#[path = "../../../emulator/profile.rs"]
mod profile;

use std::{fs, path::Path};

pub use card::*;
use control::{FAULTS_FILE, PROFILE_EXTENSION};
pub use environment::{Settings, prepare};
pub use fault::*;
pub use launch::*;
pub use profile::*;

use crate::{Error, Result};

/// The stand-ins for the runtime, the driver and NVML.
const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/virtual-gpu"));
/// Its soname, which is the driver's.
const DRIVER_NAME: &str = "libcuda.so.1";

/// The library under the soname `libcuda.so`, for loading into this process. cudarc then finds it, and no driver
/// seems to be installed. Under `emulate` it is a second copy, which shares nothing with the preloaded one.
pub fn library_for_this_process() -> Vec<u8> {
    let (mut library, soname) = (LIBRARY.to_vec(), format!("{DRIVER_NAME}\0"));
    // The loader's strings come before the code and its data.
    if let Some(start) = library.windows(soname.len()).position(|bytes| bytes == soname.as_bytes()) {
        library[start + "libcuda.so".len()] = 0;
    }
    library
}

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
        Ok(journal)
    }
}
