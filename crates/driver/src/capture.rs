//! Stream capture, and what it forbids.

use std::{cell::Cell, collections::BTreeMap};

use super::{
    Handle, graphs,
    journal::session,
    pointers::Out,
    queue::{self, Operation, Role, Scheduler, scheduler, this_thread},
    status::{Result, Status},
};

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Global,
    ThreadLocal,
    Relaxed,
}

impl Mode {
    fn numbered(number: u32) -> Result<Self> {
        [Self::Global, Self::ThreadLocal, Self::Relaxed].get(number as usize).copied().ok_or(Status::InvalidValue)
    }
}

/// A point in a capture: for each stream, how many of its nodes come before.
#[derive(Clone, Default)]
pub struct Frontier(BTreeMap<Handle, usize>);

impl Frontier {
    fn nodes_of(&self, stream: Handle) -> usize {
        self.0.get(&stream).copied().unwrap_or(0)
    }
}

pub struct Capture {
    origin: Handle,
    thread: Handle,
    mode: Mode,
    is_spoiled: bool,
    /// In the order of submission, which respects every dependency.
    nodes: Vec<Operation>,
    /// By member stream.
    frontiers: BTreeMap<Handle, Frontier>,
}

thread_local! {
    static THREAD_MODE: Cell<Mode> = const { Cell::new(Mode::Global) };
}

impl Capture {
    pub fn add(&mut self, stream: Handle, node: Operation) {
        self.nodes.push(node);
        *self.frontiers.entry(stream).or_default().0.entry(stream).or_default() += 1;
    }

    pub fn frontier(&self, stream: Handle) -> Frontier {
        self.frontiers.get(&stream).cloned().unwrap_or_default()
    }

    pub fn depend(&mut self, stream: Handle, on: &Frontier) {
        let own = self.frontiers.entry(stream).or_default();
        for (&other, &nodes) in &on.0 {
            own.0.insert(other, nodes.max(own.nodes_of(other)));
        }
    }

    fn is_joined(&self) -> bool {
        let last = self.frontier(self.origin);
        self.frontiers.iter().all(|(&stream, frontier)| frontier.nodes_of(stream) <= last.nodes_of(stream))
    }
}

impl Scheduler {
    pub fn live_capture(&mut self, capture: Handle) -> Result<&mut Capture> {
        self.captures.get_mut(&capture).filter(|capture| !capture.is_spoiled).ok_or(Status::CaptureInvalidated)
    }

    /// A call that a capture refuses also spoils it.
    pub fn spoil(&mut self, capture: Handle, refusal: Status) -> Status {
        if let Some(capture) = self.captures.get_mut(&capture) {
            capture.is_spoiled = true;
        }
        refusal
    }
}

/// For calls such as `cudaMalloc`, which a replay would not repeat.
pub fn check_unsafe_call() -> Result {
    let mode = THREAD_MODE.get();
    let forbids = |capture: &Capture| match capture.thread == this_thread() {
        true => mode != Mode::Relaxed && capture.mode != Mode::Relaxed,
        false => mode == Mode::Global && capture.mode == Mode::Global && session().is_some(),
    };
    let mut scheduler = scheduler();
    let forbidding = scheduler.captures.iter().find(|(_, capture)| forbids(capture)).map(|(&handle, _)| handle);
    forbidding.map_or(Ok(()), |capture| Err(scheduler.spoil(capture, Status::CaptureUnsupported)))
}

fn begin(stream: Handle, mode: Mode) -> Result {
    let origin = queue::resolve(stream)?.handle;
    let mut scheduler = scheduler();
    let stream = scheduler.stream(origin)?;
    if stream.role == Role::Legacy {
        return Err(Status::CaptureUnsupported);
    } else if stream.capture.is_some() {
        return Err(Status::IllegalState);
    }
    let handle = *stream.capture.insert(Handle::new());
    let frontiers = [(origin, Frontier::default())].into();
    let capture = Capture { origin, thread: this_thread(), mode, is_spoiled: false, nodes: Vec::new(), frontiers };
    scheduler.captures.insert(handle, capture);
    Ok(())
}

