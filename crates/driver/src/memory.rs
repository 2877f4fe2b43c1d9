//! Allocating, freeing and asking about memory.

use std::sync::Arc;

use lltm_protocol::Access;

use super::{
    Handle, caller, capture,
    context::Device,
    copies::{Extent, Pitched},
    export::is_runtime_call,
    graphs::Action,
    heap::{self, Block, Kind, heap},
    hooks, journal, mapping,
    pointers::{In, Out},
    pools,
    queue::{self, Operation},
    span::Span,
    status::{Result, Status},
    unread::because,
    work::{Label, Scene, Work, WorkKind},
};

const PITCH_ALIGNMENT: u64 = 512;

/// A block that is not live yet.
pub fn reserve(device: Device, kind: Kind, bytes: u64) -> Result<Block> {
    let caller = caller::here();
    heap().reserve(device, kind, bytes, caller)
}

/// Returns whether there is anything to allocate.
fn begin_allocation(address: &Out<u64>, bytes: u64) -> Result<bool> {
    address.set(0)?;
    if bytes == 0 && !is_runtime_call() { Err(Status::InvalidValue) } else { Ok(bytes > 0) }
}

fn allocate(address: &Out<u64>, kind: Kind, bytes: u64) -> Result {
    let device = Device::current()?;
    capture::check_unsafe_call()?;
    hooks::before_allocation();
    if begin_allocation(address, bytes)? {
        let block = reserve(device, kind, bytes)?;
        heap().show(block);
        address.set(block.start)?;
    }
    Ok(())
}

fn block_to_free(address: u64, is_right_kind: fn(Kind) -> bool) -> Result<Block> {
    let block = heap().usable_at(address);
    let cause = match block {
        Some(block) if block.start != address => "the pointer is inside an allocation",
        Some(block) if is_right_kind(block.kind) => return Ok(block),
        Some(_) => "that kind of memory is freed by another call",
        None if mapping::sharing_at(address).is_some() => "the memory has been freed already",
        None => "CUDA did not allocate that memory",
    };
    Err(because(Status::InvalidValue, cause))
}

fn is_freed_as_device_memory(kind: Kind) -> bool {
    matches!(kind, Kind::Device | Kind::Pooled(_) | Kind::Graph | Kind::Managed)
}

fn hide(block: Block) -> Result {
    heap().hide(block).then_some(()).ok_or_else(|| because(Status::InvalidValue, "the memory has been freed already"))
}

fn free(address: u64, is_right_kind: fn(Kind) -> bool) -> Result {
    let device = Device::current()?;
    if address == 0 {
        return Ok(());
    }
    capture::check_unsafe_call()?;
    let block = block_to_free(address, is_right_kind)?;
    hide(block)?;
    queue::wait_for_device(block.device);
    if block.kind.is_host_visible() {
        queue::wait_for_device(device);
    }
    block.release();
    Ok(())
}

/// For the order of operations, allocating and freeing write the whole block.
fn as_write(name: &str, block: Block, then: fn(Block)) -> Operation {
    let spans = vec![(Span::line(block.start, block.bytes), Access::Write)];
    let work = Work::declared(Label::of_call(name), WorkKind::Fill, spans, move |_| {
        then(block);
        Ok(())
    });
    Operation::Work(Arc::new(work), Scene::now(&[]))
}

pub fn ordered_allocation(block: Block) -> Result<Operation> {
    if !heap().show(block) {
        return Err(because(Status::InvalidValue, "what the graph allocated when it last ran has not been freed"));
    }
    Ok(as_write("cudaMallocAsync", block, |_| ()))
}

pub fn ordered_free(block: Block) -> Result<Operation> {
    let operation = as_write("cudaFreeAsync", block, Block::release);
    hide(block).map(|()| operation)
}

/// With no pool, it is the present one of the stream's device.
fn allocate_in_order(address: &Out<u64>, bytes: u64, pool: Option<Handle>, stream: Handle) -> Result {
    let stream = queue::resolve(stream)?;
    let pool = pool.unwrap_or_else(|| pools::current(stream.device));
    let kind = if queue::is_capturing(stream) { Kind::Graph } else { Kind::Pooled(pool) };
    if begin_allocation(address, bytes)? {
        let block = reserve(pools::device_of(pool)?, kind, bytes)?;
        queue::submit(stream, Action::Allocate(block))?;
        address.set(block.start)?;
    }
    Ok(())
}

