//! The order in which work runs.
//!
//! Work on an idle stream runs at once, on the thread that submits it. Behind a host function or an unreached event
//! it is queued for the stream's own thread. Events read a virtual timeline, to which each operation adds the time
//! that it took, so that work queued behind a hold has no gaps.
//!
//! Without a session, each thread has a default stream of its own and waits for no other thread's streams, so that
//! the threads of one process can emulate independently.

use std::{
    cell::Cell,
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError},
    time::Instant,
};

use super::{
    Handle,
    capture::Capture,
    context::Device,
    export::{wants_per_thread_stream, without_panic},
    journal::session,
    lock,
    status::{Result, Status},
};

/// Beyond about this many, a real launch waits for the device.
const MOST_QUEUED: usize = 1024;
const LEGACY_STREAM: Handle = Handle(1);
const PER_THREAD_STREAM: Handle = Handle(2);

/// One recording of an event, which gets its time when the stream reaches it.
pub type Mark = Arc<OnceLock<f64>>;

/// Dropping one may call back into CUDA, so none is dropped while the scheduler is locked.
#[derive(Clone)]
pub enum Operation {
    Work(Arc<dyn Fn() + Send + Sync>),
    /// The seconds of work that has already been done.
    Elapsed(f64),
    HostFunction(Arc<dyn Fn() + Send + Sync>),
    Record(Mark),
    Wait(Mark),
    Graph(Arc<[Operation]>),
}

impl Operation {
    fn may_block(&self) -> bool {
        match self {
            Self::HostFunction(_) => true,
            Self::Wait(mark) => mark.get().is_none(),
            Self::Graph(nodes) => nodes.iter().any(Self::may_block),
            Self::Work(_) | Self::Elapsed(_) | Self::Record(_) => false,
        }
    }

    /// Returns when it ends, on the timeline.
    fn perform(&self, device: Device, begins: f64) -> f64 {
        match self {
            Self::Work(work) if device.healthy().is_ok() => begins + timed(&**work),
            Self::Work(_) => begins,
            Self::Elapsed(seconds) => begins + seconds,
            Self::HostFunction(function) => {
                IN_HOST_FUNCTION.set(true);
                function();
                IN_HOST_FUNCTION.set(false);
                begins.max(now())
            }
            Self::Record(mark) => *mark.get_or_init(|| begins),
            Self::Wait(mark) => begins.max(*mark.wait()),
            Self::Graph(nodes) => nodes.iter().fold(begins, |time, node| node.perform(device, time)),
        }
    }
}

/// A stream that existed when the call began.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct StreamId {
    pub handle: Handle,
    pub device: Device,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// It waits for every blocking stream, and they for it.
    Legacy,
    Blocking,
    NonBlocking,
}

pub struct Stream {
    pub device: Device,
    pub role: Role,
    pub priority: i32,
    /// The capture that it is part of.
    pub capture: Option<Handle>,
    creator: Handle,
    /// With the times of their submission.
    queued: VecDeque<(Operation, f64)>,
    is_running: bool,
    is_destroyed: bool,
    /// Wakes the stream's thread, once it has one.
    worker: Option<Arc<Condvar>>,
    busy_until: f64,
}

impl Stream {
    fn is_idle(&self) -> bool {
        !self.is_running && self.queued.is_empty()
    }

    fn is_visible_from(&self, device: Device) -> bool {
        self.device == device && (session().is_some() || self.creator == this_thread())
    }
}

pub struct Scheduler {
    streams: BTreeMap<Handle, Stream>,
    /// By device and owning thread. Legacy streams that all threads share have no owner.
    default_streams: BTreeMap<(Device, Option<Handle>), Handle>,
    pub captures: BTreeMap<Handle, Capture>,
    waiters: usize,
}

type Locked = MutexGuard<'static, Scheduler>;

static ADVANCED: Condvar = Condvar::new();

thread_local! {
    static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
    static THREAD: Handle = Handle::new();
}

pub fn scheduler() -> Locked {
    static SCHEDULER: Mutex<Scheduler> = Mutex::new(Scheduler {
        streams: BTreeMap::new(),
        default_streams: BTreeMap::new(),
        captures: BTreeMap::new(),
        waiters: 0,
    });
    lock(&SCHEDULER)
}

pub fn is_in_host_function() -> bool {
    IN_HOST_FUNCTION.get()
}

pub fn this_thread() -> Handle {
    THREAD.with(|thread| *thread)
}

fn now() -> f64 {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    EPOCH.elapsed().as_secs_f64()
}

fn timed(work: &dyn Fn()) -> f64 {
    let began = now();
    without_panic(work);
    now() - began
}

