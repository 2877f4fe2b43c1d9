//! Where each state space lies among generic addresses, and the regions of memory that a launch has touched.

use std::{cell::Cell, collections::BTreeMap, ops::Range, sync::Arc};

use super::{context::Common, device_heap, program::SharedExtent};
use crate::{
    Allocation, Contents, FaultKind, Kernel, Launch, Memory,
    checks::{Access, GlobalShadow, Provenance, Shadow, Site},
    ptx::Space,
};

/// These windows lie above every host address.
pub const SHARED: u64 = 1 << 56;
pub const LOCAL: u64 = 2 << 56;
pub const ARGUMENTS: u64 = 3 << 56;
const FUNCTIONS: u64 = 4 << 56;
pub const WINDOW_BYTES: u64 = 1 << 32;

/// Each shared array has this much of the window to itself, so that an overrun of one does not land in the next.
const ARRAY_SPAN: u64 = 1 << 20;
pub const MOST_SHARED_ARRAYS: usize = 127;
/// Where an array starts in its span, which leaves room for a negative index.
const ARRAY_START: u64 = 256 << 10;
/// A shared address of another block of the cluster has that block's rank, plus one, from this bit on.
pub const RANK_SHIFT: u32 = 27;
pub const RESERVED_SHARED_BYTES: u32 = 1024;
/// Beside the frames of one call to each function. A card's default is 1 KiB.
const RECURSION_BYTES: u32 = 8 << 10;
/// An address further than this from every allocation is not blamed on one.
const NEARBY_BYTES: u64 = 1 << 20;
/// Of one lane.
pub const WIDEST_ACCESS: u64 = 32;

pub fn function_address(index: usize) -> u64 {
    FUNCTIONS + 16 * index as u64
}

/// An array keeps its real offset in the low bits, which decide its banks and are all that a `wgmma` descriptor has.
pub fn shared_address(index: usize, extent: SharedExtent) -> u64 {
    let offset = match extent {
        SharedExtent::Static { offset, .. } | SharedExtent::Dynamic { offset } => offset.into(),
        SharedExtent::Reserved => 0,
    };
    (index as u64 + 1) * ARRAY_SPAN + ARRAY_START + offset
}

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Global,
    /// `host` is an offset into a block's shared memory: that of the block of this rank, or else the running one's.
    Shared {
        rank: Option<usize>,
        is_checked: bool,
    },
    Local,
    Arguments,
}

pub struct Region {
    pub start: u64,
    pub bytes: u64,
    pub host: u64,
    pub class: Class,
    pub contents: Contents,
    pub name: String,
    pub allocation: Option<Arc<Allocation>>,
    /// Of global memory, in a checked launch.
    pub shadow: Option<Arc<Shadow>>,
    /// Whether any of the kernel's stores can reach it.
    pub may_be_written: bool,
    /// The parameters that point into it. A module's variable may be reached from any.
    pointed_to_by: Provenance,
}

impl Region {
    fn new(start: u64, bytes: u64, host: u64, class: Class, name: &str) -> Self {
        let contents = Contents::Initialised;
        let pointed_to_by = Provenance(u64::MAX);
        Self {
            start,
            bytes,
            host,
            class,
            contents,
            name: name.into(),
            allocation: None,
            shadow: None,
            may_be_written: true,
            pointed_to_by,
        }
    }

    #[inline(always)]
    pub fn holds(&self, address: u64, bytes: u32) -> bool {
        address.wrapping_sub(self.start) < (self.bytes + 1).saturating_sub(bytes.into())
    }
}

#[derive(Clone, Copy, Default)]
pub struct PlainRead {
    pub start: u64,
    pub bytes: u64,
    pub host: u64,
}

pub struct AddressSpace<'a> {
    kernel: &'a Kernel,
    launch: &'a Launch,
    memory: &'a Memory,
    shadow: &'a GlobalShadow,
    pub regions: Vec<Region>,
    /// Their indices, by their first addresses.
    by_start: BTreeMap<u64, usize>,
    /// For each site, the region that it touched last.
    pub last_region: Vec<usize>,
    /// For each site, global memory that it may read with no check but of bounds and alignment.
    pub plain_reads: Vec<PlainRead>,
    /// The value of each word of the parameters that the kernel reads.
    words: Vec<u64>,
    /// Those that point into an allocation.
    pointers: Provenance,
    /// Where a cooperative grid synchronises: its size, and then the barrier.
    workspace: Box<Cell<[u32; 2]>>,
    /// What a sparse region's loads read, and where its stores go. Lanes that take no part use them too.
    pub zeros: Box<[u128; 2]>,
    pub discarded: Box<Cell<[u128; 2]>>,
    pub shared_bytes: u32,
    /// For each thread.
    pub stack_bytes: u32,
}

