//! What the hooks may ask of the virtual GPU. Their `services.h` is the other side.

use std::sync::Arc;

use lltm_executor::Contents;
use lltm_protocol::{
    Access, FaultKind, Profiling,
    control::{LibraryWork, Precision},
};

use crate::{
    Handle, caller, declared,
    export::call,
    heap::{self, heap},
    journal, mapping,
    pointers::{In, Out},
    queue,
    span::Span,
    status::{Result, Status},
    work::{Label, Turn, Work, WorkKind},
};

#[repr(C)]
pub struct Services {
    run_if_idle: extern "C" fn(Handle, In<Description>, extern "C" fn(usize), usize, Out<bool>) -> u32,
    submit: extern "C" fn(Handle, In<Description>, extern "C" fn(usize) -> In<u8>, extern "C" fn(usize), usize) -> u32,
    drain: extern "C" fn(Handle) -> u32,
    twin_of: extern "C" fn(u64) -> u64,
    note_python_line: extern "C" fn() -> bool,
    forget_python_line: extern "C" fn(),
    mark_written: extern "C" fn(u64, u64),
    take_over: extern "C" fn(u64),
    hand_out: extern "C" fn(u64, u64, In<u8>),
    take_back: extern "C" fn(u64),
    report_unsupported: extern "C" fn(In<u8>),
    estimates: extern "C" fn() -> bool,
    note_work: extern "C" fn(In<u8>, f64, u32, f64),
}

pub static SERVICES: Services = Services {
    run_if_idle,
    submit,
    drain,
    twin_of,
    note_python_line,
    forget_python_line,
    mark_written,
    take_over,
    hand_out,
    take_back,
    report_unsupported,
    estimates,
    note_work,
};

/// `LltmTensorUse`.
#[derive(Clone, Copy)]
#[repr(C)]
struct TensorUse {
    start: u64,
    element_bytes: u64,
    dimensions: usize,
    sizes: In<u64>,
    strides: In<u64>,
    is_written: bool,
    reaches_host: bool,
}

impl TensorUse {
    fn span(&self) -> Result<Span> {
        let dimensions = self.sizes.slice(self.dimensions)?.iter().zip(self.strides.slice(self.dimensions)?);
        let element = Span::line(self.start, self.element_bytes);
        Ok(dimensions.fold(element, |span, (&size, stride)| span.repeated(size, stride * self.element_bytes)))
    }
}

/// `LltmOperation`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Description {
    name: In<u8>,
    tensors: In<TensorUse>,
    tensor_count: usize,
}

/// What an operation touches.
struct Uses {
    spans: Vec<(Span, Access)>,
    for_host: Vec<Span>,
}

impl Uses {
    fn check(&self, turn: &Turn) {
        turn.touch(&self.spans);
        self.for_host.iter().for_each(|span| turn.check_written(span, "are copied to the host"));
    }
}

fn read(description: In<Description>) -> Result<(Arc<Label>, Uses)> {
    let Description { name, tensors, tensor_count } = description.get()?;
    let mut uses = Uses { spans: Vec::new(), for_host: Vec::new() };
    // Of the CPU's tensors, only pinned ones are in a block.
    for tensor in tensors.slice(tensor_count)?.iter().filter(|tensor| heap().containing(tensor.start).is_some()) {
        let span = tensor.span()?;
        uses.for_host.extend(tensor.reaches_host.then(|| span.clone()));
        uses.spans.push((span, if tensor.is_written { Access::Write } else { Access::Read }));
    }
    Ok((Label::of_call(name.text()?), uses))
}

/// The hooks' work counts as the runtime's launches do.
const AS_LAUNCH: &str = "cudaLaunchKernel";