#[derive(Clone, Copy)]
#[repr(u32)]
enum MemoryType {
    Unregistered,
    Host,
    Device,
    Managed,
}

/// The start of `cudaPointerAttributes`.
#[repr(C)]
struct PointerAttributes {
    memory_type: MemoryType,
    device: i32,
    device_pointer: u64,
    host_pointer: u64,
}

fn attributes_of(address: u64) -> PointerAttributes {
    let Some(block) = heap().usable_at(address) else {
        return PointerAttributes {
            memory_type: MemoryType::Unregistered,
            device: -2,
            device_pointer: 0,
            host_pointer: address,
        };
    };
    let (memory_type, host_pointer) = match block.kind {
        Kind::Managed => (MemoryType::Managed, address),
        Kind::Pinned | Kind::Registered => (MemoryType::Host, address),
        _ => (MemoryType::Device, 0),
    };
    PointerAttributes { memory_type, device: block.device.index() as i32, device_pointer: address, host_pointer }
}

fn pointer_attribute(value: &Out<u8>, number: u32, address: u64) -> Result {
    let block = heap().usable_at(address).ok_or(Status::InvalidValue)?;
    // SAFETY: each attribute has a documented type, of four bytes or eight.
    let (narrow, wide) = unsafe { (value.element::<u32>(0), value.element::<u64>(0)) };
    match number {
        1 => wide.set(block.device.context() as u64),
        2 => narrow.set(if block.kind.is_host_memory() { MemoryType::Host } else { MemoryType::Device } as u32),
        // The device's pointer, then the host's.
        3 => wide.set(address),
        4 if block.kind.is_host_memory() || block.kind == Kind::Managed => wide.set(address),
        4 => Err(Status::InvalidValue),
        8 => narrow.set((block.kind == Kind::Managed).into()),
        9 => narrow.set(block.device.index() as u32),
        11 => wide.set(block.start),
        12 => wide.set(block.bytes),
        _ => Err(journal::unsupported(format!("pointer attribute {number}"))),
    }
}

