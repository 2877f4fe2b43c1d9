//! The blocks that CUDA knows, and each device's view of them for the executor.

use std::{
    collections::BTreeMap,
    sync::{LazyLock, Mutex, MutexGuard},
};

use lltm_executor::{Allocation, Contents, Memory};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};

use super::{
    context::Device,
    lock,
    status::{Result, Status},
};

/// Left after each block, so that an overrun does not reach the next. It is a multiple of every page size.
const GAP_BYTES: u64 = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Device,
    Managed,
    Pinned,
    /// The program's own memory, which it has pinned.
    Registered,
    /// A module's variable, which the executor owns.
    Variable,
}

impl Kind {
    pub fn is_host_memory(self) -> bool {
        matches!(self, Self::Pinned | Self::Registered)
    }

    fn is_ours(self) -> bool {
        matches!(self, Self::Device | Self::Managed | Self::Pinned)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Block {
    pub start: u64,
    pub bytes: u64,
    pub kind: Kind,
    pub device: Device,
}

impl Block {
    /// The devices whose kernels may use it. The executor adds a module's variables by itself.
    fn viewers(self) -> impl Iterator<Item = Device> {
        Device::all().filter(move |&device| match self.kind {
            Kind::Device => device == self.device,
            Kind::Variable => false,
            Kind::Managed | Kind::Pinned | Kind::Registered => true,
        })
    }

    /// Gives the pages back but keeps the addresses, so that a graph that outlives the block cannot crash the host,
    /// and a stale pointer never means a newer block.
    pub fn release(self) {
        if self.kind.is_ours() {
            // SAFETY: `allocate` mapped this range, and it holds nothing else.
            let _ = unsafe { madvise(self.start as _, self.bytes as usize, Advice::LinuxDontNeed) };
        }
    }
}

pub struct Heap {
    blocks: BTreeMap<u64, Block>,
    /// By device.
    views: Vec<Memory>,
}

pub fn heap() -> MutexGuard<'static, Heap> {
    static HEAP: LazyLock<Mutex<Heap>> = LazyLock::new(|| {
        Mutex::new(Heap { blocks: BTreeMap::new(), views: Device::all().map(|_| Memory::default()).collect() })
    });
    lock(&HEAP)
}

/// A device has as much memory as the host.
pub fn capacity() -> u64 {
    let machine = rustix::system::sysinfo();
    machine.totalram * u64::from(machine.mem_unit)
}

pub fn free_all(device: Device) {
    let mut heap = heap();
    let blocks: Vec<Block> = heap.blocks.values().filter(|block| block.device == device).copied().collect();
    for block in blocks {
        heap.remove(block);
        block.release();
    }
}

impl Heap {
    pub fn view(&mut self, device: Device) -> &mut Memory {
        &mut self.views[device.index()]
    }

    pub fn free_bytes(&self, device: Device) -> u64 {
        let own = self.blocks.values().filter(|block| block.device == device && !block.kind.is_host_memory());
        capacity().saturating_sub(own.map(|block| block.bytes).sum())
    }

    pub fn allocate(&mut self, device: Device, kind: Kind, bytes: u64) -> Result<u64> {
        if bytes > self.free_bytes(device) {
            return Err(Status::OutOfMemory);
        }
        let length = (bytes.next_multiple_of(GAP_BYTES) + GAP_BYTES) as usize;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new anonymous mapping touches nothing that exists.
        let start =
            unsafe { mmap_anonymous(std::ptr::null_mut(), length, access, MapFlags::PRIVATE | MapFlags::NORESERVE) };
        let start = start.map_err(|_| Status::OutOfMemory)?;
        self.insert(Block { start: start as u64, bytes, kind, device });
        Ok(start as u64)
    }

    pub fn insert(&mut self, block: Block) {
        self.blocks.insert(block.start, block);
        // The host's writes cannot be seen, so memory that it may write counts as written.
        let (name, contents) = match block.kind {
            Kind::Device | Kind::Variable => ("an allocation", Contents::Uninitialised),
            Kind::Managed => ("a managed allocation", Contents::Initialised),
            Kind::Pinned | Kind::Registered => ("pinned host memory", Contents::Initialised),
        };
        for device in block.viewers() {
            // SAFETY: our own blocks are never unmapped, and the program must keep what it has registered.
            self.view(device).insert(unsafe { Allocation::new(block.start, block.bytes, name, contents) });
        }
    }

    pub fn remove(&mut self, block: Block) {
        self.blocks.remove(&block.start);
        for device in block.viewers() {
            // An allocator may have divided it.
            let view = self.view(device);
            let starts = view.live().iter().map(|part| part.start);
            for start in
                starts.filter(|start| (block.start..block.start + block.bytes).contains(start)).collect::<Vec<_>>()
            {
                view.free(start);
            }
        }
    }

    pub fn containing(&self, address: u64) -> Option<Block> {
        let (_, block) = self.blocks.range(..=address).next_back()?;
        (address - block.start < block.bytes).then_some(*block)
    }

    pub fn overlaps(&self, start: u64, end: u64) -> bool {
        self.blocks.range(..end).next_back().is_some_and(|(_, block)| block.start + block.bytes > start)
    }

    /// The view that records writes at this address, if one does.
    pub fn view_of(&mut self, address: u64) -> Option<&mut Memory> {
        let block = self.containing(address).filter(|block| block.kind == Kind::Device)?;
        Some(self.view(block.device))
    }
}