fn end(stream: Handle) -> Result<Capture> {
    let stream = queue::find(stream)?.handle;
    let mut scheduler = scheduler();
    let handle = scheduler.stream(stream)?.capture.ok_or(Status::IllegalState)?;
    let capture = scheduler.captures.get(&handle).ok_or(Status::IllegalState)?;
    if capture.origin != stream {
        return Err(scheduler.spoil(handle, Status::CaptureUnmatched));
    } else if capture.mode != Mode::Relaxed && capture.thread != this_thread() {
        return Err(Status::CaptureWrongThread);
    }
    let capture = scheduler.captures.remove(&handle).ok_or(Status::IllegalState)?;
    for &member in capture.frontiers.keys() {
        if let Ok(member) = scheduler.stream(member) {
            member.capture = None;
        }
    }
    Ok(capture)
}

#[repr(u32)]
enum CaptureStatus {
    None,
    Active,
    Invalidated,
}

fn describe(stream: Handle, status: &Out<CaptureStatus>) -> Result<Option<Handle>> {
    let stream = queue::find(stream)?.handle;
    let mut scheduler = scheduler();
    let capture = scheduler.stream(stream)?.capture;
    status.set(match capture.map(|capture| scheduler.live_capture(capture).is_ok()) {
        None => CaptureStatus::None,
        Some(true) => CaptureStatus::Active,
        Some(false) => CaptureStatus::Invalidated,
    })?;
    Ok(capture)
}

/// A graph's nodes cannot be edited here, so none is given as a dependency.
fn describe_fully(
    stream: Handle,
    status: &Out<CaptureStatus>,
    names: [Out<Handle>; 2],
    dependencies: &[Out<usize>],
) -> Result {
    if let Some(capture) = describe(stream, status)? {
        names.iter().for_each(|out| out.set_if_wanted(capture));
        dependencies.iter().for_each(|out| out.set_if_wanted(0));
    }
    Ok(())
}

export! {
    fn cudaThreadExchangeStreamCaptureMode | cuThreadExchangeStreamCaptureMode(mode: Out<u32>) {
        mode.set(THREAD_MODE.replace(Mode::numbered(mode.get()?)?) as u32)
    }
}

export! {
    also "_ptsz";

    fn cudaStreamBeginCapture | cuStreamBeginCapture_v2(stream: Handle, mode: u32) {
        begin(stream, Mode::numbered(mode)?)
    }

    fn cudaStreamEndCapture | cuStreamEndCapture(stream: Handle, graph: Out<Handle>) {
        graph.set_if_wanted(Handle::NULL);
        let device = queue::find(stream)?.device;
        let capture = end(stream)?;
        if capture.is_spoiled {
            return Err(Status::CaptureInvalidated);
        } else if !capture.is_joined() {
            return Err(Status::CaptureUnjoined);
        }
        graph.set(graphs::create(device, capture.nodes))
    }

    fn cudaStreamIsCapturing | cuStreamIsCapturing(stream: Handle, status: Out<CaptureStatus>) {
        describe(stream, &status).map(drop)
    }

    fn cudaStreamGetCaptureInfo | cudaStreamGetCaptureInfo_v3 | cuStreamGetCaptureInfo_v3(
        stream: Handle, status: Out<CaptureStatus>, id: Out<Handle>, graph: Out<Handle>,
        dependencies: Out<usize>, edges: Out<usize>, count: Out<usize>,
    ) {
        describe_fully(stream, &status, [id, graph], &[dependencies, edges, count])
    }

    fn cudaStreamGetCaptureInfo_v2 | cuStreamGetCaptureInfo_v2(
        stream: Handle, status: Out<CaptureStatus>, id: Out<Handle>, graph: Out<Handle>,
        dependencies: Out<usize>, count: Out<usize>,
    ) {
        describe_fully(stream, &status, [id, graph], &[dependencies, count])
    }
}
