//! `malloc` and `free` in device code. What they allocate outlasts a launch.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use super::context::{Context, Step};
use crate::{Allocation, Contents, FaultKind};

/// A card's heap has 8 MiB unless the program asks for more. Here it is always this large.
const CAPACITY: u64 = 1 << 30;
/// Freed blocks keep their addresses for a while, so that a use after free is seen.
const MOST_QUARANTINED: usize = 4096;
/// After each block, so that an overrun does not land in the next.
const GAP_BYTES: u64 = 64;

struct Block {
    allocation: Arc<Allocation>,
    _storage: Vec<u128>,
}

struct Heap {
    live: BTreeMap<u64, Block>,
    freed: VecDeque<Block>,
    bytes: u64,
}

fn heap() -> MutexGuard<'static, Heap> {
    static HEAP: Mutex<Heap> = Mutex::new(Heap { live: BTreeMap::new(), freed: VecDeque::new(), bytes: 0 });
    HEAP.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn holding(address: u64) -> Option<Arc<Allocation>> {
    let heap = heap();
    let (_, block) = heap.live.range(..=address).next_back()?;
    (address < block.allocation.end()).then(|| block.allocation.clone())
}

pub fn freed_at(address: u64) -> Option<Arc<Allocation>> {
    let heap = heap();
    heap.freed
        .iter()
        .map(|block| &block.allocation)
        .find(|found| (found.start..found.end()).contains(&address))
        .cloned()
}

pub fn all() -> Vec<Arc<Allocation>> {
    heap().live.values().map(|block| block.allocation.clone()).collect()
}

pub fn allocate(context: &mut Context, _lane: usize, arguments: &[u64]) -> Step<u64> {
    let bytes = arguments[0];
    let mut heap = heap();
    if bytes > CAPACITY - heap.bytes {
        return Ok(0);
    }
    let mut storage = vec![u128::MAX; (bytes + GAP_BYTES).div_ceil(16) as usize];
    let start = storage.as_mut_ptr() as u64;
    // SAFETY: the storage lasts until the block leaves the quarantine, and a launch forgets a block that it frees.
    let mut allocation =
        unsafe { Allocation::new(start, bytes, "a block of the device's heap", Contents::Uninitialised) };
    let place = context.grid.kernel.place(context.pc, 1);
    allocation.allocated_at = Some(Arc::new(move || Some(place.clone())));
    heap.bytes += bytes;
    heap.live.insert(start, Block { allocation: allocation.into(), _storage: storage });
    Ok(start)
}

pub fn free(context: &mut Context, lane: usize, arguments: &[u64]) -> Step<u64> {
    let start = arguments[0];
    let mut heap = heap();
    if let Some(block) = heap.live.remove(&start) {
        heap.bytes -= block.allocation.bytes;
        heap.freed.push_back(block);
        if heap.freed.len() > MOST_QUARANTINED {
            heap.freed.pop_front();
        }
        context.grid.space.forget(start);
        context.grid.common.shadow.forget(start);
    } else if start != 0 {
        return Err(context.fault(
            lane,
            FaultKind::Crash,
            "crash: `free` of what `malloc` did not give, or a second time",
        ));
    }
    Ok(0)
}
