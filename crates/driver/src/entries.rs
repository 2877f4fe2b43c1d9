//! The writer's side of the journal's file of entries.

use std::{
    fs::File,
    io,
    path::Path,
    ptr,
    sync::atomic::{AtomicU8, Ordering::Relaxed},
};

use lltm_protocol::journal::{ENTRIES_FILE, ENTRIES_FILE_BYTES, Entry, Header};
use rustix::mm::{MapFlags, ProtFlags, mmap};

#[repr(C)]
pub struct Entries {
    header: Header,
    lines: [AtomicU8; ENTRIES_FILE_BYTES - size_of::<Header>()],
}

impl Entries {
    pub fn map(journal: &Path) -> io::Result<&'static Self> {
        let file = File::options().read(true).write(true).open(journal.join(ENTRIES_FILE))?;
        if file.metadata()?.len() != size_of::<Self>() as u64 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, has this type's size, and is never removed. Every field is atomic, so other
        // processes may write it too.
        Ok(unsafe { &*mmap(ptr::null_mut(), size_of::<Self>(), access, MapFlags::SHARED, &file, 0)?.cast() })
    }

    /// Changes an entry's count, and with `is_fault` that of all faults.
    pub fn count(&self, number: usize, change: i64, is_fault: bool) {
        let cells = is_fault.then_some(&self.header.faults).into_iter().chain(self.header.counts.get(number));
        cells.for_each(|cell| _ = cell.fetch_add(change as u64, Relaxed));
    }

    /// Gives the entry's number.
    pub fn add(&self, entry: &Entry, count: i64, is_fault: bool) -> usize {
        let number = self.header.entries.fetch_add(1, Relaxed) as usize;
        self.count(number, count, is_fault);
        // The first newline ends an entry whose writer was killed.
        let line = format!("\n{}\n", serde_json::to_string(&(number, entry)).unwrap_or_default());
        let start = self.header.claimed_bytes.fetch_add(line.len() as u64, Relaxed) as usize;
        for (place, byte) in self.lines.iter().skip(start).zip(line.bytes()) {
            place.store(byte, Relaxed);
        }
        number
    }
}
