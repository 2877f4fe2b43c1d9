//! Copies and fills.

use lltm_protocol::{Access, FaultKind};

use super::{
    Handle,
    context::Device,
    declared,
    export::plain_call_name,
    heap::{Kind, heap},
    journal,
    mapping::{self, Sharing, twin_of},
    pointers::{In, Out},
    queue, registration,
    span::Span,
    status::{Result, Status},
    unread::because,
    work::{Label, Turn, Work, WorkKind},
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

/// Gives the kind of the span's block, or None for ordinary host memory, which cannot be checked and may be gone
/// once the call returns.
fn check(span: &Span, side: Side, role: &str) -> Result<Option<Kind>> {
    if span.repeats.first().is_some_and(|rows| span.width > rows.stride) {
        return Err(Status::InvalidPitch);
    }
    let end = span.end().ok_or(Status::InvalidValue)?;
    let refuse = |what: &str| Err(because(Status::InvalidValue, format!("the {role} {what}")));
    let block = heap().usable_at(span.start);
    match block {
        Some(block) if end > block.end() => {
            refuse(&format!("ends {} bytes past an allocation of {}", end - block.end(), block.bytes))
        }
        Some(block) if side == Side::Host && block.kind.sharing() == Some(Sharing::DeviceOnly) => {
            refuse("is device memory, and is given as the host's")
        }
        Some(block) => Ok(Some(block.kind)),
        None if span.start == 0 => refuse("is null"),
        None if mapping::sharing_at(span.start).is_some() => refuse("has been freed, or lies outside its allocation"),
        None if side == Side::Device && !declared::has_host_tensors() => refuse("is not device memory"),
        None => Ok(None),
    }
}

fn is_on_device(kind: Option<Kind>) -> bool {
    kind.is_some_and(|kind| !kind.is_host_visible())
}

/// A copy that a card would take.
pub struct CheckedCopy {
    to: Span,
    from: Span,
    to_kind: Option<Kind>,
    from_kind: Option<Kind>,
}

impl CheckedCopy {
    fn new(to: Span, from: Span, direction: Direction) -> Result<Self> {
        let mut copy = Self { to, from, to_kind: None, from_kind: None };
        if !copy.to.is_empty() {
            copy.to_kind = check(&copy.to, direction.to, "destination")?;
            copy.from_kind = check(&copy.from, direction.from, "source")?;
        }
        Ok(copy)
    }

    fn run(&self, turn: &Turn) {
        let Self { to, from, .. } = self;
        if is_on_device(self.from_kind) && !is_on_device(self.to_kind) {
            turn.check_written(from, "are copied to the host");
        }
        let distance = to.start.abs_diff(from.start);
        if self.to_kind.is_some() && (1..to.width).contains(&distance) {
            let cause = format!("race within a copy: its source and destination share {} bytes", to.width - distance);
            journal::report(&turn.label.finding(FaultKind::Race, &cause, ""));
        }
        let to_twin = twin_of(to.start).wrapping_sub(to.start);
        let from_twin = twin_of(from.start).wrapping_sub(from.start);
        let mut unwritten = Vec::new();
        for (target, source) in to.rows().zip(from.rows()) {
            let bytes = to.width as usize;
            // SAFETY: each row is within a block that stays mapped, or is host memory that the caller vouches for.
            unsafe {
                std::ptr::copy(source.wrapping_add(from_twin) as *const u8, target.wrapping_add(to_twin) as _, bytes)
            };
            if is_on_device(self.from_kind) && is_on_device(self.to_kind) {
                let gaps = turn.scene.unwritten(source..source + to.width).into_iter();
                unwritten.extend(gaps.map(|gap| target + (gap.start - source)..target + (gap.end - source)));
            }
        }
        turn.scene.mark_written(to);
        unwritten.into_iter().for_each(|gap| turn.scene.mark_unwritten(gap));
    }

    pub fn into_work(self) -> Work {
        let read = self.from_kind.map(|_| (self.from.clone(), Access::Read));
        let written = self.to_kind.map(|_| (self.to.clone(), Access::Write));
        let spans = read.into_iter().chain(written).collect();
        Work::declared(Label::of_call(plain_call_name()), WorkKind::Copy, spans, move |turn| {
            self.run(turn);
            Ok(())
        })
    }

    /// With no stream, it is one of the calls that block.
    pub fn submit(self, asynchronous: Option<Handle>) -> Result {
        let stream = queue::resolve(asynchronous.unwrap_or(Handle::NULL))?;
        if self.to.is_empty() {
            return Ok(());
        }
        let Self { to_kind, from_kind, .. } = self;
        // A blocking copy of pageable memory waits for its stream, and returns before its bytes have reached the device.
        let is_staged = from_kind.is_none() && is_on_device(to_kind);
        if asynchronous.is_none() && is_staged {
            queue::synchronise(stream)?;
        }
        queue::submit_work(stream, self.into_work())?;
        if asynchronous.is_none() && !is_staged && !(is_on_device(to_kind) && is_on_device(from_kind)) {
            queue::synchronise(stream)
        } else if queue::is_capturing(stream) {
            Ok(())
        } else if to_kind.is_none() {
            queue::synchronise(stream)
        } else if from_kind.is_none() {
            // A card takes the source's bytes with it, and need not wait.
            queue::drain(stream).map(drop)
        } else {
            Ok(())
        }
    }
}

pub fn checked_line(to: u64, from: u64, bytes: u64, kind: u32) -> Result<CheckedCopy> {
    CheckedCopy::new(Span::line(to, bytes), Span::line(from, bytes), direction(kind)?)
}

fn copy(to: u64, from: u64, bytes: u64, direction: Direction, asynchronous: Option<Handle>) -> Result {
    Device::current()?;
    CheckedCopy::new(Span::line(to, bytes), Span::line(from, bytes), direction)?.submit(asynchronous)
}

/// `cudaPitchedPtr`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pitched {
    pub start: u64,
    pub pitch: u64,
    pub width: u64,
    pub height: u64,
}