export! {
    fn cudaMalloc | cuMemAlloc_v2(address: Out<u64>, bytes: u64) {
        allocate(&address, Kind::Device, bytes)
    }

    fn cudaMallocPitch | cuMemAllocPitch_v2(address: Out<u64>, pitch: Out<u64>, width: u64, height: u64) {
        let row_bytes = width.checked_next_multiple_of(PITCH_ALIGNMENT).ok_or(Status::OutOfMemory)?;
        pitch.set(row_bytes)?;
        allocate(&address, Kind::Device, row_bytes.saturating_mul(height))
    }

    fn cudaMalloc3D(memory: Out<Pitched>, extent: Extent) {
        let [width, height, depth] = extent.0;
        let pitch = width.checked_next_multiple_of(PITCH_ALIGNMENT).ok_or(Status::OutOfMemory)?;
        memory.set(Pitched { start: 0, pitch, width, height })?;
        // SAFETY: the address is its first field.
        allocate(&unsafe { memory.element(0) }, Kind::Device, pitch.saturating_mul(height).saturating_mul(depth))
    }

    fn cudaMallocManaged | cuMemAllocManaged(address: Out<u64>, bytes: u64) {
        allocate(&address, Kind::Managed, bytes)
    }

    fn cudaMallocHost | cudaHostAlloc | cuMemAllocHost_v2 | cuMemHostAlloc(address: Out<u64>, bytes: u64) {
        allocate(&address, Kind::Pinned, bytes)
    }

    fn cudaFree | cuMemFree_v2(address: u64) {
        free(address, is_freed_as_device_memory)
    }

    fn cudaFreeHost | cuMemFreeHost(address: u64) {
        free(address, |kind| kind == Kind::Pinned)
    }

    fn cudaHostRegister | cuMemHostRegister_v2(start: u64, bytes: u64) {
        let device = Device::current()?;
        let end = start.checked_add(bytes).filter(|_| start != 0 && bytes != 0).ok_or(Status::InvalidValue)?;
        let mut heap = heap();
        if heap.overlaps(start, end) {
            return Err(Status::AlreadyRegistered);
        }
        heap.insert(Block { start, bytes, kind: Kind::Registered, device });
        Ok(())
    }

    fn cudaHostUnregister | cuMemHostUnregister(start: u64) {
        Device::current()?;
        let block = block_to_free(start, |kind| kind == Kind::Registered).map_err(|_| Status::NotRegistered)?;
        queue::wait_for_device(block.device);
        block.release();
        Ok(())
    }

    fn cudaHostGetDevicePointer | cuMemHostGetDevicePointer_v2(found: Out<u64>, address: u64) {
        Device::current()?;
        heap().usable_at(address).filter(|block| block.kind.is_host_memory()).ok_or(Status::InvalidValue)?;
        found.set(address)
    }

    fn cudaHostGetFlags | cuMemHostGetFlags(flags: Out<u32>, address: u64) {
        const MAPPED: u32 = 2;
        heap().usable_at(address).filter(|block| block.kind.is_host_memory()).ok_or(Status::InvalidValue)?;
        flags.set(MAPPED)
    }

    fn cudaMemGetInfo | cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) {
        let device = Device::current()?;
        free.set_if_wanted(heap().free_bytes(device));
        total.set_if_wanted(heap::capacity());
        Ok(())
    }

    fn cuMemGetAddressRange_v2(start: Out<u64>, bytes: Out<u64>, address: u64) {
        Device::current()?;
        let block = heap().usable_at(address).ok_or(Status::NotFound)?;
        start.set_if_wanted(block.start);
        bytes.set_if_wanted(block.bytes);
        Ok(())
    }

    fn cudaPointerGetAttributes(found: Out<PointerAttributes>, address: u64) {
        found.set(attributes_of(address))
    }

    fn cuPointerGetAttribute(value: Out<u8>, number: u32, address: u64) {
        pointer_attribute(&value, number, address)
    }

    fn cuPointerGetAttributes(count: u32, numbers: In<u32>, values: In<usize>, address: u64) {
        for (&number, &value) in numbers.slice(count as usize)?.iter().zip(values.slice(count as usize)?) {
            // SAFETY: each is a pointer that the caller gave for a result.
            let value = unsafe { std::mem::transmute::<usize, Out<u8>>(value) };
            // An unknown address is no error here.
            pointer_attribute(&value, number, address).or_else(|status| {
                if status == Status::InvalidValue { Ok(()) } else { Err(status) }
            })?;
        }
        Ok(())
    }

    // Hints about where managed pages should lie.
    fn cudaMemAdvise | cudaMemAdvise_v2 | cudaMemPrefetchAsync | cudaMemPrefetchAsync_ptsz | cudaMemPrefetchAsync_v2
        | cudaMemPrefetchAsync_v2_ptsz | cuMemAdvise_v2 | cuMemPrefetchAsync_v2(address: u64) {
        Device::current()?;
        heap().usable_at(address).filter(|block| block.kind == Kind::Managed).map(drop).ok_or(Status::InvalidValue)
    }
}

export! {
    also "_ptsz";

    fn cudaMallocAsync | cuMemAllocAsync(address: Out<u64>, bytes: u64, stream: Handle) {
        allocate_in_order(&address, bytes, None, stream)
    }

    fn cudaMallocFromPoolAsync | cuMemAllocFromPoolAsync(address: Out<u64>, bytes: u64, pool: Handle, stream: Handle) {
        allocate_in_order(&address, bytes, Some(pool), stream)
    }

    fn cudaFreeAsync | cuMemFreeAsync(address: u64, stream: Handle) {
        let stream = queue::resolve(stream)?;
        if address == 0 {
            return Ok(());
        }
        let block = block_to_free(address, |kind| matches!(kind, Kind::Device | Kind::Pooled(_) | Kind::Graph))?;
        if queue::is_capturing(stream) && block.kind != Kind::Graph {
            return Err(because(Status::InvalidValue, "a graph can free only what a graph has allocated"));
        }
        queue::submit(stream, Action::Free(block))
    }
}
