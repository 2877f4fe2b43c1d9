//! Events.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use super::{
    Handle,
    capture::Frontier,
    context::Device,
    graphs::Action,
    lock,
    pointers::Out,
    queue::{self, Mark, Operation, Role, StreamId, scheduler},
    status::{Result, Status},
};

const DISABLE_TIMING: u32 = 2;
const ALL_FLAGS: u32 = 7;
/// Of a record or a wait: it becomes a node of the graph.
const EXTERNAL: u32 = 1;

#[derive(Clone)]
enum Recording {
    Never,
    Queued(Arc<Mark>),
    Captured { capture: Handle, frontier: Frontier },
}

#[derive(Clone)]
struct Event {
    device: Device,
    is_timed: bool,
    recording: Recording,
}

static EVENTS: Mutex<BTreeMap<Handle, Event>> = Mutex::new(BTreeMap::new());

fn create(handle: &Out<Handle>, flags: u32) -> Result {
    let device = Device::current()?;
    if flags & !ALL_FLAGS != 0 {
        return Err(Status::InvalidValue);
    }
    let new = Handle::new();
    handle.set(new)?;
    lock(&EVENTS).insert(new, Event { device, is_timed: flags & DISABLE_TIMING == 0, recording: Recording::Never });
    Ok(())
}

fn get(handle: Handle) -> Result<Event> {
    if queue::is_in_host_function() {
        return Err(Status::NotPermitted);
    }
    let event = lock(&EVENTS).get(&handle).cloned().ok_or(Status::InvalidHandle)?;
    event.device.healthy().and(Ok(event))
}

impl Event {
    fn mark(&self) -> Result<Option<&Arc<Mark>>> {
        match &self.recording {
            Recording::Never => Ok(None),
            Recording::Queued(mark) => Ok(Some(mark)),
            Recording::Captured { capture, .. } => Err(scheduler().spoil(*capture, Status::CapturedEvent)),
        }
    }

    fn seconds(&self) -> Result<f64> {
        let mark = self.mark()?.filter(|_| self.is_timed).ok_or(Status::InvalidHandle)?;
        mark.poll().ok_or(Status::NotReady)
    }
}

/// For a graph's node that records the event, as the graph is launched.
pub fn new_mark(handle: Handle) -> Result<Arc<Mark>> {
    let mark = Arc::<Mark>::default();
    lock(&EVENTS).get_mut(&handle).ok_or(Status::InvalidHandle)?.recording = Recording::Queued(mark.clone());
    Ok(mark)
}

/// For a graph's node that waits for the event, as the graph is launched.
pub fn latest_mark(handle: Handle) -> Result<Option<Arc<Mark>>> {
    Ok(if let Recording::Queued(mark) = get(handle)?.recording { Some(mark) } else { None })
}

fn is_node(stream: StreamId, flags: u32) -> bool {
    flags & EXTERNAL != 0 && queue::is_capturing(stream)
}

fn record(handle: Handle, stream: StreamId) -> Result {
    if get(handle)?.device != stream.device {
        return Err(Status::InvalidHandle);
    }
    let capture = scheduler().stream(stream.handle)?.capture;
    let recording = match capture {
        Some(capture) => {
            Recording::Captured { capture, frontier: scheduler().live_capture(capture)?.frontier(stream.handle) }
        }
        None => {
            let mark = Arc::<Mark>::default();
            queue::schedule(stream, Operation::Record(mark.clone()))?;
            Recording::Queued(mark)
        }
    };
    lock(&EVENTS).get_mut(&handle).map(|event| event.recording = recording).ok_or(Status::InvalidHandle)
}

/// Waiting for a captured event brings the stream into that capture.
fn join_capture(id: StreamId, capture: Handle, frontier: &Frontier) -> Result {
    let mut scheduler = scheduler();
    if !scheduler.captures.contains_key(&capture) {
        return Err(Status::InvalidValue);
    }
    scheduler.live_capture(capture)?;
    let stream = scheduler.stream(id.handle)?;
    if stream.role == Role::Legacy {
        return Err(scheduler.spoil(capture, Status::CaptureImplicit));
    }
    let own = *stream.capture.get_or_insert(capture);
    if own != capture {
        return Err(scheduler.spoil(own, Status::CaptureMerge));
    }
    scheduler.live_capture(capture).map(|capture| capture.depend(id.handle, frontier))
}

fn wait(stream: StreamId, event: &Event) -> Result {
    let own_capture = scheduler().stream(stream.handle)?.capture;
    match (&event.recording, own_capture) {
        // Even this orders the blocking streams, on the default one.
        (Recording::Never, None) => queue::schedule(stream, Operation::Elapsed(0.0)),
        (Recording::Never, Some(_)) => Ok(()),
        (Recording::Queued(mark), None) => queue::schedule(stream, Operation::Wait(mark.clone())),
        (Recording::Queued(_), Some(capture)) => Err(scheduler().spoil(capture, Status::CaptureIsolation)),
        (Recording::Captured { capture, frontier }, _) => join_capture(stream, *capture, frontier),
    }
}

export! {
    fn cudaEventCreate(event: Out<Handle>) {
        create(&event, 0)
    }

    fn cudaEventCreateWithFlags | cuEventCreate(event: Out<Handle>, flags: u32) {
        create(&event, flags)
    }

    fn cudaEventDestroy | cuEventDestroy_v2(event: Handle) {
        lock(&EVENTS).remove(&event).map(drop).ok_or(Status::InvalidHandle)
    }

    fn cudaEventQuery | cuEventQuery(event: Handle) {
        if get(event)?.mark()?.is_none_or(|mark| mark.poll().is_some()) { Ok(()) } else { Err(Status::NotReady) }
    }

    fn cudaEventSynchronize | cuEventSynchronize(event: Handle) {
        let event = get(event)?;
        if let Some(mark) = event.mark()? {
            mark.time.wait();
            mark.poll();
        }
        event.device.outcome()
    }

    fn cudaEventElapsedTime | cudaEventElapsedTime_v2 | cuEventElapsedTime | cuEventElapsedTime_v2(
        milliseconds: Out<f32>, start: Handle, end: Handle,
    ) {
        let start = get(start)?;
        let end = get(end)?;
        if start.device != end.device {
            return Err(Status::InvalidHandle);
        }
        let began = start.seconds()?;
        milliseconds.set(((end.seconds()? - began) * 1e3) as f32)
    }
}

export! {
    also "_ptsz";

    fn cudaEventRecord | cuEventRecord(event: Handle, stream: Handle) {
        record(event, queue::resolve(stream)?)
    }

    fn cudaEventRecordWithFlags | cuEventRecordWithFlags(event: Handle, stream: Handle, flags: u32) {
        let stream = queue::resolve(stream)?;
        if is_node(stream, flags) { queue::submit(stream, Action::Record(event)) } else { record(event, stream) }
    }

    fn cudaStreamWaitEvent | cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) {
        let stream = queue::resolve(stream)?;
        if is_node(stream, flags) { queue::submit(stream, Action::Wait(event)) } else { wait(stream, &get(event)?) }
    }
}
