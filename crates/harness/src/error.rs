//! The one error type of all that uses libtorch. Its variants map to the program's exit codes.

use std::{
    collections::VecDeque,
    fmt::Display,
    path::Path,
    sync::{Mutex, MutexGuard, PoisonError},
};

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
    /// There is no answer, through no fault of the input: a disk is full, or a check ran out of its budget.
    #[error("{0}")]
    NotJudged(String),
    /// Something needed is not on this machine.
    #[error("{0}")]
    Unavailable(String),
    /// libtorch refused an operation, for instance for lack of memory.
    #[error("libtorch: {0}")]
    Torch(String),
    /// The user pressed Ctrl-C, or the process got SIGTERM.
    #[error("interrupted")]
    Interrupted,
}

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Put before a kernel's fault in a C++ exception's message, for PyTorch's users to read.
const FAULT_LABEL: &str = "kernel fault: ";
const MOST_THROWN_FAULTS: usize = 64;

/// The latest kernel faults that were thrown as C++ exceptions, oldest first.
///
/// tch keeps nothing of an exception but its message, so the typed error waits here with the whole message as its key.
/// The table is global because libtorch runs a GPU's backward on another thread than the one that gets the exception.
/// An entry whose exception never comes back, as when Python catches it, is harmless: no other error has its key.
static THROWN_FAULTS: Mutex<VecDeque<ThrownFault>> = Mutex::new(VecDeque::new());

struct ThrownFault {
    key: String,
    error: Error,
}

fn thrown_faults() -> MutexGuard<'static, VecDeque<ThrownFault>> {
    THROWN_FAULTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An exception's message, without the C++ backtrace that libtorch may have added.
fn without_backtrace(message: &str) -> &str {
    message.split("\nException raised from").next().unwrap_or_default().trim()
}

impl Error {
    #[doc(hidden)]
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Failed(_) => 1,
            Self::Invalid(_) | Self::NotJudged(_) | Self::Torch(_) => 2,
            Self::Unavailable(_) => 3,
            Self::Interrupted => crate::interrupt::exit_code(),
        }
    }

    /// The message of the exception that carries this error through libtorch. [`from_libtorch`](Self::from_libtorch)
    /// gives a kernel's fault back as [`Failed`](Self::Failed), and any other error as [`Torch`](Self::Torch).
    pub(crate) fn for_libtorch(&self) -> String {
        match self {
            Self::Failed(text) => {
                let message = format!("{FAULT_LABEL}{text}");
                let (key, mut thrown) = (without_backtrace(&message), thrown_faults());
                thrown.retain(|fault| fault.key != key);
                if thrown.len() == MOST_THROWN_FAULTS {
                    thrown.pop_front();
                }
                thrown.push_back(ThrownFault { key: key.into(), error: Self::Failed(text.trim_end().into()) });
                message
            }
            Self::Torch(text) => text.clone(),
            other => other.to_string(),
        }
    }

    pub(crate) fn from_libtorch(message: &str) -> Self {
        let message = without_backtrace(message);
        // The entry stays, since several threads may have thrown the same fault.
        let thrown = thrown_faults().iter().find(|fault| fault.key == message).map(|fault| fault.error.clone());
        thrown.unwrap_or_else(|| Self::Torch(message.into()))
    }

    #[doc(hidden)]
    pub fn file(path: &Path, cause: impl Display) -> Self {
        Self::Invalid(format!("{}: {cause}", path.display()))
    }
}

impl From<lltm_system::Error> for Error {
    fn from(error: lltm_system::Error) -> Self {
        match error {
            lltm_system::Error::Invalid(text) => Self::Invalid(text),
            lltm_system::Error::Unavailable(text) => Self::Unavailable(text),
        }
    }
}

impl From<lltm_emulate::Error> for Error {
    fn from(error: lltm_emulate::Error) -> Self {
        match error {
            lltm_emulate::Error::Failed(text) => Self::Failed(text),
            lltm_emulate::Error::Invalid(text) => Self::Invalid(text),
            lltm_emulate::Error::Unavailable(text) => Self::Unavailable(text),
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    fn caught_by_tch(message: &str) -> Error {
        tch::TchError::Torch(format!("{message}\nException raised from apply at node.cpp:18\nframe #0")).into()
    }

    #[test]
    fn a_fault_thrown_on_another_thread_comes_back_as_one() {
        let throw = || Error::Failed("a race\n  in kernel k".into()).for_libtorch();
        let message = std::thread::spawn(throw).join().unwrap();
        assert_eq!(message, "kernel fault: a race\n  in kernel k");
        for error in [caught_by_tch(&message), Error::from_libtorch(&message)] {
            assert!(matches!(&error, Error::Failed(text) if text == "a race\n  in kernel k"), "{error:?}");
        }
    }

    #[test]
    fn no_other_exception_is_taken_for_a_fault() {
        let _swallowed = Error::Failed("a trap".into()).for_libtorch();
        let invalid = Error::Invalid("a wrong shape".into()).for_libtorch();
        for message in ["out of memory", "a trap", "kernel fault: not one of ours", &invalid] {
            let error = caught_by_tch(message);
            assert!(matches!(&error, Error::Torch(text) if text == message), "{error:?}");
        }
    }
}
