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

    pub fn add(&self, entry: &Entry) {
        self.header.kernel_faults.fetch_add(entry.is_kernel_fault().into(), Relaxed);
        self.header.entries.fetch_add(1, Relaxed);
        // The first newline ends an entry whose writer was killed.
        let line = format!("\n{}\n", serde_json::to_string(entry).unwrap_or_default());
        let start = self.header.claimed_bytes.fetch_add(line.len() as u64, Relaxed) as usize;
        for (place, byte) in self.lines.iter().skip(start).zip(line.bytes()) {
            place.store(byte, Relaxed);
        }
    }
}