impl<'a> AddressSpace<'a> {
    pub fn new(common: &'a Common<'a>) -> Self {
        let Common { kernel, launch, memory, ref shadow, .. } = *common;
        let program = &kernel.program;
        let word = |&offset: &usize| Some(u64::from_le_bytes(*launch.parameters.get(offset..)?.first_chunk()?));
        let stack_bytes = match program.routines.len() {
            1 => kernel.local_bytes(),
            _ => (kernel.local_bytes() + RECURSION_BYTES).next_multiple_of(16),
        };
        let parameters = &launch.parameters;
        let arguments = Region::new(
            ARGUMENTS,
            parameters.len() as u64,
            parameters.as_ptr() as u64,
            Class::Arguments,
            "the parameters",
        );
        let mut space = Self {
            kernel,
            launch,
            memory,
            shadow,
            by_start: [(ARGUMENTS, 1), (LOCAL, 2)].into(),
            regions: vec![
                // No site has touched anything yet.
                Region::new(0, 0, 0, Class::Global, ""),
                Region { contents: Contents::ReadOnly, ..arguments },
                Region::new(LOCAL, stack_bytes.into(), 0, Class::Local, "the thread's local memory"),
            ],
            last_region: vec![0; program.sites.len()],
            plain_reads: vec![PlainRead::default(); program.sites.len()],
            words: program.pointer_offsets.iter().map(|offset| word(offset).unwrap_or(0)).collect(),
            pointers: Provenance::default(),
            workspace: Box::new(Cell::new([8, 0])),
            zeros: Box::default(),
            discarded: Box::default(),
            shared_bytes: program.dynamic_shared_offset
                + launch.dynamic_shared_bytes.next_multiple_of(128)
                + RESERVED_SHARED_BYTES,
            stack_bytes: stack_bytes.next_multiple_of(16),
        };
        space.pointers = space.words_where(|word| around(memory.live(), word).any(|found| points_to(word, found)));
        space
    }

    /// Null unless the launch is cooperative.
    pub fn workspace_address(&self) -> u64 {
        if self.launch.cooperative { self.workspace.as_ptr() as u64 } else { 0 }
    }

    fn words_where(&self, test: impl Fn(u64) -> bool) -> Provenance {
        Provenance(self.words.iter().enumerate().map(|(index, &word)| u64::from(test(word)) << index).sum())
    }

    fn may_reach(&self, site: &Site, pointed_to_by: Provenance) -> bool {
        matches!(site.space, Space::Generic | Space::Global | Space::Constant)
            && site.provenance.among(self.pointers).is_none_or(|sources| sources.meets(pointed_to_by))
    }

    /// The region that this access may use; none if it is out of bounds.
    pub fn find(&mut self, address: u64, bytes: u32, site: &Site) -> Option<usize> {
        let index = self.region_holding(address, bytes)?;
        let region = &self.regions[index];
        let is_allowed = match region.class {
            Class::Global => self.may_reach(site, region.pointed_to_by),
            Class::Shared { .. } => matches!(site.space, Space::Generic | Space::Shared),
            Class::Local => matches!(site.space, Space::Generic | Space::Local),
            Class::Arguments => matches!(site.space, Space::Generic | Space::Parameter),
        };
        is_allowed.then_some(index)
    }

    pub fn region_holding(&mut self, address: u64, bytes: u32) -> Option<usize> {
        let known = self.by_start.range(..=address).next_back().map(|(_, &index)| index);
        known.filter(|&index| self.regions[index].holds(address, bytes)).or_else(|| {
            let found = if is_shared(address) { self.shared_region(address) } else { self.global_region(address) };
            let region = found.filter(|region| region.holds(address, bytes))?;
            self.by_start.insert(region.start, self.regions.len());
            self.regions.push(region);
            Some(self.regions.len() - 1)
        })
    }

