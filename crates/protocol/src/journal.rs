//! The folder in which the processes of one session report.
//!
//! [`ENTRIES_FILE`] has its full size from the start, and each process maps it before it runs a kernel. Reporting
//! then needs no disk space, descriptor or permission. The file is a [`Header`], and then a line of JSON for each
//! [`Entry`]. An entry is counted before it is written, so the reader knows of one that did not fit or was cut short.

use std::sync::atomic::AtomicU64;

use serde::{Deserialize, Serialize};

use crate::Fault;

/// The file of entries.
pub const ENTRIES_FILE: &str = "entries";
/// Its size.
pub const ENTRIES_FILE_BYTES: usize = 256 << 10;
/// The file on which a process holds a shared lock while it waits for the hooks.
pub const SETUP_FILE: &str = "setup";
/// The extension of the files that each hold a `KernelProfile`. Their names sort by age.
pub const PROFILE_EXTENSION: &str = "profile";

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
    /// Those of them that are a kernel's fault.
    pub kernel_faults: AtomicU64,
}

impl Header {
    /// Splits the file's bytes into its header and its lines.
    pub fn split(file: &[u8]) -> Option<(Self, &[u8])> {
        let (header, lines) = file.split_at_checked(size_of::<Self>())?;
        let (&[claimed_bytes, entries, kernel_faults], _) = header.as_chunks() else { return None };
        let word = |bytes| AtomicU64::new(u64::from_ne_bytes(bytes));
        let header =
            Self { claimed_bytes: word(claimed_bytes), entries: word(entries), kernel_faults: word(kernel_faults) };
        Some((header, lines))
    }
}

/// One report.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    /// A kernel's fault, or something that the emulator lacks.
    Fault(Fault),
    /// What a process needed and did not find on this machine, with the remedy.
    Unavailable(String),
    /// Why a kernel's counts could not be saved.
    ProfileLost(String),
}

impl Entry {
    /// Whether it counts in [`Header::kernel_faults`].
    pub fn is_kernel_fault(&self) -> bool {
        matches!(self, Self::Fault(fault) if !fault.is_limitation())
    }
}