extern "C" fn run_if_idle(
    stream: Handle,
    description: In<Description>,
    work: extern "C" fn(usize),
    data: usize,
    ran: Out<bool>,
) -> u32 {
    call(AS_LAUNCH, || {
        let (label, uses) = read(description)?;
        let run = |turn: &Turn| {
            uses.check(turn);
            work(data);
        };
        ran.set(queue::run_if_idle(queue::resolve(stream)?, &label, &run)?)
    })
}

struct Owned {
    data: usize,
    release: extern "C" fn(usize),
}

impl Drop for Owned {
    fn drop(&mut self) {
        (self.release)(self.data);
    }
}

extern "C" fn submit(
    stream: Handle,
    description: In<Description>,
    work: extern "C" fn(usize) -> In<u8>,
    release: extern "C" fn(usize),
    data: usize,
) -> u32 {
    let owned = Arc::new(Owned { data, release });
    call(AS_LAUNCH, || {
        let stream = queue::resolve(stream)?;
        let (label, uses) = read(description)?;
        let pointers = uses.spans.iter().map(|(span, _)| span.start).collect();
        let run = move |turn: &Turn| {
            uses.check(turn);
            if let Ok(message) = work(owned.data).c_string() {
                journal::report(&turn.label.finding(FaultKind::Assertion, &message.to_string_lossy(), ""));
                stream.device.fail(Status::Assertion);
            }
            Ok(())
        };
        queue::submit_work(
            stream,
            Work { label, kind: WorkKind::Kernel, pointers, may_wait_for_host: false, run: Box::new(run) },
        )
    })
}

extern "C" fn drain(stream: Handle) -> u32 {
    call("cudaStreamSynchronize", || queue::drain(queue::resolve(stream)?).map(drop))
}

extern "C" fn twin_of(address: u64) -> u64 {
    mapping::twin_of(address)
}

extern "C" fn note_python_line() -> bool {
    caller::note_python_line()
}

extern "C" fn forget_python_line() {
    caller::forget_python_line();
}

extern "C" fn mark_written(start: u64, bytes: u64) {
    if let Some(view) = heap().view_of(start) {
        view.mark_written(start, bytes);
    }
}

extern "C" fn take_over(start: u64) {
    if let Some(view) = heap().view_of(start) {
        view.remove(start);
    }
}

extern "C" fn hand_out(start: u64, bytes: u64, name: In<u8>) {
    let name = name.text().unwrap_or_default();
    // SAFETY: it is used only if it is part of a block.
    let tensor = unsafe { heap::allocation(start..start + bytes, name, Contents::Uninitialised, caller::here()) };
    let tensor = Arc::new(tensor);
    let is_captured = !queue::scheduler().captures.is_empty();
    let mut heap = heap();
    if is_captured {
        heap.note_made_in_capture(&tensor);
    }
    // Memory that the allocator maps by itself stays whole.
    if let Some(view) = heap.view_of(start).filter(|view| view.overlapping(start..start + bytes).is_empty()) {
        view.insert(tensor);
    }
}

extern "C" fn take_back(start: u64) {
    let mut heap = heap();
    let is_mapped = heap.containing(start).is_some_and(|block| block.kind == heap::Kind::Reserved);
    if let Some(view) = heap.view_of(start).filter(|_| !is_mapped) {
        view.free(start);
    }
}

extern "C" fn report_unsupported(what: In<u8>) {
    journal::unsupported(what.text().unwrap_or_default());
}

extern "C" fn estimates() -> bool {
    declared::options().profiling == Profiling::Estimate
}

extern "C" fn note_work(name: In<u8>, flops: f64, precision: u32, bytes: f64) {
    /// As `LltmPrecision` numbers them.
    const PRECISIONS: [Precision; 5] =
        [Precision::F64, Precision::F32, Precision::Tf32, Precision::F16, Precision::Bf16];
    if let (Ok(name), Some(&precision)) = (name.text(), PRECISIONS.get(precision as usize)) {
        declared::estimate_library(&LibraryWork { name: name.into(), flops, precision, bytes });
    }
}