    /// For memory that a kernel has freed.
    pub fn forget(&mut self, start: u64) {
        if let Some(index) = self.by_start.remove(&start) {
            self.regions[index].bytes = 0;
            self.plain_reads.fill(PlainRead::default());
        }
    }

    /// The shared address of the array that holds this offset of a block's shared memory; else one in no array.
    pub fn shared_address_at(&self, offset: u32) -> u64 {
        let holds = |extent| match extent {
            SharedExtent::Static { offset: start, bytes } => (start..start + bytes).contains(&offset),
            SharedExtent::Dynamic { offset: start } => offset >= start,
            SharedExtent::Reserved => false,
        };
        let index = self.kernel.program.shared_arrays.iter().position(|array| holds(array.extent));
        SHARED + index.map_or(0, |index| (index as u64 + 1) * ARRAY_SPAN + ARRAY_START) + u64::from(offset)
    }

    /// The array whose span the address is in.
    fn shared_region(&self, address: u64) -> Option<Region> {
        let within = (address - SHARED) % (1 << RANK_SHIFT);
        let tag = (address - SHARED) >> RANK_SHIFT;
        let index = (within / ARRAY_SPAN).checked_sub(1)? as usize;
        let rank = (tag as usize).checked_sub(1);
        let array = self.kernel.program.shared_arrays.get(index)?;
        let (offset, bytes) = match array.extent {
            SharedExtent::Static { offset, bytes } => (offset, bytes),
            SharedExtent::Dynamic { offset } => (offset, self.launch.dynamic_shared_bytes),
            SharedExtent::Reserved => (self.shared_bytes - RESERVED_SHARED_BYTES, RESERVED_SHARED_BYTES),
        };
        let start = SHARED + (tag << RANK_SHIFT) + shared_address(index, array.extent);
        let class = Class::Shared { rank, is_checked: array.extent != SharedExtent::Reserved };
        let is_in_cluster = tag <= self.launch.cluster.iter().product::<u32>().into();
        is_in_cluster.then(|| Region::new(start, bytes.into(), offset.into(), class, &array.name))
    }

    fn global_region(&self, address: u64) -> Option<Region> {
        let workspace = self.workspace_address();
        if workspace != 0 && (workspace..workspace + 8).contains(&address) {
            return Some(Region::new(workspace, 8, workspace, Class::Global, "the grid's barrier"));
        }
        let holding = |sorted| around(sorted, address).find(|found| (found.start..found.end()).contains(&address));
        let (allocation, pointed_to_by) = match holding(self.memory.live()) {
            Some(found) => (found.clone(), self.words_where(|word| points_to(word, found))),
            None => {
                let found = holding(&self.kernel.image.allocations).cloned().or_else(|| device_heap::holding(address));
                (found?, Provenance(u64::MAX))
            }
        };
        let Allocation { start, bytes, contents, host, .. } = *allocation;
        let writes_here = |site: &Site| site.access != Access::Read && self.may_reach(site, pointed_to_by);
        let may_be_written = contents != Contents::ReadOnly && self.kernel.program.sites.iter().any(writes_here);
        let is_checked = self.launch.options.checked && contents != Contents::Sparse;
        Some(Region {
            contents,
            shadow: is_checked.then(|| self.shadow.of(&allocation, may_be_written)),
            may_be_written,
            pointed_to_by,
            allocation: Some(allocation.clone()),
            ..Region::new(start, bytes, host, Class::Global, &allocation.name)
        })
    }

    /// The first of the kernel's parameters that points into it, counted from 1.
    fn parameter_of(&self, allocation: &Allocation) -> Option<usize> {
        let program = &self.kernel.program;
        let words = program.pointer_offsets.iter().zip(&self.words);
        let offset = words.filter(|&(_, word)| (allocation.start..allocation.end()).contains(word)).min()?.0;
        Some(program.parameters.iter().position(|place| place.contains(offset))? + 1)
    }

    pub fn name_with_parameter(&self, allocation: &Allocation) -> String {
        let parameter = self.parameter_of(allocation).map(|number| format!(" (parameter {number})"));
        format!("{}{}", allocation.name, parameter.unwrap_or_default())
    }

