//! Reserving addresses, and mapping device memory on them.

use std::{collections::BTreeMap, ops::Range, sync::Mutex};

use lltm_executor::Contents;
use rustix::mm::munmap;

use super::{
    Handle, caller,
    context::Device,
    heap::{self, Block, Kind, heap},
    hooks, lock,
    mapping::{self, Sharing, twin_of},
    pointers::{In, Out},
    pools::{AccessDescription, Location},
    queue,
    status::{Result, Status},
};

const GRANULARITY: u64 = 2 << 20;

/// `CUmemAllocationProp`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Properties {
    types: [u32; 2],
    location: Location,
    metadata: usize,
    /// Its first byte asks for compression, which the device does not have.
    flags: u64,
}

/// What `cuMemCreate` makes. Its pages last for as long as it or a mapping of it does.
struct Physical {
    start: u64,
    bytes: u64,
    properties: Properties,
}

struct State {
    physical: BTreeMap<Handle, Physical>,
    /// The end of each mapping, by its start.
    mapped: BTreeMap<u64, u64>,
}

static STATE: Mutex<State> = Mutex::new(State { physical: BTreeMap::new(), mapped: BTreeMap::new() });

fn check_size(bytes: u64) -> Result {
    (bytes > 0 && bytes.is_multiple_of(GRANULARITY)).then_some(()).ok_or(Status::InvalidValue)
}

fn reserved(start: u64, bytes: u64) -> Result<(Block, Range<u64>)> {
    check_size(bytes)?;
    let end = start.checked_add(bytes).filter(|_| start.is_multiple_of(GRANULARITY)).ok_or(Status::InvalidValue)?;
    let block = heap().usable_at(start).filter(|block| block.kind == Kind::Reserved && end <= block.end());
    Ok((block.ok_or(Status::InvalidValue)?, start..end))
}

impl State {
    fn check_wholly_mapped(&self, addresses: &Range<u64>) -> Result {
        let mut mappings = self.mapped.range(addresses.clone());
        let reached = mappings.try_fold(addresses.start, |next, (&start, &end)| (start == next).then_some(end));
        (reached == Some(addresses.end)).then_some(()).ok_or(Status::InvalidValue)
    }

    fn overlaps(&self, addresses: &Range<u64>) -> bool {
        self.mapped.range(..addresses.end).next_back().is_some_and(|(_, &end)| end > addresses.start)
    }
}

/// Shows the addresses to the device's kernels, or hides them. Neighbours that are alike become one allocation.
fn set_access(device: Device, addresses: Range<u64>, contents: Option<Contents>) {
    const NAME: &str = "mapped memory";
    let caller = caller::here();
    let mut heap = heap();
    let view = heap.view(device);
    let mut joined = addresses.clone();
    let mut parts = Vec::new();
    let touching = view.overlapping(addresses.start - 1..addresses.end + 1).to_vec();
    for old in touching.iter().filter(|old| old.name == NAME) {
        view.remove(old.start);
        if Some(old.contents) == contents {
            joined = joined.start.min(old.start)..joined.end.max(old.end());
        } else {
            parts.extend([old.start..addresses.start, addresses.end..old.end()].map(|part| (part, old.contents)));
        }
    }
    for (part, contents) in parts.into_iter().chain(contents.map(|contents| (joined, contents))) {
        if !part.is_empty() && view.overlapping(part.clone()).is_empty() {
            // SAFETY: it is within a block.
            view.insert(unsafe { heap::allocation(part, NAME, contents, caller.clone()) });
        }
    }
}

export! {
    fn cuMemGetAllocationGranularity(granularity: Out<u64>) {
        granularity.set(GRANULARITY)
    }

    fn cuMemAddressReserve(address: Out<u64>, bytes: u64, alignment: u64) {
        let device = Device::current_or_first()?;
        check_size(bytes)?;
        if alignment != 0 && !alignment.is_power_of_two() {
            return Err(Status::InvalidValue);
        }
        hooks::before_allocation();
        let (start, _) = mapping::reserve(Sharing::DeviceOnly, bytes, alignment.max(GRANULARITY))?;
        heap().insert(Block { start, bytes, kind: Kind::Reserved, device });
        address.set(start)
    }

    fn cuMemAddressFree(start: u64, bytes: u64) {
        let (block, addresses) = reserved(start, bytes)?;
        if addresses != (block.start..block.end()) || lock(&STATE).overlaps(&addresses) {
            return Err(Status::InvalidValue);
        }
        block.release();
        Ok(())
    }

    fn cuMemCreate(handle: Out<Handle>, bytes: u64, properties: In<Properties>) {
        let properties = Properties { flags: 0, ..properties.get()? };
        let device = properties.location.device()?;
        check_size(bytes)?;
        if bytes > heap().free_bytes(device) {
            return Err(Status::OutOfMemory);
        }
        let new = Handle::new();
        handle.set(new)?;
        lock(&STATE).physical.insert(new, Physical { start: mapping::map_shared(bytes)?, bytes, properties });
        Ok(())
    }

    fn cuMemGetAllocationPropertiesFromHandle(properties: Out<Properties>, handle: Handle) {
        properties.set(lock(&STATE).physical.get(&handle).ok_or(Status::InvalidValue)?.properties)
    }

    fn cuMemRelease(handle: Handle) {
        let physical = lock(&STATE).physical.remove(&handle).ok_or(Status::InvalidValue)?;
        // SAFETY: only `cuMemMap` used these addresses.
        unsafe { munmap(physical.start as _, physical.bytes as usize) }.map_err(|_| Status::InvalidValue)
    }

    fn cuMemMap(start: u64, bytes: u64, offset: u64, handle: Handle) {
        let (_, addresses) = reserved(start, bytes)?;
        let mut state = lock(&STATE);
        let physical = state.physical.get(&handle).filter(|physical| offset == 0 && bytes <= physical.bytes);
        let source = physical.filter(|_| !state.overlaps(&addresses)).ok_or(Status::InvalidValue)?.start;
        // SAFETY: the source is that long, and the target is within a reserved block's twin.
        unsafe { mapping::map_again(source, twin_of(start), bytes) }?;
        state.mapped.insert(start, addresses.end);
        Ok(())
    }

    fn cuMemUnmap(start: u64, bytes: u64) {
        let (block, addresses) = reserved(start, bytes)?;
        queue::drain_device(block.device);
        let mut state = lock(&STATE);
        state.check_wholly_mapped(&addresses)?;
        state.mapped.retain(|start, _| !addresses.contains(start));
        Device::all().for_each(|device| set_access(device, addresses.clone(), None));
        // SAFETY: the range is within a reserved block's twin.
        unsafe { mapping::map_blank(twin_of(start), bytes) }
    }

    fn cuMemSetAccess(start: u64, bytes: u64, descriptions: In<AccessDescription>, count: usize) {
        const WRITE: u32 = 2;
        let (_, addresses) = reserved(start, bytes)?;
        lock(&STATE).check_wholly_mapped(&addresses)?;
        for &AccessDescription { location, flags } in descriptions.slice(count)? {
            // It may have been written through another mapping.
            let contents = if flags & WRITE == 0 { Contents::ReadOnly } else { Contents::Initialised };
            set_access(location.device()?, addresses.clone(), (flags != 0).then_some(contents));
        }
        Ok(())
    }
}
