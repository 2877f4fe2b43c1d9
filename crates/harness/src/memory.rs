//! Refusing work that cannot fit, before the kernel's out-of-memory killer does.

use std::fs::read_to_string;

use procfs::{Current, Meminfo, process::Process};

use crate::{Error, Result};

/// Bytes that this process could still use, given the machine and its container.
pub fn available() -> f64 {
    ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]
        .iter()
        .filter_map(|file| read_to_string(file).ok()?.trim().parse().ok())
        .chain(Meminfo::current().ok().and_then(|memory| memory.mem_available).map(|bytes| bytes as f64))
        .fold(isize::MAX as f64, f64::min)
}

/// The most resident memory that this process has held, in bytes.
pub fn peak_resident() -> Option<f64> {
    let kibibytes = Process::myself().ok()?.status().ok()?.vmhwm?;
    Some(kibibytes as f64 * 1024.0)
}

/// Sizes are `f64` so that no product of the user's numbers overflows.
pub fn require(what: &str, bytes: f64, limit: f64) -> Result<()> {
    if bytes <= limit {
        return Ok(());
    }
    Err(Error::Invalid(format!("{what} needs about {} of memory, and the limit here is {}", gib(bytes), gib(limit))))
}

fn gib(bytes: f64) -> String {
    match bytes / f64::from(1 << 30) {
        huge if huge >= 1e6 => format!("{huge:.1e} GiB"),
        size => format!("{size:.1} GiB"),
    }
}
