//! Work for a device, and the memory that it meets.

use std::{ops::Range, sync::Arc};

use lltm_executor::{Allocation, Caller, Memory};
use lltm_protocol::{Access, ByteSet, Fault, FaultKind, LINE_BYTES, Severity, Touched};

use super::{
    caller::{self, at, place_in},
    context::Device,
    declared,
    heap::heap,
    journal::{self, session},
    order::{self, Stamp},
    span::Span,
    status::Result,
};

/// What a report calls an operation.
pub struct Label {
    /// As `kernel add` or `cudaMemcpyAsync`.
    pub name: String,
    /// A kernel's whole name, and otherwise empty.
    pub kernel: String,
    pub caller: Option<Caller>,
}

impl Label {
    pub fn of_call(name: &str) -> Arc<Self> {
        Arc::new(Self { name: name.into(), kernel: String::new(), caller: caller::here() })
    }

    pub fn place(&self) -> Option<String> {
        self.caller.as_ref().and_then(|caller| caller())
    }

    /// A finding that has no line yet.
    pub fn fault(&self, kind: FaultKind, message: String) -> Fault {
        Fault { kernel: self.kernel.clone(), origin: self.name.clone(), ..Fault::new(kind, message) }
    }

    /// A finding about the call itself. The details follow the line that names it.
    pub fn finding(&self, kind: FaultKind, cause: &str, details: &str) -> Fault {
        let mut fault = self.fault(kind, format!("{cause}\n  in {}{}{details}", self.name, at(self.place())));
        place_in(&mut fault, self.place());
        fault
    }
}

/// `byte 8 of a tensor`, and a line that says where that was allocated, if it is known.
pub fn describe_byte(address: u64, allocation: Option<&Allocation>, otherwise: &str) -> (String, String) {
    let Some(allocation) = allocation else { return (otherwise.into(), String::new()) };
    let place = allocation.allocated_at.as_ref().and_then(|caller| caller());
    let allocated = place.map_or_else(String::new, |place| format!("\n  the memory was allocated at {place}"));
    (format!("byte {} of {}", address - allocation.start, allocation.name), allocated)
}

/// The memory of all devices when work was submitted. libtorch frees a tensor as soon as its last kernel is queued.
pub struct Scene {
    /// By device.
    views: Vec<Memory>,
    /// What a graph's node pointed to when it was made, and has been freed since.
    freed: Vec<Arc<Allocation>>,
    is_checked: bool,
}

impl Scene {
    /// `held` is what [`Heap::held_by`](super::heap::Heap::held_by) gave for a graph's node.
    pub fn now(held: &[Arc<Allocation>]) -> Self {
        let is_checked = session().is_some() && declared::options().checked;
        let heap = heap();
        let mut scene = Self { views: heap.views(), freed: Vec::new(), is_checked };
        for old in held {
            if scene.allocation_at(old.start).is_some_and(|new| Arc::ptr_eq(old, new)) {
                continue;
            }
            match heap.containing(old.start).filter(|_| heap.is_left_to_its_graph(old)) {
                Some(block) => scene.views[block.device.index()].revive(old.clone()),
                None => scene.freed.push(old.clone()),
            }
        }
        scene
    }

    pub fn allocation_at(&self, address: u64) -> Option<&Arc<Allocation>> {
        self.views.iter().find_map(|view| view.overlapping(address..address.saturating_add(1)).first())
    }

    /// What a kernel on this device may use.
    pub fn memory_of(&self, device: Device) -> Memory {
        let mut memory = self.views[device.index()].clone();
        for other in Device::all().filter(|&other| other != device) {
            let view = &self.views[other.index()];
            if !device.can_reach(other) {
                memory.foreign.push((other.index(), view.clone()));
                continue;
            }
            for allocation in view.live() {
                if memory.overlapping(allocation.start..allocation.end()).is_empty() {
                    memory.insert(allocation.clone());
                }
            }
        }
        self.freed.iter().for_each(|freed| memory.count_as_freed(freed.clone()));
        memory
    }

    pub fn mark_written(&self, span: &Span) {
        let span = span.sorted();
        for view in &self.views {
            span.rows().for_each(|row| view.mark_written(row, span.width));
        }
    }

    pub fn mark_unwritten(&self, addresses: Range<u64>) {
        self.views.iter().for_each(|view| view.mark_unwritten(addresses.clone()));
    }

    /// The runs of these addresses that nothing has written, in order.
    pub fn unwritten(&self, addresses: Range<u64>) -> Vec<Range<u64>> {
        let mut sets = self.views.iter().filter(|_| self.is_checked).map(|view| view.unwritten(addresses.clone()));
        sets.find(|set| !set.is_empty()).as_ref().map_or_else(Vec::new, runs_of)
    }
}