impl Pitched {
    fn span(self, [x, y, z]: [u64; 3], [width, height, depth]: [u64; 3]) -> Span {
        let slice = self.pitch.saturating_mul(self.height);
        let offset = x.saturating_add(y.saturating_mul(self.pitch)).saturating_add(z.saturating_mul(slice));
        // One row needs no pitch.
        let pitch = if height == 1 { width } else { self.pitch };
        Span::line(self.start.saturating_add(offset), width).repeated(height, pitch).repeated(depth, slice)
    }
}

/// `cudaExtent`, with its width in bytes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Extent(pub [u64; 3]);

#[derive(Clone, Copy)]
#[repr(C)]
struct End3D {
    array: usize,
    position: [u64; 3],
    memory: Pitched,
}

/// `cudaMemcpy3DParms`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Copy3D {
    from: End3D,
    to: End3D,
    extent: Extent,
    kind: u32,
}

impl Copy3D {
    pub fn checked(self) -> Result<CheckedCopy> {
        if self.from.array != 0 || self.to.array != 0 {
            return Err(journal::unsupported("a copy to or from an array"));
        }
        let span = |end: End3D| end.memory.span(end.position, self.extent.0);
        CheckedCopy::new(span(self.to), span(self.from), direction(self.kind)?)
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct End2D {
    x: u64,
    y: u64,
    memory_type: u32,
    host: u64,
    device: u64,
    array: usize,
    pitch: u64,
}

/// `CUDA_MEMCPY2D`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Copy2D {
    from: End2D,
    to: End2D,
    width: u64,
    height: u64,
}

impl Copy2D {
    fn checked(self) -> Result<CheckedCopy> {
        const HOST: u32 = 1;
        let span = |end: End2D| {
            let start = if end.memory_type == HOST { end.host } else { end.device };
            Pitched { start, pitch: end.pitch, width: 0, height: 0 }
                .span([end.x, end.y, 0], [self.width, self.height, 1])
        };
        CheckedCopy::new(span(self.to), span(self.from), INFERRED)
    }
}

fn rows(start: u64, pitch: u64, width: u64, height: u64) -> Span {
    Span::line(start, width).repeated(height, pitch)
}

/// Each side is an address and a pitch.
pub fn checked_rows(to: (u64, u64), from: (u64, u64), width: u64, height: u64, kind: u32) -> Result<CheckedCopy> {
    let span = |(start, pitch)| rows(start, pitch, width, height);
    CheckedCopy::new(span(to), span(from), direction(kind)?)
}

fn write_all<T: Copy>(span: &Span, value: T) {
    let twin = twin_of(span.start);
    for row in span.rows().filter(|_| span.width > 0) {
        let length = span.width as usize / size_of::<T>();
        // SAFETY: as for a copy, and the row is aligned.
        unsafe { std::slice::from_raw_parts_mut((twin + (row - span.start)) as *mut T, length) }.fill(value);
    }
}

fn check_fill<T>(span: &Span) -> Result<Option<Kind>> {
    let is_aligned = |number: u64| number.is_multiple_of(size_of::<T>() as u64);
    if !is_aligned(span.start) || !span.repeats.iter().all(|repeat| is_aligned(repeat.stride)) {
        return Err(Status::InvalidValue);
    }
    check(span, Side::Device, "destination")
}

fn fill_work<T: Copy + Send + Sync + 'static>(span: Span, value: T) -> Work {
    let spans = vec![(span.clone(), Access::Write)];
    Work::declared(Label::of_call(plain_call_name()), WorkKind::Fill, spans, move |turn| {
        write_all(&span, value);
        turn.scene.mark_written(&span);
        Ok(())
    })
}

