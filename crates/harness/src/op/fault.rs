//! What an implementation did wrong, in a form that tells one defect from another.

use serde::{Deserialize, Serialize};

use crate::{
    Error,
    gpu::{
        emulator,
        virtual_gpu::{self, FaultKind},
    },
};

/// Two faults with the same defect are taken to have one cause.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Defect {
    /// One that the emulator found, at these source lines.
    Kernel {
        kind: FaultKind,
        origin: String,
    },
    /// This tensor is wrong.
    Answer(String),
    /// A margin or an input has changed.
    Guard,
    /// A launch was refused, or a GPU reported a fault.
    Launch,
    /// A result was not ready on the current stream.
    Stream,
    /// A result is no plain tensor, or a later call has changed it.
    Ownership,
    NoBackward,
    /// The user's Python raised at this line.
    Exception {
        origin: String,
    },
    /// Its process ended, with this wait status.
    Death {
        status: i32,
    },
    /// Its process gave no sign of progress.
    Hang,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Fault {
    pub defect: Defect,
    pub message: String,
}

impl Fault {
    pub fn new(defect: Defect, message: impl Into<String>) -> Self {
        Self { defect, message: message.into() }
    }

    pub fn is_exception(&self) -> bool {
        matches!(self.defect, Defect::Exception { .. })
    }

    pub fn first_line(&self) -> &str {
        self.message.lines().next().unwrap_or_default()
    }

    /// It would cost its time limit again each time that it was met.
    pub fn is_hang(&self) -> bool {
        matches!(self.defect, Defect::Hang | Defect::Kernel { kind: FaultKind::TimeLimit, .. })
    }
}

impl From<virtual_gpu::Fault> for Fault {
    fn from(virtual_gpu::Fault { kind, message, origin, .. }: virtual_gpu::Fault) -> Self {
        Self { defect: Defect::Kernel { kind, origin }, message }
    }
}

/// Why work on an implementation ended early.
#[derive(Debug, Clone)]
pub enum Stop {
    Fault(Fault),
    /// The implementation is not to blame.
    Error(Error),
}

pub type Attempt<T> = Result<T, Stop>;

impl Stop {
    pub fn into_fault(self) -> Result<Fault, Error> {
        match self {
            Self::Fault(fault) => Ok(fault),
            Self::Error(error) => Err(error),
        }
    }
}

impl From<Fault> for Stop {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

/// In this process, only a launch fails with [`Error::Failed`].
impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        let Error::Failed(message) = error else { return Self::Error(error) };
        Fault::new(emulator::last_fault().map_or(Defect::Launch, |fault| Fault::from(fault).defect), message).into()
    }
}

impl From<tch::TchError> for Stop {
    fn from(error: tch::TchError) -> Self {
        Error::from(error).into()
    }
}

impl From<Stop> for Error {
    fn from(stop: Stop) -> Self {
        stop.into_fault().map_or_else(|error| error, |fault| Self::Failed(fault.message))
    }
}