impl Scheduler {
    pub fn create(&mut self, device: Device, role: Role, priority: i32) -> Handle {
        let stream = Stream {
            device,
            role,
            priority,
            capture: None,
            creator: this_thread(),
            queued: VecDeque::new(),
            is_running: false,
            is_destroyed: false,
            worker: None,
            busy_until: 0.0,
        };
        let handle = Handle::new();
        self.streams.insert(handle, stream);
        handle
    }

    /// Its queued work still runs.
    pub fn destroy(&mut self, handle: Handle) -> Result {
        let stream = self.stream(handle)?;
        stream.is_destroyed = true;
        match &stream.worker {
            Some(worker) => worker.notify_one(),
            None if stream.is_idle() => drop(self.streams.remove(&handle)),
            None => {}
        }
        Ok(())
    }

    pub fn stream(&mut self, handle: Handle) -> Result<&mut Stream> {
        self.streams.get_mut(&handle).filter(|stream| !stream.is_destroyed).ok_or(Status::InvalidHandle)
    }

    fn default_stream(&mut self, device: Device, owner: Option<Handle>) -> Handle {
        if let Some(&handle) = self.default_streams.get(&(device, owner)) {
            return handle;
        }
        let role = if owner.is_some() && session().is_some() { Role::Blocking } else { Role::Legacy };
        let handle = self.create(device, role, 0);
        *self.default_streams.entry((device, owner)).or_insert(handle)
    }

    /// The unfinished streams that this one must wait for without being told to.
    fn implicit_dependencies(&mut self, id: StreamId) -> Result<Vec<Handle>> {
        let role = match self.stream(id.handle)?.role {
            Role::Legacy => Role::Blocking,
            Role::Blocking => Role::Legacy,
            Role::NonBlocking => return Ok(Vec::new()),
        };
        let others = || self.streams.iter().filter(|(_, other)| other.role == role && other.is_visible_from(id.device));
        match others().find_map(|(_, other)| other.capture) {
            Some(capture) => Err(self.spoil(capture, Status::CaptureImplicit)),
            None => Ok(others().filter(|(_, other)| !other.is_idle()).map(|(&handle, _)| handle).collect()),
        }
    }

    fn enqueue(&mut self, handle: Handle, operation: Operation, submitted: f64) {
        let Some(stream) = self.streams.get_mut(&handle) else { return };
        stream.queued.push_back((operation, submitted));
        let worker = stream.worker.get_or_insert_with(|| {
            let wake = Arc::new(Condvar::new());
            let woken = wake.clone();
            std::thread::spawn(move || serve(handle, &woken));
            wake
        });
        worker.notify_one();
    }

    fn is_idle(&self, handle: Handle) -> bool {
        self.streams.get(&handle).is_none_or(Stream::is_idle)
    }

    /// Refuses a call that a capturing stream does not allow.
    pub fn forbid_capture(&mut self, id: StreamId) -> Result {
        let Some(capture) = self.stream(id.handle)?.capture else { return Ok(()) };
        self.live_capture(capture)?;
        Err(self.spoil(capture, Status::CaptureUnsupported))
    }
}

fn wait_until(mut scheduler: Locked, done: impl Fn(&Scheduler) -> bool) -> Locked {
    scheduler.waiters += 1;
    scheduler = ADVANCED.wait_while(scheduler, |scheduler| !done(scheduler)).unwrap_or_else(PoisonError::into_inner);
    scheduler.waiters -= 1;
    scheduler
}

/// Runs `action` as the stream's present operation. It is told when it begins, and says when it ends.
fn occupy(mut locked: Locked, handle: Handle, submitted: f64, action: impl FnOnce(f64) -> f64) -> Locked {
    let Some(stream) = locked.streams.get_mut(&handle) else { return locked };
    stream.is_running = true;
    let begins = stream.busy_until.max(submitted);
    drop(locked);
    let ends = action(begins);
    let mut locked = scheduler();
    if let Some(stream) = locked.streams.get_mut(&handle) {
        (stream.is_running, stream.busy_until) = (false, ends);
        if let Some(worker) = stream.worker.as_ref().filter(|_| !stream.queued.is_empty() || stream.is_destroyed) {
            worker.notify_one();
        }
    }
    if locked.waiters > 0 {
        ADVANCED.notify_all();
    }
    locked
}

fn serve(handle: Handle, wake: &Condvar) {
    let mut locked = scheduler();
    while let Some(stream) = locked.streams.get_mut(&handle) {
        let device = stream.device;
        if stream.is_destroyed && stream.is_idle() {
            locked.streams.remove(&handle);
        } else if !stream.is_running
            && let Some((operation, submitted)) = stream.queued.pop_front()
        {
            locked = occupy(locked, handle, submitted, move |begins| operation.perform(device, begins));
        } else {
            locked = wake.wait(locked).unwrap_or_else(PoisonError::into_inner);
        }
    }
}