/// With no stream, it blocks if the host can see the memory.
fn fill_span<T: Copy + Send + Sync + 'static>(span: Span, value: T, asynchronous: Option<Handle>) -> Result {
    let stream = queue::resolve(asynchronous.unwrap_or(Handle::NULL))?;
    if span.is_empty() {
        return Ok(());
    }
    let kind = check_fill::<T>(&span)?;
    declared::count(|totals| totals.filled_bytes += span.width * span.row_count());
    let Some(kind) = kind else { return queue::run_ahead(stream, &|| write_all(&span, value)) };
    queue::submit_work(stream, fill_work(span, value))?;
    if asynchronous.is_none() && kind.is_host_visible() { queue::synchronise(stream) } else { Ok(()) }
}

fn fill<T: Copy + Send + Sync + 'static>(start: u64, value: T, count: u64, asynchronous: Option<Handle>) -> Result {
    fill_span(Span::line(start, count.saturating_mul(size_of::<T>() as u64)), value, asynchronous)
}

/// `cudaMemsetParams`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct FillParameters {
    start: u64,
    pitch: u64,
    value: u32,
    element_bytes: u32,
    width: u64,
    height: u64,
}

impl FillParameters {
    pub fn work(self) -> Result<Work> {
        fn checked<T: Copy + Send + Sync + 'static>(span: Span, value: T) -> Result<Work> {
            check_fill::<T>(&span).map(|_| fill_work(span, value))
        }
        let memory = Pitched { start: self.start, pitch: self.pitch, width: 0, height: 0 };
        let span = memory.span([0; 3], [self.width.saturating_mul(self.element_bytes.into()), self.height, 1]);
        match self.element_bytes {
            1 => checked(span, self.value as u8),
            2 => checked(span, self.value as u16),
            4 => checked(span, self.value),
            _ => Err(Status::InvalidValue),
        }
    }
}

/// It is ordered with all the work of three devices.
fn copy_between_devices(to: u64, from: u64, bytes: u64, devices: [Device; 2]) -> Result {
    devices.into_iter().chain([Device::current()?]).for_each(queue::wait_for_device);
    copy(to, from, bytes, ON_DEVICE, None).and_then(|()| queue::synchronise(queue::resolve(Handle::NULL)?))
}

