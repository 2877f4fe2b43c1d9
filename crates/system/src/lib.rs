//! What every program here needs of the machine: files, child processes and nvcc.

pub mod files;
mod outputs;
pub mod process;
pub mod scratch;

use std::{fmt, path::Path};

pub use lltm_nvcc as nvcc;

/// Why a call failed. The message names the cause and, where there is one, the remedy.
#[derive(Debug, Clone, PartialEq)]
pub enum Error {
    /// A bad argument or file.
    Invalid(String),
    /// Something needed is not on this machine.
    Unavailable(String),
}

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Trouble with one file.
    pub fn file(path: &Path, cause: impl fmt::Display) -> Self {
        Self::Invalid(format!("{}: {cause}", path.display()))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (Self::Invalid(message) | Self::Unavailable(message)) = self;
        out.write_str(message)
    }
}

impl std::error::Error for Error {}
