//! Allocating, freeing and asking about memory.

use std::sync::Arc;

use super::{
    Handle, capture,
    context::Device,
    export::is_runtime_call,
    heap::{self, Block, Kind, heap},
    hooks, journal,
    pointers::{In, Out},
    queue::{self, Operation},
    status::{Result, Status},
};

const PITCH_ALIGNMENT: u64 = 512;

fn allocate_on(device: Device, address: &Out<u64>, kind: Kind, bytes: u64) -> Result {
    address.set(0)?;
    match bytes {
        0 if is_runtime_call() => Ok(()),
        0 => Err(Status::InvalidValue),
        _ => address.set(heap().allocate(device, kind, bytes)?),
    }
}

fn allocate(address: &Out<u64>, kind: Kind, bytes: u64) -> Result {
    let device = Device::current()?;
    capture::check_unsafe_call()?;
    hooks::before_allocation();
    allocate_on(device, address, kind, bytes)
}

fn take(address: u64, kinds: &[Kind]) -> Option<Block> {
    let mut heap = heap();
    let block = heap.containing(address).filter(|block| block.start == address && kinds.contains(&block.kind))?;
    heap.remove(block);
    Some(block)
}

fn free(address: u64, kinds: &[Kind]) -> Result {
    Device::current()?;
    if address == 0 {
        return Ok(());
    }
    capture::check_unsafe_call()?;
    let block = take(address, kinds).ok_or(Status::InvalidValue)?;
    queue::wait_for_device(block.device);
    block.release();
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
    let Some(block) = heap().containing(address) else {
        return PointerAttributes {
            memory_type: MemoryType::Unregistered,
            device: -2,
            device_pointer: 0,
            host_pointer: address,
        };
    };
    let (memory_type, host_pointer) = match block.kind {
        Kind::Device | Kind::Variable => (MemoryType::Device, 0),
        Kind::Managed => (MemoryType::Managed, address),
        Kind::Pinned | Kind::Registered => (MemoryType::Host, address),
    };
    PointerAttributes { memory_type, device: block.device.index() as i32, device_pointer: address, host_pointer }
}

fn pointer_attribute(value: &Out<u8>, number: u32, address: u64) -> Result {
    let block = heap().containing(address).ok_or(Status::InvalidValue)?;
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

    fn cudaMallocManaged | cuMemAllocManaged(address: Out<u64>, bytes: u64) {
        allocate(&address, Kind::Managed, bytes)
    }

    fn cudaMallocHost | cudaHostAlloc | cuMemAllocHost_v2 | cuMemHostAlloc(address: Out<u64>, bytes: u64) {
        allocate(&address, Kind::Pinned, bytes)
    }

    fn cudaFree | cuMemFree_v2(address: u64) {
        free(address, &[Kind::Device, Kind::Managed])
    }

    fn cudaFreeHost | cuMemFreeHost(address: u64) {
        free(address, &[Kind::Pinned])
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
        take(start, &[Kind::Registered]).map(|block| queue::wait_for_device(block.device)).ok_or(Status::NotRegistered)
    }

    fn cudaHostGetDevicePointer | cuMemHostGetDevicePointer_v2(found: Out<u64>, address: u64) {
        Device::current()?;
        heap().containing(address).filter(|block| block.kind.is_host_memory()).ok_or(Status::InvalidValue)?;
        found.set(address)
    }

    fn cudaMemGetInfo | cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) {
        let device = Device::current()?;
        free.set_if_wanted(heap().free_bytes(device));
        total.set_if_wanted(heap::capacity());
        Ok(())
    }

    fn cuMemGetAddressRange_v2(start: Out<u64>, bytes: Out<u64>, address: u64) {
        Device::current()?;
        let block = heap().containing(address).ok_or(Status::NotFound)?;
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
        heap().containing(address).filter(|block| block.kind == Kind::Managed).map(drop).ok_or(Status::InvalidValue)
    }
}

export! {
    also "_ptsz";

    fn cudaMallocAsync | cuMemAllocAsync(address: Out<u64>, bytes: u64, stream: Handle) {
        allocate_on(queue::resolve(stream)?.device, &address, Kind::Device, bytes)
    }

    fn cudaFreeAsync | cuMemFreeAsync(address: u64, stream: Handle) {
        let stream = queue::resolve(stream)?;
        if address == 0 {
            return Ok(());
        }
        let block = take(address, &[Kind::Device]).ok_or(Status::InvalidValue)?;
        queue::submit(stream, Operation::Work(Arc::new(move || block.release())))
    }
}
