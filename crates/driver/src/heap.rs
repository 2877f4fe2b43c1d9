//! The blocks that CUDA knows, and each device's view of them for the executor.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, LazyLock, Mutex, MutexGuard, Weak},
};

use lltm_executor::{Allocation, Caller, Contents, Memory};

use super::{
    Handle,
    context::Device,
    lock,
    mapping::{self, Sharing},
    order,
    status::{Result, Status},
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Device,
    /// Device memory of this pool.
    Pooled(Handle),
    /// Device memory that exists between a graph's node and its free, at the same address each time.
    Graph,
    /// Addresses on which the program maps device memory by itself.
    Reserved,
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

    pub fn is_host_visible(self) -> bool {
        self.is_host_memory() || self == Self::Managed
    }

    /// None unless the emulator maps it.
    pub fn sharing(self) -> Option<Sharing> {
        match self {
            Self::Device | Self::Pooled(_) | Self::Graph | Self::Reserved => Some(Sharing::DeviceOnly),
            Self::Managed | Self::Pinned => Some(Sharing::WithHost),
            Self::Registered | Self::Variable => None,
        }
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
    pub fn end(self) -> u64 {
        self.start + self.bytes
    }

    /// Whether its pages can be closed to the host and stay open to the emulator.
    pub fn can_be_guarded(self) -> bool {
        self.kind.sharing() == Some(Sharing::WithHost) && mapping::twin_of(self.start) != self.start
    }

    /// Once no work needs it, this gives its pages back. A graph's block keeps its place.
    pub fn release(self) {
        if self.kind != Kind::Graph {
            heap().remove(self);
            order::forget(self);
        }
        if let Some(sharing) = self.kind.sharing() {
            mapping::release(sharing, mapping::twin_of(self.start), self.bytes);
        }
    }
}

/// # Safety
/// The addresses must be within a block, or else be as [`Allocation::new`] asks.
pub unsafe fn allocation(addresses: Range<u64>, name: &str, contents: Contents, caller: Option<Caller>) -> Allocation {
    // SAFETY: a twin is never unmapped, and the program must keep what it has registered.
    let mut allocation = unsafe { Allocation::new(addresses.start, addresses.end - addresses.start, name, contents) };
    allocation.host = mapping::twin_of(addresses.start);
    allocation.allocated_at = caller;
    allocation
}

struct Entry {
    block: Block,
    /// Whether it has been allocated and not freed, in the order of submission.
    is_live: bool,
    caller: Option<Caller>,
}

pub struct Heap {
    entries: BTreeMap<u64, Entry>,
    /// By device, as is the next.
    views: Vec<Memory>,
    used_bytes: Vec<u64>,
    /// The tensors that libtorch handed out during a capture, for as long as anything refers to them.
    made_in_capture: Vec<Weak<Allocation>>,
}

pub fn heap() -> MutexGuard<'static, Heap> {
    static HEAP: LazyLock<Mutex<Heap>> = LazyLock::new(|| {
        let views = Device::all().map(|_| Memory::default()).collect();
        let used_bytes = Device::all().map(|_| 0).collect();
        Mutex::new(Heap { entries: BTreeMap::new(), views, used_bytes, made_in_capture: Vec::new() })
    });
    lock(&HEAP)
}

/// A device has as much memory as the host.
pub fn capacity() -> u64 {
    let machine = rustix::system::sysinfo();
    machine.totalram * u64::from(machine.mem_unit)
}

pub fn free_all(device: Device) {
    let own = |entry: &Entry| (entry.block.device == device).then_some(entry.block);
    let blocks: Vec<Block> = heap().entries.values().filter_map(own).collect();
    blocks.into_iter().for_each(Block::release);
}

impl Heap {
    pub fn view(&mut self, device: Device) -> &mut Memory {
        &mut self.views[device.index()]
    }

    pub fn views(&self) -> Vec<Memory> {
        self.views.clone()
    }

    pub fn free_bytes(&self, device: Device) -> u64 {
        capacity().saturating_sub(self.used_bytes[device.index()])
    }

    /// Gives addresses to a block that is not live yet.
    pub fn reserve(&mut self, device: Device, kind: Kind, bytes: u64, caller: Option<Caller>) -> Result<Block> {
        if bytes > self.free_bytes(device) {
            return Err(Status::OutOfMemory);
        }
        let (start, _) = mapping::reserve(kind.sharing().ok_or(Status::InvalidValue)?, bytes, 0)?;
        let block = Block { start, bytes, kind, device };
        self.entries.insert(start, Entry { block, is_live: false, caller });
        Ok(block)
    }

    /// Adds a live block whose addresses exist already.
    pub fn insert(&mut self, block: Block) {
        self.entries.insert(block.start, Entry { block, is_live: false, caller: None });
        self.show(block);
    }