pub fn within_symbol(symbol: usize, offset: u64, bytes: u64) -> Result<u64> {
    let range = registration::variable(symbol, Device::current()?)?;
    let fits = offset.checked_add(bytes).is_some_and(|end| end <= range.end - range.start);
    if fits { Ok(range.start + offset) } else { Err(because(Status::InvalidValue, "it ends past the variable")) }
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
        copy_between_devices(to, from, bytes, [Device::numbered(to_device)?, Device::numbered(from_device)?])
    }

    fn cuMemcpyPeer(to: u64, to_context: usize, from: u64, from_context: usize, bytes: u64) {
        copy_between_devices(to, from, bytes, [Device::of_context(to_context)?, Device::of_context(from_context)?])
    }

    fn cuMemcpyPeerAsync(to: u64, to_context: usize, from: u64, from_context: usize, bytes: u64, stream: Handle) {
        Device::of_context(to_context).and(Device::of_context(from_context))?;
        copy(to, from, bytes, ON_DEVICE, Some(stream))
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
        checked_rows((to, to_pitch), (from, from_pitch), width, height, kind)?.submit(None)
    }

    fn cuMemcpy2D_v2 | cuMemcpy2DUnaligned_v2(copy: In<Copy2D>) { copy.get()?.checked()?.submit(None) }
    fn cudaMemcpy3D(copy: In<Copy3D>) { copy.get()?.checked()?.submit(None) }

    fn cudaMemcpyToSymbol(symbol: usize, from: u64, bytes: u64, offset: u64, kind: u32) {
        copy(within_symbol(symbol, offset, bytes)?, from, bytes, direction(kind)?, None)
    }

    fn cudaMemcpyFromSymbol(to: u64, symbol: usize, bytes: u64, offset: u64, kind: u32) {
        copy(to, within_symbol(symbol, offset, bytes)?, bytes, direction(kind)?, None)
    }

    fn cudaMemset(start: u64, value: i32, bytes: u64) { fill(start, value as u8, bytes, None) }
    fn cuMemsetD8_v2(start: u64, value: u8, count: u64) { fill(start, value, count, None) }
    fn cuMemsetD16_v2(start: u64, value: u16, count: u64) { fill(start, value, count, None) }
    fn cuMemsetD32_v2(start: u64, value: u32, count: u64) { fill(start, value, count, None) }

    fn cudaMemset2D(start: u64, pitch: u64, value: i32, width: u64, height: u64) {
        fill_span(rows(start, pitch, width, height), value as u8, None)
    }

    fn cuMemsetD2D8_v2(start: u64, pitch: u64, value: u8, width: u64, height: u64) {
        fill_span(rows(start, pitch, width, height), value, None)
    }

    fn cuMemsetD2D32_v2(start: u64, pitch: u64, value: u32, width: u64, height: u64) {
        fill_span(rows(start, pitch, width.saturating_mul(4), height), value, None)
    }

    fn cudaMemset3D(memory: Pitched, value: i32, extent: Extent) {
        fill_span(memory.span([0; 3], extent.0), value as u8, None)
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
        checked_rows((to, to_pitch), (from, from_pitch), width, height, kind)?.submit(Some(stream))
    }

    fn cuMemcpy2DAsync_v2(copy: In<Copy2D>, stream: Handle) { copy.get()?.checked()?.submit(Some(stream)) }
    fn cudaMemcpy3DAsync(copy: In<Copy3D>, stream: Handle) { copy.get()?.checked()?.submit(Some(stream)) }

    fn cudaMemcpyToSymbolAsync(symbol: usize, from: u64, bytes: u64, offset: u64, kind: u32, stream: Handle) {
        copy(within_symbol(symbol, offset, bytes)?, from, bytes, direction(kind)?, Some(stream))
    }

    fn cudaMemcpyFromSymbolAsync(to: u64, symbol: usize, bytes: u64, offset: u64, kind: u32, stream: Handle) {
        copy(to, within_symbol(symbol, offset, bytes)?, bytes, direction(kind)?, Some(stream))
    }

    fn cudaMemsetAsync(start: u64, value: i32, bytes: u64, stream: Handle) {
        fill(start, value as u8, bytes, Some(stream))
    }

    fn cuMemsetD8Async(start: u64, value: u8, count: u64, stream: Handle) {
        fill(start, value, count, Some(stream))
    }

    fn cuMemsetD16Async(start: u64, value: u16, count: u64, stream: Handle) {
        fill(start, value, count, Some(stream))
    }

    fn cuMemsetD32Async(start: u64, value: u32, count: u64, stream: Handle) {
        fill(start, value, count, Some(stream))
    }

    fn cudaMemset2DAsync(start: u64, pitch: u64, value: i32, width: u64, height: u64, stream: Handle) {
        fill_span(rows(start, pitch, width, height), value as u8, Some(stream))
    }

    fn cudaMemset3DAsync(memory: Pitched, value: i32, extent: Extent, stream: Handle) {
        fill_span(memory.span([0; 3], extent.0), value as u8, Some(stream))
    }
}
