//! Copies and fills.

use std::sync::Arc;

use super::{
    Handle,
    context::Device,
    declared,
    heap::{Kind, heap},
    pointers::Out,
    queue::{self, Operation},
    registration,
    status::{Result, Status},
};

/// What the caller says an address is.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Host,
    Device,
    Either,
}

#[derive(Clone, Copy)]
struct Direction {
    from: Side,
    to: Side,
}

const TO_DEVICE: Direction = Direction { from: Side::Host, to: Side::Device };
const TO_HOST: Direction = Direction { from: Side::Device, to: Side::Host };
const ON_DEVICE: Direction = Direction { from: Side::Device, to: Side::Device };
const INFERRED: Direction = Direction { from: Side::Either, to: Side::Either };

fn direction(kind: u32) -> Result<Direction> {
    let kinds = [Direction { from: Side::Host, to: Side::Host }, TO_DEVICE, TO_HOST, ON_DEVICE, INFERRED];
    kinds.get(kind as usize).copied().ok_or(Status::InvalidDirection)
}

/// Rows of bytes.
#[derive(Clone, Copy)]
struct Region {
    start: u64,
    pitch: u64,
    width: u64,
    height: u64,
}

impl Region {
    fn line(start: u64, bytes: u64) -> Self {
        Self { start, pitch: bytes, width: bytes, height: 1 }
    }

    fn is_empty(self) -> bool {
        self.width == 0 || self.height == 0
    }

    fn rows(self) -> impl Iterator<Item = u64> {
        (0..self.height).map(move |row| self.start + row * self.pitch)
    }

    /// Returns whether it is ordinary host memory, which cannot be checked and may be gone once the call returns.
    fn check(self, side: Side) -> Result<bool> {
        if self.width > self.pitch {
            return Err(Status::InvalidPitch);
        }
        let span = (self.height - 1).checked_mul(self.pitch).and_then(|rows| rows.checked_add(self.width));
        let end = span.and_then(|span| span.checked_add(self.start)).ok_or(Status::InvalidValue)?;
        match heap().containing(self.start) {
            Some(block) if end > block.start + block.bytes => Err(Status::InvalidValue),
            Some(block) if side == Side::Host && block.kind == Kind::Device => Err(Status::InvalidValue),
            Some(_) => Ok(false),
            None if self.start == 0 || side == Side::Device && !declared::has_host_tensors() => {
                Err(Status::InvalidValue)
            }
            None => Ok(true),
        }
    }

    /// Gives the operation that calls `write` and records that the region has been written.
    fn written_by(self, write: impl Fn() + Send + Sync + 'static) -> Arc<dyn Fn() + Send + Sync> {
        let view = heap().view_of(self.start).cloned();
        Arc::new(move || {
            write();
            if let Some(view) = &view {
                self.rows().for_each(|row| view.mark_written(row, self.width));
            }
        })
    }
}

/// Without a stream, the call returns when the copy is done.
fn copy_region(to: Region, from: Region, direction: Direction, asynchronous: Option<Handle>) -> Result {
    let stream = queue::resolve(asynchronous.unwrap_or(Handle::NULL))?;
    if to.is_empty() {
        return Ok(());
    }
    let is_pageable = to.check(direction.to)? | from.check(direction.from)?;
    let work = to.written_by(move || {
        for (target, source) in to.rows().zip(from.rows()) {
            // SAFETY: each row is within a block that stays mapped, or is host memory that the caller vouches for.
            unsafe { std::ptr::copy(source as *const u8, target as *mut u8, to.width as usize) };
        }
    });
    queue::submit(stream, Operation::Work(work))?;
    let must_wait = asynchronous.is_none() || is_pageable && !queue::is_capturing(stream);
    if must_wait { queue::synchronise(stream) } else { Ok(()) }
}

fn copy(to: u64, from: u64, bytes: u64, direction: Direction, asynchronous: Option<Handle>) -> Result {
    copy_region(Region::line(to, bytes), Region::line(from, bytes), direction, asynchronous)
}

fn fill_region<T: Copy + Send + Sync + 'static>(region: Region, value: T, stream: Handle) -> Result {
    let stream = queue::resolve(stream)?;
    if region.is_empty() {
        return Ok(());
    }
    let is_host_tensor = region.check(Side::Device)?;
    if !region.start.is_multiple_of(size_of::<T>() as u64) {
        return Err(Status::InvalidValue);
    }
    declared::count(|totals| totals.filled_bytes += region.width * region.height);
    let work = region.written_by(move || {
        for row in region.rows() {
            // SAFETY: as for a copy, and the row is aligned.
            unsafe { std::slice::from_raw_parts_mut(row as *mut T, region.width as usize / size_of::<T>()) }
                .fill(value);
        }
    });
    if is_host_tensor { queue::run_ahead(stream, &*work) } else { queue::submit(stream, Operation::Work(work)) }
}

fn fill<T: Copy + Send + Sync + 'static>(start: u64, value: T, count: u64, stream: Handle) -> Result {
    let bytes = count.checked_mul(size_of::<T>() as u64).ok_or(Status::InvalidValue)?;
    fill_region(Region::line(start, bytes), value, stream)
}

fn within_symbol(symbol: usize, offset: u64, bytes: u64) -> Result<u64> {
    let range = registration::variable(symbol, Device::current()?)?;
    let fits = offset.checked_add(bytes).is_some_and(|end| end <= range.end - range.start);
    if fits { Ok(range.start + offset) } else { Err(Status::InvalidValue) }
}