    fn counted_bytes(block: Block) -> u64 {
        if block.kind.is_host_memory() || block.kind == Kind::Reserved { 0 } else { block.bytes }
    }

    /// Makes the block live, with nothing written, and returns whether it was not.
    pub fn show(&mut self, block: Block) -> bool {
        let Some(entry) = self.entries.get_mut(&block.start).filter(|entry| !entry.is_live) else { return false };
        entry.is_live = true;
        self.used_bytes[block.device.index()] += Self::counted_bytes(block);
        // The host's writes cannot be seen, so memory that it may write counts as written.
        let (name, contents) = match block.kind {
            // The executor adds a module's variables by itself.
            Kind::Variable | Kind::Reserved => return true,
            Kind::Device | Kind::Pooled(_) | Kind::Graph => ("an allocation", Contents::Uninitialised),
            Kind::Managed => ("a managed allocation", Contents::Initialised),
            Kind::Pinned | Kind::Registered => ("pinned host memory", Contents::Initialised),
        };
        // SAFETY: it is a block.
        let whole = Arc::new(unsafe { allocation(block.start..block.end(), name, contents, entry.caller.clone()) });
        for device in Device::all().filter(|&device| device == block.device || block.kind.is_host_visible()) {
            self.view(device).insert(whole.clone());
        }
        true
    }

    /// Frees the block for all work that is submitted from now on, and returns whether it was live.
    pub fn hide(&mut self, block: Block) -> bool {
        let Some(entry) = self.entries.get_mut(&block.start).filter(|entry| entry.is_live) else { return false };
        entry.is_live = false;
        self.used_bytes[block.device.index()] -= Self::counted_bytes(block);
        // An allocator may have divided it.
        for view in &mut self.views {
            while let Some(start) = view.overlapping(block.start..block.end()).last().map(|part| part.start) {
                view.free(start);
            }
        }
        true
    }

    pub fn remove(&mut self, block: Block) {
        self.hide(block);
        self.entries.remove(&block.start);
    }

    fn entry_at(&self, address: u64) -> Option<&Entry> {
        self.entries.range(..=address).next_back().map(|(_, entry)| entry).filter(|entry| address < entry.block.end())
    }

    /// The block that queued work may still be using, even if it has been freed.
    pub fn containing(&self, address: u64) -> Option<Block> {
        self.entry_at(address).map(|entry| entry.block)
    }

    /// The block that new work may name.
    pub fn usable_at(&self, address: u64) -> Option<Block> {
        self.entry_at(address).filter(|entry| entry.is_live || entry.block.kind == Kind::Graph).map(|entry| entry.block)
    }

    /// With where each was allocated.
    pub fn live(&self) -> impl Iterator<Item = (Block, &Option<Caller>)> {
        self.entries.values().filter(|entry| entry.is_live).map(|entry| (entry.block, &entry.caller))
    }

    pub fn overlaps(&self, start: u64, end: u64) -> bool {
        self.entries.range(..end).next_back().is_some_and(|(_, entry)| entry.block.end() > start)
    }

    pub fn allocation_at(&self, address: u64) -> Option<Arc<Allocation>> {
        self.views.iter().find_map(|view| view.overlapping(address..address.saturating_add(1)).first().cloned())
    }

    /// The allocations that a graph's node with these pointers needs to outlive it.
    pub fn held_by(&self, pointers: &[u64]) -> Vec<Arc<Allocation>> {
        let is_lasting = |&&pointer: &&u64| self.containing(pointer).is_some_and(|block| block.kind != Kind::Graph);
        pointers.iter().filter(is_lasting).filter_map(|&pointer| self.allocation_at(pointer)).collect()
    }

    pub fn note_made_in_capture(&mut self, tensor: &Arc<Allocation>) {
        self.made_in_capture.retain(|known| known.strong_count() > 0);
        self.made_in_capture.push(Arc::downgrade(tensor));
    }

    /// Whether a graph may use this tensor though it has been freed: the capture made it, and its memory is still
    /// mapped and has gone to nothing else. A capture with no pool of its own relies on that.
    pub fn is_left_to_its_graph(&self, tensor: &Arc<Allocation>) -> bool {
        let is_captured =
            |it: &Arc<Allocation>| self.made_in_capture.iter().any(|known| known.as_ptr() == &raw const **it);
        let heirs = |block: Block| self.views[block.device.index()].overlapping(tensor.start..tensor.end());
        is_captured(tensor) && self.containing(tensor.start).is_some_and(|block| heirs(block).iter().all(is_captured))
    }

    /// The view that records writes at this address, if one does.
    pub fn view_of(&mut self, address: u64) -> Option<&mut Memory> {
        let block = self.containing(address).filter(|block| block.kind.sharing() == Some(Sharing::DeviceOnly))?;
        Some(self.view(block.device))
    }
}
