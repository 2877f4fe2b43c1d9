//! The crate's one error type. Its variants map to the program's exit codes.

use std::{fmt::Display, path::Path};

/// Why a call failed. The message names the cause and, where there is one, the remedy.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A wrong answer, a kernel fault or a regression.
    #[error("{0}")]
    Failed(String),
    /// A bad argument, tensor or file.
    #[error("{0}")]
    Invalid(String),
    /// Something needed is not on this machine.
    #[error("{0}")]
    Unavailable(String),
    /// libtorch refused an operation, for instance for lack of memory.
    #[error("libtorch: {0}")]
    Torch(String),
    /// The user pressed Ctrl-C.
    #[error("interrupted")]
    Interrupted,
}

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

const FAULT_MARK: &str = "kernel fault: ";

impl Error {
    pub(crate) fn exit_code(&self) -> u8 {
        match self {
            Self::Failed(_) => 1,
            Self::Invalid(_) | Self::Torch(_) => 2,
            Self::Unavailable(_) => 3,
            Self::Interrupted => 130,
        }
    }

    /// The text to raise inside libtorch. A kernel's fault is marked, so that it comes back as one.
    pub(crate) fn for_libtorch(&self) -> String {
        match self {
            Self::Failed(text) => format!("{FAULT_MARK}{text}"),
            Self::Torch(text) => text.clone(),
            other => other.to_string(),
        }
    }

    pub(crate) fn from_libtorch(text: &str) -> Self {
        // What follows is a C++ backtrace.
        let text = text.split("\nException raised from").next().unwrap_or_default().trim();
        text.strip_prefix(FAULT_MARK).map_or_else(|| Self::Torch(text.into()), |fault| Self::Failed(fault.into()))
    }

    pub(crate) fn file(path: &Path, cause: impl Display) -> Self {
        Self::Invalid(format!("{}: {cause}", path.display()))
    }
}

impl From<tch::TchError> for Error {
    fn from(error: tch::TchError) -> Self {
        match error {
            tch::TchError::Torch(text) => Self::from_libtorch(&text),
            other => Self::Torch(other.to_string()),
        }
    }
}
