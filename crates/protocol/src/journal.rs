//! The folder in which the processes of one session report.
//!
//! [`ENTRIES_FILE`] has its full size from the start, and each process maps it before it runs a kernel. Reporting
//! then needs no disk space, descriptor or permission. The file is a [`Header`], and then a line of JSON for each
//! [`Entry`] with its number. An entry is counted before it is written, so the reader knows of one that did not fit or was cut short.

use std::{fmt, sync::atomic::AtomicU64};

use serde::{Deserialize, Serialize};

use crate::{Fault, FaultKind, Severity};

/// The file of entries.
pub const ENTRIES_FILE: &str = "entries";
/// Its size.
pub const ENTRIES_FILE_BYTES: usize = 1 << 20;
/// The most entries that it holds.
pub const MOST_ENTRIES: usize = 1024;
/// The file on which a process holds a shared lock while it waits for the hooks.
pub const SETUP_FILE: &str = "setup";
/// The extension of the files that each hold a `KernelProfile`. Their names sort by age.
pub const PROFILE_EXTENSION: &str = "profile";

/// While this file exists, launches run whole and are not profiled.
pub const UNPROFILED_FILE: &str = "unprofiled";

/// The file with a line of JSON for each different [`LaunchNote`]. No verdict depends on it.
pub const LAUNCHES_FILE: &str = "launches";

/// That a kernel was launched.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LaunchNote {
    /// The kernel's name.
    pub kernel: String,
    /// The grid and the block, if they were refused.
    pub refused: Option<String>,
}

/// The start of [`ENTRIES_FILE`].
#[derive(Debug)]
#[repr(C)]
pub struct Header {
    /// The bytes after the header that have been claimed. It may exceed the file's size.
    pub claimed_bytes: AtomicU64,
    /// All entries, written or not.
    pub entries: AtomicU64,
    /// How often a fault has happened, that has been neither withdrawn nor ignored.
    pub faults: AtomicU64,
    /// How often each entry has happened, by its number. One that has been withdrawn is back at zero.
    pub counts: [AtomicU64; MOST_ENTRIES],
}

impl Header {
    /// Splits the file's bytes into its header and its lines.
    pub fn split(file: &[u8]) -> Option<(Self, &[u8])> {
        let (header, lines) = file.split_at_checked(size_of::<Self>())?;
        let (&[claimed_bytes, entries, faults], counts) = header.as_chunks().0.split_first_chunk()?;
        let word = |bytes| AtomicU64::new(u64::from_ne_bytes(bytes));
        let counts = std::array::from_fn(|index| word(counts[index]));
        Some((Self { claimed_bytes: word(claimed_bytes), entries: word(entries), faults: word(faults), counts }, lines))
    }
}

/// What one process has found.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    /// As it first happened.
    pub fault: Fault,
    /// pytest's current test at that time.
    pub test: Option<String>,
    /// Whether an `--ignore` matches it.
    pub is_ignored: bool,
}

impl Finding {
    /// Whether it counts in [`Header::faults`].
    pub fn is_fault(&self) -> bool {
        self.fault.severity == Severity::Fault && !self.is_ignored
    }

    /// What it is, as a report's first words say.
    pub fn heading(&self) -> &'static str {
        let is_kernels = !self.fault.kernel.is_empty() && self.fault.kind != FaultKind::UnreadError;
        match self.fault.severity {
            Severity::Warning => "warning",
            Severity::NotJudged if self.fault.kind == FaultKind::Limit => "not judged",
            Severity::NotJudged => "not supported",
            Severity::Fault if is_kernels => "kernel fault",
            Severity::Fault => "fault",
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}: {}", self.heading(), self.fault)?;
        self.test.as_ref().map_or(Ok(()), |test| write!(out, "\n  during {test}"))
    }
}

/// One report.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    /// A defect of the program, or something that the emulator lacks.
    Finding(Finding),
    /// What a process needed and did not find on this machine, with the remedy.
    Unavailable(String),
    /// Why a kernel's counts could not be saved.
    ProfileLost(String),
}
