//! A temporary folder with all that a compiler needs.

use std::{
    env, fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use lltm_system::scratch::ScratchFolder;

use super::Unit;
use crate::{Error, Result};

const SOURCE: &str = "kernel.cu";
/// The emulator knows this name, and leaves the lines of these headers out of its reports.
const HEADERS: &str = "system-include";
const BESIDE: &str = "beside";
/// Several times what nvcc writes for a file that includes CUB.
const ROOM_BYTES: usize = 64 << 20;
/// nvcc's stages write about a dozen.
const ROOM_FILES: usize = 32;

pub struct Stage(ScratchFolder);

impl Stage {
    pub fn new(unit: &Unit, text: &str) -> Result<Self> {
        let stage = Self(ScratchFolder::new("compile").map_err(trouble)?);
        fs::create_dir(stage.path().join(HEADERS)).and_then(|()| fs::write(stage.source(), text)).map_err(trouble)?;
        // nvcc hands its arguments to a shell, so it gets the user's folder through a link with a plain name.
        if let Some(beside) = std::path::absolute(unit.path).map_err(|cause| Error::file(unit.path, cause))?.parent() {
            symlink(beside, stage.path().join(BESIDE)).map_err(trouble)?;
        }
        stage.add_headers(unit.headers).map(|()| stage)
    }

    pub fn add_headers(&self, headers: &[(&str, &str)]) -> Result<()> {
        headers
            .iter()
            .try_for_each(|(name, text)| fs::write(self.path().join(HEADERS).join(name), text))
            .map_err(trouble)
    }

    /// A compiler that meets a full disk may only crash, and then removes what it wrote. Writing also finds a quota.
    pub fn require_room(&self) -> Result<()> {
        let bytes = vec![0; ROOM_BYTES / ROOM_FILES];
        (0..ROOM_FILES)
            .try_for_each(|index| fs::write(self.path().join(format!("room-{index}")), &bytes))
            .map_err(trouble)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn source(&self) -> PathBuf {
        self.path().join(SOURCE)
    }

    pub fn include_folders(&self) -> [PathBuf; 2] {
        [HEADERS, BESIDE].map(|name| self.path().join(name))
    }
}

/// The file is not to blame.
pub fn trouble(cause: io::Error) -> Error {
    let folder = env::temp_dir();
    let megabytes = ROOM_BYTES >> 20;
    Error::NotJudged(format!(
        "cannot compile in {}: {cause}; free {megabytes} MiB on that disk, or set TMPDIR to another",
        folder.display()
    ))
}
