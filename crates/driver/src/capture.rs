//! Stream capture, and what it forbids.

use std::{cell::Cell, collections::BTreeMap};

use super::{
    Handle,
    entry_points::is_cuda_12,
    graphs::{self, Action},
    hooks,
    journal::session,
    pointers::{In, Out},
    queue::{self, Role, Scheduler, scheduler, this_thread},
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

/// A point in a capture: the nodes that the next one depends on.
pub type Frontier = Vec<Handle>;

pub struct Capture {
    origin: Handle,
    thread: Handle,
    mode: Mode,
    is_spoiled: bool,
    graph: Handle,
    /// By member stream.
    frontiers: BTreeMap<Handle, Frontier>,
}

thread_local! {
    static THREAD_MODE: Cell<Mode> = const { Cell::new(Mode::Global) };
}

impl Capture {
    pub fn add(&mut self, stream: Handle, action: &Action) -> Result {
        let frontier = self.frontiers.entry(stream).or_default();
        *frontier = vec![graphs::add_node(self.graph, frontier, action)?];
        Ok(())
    }

    pub fn origin_if_this_threads(&self) -> Option<Handle> {
        (self.thread == this_thread() && !self.is_spoiled).then_some(self.origin)
    }

    pub fn frontier(&self, stream: Handle) -> Frontier {
        self.frontiers.get(&stream).cloned().unwrap_or_default()
    }

    pub fn depend(&mut self, stream: Handle, on: &[Handle]) {
        let own = self.frontiers.entry(stream).or_default();
        own.extend(on);
        own.sort();
        own.dedup();
    }

    fn is_joined(&self) -> bool {
        let reached = graphs::with_ancestors(self.graph, self.frontier(self.origin));
        self.frontiers.values().flatten().all(|node| reached.contains(node))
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

/// Without a graph, it makes a new one.
fn begin(stream: Handle, mode: Mode, graph: Option<Handle>, after: &[Handle]) -> Result {
    let queue::StreamId { handle: origin, device } = queue::resolve(stream)?;
    let mut scheduler = scheduler();
    let stream = scheduler.stream(origin)?;
    if stream.role == Role::Legacy {
        return Err(Status::CaptureUnsupported);
    } else if stream.capture.is_some() {
        return Err(Status::IllegalState);
    }
    let handle = *stream.capture.insert(Handle::new());
    let frontiers = [(origin, after.to_vec())].into();
    let graph = graph.unwrap_or_else(|| graphs::create(device));
    let capture = Capture { origin, thread: this_thread(), mode, is_spoiled: false, graph, frontiers };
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
    // As a capture begins, libtorch fills its generator's tensors on that stream, and no replay waits for that.
    if hooks::are_attached() {
        scheduler.count_as_ended(stream)?;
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

/// The list of dependencies lasts until the stream's next call.
fn describe_fully(
    stream: Handle,
    status: &Out<CaptureStatus>,
    [id, graph]: [Out<Handle>; 2],
    dependencies: &Out<*const Handle>,
    count: &Out<usize>,
) -> Result {
    let Some(handle) = describe(stream, status)? else { return Ok(()) };
    let stream = queue::find(stream)?.handle;
    id.set_if_wanted(handle);
    if let Some(capture) = scheduler().captures.get_mut(&handle) {
        let frontier = capture.frontiers.entry(stream).or_default();
        graph.set_if_wanted(capture.graph);
        dependencies.set_if_wanted(frontier.as_ptr());
        count.set_if_wanted(frontier.len());
    }
    Ok(())
}

fn update_dependencies(stream: Handle, nodes: &[Handle], flags: u32) -> Result {
    const REPLACE: u32 = 1;
    // The list may be the frontier itself.
    let nodes = nodes.to_vec();
    let stream = queue::resolve(stream)?.handle;
    let mut scheduler = scheduler();
    let capture = scheduler.stream(stream)?.capture.ok_or(Status::IllegalState)?;
    let capture = scheduler.live_capture(capture)?;
    if flags & REPLACE != 0 {
        capture.frontiers.remove(&stream);
    }
    capture.depend(stream, &nodes);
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
        begin(stream, Mode::numbered(mode)?, None, &[])
    }

    fn cudaStreamBeginCaptureToGraph | cuStreamBeginCaptureToGraph(
        stream: Handle, graph: Handle, after: In<Handle>, _edges: usize, count: usize, mode: u32,
    ) {
        begin(stream, Mode::numbered(mode)?, Some(graph), after.slice(count)?)
    }

    fn cudaStreamUpdateCaptureDependencies_v2 | cuStreamUpdateCaptureDependencies_v2(
        stream: Handle, nodes: In<Handle>, _edges: usize, count: usize, flags: u32,
    ) {
        update_dependencies(stream, nodes.slice(count)?, flags)
    }

    // CUDA 13 put the edges' data third.
    fn cudaStreamUpdateCaptureDependencies(stream: Handle, nodes: In<Handle>, third: usize, fourth: usize, fifth: u32) {
        let (count, flags) = if is_cuda_12() { (third, fourth as u32) } else { (fourth, fifth) };
        update_dependencies(stream, nodes.slice(count)?, flags)
    }

    fn cudaStreamEndCapture | cuStreamEndCapture(stream: Handle, graph: Out<Handle>) {
        graph.set_if_wanted(Handle::NULL);
        let capture = end(stream)?;
        if capture.is_spoiled || !capture.is_joined() {
            graphs::destroy(capture.graph)?;
            return Err(if capture.is_spoiled { Status::CaptureInvalidated } else { Status::CaptureUnjoined });
        }
        graph.set_if_wanted(capture.graph);
        Ok(())
    }

    fn cudaStreamIsCapturing | cuStreamIsCapturing(stream: Handle, status: Out<CaptureStatus>) {
        describe(stream, &status).map(drop)
    }

    fn cudaStreamGetCaptureInfo | cudaStreamGetCaptureInfo_v3 | cuStreamGetCaptureInfo_v3(
        stream: Handle, status: Out<CaptureStatus>, id: Out<Handle>, graph: Out<Handle>,
        dependencies: Out<*const Handle>, edges: Out<usize>, count: Out<usize>,
    ) {
        edges.set_if_wanted(0);
        describe_fully(stream, &status, [id, graph], &dependencies, &count)
    }

    fn cudaStreamGetCaptureInfo_v2 | cuStreamGetCaptureInfo_v2(
        stream: Handle, status: Out<CaptureStatus>, id: Out<Handle>, graph: Out<Handle>,
        dependencies: Out<*const Handle>, count: Out<usize>,
    ) {
        describe_fully(stream, &status, [id, graph], &dependencies, &count)
    }
}
