//! The crate's one error type. Its variants map to exit codes.

use std::{fmt, path::Path};

/// Why a run did not pass. The message names the cause and, where there is one, the remedy.
#[derive(Debug, Clone, PartialEq)]
pub enum Error {
    /// A kernel had a fault.
    Failed(String),
    /// A bad argument or file, or a program that could not be judged.
    Invalid(String),
    /// Something needed is not on this machine.
    Unavailable(String),
}

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// What the program exits with.
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Failed(_) => 1,
            Self::Invalid(_) => 2,
            Self::Unavailable(_) => 3,
        }
    }

    pub(crate) fn file(path: &Path, cause: impl fmt::Display) -> Self {
        lltm_system::Error::file(path, cause).into()
    }
}

impl From<lltm_system::Error> for Error {
    fn from(error: lltm_system::Error) -> Self {
        match error {
            lltm_system::Error::Invalid(message) => Self::Invalid(message),
            lltm_system::Error::Unavailable(message) => Self::Unavailable(message),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (Self::Failed(message) | Self::Invalid(message) | Self::Unavailable(message)) = self;
        out.write_str(message)
    }
}

impl std::error::Error for Error {}