fn runs_of(bytes: &ByteSet) -> Vec<Range<u64>> {
    let mut runs: Vec<Range<u64>> = Vec::new();
    for (line, mut mask) in bytes.lines() {
        while mask != 0 {
            let first = mask.trailing_zeros();
            let past = first + (mask >> first).trailing_ones();
            mask &= u128::MAX.checked_shl(past).unwrap_or(0);
            let run = line * LINE_BYTES + u64::from(first)..line * LINE_BYTES + u64::from(past);
            match runs.last_mut() {
                Some(last) if last.end == run.start => last.end = run.end,
                _ => runs.push(run),
            }
        }
    }
    runs
}

/// One run of some work.
pub struct Turn<'a> {
    pub label: &'a Arc<Label>,
    pub scene: &'a Scene,
    pub stamp: &'a Stamp,
}

impl Turn<'_> {
    /// Checks the order of work that says what it touches. None of it may be ordinary host memory.
    pub fn touch(&self, spans: &[(Span, Access)]) {
        for (span, access) in spans {
            let freed = self.scene.freed.iter().find(|freed| (freed.start..freed.end()).contains(&span.start));
            if let Some(freed) = freed {
                let (byte, allocated) = describe_byte(span.start, Some(freed), "");
                let cause = format!("{} of {byte}, which was freed after the graph was made", access.name());
                journal::report(&self.label.finding(FaultKind::UseAfterFree, &cause, &allocated));
            }
        }
        if !self.scene.is_checked {
            return;
        }
        let touched = |(span, access): &(Span, Access)| Touched {
            bytes: span.bytes(),
            access: *access,
            is_strong: false,
            is_early: false,
            file: String::new(),
            line: 0,
            memory: String::new(),
        };
        order::record(self, spans.iter().map(touched).collect(), order::Signals::default());
    }

    /// Warns if bytes that were never written are about to be read, other than a struct's padding.
    pub fn check_written(&self, span: &Span, outcome: &str) {
        /// A type is seldom aligned to more.
        const MOST_ALIGNMENT: u64 = 16;
        const ONE_STRUCT_BYTES: u64 = 64;
        let span = span.sorted();
        let gaps: Vec<_> = span.rows().flat_map(|row| self.scene.unwritten(row..row + span.width)).collect();
        let Some(first) = gaps.first() else { return };
        let all_bytes = span.width * span.row_count();
        let unwritten: u64 = gaps.iter().map(|gap| gap.end - gap.start).sum();
        let are_short = gaps.iter().all(|gap| gap.end - gap.start < MOST_ALIGNMENT.min(span.width));
        if are_short && (gaps.len() > 1 || all_bytes <= ONE_STRUCT_BYTES && first.start > span.start) {
            return;
        }
        let (byte, allocated) = describe_byte(first.start, self.scene.allocation_at(first.start).map(|it| &**it), "");
        let cause = format!("{unwritten} of the {all_bytes} bytes that {outcome} were never written, from {byte}");
        let fault = self.label.finding(FaultKind::Uninitialised, &cause, &allocated);
        journal::report(&Fault { severity: Severity::Warning, ..fault });
    }
}

/// `cudaGraphNodeType`'s names for work.
#[derive(Clone, Copy, PartialEq)]
pub enum WorkKind {
    Kernel,
    Copy,
    Fill,
}

type Body = dyn Fn(&Turn) -> Result + Send + Sync;

/// It may run many times, as a graph's node.
pub struct Work {
    pub label: Arc<Label>,
    pub kind: WorkKind,
    /// The words of its arguments that may be addresses.
    pub pointers: Vec<u64>,
    /// It may poll a flag that the host sets after the launch, so it must not run on the thread that submits it.
    pub may_wait_for_host: bool,
    /// An error fails one call. A fault of the device is not one.
    pub run: Box<Body>,
}

impl Work {
    /// Work that says beforehand what it touches.
    pub fn declared(
        label: Arc<Label>,
        kind: WorkKind,
        spans: Vec<(Span, Access)>,
        body: impl Fn(&Turn) -> Result + Send + Sync + 'static,
    ) -> Self {
        let pointers = spans.iter().map(|(span, _)| span.start).collect();
        let run = move |turn: &Turn| {
            turn.touch(&spans);
            body(turn)
        };
        Self { label, kind, pointers, may_wait_for_host: false, run: Box::new(run) }
    }
}