/// The stream that a caller means, even after a fault.
pub fn find(handle: Handle) -> Result<StreamId> {
    let device = Device::bound()?;
    let mut scheduler = scheduler();
    if ![Handle::NULL, LEGACY_STREAM, PER_THREAD_STREAM].contains(&handle) {
        return Ok(StreamId { handle, device: scheduler.stream(handle)?.device });
    }
    let is_own = handle == PER_THREAD_STREAM || handle == Handle::NULL && wants_per_thread_stream();
    let owner = (is_own || session().is_none()).then(this_thread);
    Ok(StreamId { handle: scheduler.default_stream(device, owner), device })
}

/// The stream that a caller means, if its device can still work.
pub fn resolve(handle: Handle) -> Result<StreamId> {
    let stream = find(handle)?;
    stream.device.healthy().and(Ok(stream))
}

pub fn submit(id: StreamId, operation: Operation) -> Result {
    submit_since(id, &operation, now())
}

fn submit_since(id: StreamId, operation: &Operation, submitted: f64) -> Result {
    let mut locked = scheduler();
    if let Some(capture) = locked.stream(id.handle)?.capture {
        return locked.live_capture(capture).map(|capture| capture.add(id.handle, operation.clone()));
    }
    let has_room = |scheduler: &Scheduler| {
        scheduler.streams.get(&id.handle).is_none_or(|stream| stream.queued.len() < MOST_QUEUED)
    };
    locked = wait_until(locked, has_room);
    for other in locked.implicit_dependencies(id)? {
        let mark = Mark::default();
        locked.enqueue(other, Operation::Record(mark.clone()), submitted);
        locked.enqueue(id.handle, Operation::Wait(mark), submitted);
    }
    if locked.is_idle(id.handle) && !operation.may_block() {
        drop(occupy(locked, id.handle, submitted, |begins| operation.perform(id.device, begins)));
    } else {
        locked.enqueue(id.handle, operation.clone(), submitted);
    }
    Ok(())
}

/// Runs the work only if it need be neither queued nor captured, and returns whether it did.
pub fn run_if_idle(id: StreamId, work: &dyn Fn()) -> Result<bool> {
    let mut locked = scheduler();
    if let Some(capture) = locked.stream(id.handle)?.capture {
        return locked.live_capture(capture).map(|_| false);
    }
    let is_free = locked.implicit_dependencies(id)?.is_empty() && locked.is_idle(id.handle);
    if is_free {
        drop(occupy(locked, id.handle, now(), |begins| begins + timed(work)));
    }
    Ok(is_free)
}

/// For work on host tensors, which cannot be put off: it runs now, and the stream gets only its duration.
pub fn run_ahead(id: StreamId, work: &dyn Fn()) -> Result {
    if run_if_idle(id, work)? {
        return Ok(());
    }
    let began = now();
    submit_since(id, &Operation::Elapsed(timed(work)), began)
}

pub fn is_capturing(id: StreamId) -> bool {
    scheduler().stream(id.handle).is_ok_and(|stream| stream.capture.is_some())
}

pub fn query(id: StreamId) -> Result {
    let mut locked = scheduler();
    locked.forbid_capture(id)?;
    if locked.implicit_dependencies(id)?.is_empty() && locked.is_idle(id.handle) {
        Ok(())
    } else {
        Err(Status::NotReady)
    }
}

pub fn synchronise(id: StreamId) -> Result {
    let mut locked = scheduler();
    locked.forbid_capture(id)?;
    let others = locked.implicit_dependencies(id)?;
    drop(wait_until(locked, |scheduler| others.iter().chain([&id.handle]).all(|&handle| scheduler.is_idle(handle))));
    id.device.healthy().map(drop)
}

pub fn wait_for_device(device: Device) {
    let is_done = |stream: &Stream| stream.is_idle() || !stream.is_visible_from(device);
    drop(wait_until(scheduler(), |scheduler| scheduler.streams.values().all(is_done)));
}

pub fn synchronise_device(device: Device) -> Result {
    let mut locked = scheduler();
    let capturing =
        locked.streams.values().find_map(|stream| stream.capture.filter(|_| stream.is_visible_from(device)));
    if let Some(capture) = capturing {
        return Err(locked.spoil(capture, Status::CaptureUnsupported));
    }
    drop(locked);
    wait_for_device(device);
    device.healthy().map(drop)
}