export! {
    fn cudaGetSymbolAddress(address: Out<u64>, symbol: usize) {
        address.set(registration::variable(symbol, Device::current()?)?.start)
    }

    fn cudaGetSymbolSize(bytes: Out<u64>, symbol: usize) {
        let range = registration::variable(symbol, Device::current()?)?;
        bytes.set(range.end - range.start)
    }

    fn cudaMemcpyPeer(to: u64, to_device: i32, from: u64, from_device: i32, bytes: u64) {
        Device::numbered(to_device)?;
        queue::wait_for_device(Device::numbered(from_device)?);
        copy(to, from, bytes, ON_DEVICE, None)
    }

    fn cudaMemcpyPeerAsync(to: u64, to_device: i32, from: u64, from_device: i32, bytes: u64, stream: Handle) {
        Device::numbered(to_device).and(Device::numbered(from_device))?;
        copy(to, from, bytes, ON_DEVICE, Some(stream))
    }
}

export! {
    also "_ptds";

    fn cudaMemcpy(to: u64, from: u64, bytes: u64, kind: u32) { copy(to, from, bytes, direction(kind)?, None) }
    fn cuMemcpy(to: u64, from: u64, bytes: u64) { copy(to, from, bytes, INFERRED, None) }
    fn cuMemcpyHtoD_v2(to: u64, from: u64, bytes: u64) { copy(to, from, bytes, TO_DEVICE, None) }
    fn cuMemcpyDtoH_v2(to: u64, from: u64, bytes: u64) { copy(to, from, bytes, TO_HOST, None) }
    fn cuMemcpyDtoD_v2(to: u64, from: u64, bytes: u64) { copy(to, from, bytes, ON_DEVICE, None) }

    fn cudaMemcpy2D(to: u64, to_pitch: u64, from: u64, from_pitch: u64, width: u64, height: u64, kind: u32) {
        let region = |start, pitch| Region { start, pitch, width, height };
        copy_region(region(to, to_pitch), region(from, from_pitch), direction(kind)?, None)
    }

    fn cudaMemcpyToSymbol(symbol: usize, from: u64, bytes: u64, offset: u64, kind: u32) {
        copy(within_symbol(symbol, offset, bytes)?, from, bytes, direction(kind)?, None)
    }

    fn cudaMemcpyFromSymbol(to: u64, symbol: usize, bytes: u64, offset: u64, kind: u32) {
        copy(to, within_symbol(symbol, offset, bytes)?, bytes, direction(kind)?, None)
    }

    fn cudaMemset(start: u64, value: i32, bytes: u64) { fill(start, value as u8, bytes, Handle::NULL) }
    fn cuMemsetD8_v2(start: u64, value: u8, count: u64) { fill(start, value, count, Handle::NULL) }
    fn cuMemsetD16_v2(start: u64, value: u16, count: u64) { fill(start, value, count, Handle::NULL) }
    fn cuMemsetD32_v2(start: u64, value: u32, count: u64) { fill(start, value, count, Handle::NULL) }

    fn cudaMemset2D(start: u64, pitch: u64, value: i32, width: u64, height: u64) {
        fill_region(Region { start, pitch, width, height }, value as u8, Handle::NULL)
    }
}

export! {
    also "_ptsz";

    fn cudaMemcpyAsync(to: u64, from: u64, bytes: u64, kind: u32, stream: Handle) {
        copy(to, from, bytes, direction(kind)?, Some(stream))
    }

    fn cuMemcpyAsync(to: u64, from: u64, bytes: u64, stream: Handle) { copy(to, from, bytes, INFERRED, Some(stream)) }

    fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, bytes: u64, stream: Handle) {
        copy(to, from, bytes, TO_DEVICE, Some(stream))
    }

    fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, bytes: u64, stream: Handle) {
        copy(to, from, bytes, TO_HOST, Some(stream))
    }

    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: u64, stream: Handle) {
        copy(to, from, bytes, ON_DEVICE, Some(stream))
    }

    fn cudaMemcpy2DAsync(
        to: u64, to_pitch: u64, from: u64, from_pitch: u64, width: u64, height: u64, kind: u32, stream: Handle,
    ) {
        let region = |start, pitch| Region { start, pitch, width, height };
        copy_region(region(to, to_pitch), region(from, from_pitch), direction(kind)?, Some(stream))
    }

    fn cudaMemcpyToSymbolAsync(symbol: usize, from: u64, bytes: u64, offset: u64, kind: u32, stream: Handle) {
        copy(within_symbol(symbol, offset, bytes)?, from, bytes, direction(kind)?, Some(stream))
    }

    fn cudaMemcpyFromSymbolAsync(to: u64, symbol: usize, bytes: u64, offset: u64, kind: u32, stream: Handle) {
        copy(to, within_symbol(symbol, offset, bytes)?, bytes, direction(kind)?, Some(stream))
    }

    fn cudaMemsetAsync(start: u64, value: i32, bytes: u64, stream: Handle) { fill(start, value as u8, bytes, stream) }
    fn cuMemsetD8Async(start: u64, value: u8, count: u64, stream: Handle) { fill(start, value, count, stream) }
    fn cuMemsetD16Async(start: u64, value: u16, count: u64, stream: Handle) { fill(start, value, count, stream) }
    fn cuMemsetD32Async(start: u64, value: u32, count: u64, stream: Handle) { fill(start, value, count, stream) }

    fn cudaMemset2DAsync(start: u64, pitch: u64, value: i32, width: u64, height: u64, stream: Handle) {
        fill_region(Region { start, pitch, width, height }, value as u8, stream)
    }
}