    /// A line for a report that says which memory this is. It is empty if nothing is known.
    pub fn identify(&self, allocation: &Allocation) -> String {
        let parameter = self.parameter_of(allocation).map(|number| format!("is the kernel's parameter {number}"));
        let caller = allocation.allocated_at.as_ref().and_then(|caller| caller());
        let facts: Vec<String> =
            parameter.into_iter().chain(caller.map(|place| format!("was allocated at {place}"))).collect();
        if facts.is_empty() { String::new() } else { format!("\n  that memory {}", facts.join(", and ")) }
    }

    /// What is wrong with an access of so many bytes that [`find`](Self::find) refused.
    pub fn explain(&self, address: u64, bytes: u32, site: &Site) -> (FaultKind, String) {
        let what = format!("{} of {bytes} bytes", site.name());
        let sources = site.provenance.among(self.pointers);
        let freed = self.memory.freed_at(address).cloned().or_else(|| device_heap::freed_at(address));
        if let Some(freed) = freed.filter(|_| sources.is_none()) {
            let place = format!("byte {} of {} ({} bytes)", address - freed.start, freed.name, freed.bytes);
            let cause = format!("use after free: {what} at {place}, which has been freed{}", self.identify(&freed));
            return (FaultKind::UseAfterFree, cause);
        }
        for (device, memory) in self.memory.foreign.iter().filter(|_| sources.is_none()) {
            let is_own = !self.memory.overlapping(address..address.saturating_add(1)).is_empty();
            if let ([found, ..], false) = (memory.overlapping(address..address.saturating_add(1)), is_own) {
                let cause =
                    format!("{what} in {} of device {device}, which is not the one that runs this launch", found.name);
                return (FaultKind::IllegalAddress, cause + &self.identify(found));
            }
        }
        let is_source =
            |found: &Allocation| sources.is_none_or(|set| set.meets(self.words_where(|word| points_to(word, found))));
        let on_heap = device_heap::all();
        let unnamed = self.kernel.image.allocations.iter().chain(&on_heap).filter(|_| sources.is_none());
        let globals = self.memory.live().iter().filter(|found| is_source(found)).chain(unnamed);
        let shared = is_shared(address).then(|| self.shared_region(address)).flatten();
        let others = self.regions.iter().filter(|region| region.class != Class::Global).chain(&shared);
        let candidates = globals.map(|found| (found.start..found.end(), &found.name, Some(found)));
        let candidates =
            candidates.chain(others.map(|region| (region.start..region.start + region.bytes, &region.name, None)));
        let end = address.saturating_add(bytes.into());
        let distance = |range: &Range<u64>| range.start.saturating_sub(address).max(end.saturating_sub(range.end));
        let nearest = candidates.min_by_key(|(range, ..)| distance(range));
        let place = match nearest.filter(|(range, ..)| sources.is_some() || distance(range) <= NEARBY_BYTES) {
            Some((range, name, _)) if distance(&range) == 0 => format!(" in {name}, which is in another state space"),
            Some((range, name, allocation)) => {
                let side = if address < range.start { "before the start of" } else { "past the end of" };
                let note = allocation.map(|allocation| self.identify(allocation)).unwrap_or_default();
                format!(", reaching {} bytes {side} {name} ({} bytes){note}", distance(&range), range.end - range.start)
            }
            None if is_shared(address) => " outside every shared array".into(),
            None if address < NEARBY_BYTES => format!(" at a null pointer plus {address:#x}"),
            None => format!(" at {address:#x}, which is not device memory"),
        };
        (FaultKind::IllegalAddress, format!("out-of-bounds {what}{place}"))
    }
}

fn is_shared(address: u64) -> bool {
    address.wrapping_sub(SHARED) < WINDOW_BYTES
}

/// A pointer may be one past the end.
fn points_to(pointer: u64, allocation: &Allocation) -> bool {
    (allocation.start..=allocation.end()).contains(&pointer)
}

/// The last two allocations that start at or before the address.
fn around(sorted: &[Arc<Allocation>], address: u64) -> impl Iterator<Item = &Arc<Allocation>> {
    sorted[..sorted.partition_point(|allocation| allocation.start <= address)].iter().rev().take(2)
}
