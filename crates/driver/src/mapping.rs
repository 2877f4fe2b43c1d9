//! The addresses of blocks. Each has two: the program's, which is closed to the host for good or at times, and a twin
//! through which the emulator works. None is ever unmapped, so a stale pointer never means a newer block.

use std::{
    ops::Range,
    ptr,
    sync::{PoisonError, RwLock},
};

use rustix::mm::{Advice, MapFlags, MremapFlags, ProtFlags, madvise, mmap_anonymous, mremap, mremap_fixed};

use super::{
    journal::session,
    signals,
    status::{Result, Status},
};

/// Left after each block, so that an overrun does not reach the next. It is a multiple of every page size.
const GAP_BYTES: u64 = 64 << 10;
/// Blocks are cut from mappings of at least this size, since a process may have only so many.
const CHUNK_BYTES: u64 = 256 << 20;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    DeviceOnly,
    WithHost,
}

struct Chunk {
    sharing: Sharing,
    addresses: Range<u64>,
    twin: u64,
    next: u64,
}

static CHUNKS: RwLock<Vec<Chunk>> = RwLock::new(Vec::new());

pub fn page_bytes() -> u64 {
    // SAFETY: it only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

fn map(bytes: u64, access: ProtFlags, flags: MapFlags) -> Result<u64> {
    // SAFETY: a new anonymous mapping touches nothing that exists.
    let start = unsafe { mmap_anonymous(ptr::null_mut(), bytes as usize, access, flags | MapFlags::NORESERVE) };
    start.map(|start| start as u64).map_err(|_| Status::OutOfMemory)
}

/// Memory that can be mapped again elsewhere.
pub fn map_shared(bytes: u64) -> Result<u64> {
    map(bytes, READ_WRITE, MapFlags::SHARED)
}

/// Makes a block's twin show memory from [`map_shared`].
///
/// # Safety
/// Both ranges must be the emulator's own.
pub unsafe fn map_again(source: u64, twin: u64, bytes: u64) -> Result {
    // SAFETY: an old size of zero leaves the source as it is.
    let mapped = unsafe { mremap_fixed(source as _, 0, bytes as usize, MremapFlags::MAYMOVE, twin as _) };
    mapped.map(drop).map_err(|_| Status::OutOfMemory)
}

/// Undoes [`map_again`].
///
/// # Safety
/// The range must be in a twin.
pub unsafe fn map_blank(twin: u64, bytes: u64) -> Result {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
    // SAFETY: the addresses stay mapped.
    unsafe { mmap_anonymous(twin as _, bytes as usize, READ_WRITE, flags) }.map(drop).map_err(|_| Status::OutOfMemory)
}

fn new_chunk(sharing: Sharing, bytes: u64) -> Result<Chunk> {
    let twin = match sharing {
        Sharing::DeviceOnly => map(bytes, READ_WRITE, MapFlags::PRIVATE)?,
        Sharing::WithHost => map_shared(bytes)?,
    };
    let start = match sharing {
        // lltm-bench's own process has no use for a handler of signals.
        _ if session().is_none() => twin,
        Sharing::DeviceOnly => map(bytes, ProtFlags::empty(), MapFlags::PRIVATE)?,
        Sharing::WithHost => {
            // SAFETY: an old size of zero maps the same pages once more.
            unsafe { mremap(twin as _, 0, bytes as usize, MremapFlags::MAYMOVE) }.map_or(twin, |start| start as u64)
        }
    };
    Ok(Chunk { sharing, addresses: start..start + bytes, twin, next: start })
}

/// Gives the program's address and the twin's. The alignment is a power of two.
pub fn reserve(sharing: Sharing, bytes: u64, alignment: u64) -> Result<(u64, u64)> {
    let length = bytes.checked_next_multiple_of(GAP_BYTES).and_then(|bytes| bytes.checked_add(GAP_BYTES + alignment));
    let length = length.ok_or(Status::OutOfMemory)?.next_multiple_of(GAP_BYTES);
    if session().is_some() {
        signals::install();
    }
    let mut chunks = CHUNKS.write().unwrap_or_else(PoisonError::into_inner);
    let fits = |chunk: &Chunk| chunk.sharing == sharing && chunk.addresses.end - chunk.next >= length;
    let index = match chunks.iter().rposition(fits) {
        Some(index) => index,
        None => {
            chunks.push(new_chunk(sharing, length.max(CHUNK_BYTES))?);
            chunks.len() - 1
        }
    };
    let chunk = &mut chunks[index];
    let start = chunk.next.next_multiple_of(alignment.max(1));
    chunk.next += length;
    Ok((start, chunk.twin + (start - chunk.addresses.start)))
}

/// Gives a block's pages back to the system.
pub fn release(sharing: Sharing, twin: u64, bytes: u64) {
    let advice = if sharing == Sharing::WithHost { Advice::LinuxRemove } else { Advice::LinuxDontNeed };
    // SAFETY: the range is one block's, which has been freed.
    let _ = unsafe { madvise(twin as _, bytes as usize, advice) };
}

fn with_chunk<T>(address: u64, action: impl FnOnce(&Chunk) -> T) -> Option<T> {
    let chunks = CHUNKS.read().unwrap_or_else(PoisonError::into_inner);
    chunks.iter().rfind(|chunk| chunk.addresses.contains(&address)).map(action)
}

/// None unless the address is, or was, a block's or near one.
pub fn sharing_at(address: u64) -> Option<Sharing> {
    with_chunk(address, |chunk| chunk.sharing)
}

/// Where the emulator finds the bytes at this address of the program's.
pub fn twin_of(address: u64) -> u64 {
    with_chunk(address, |chunk| chunk.twin + (address - chunk.addresses.start)).unwrap_or(address)
}
