//! What a trial found wrong, in a form that tells one defect from another.

use crate::{
    Error, Result,
    gpu::{
        emulator,
        virtual_gpu::{Fault, FaultKind},
    },
};

/// Two failures with the same defect are taken to have one cause.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Defect {
    /// One that the emulator found, at these source lines.
    Fault { kind: FaultKind, origin: String },
    /// This tensor is wrong.
    Answer(&'static str),
    /// A margin or an input has changed.
    Guard,
    /// A launch was refused, or a GPU reported a fault.
    Launch,
}

#[derive(Debug, Clone)]
pub struct Failure {
    pub defect: Defect,
    pub message: String,
}

impl Failure {
    /// Any other error is no failure of the implementation, and stays an error.
    pub fn of(defect: Defect, error: Error) -> Result<Self> {
        if let Error::Failed(message) = error { Ok(Self { defect, message }) } else { Err(error) }
    }

    /// For an error from running an implementation.
    pub fn of_launch(error: Error) -> Result<Self> {
        Self::of(emulator::last_fault().map_or(Defect::Launch, |fault| Self::from(fault).defect), error)
    }

    /// It would cost its time limit again each time that it was met.
    pub fn is_hang(&self) -> bool {
        matches!(self.defect, Defect::Fault { kind: FaultKind::TimeLimit, .. })
    }
}

impl From<Fault> for Failure {
    fn from(Fault { kind, message, origin }: Fault) -> Self {
        Self { defect: Defect::Fault { kind, origin }, message }
    }
}
