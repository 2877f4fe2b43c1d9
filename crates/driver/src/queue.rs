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

use lltm_protocol::FaultKind;

use super::{
    Handle, caller,
    capture::Capture,
    context::Device,
    declared,
    export::{wants_per_thread_stream, without_panic},
    graphs::Action,
    journal::{self, session},
    lock,
    order::{self, Clock, Stamp, Timeline},
    status::{Result, Status},
    work::{Label, Scene, Turn, Work},
};

/// Beyond about this many, a real launch waits for the device.
const MOST_QUEUED: usize = 1024;
const LEGACY_STREAM: Handle = Handle(1);
const PER_THREAD_STREAM: Handle = Handle(2);

/// One recording of an event.
#[derive(Default)]
pub struct Mark {
    /// Set when the stream reaches it.
    pub time: OnceLock<f64>,
    /// Set when it is submitted.
    clock: OnceLock<Clock>,
}

impl Mark {
    /// Its time, if it has been reached. The host then knows of all that came before it.
    pub fn poll(&self) -> Option<f64> {
        let time = *self.time.get()?;
        self.clock.get().into_iter().for_each(order::learn);
        Some(time)
    }
}

/// Dropping one may call back into CUDA, so none is dropped while the scheduler is locked.
pub enum Operation {
    Work(Arc<Work>, Scene),
    /// The seconds of work that has already been done.
    Elapsed(f64),
    HostFunction(Arc<dyn Fn() + Send + Sync>),
    Record(Arc<Mark>),
    Wait(Arc<Mark>),
}

/// One of the operations that are submitted together, as a graph's are.
pub struct Step {
    pub operation: Operation,
    /// The earlier steps that it depends on.
    pub after: Vec<usize>,
}

impl Operation {
    fn may_block(&self) -> bool {
        match self {
            Self::HostFunction(_) => true,
            Self::Wait(mark) => mark.time.get().is_none(),
            Self::Work(work, _) => work.may_wait_for_host,
            Self::Elapsed(_) | Self::Record(_) => false,
        }
    }

    /// Returns when it ends, on the timeline.
    fn perform(&self, stamp: &Stamp, device: Device, begins: f64, fail: &dyn Fn(Status)) -> f64 {
        match self {
            Self::Work(work, scene) if device.healthy().is_ok() => {
                begins + timed(&|| (work.run)(&Turn { label: &work.label, scene, stamp }).unwrap_or_else(fail))
            }
            Self::Work(..) => begins,
            Self::Elapsed(seconds) => begins + seconds,
            Self::HostFunction(function) => {
                order::learn(&stamp.clock);
                IN_HOST_FUNCTION.set(true);
                function();
                IN_HOST_FUNCTION.set(false);
                begins.max(now())
            }
            Self::Record(mark) => *mark.time.get_or_init(|| begins),
            Self::Wait(mark) => begins.max(*mark.time.wait()),
        }
    }
}

struct Queued {
    operation: Operation,
    stamp: Stamp,
    submitted: f64,
}

/// A stream that existed when the call began.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct StreamId {
    pub handle: Handle,
    pub device: Device,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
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
    /// Its own, and then one for each further branch of a graph.
    timelines: Vec<Arc<Timeline>>,
    /// All that comes before its next operation.
    clock: Clock,
    queued: VecDeque<Queued>,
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

    fn timeline(&mut self, branch: usize) -> Arc<Timeline> {
        while self.timelines.len() <= branch {
            let name = format!("branch {} of a graph on {}", self.timelines.len() + 1, self.timelines[0].name);
            self.timelines.push(Timeline::new(name));
        }
        self.timelines[branch].clone()
    }

    /// Gives each step its place in the order. A step goes on along a branch that one of its dependencies ends, if
    /// there is one.
    fn stamp(&mut self, steps: &[Step]) -> Vec<Stamp> {
        let mut stamps: Vec<Stamp> = Vec::with_capacity(steps.len());
        let mut last_steps = Vec::new();
        for (index, Step { operation, after }) in steps.iter().enumerate() {
            let mut clock = self.clock.clone();
            after.iter().for_each(|&earlier| clock.join(&stamps[earlier].clock));
            let continued = last_steps.iter().position(|last| after.contains(last));
            let branch = continued.unwrap_or(last_steps.len());
            last_steps.resize(last_steps.len().max(branch + 1), index);
            last_steps[branch] = index;
            let timeline = self.timeline(branch);
            let mut sequence = 0;
            match operation {
                Operation::Work(..) => sequence = clock.tick(&timeline),
                Operation::Wait(mark) => mark.clock.get().into_iter().for_each(|other| clock.join(other)),
                Operation::Record(mark) => drop(mark.clock.set(clock.clone())),
                Operation::Elapsed(_) | Operation::HostFunction(_) => {}
            }
            stamps.push(Stamp { timeline, sequence, clock, may_overlap: steps.len() == 1 || continued.is_some() });
        }
        last_steps.into_iter().for_each(|last| self.clock.join(&stamps[last].clock));
        stamps
    }

    fn next_stamp(&mut self) -> Stamp {
        let timeline = self.timeline(0);
        let sequence = self.clock.tick(&timeline);
        Stamp { timeline, sequence, clock: self.clock.clone(), may_overlap: false }
    }
}

pub struct Scheduler {
    streams: BTreeMap<Handle, Stream>,
    /// By device and owning thread. Legacy streams that all threads share have no owner.
    default_streams: BTreeMap<(Device, Option<Handle>), Handle>,
    pub captures: BTreeMap<Handle, Capture>,
    /// The work of the streams that are gone.
    retired: BTreeMap<(Device, Role), Clock>,
    created: usize,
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
        retired: BTreeMap::new(),
        created: 0,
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
        self.created += 1;
        self.create_named(device, role, priority, format!("stream {}", self.created))
    }

    fn create_named(&mut self, device: Device, role: Role, priority: i32, name: String) -> Handle {
        let stream = Stream {
            device,
            role,
            priority,
            capture: None,
            creator: this_thread(),
            timelines: vec![Timeline::new(name)],
            clock: Clock::default(),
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
            None if stream.is_idle() => self.retire(handle),
            None => {}
        }
        Ok(())
    }

    fn retire(&mut self, handle: Handle) {
        if let Some(stream) = self.streams.remove(&handle) {
            self.retired.entry((stream.device, stream.role)).or_default().join(&stream.clock);
        }
    }

    /// All that has been submitted to the device's streams of these roles.
    fn clock_of(&self, device: Device, roles: &[Role]) -> Clock {
        let mut clock = Clock::default();
        let streams =
            self.streams.values().filter(|other| roles.contains(&other.role) && other.is_visible_from(device));
        let retired = roles.iter().filter_map(|&role| self.retired.get(&(device, role)));
        streams.map(|stream| &stream.clock).chain(retired).for_each(|other| clock.join(other));
        clock
    }

    pub fn stream(&mut self, handle: Handle) -> Result<&mut Stream> {
        self.streams.get_mut(&handle).filter(|stream| !stream.is_destroyed).ok_or(Status::InvalidHandle)
    }

    fn default_stream(&mut self, device: Device, owner: Option<Handle>) -> Handle {
        if let Some(&handle) = self.default_streams.get(&(device, owner)) {
            return handle;
        }
        let role = if owner.is_some() && session().is_some() { Role::Blocking } else { Role::Legacy };
        let mut name =
            String::from(if role == Role::Legacy { "the default stream" } else { "a thread's default stream" });
        if Device::all().count() > 1 {
            name += &format!(" of device {}", device.index());
        }
        let handle = self.create_named(device, role, 0, name);
        *self.default_streams.entry((device, owner)).or_insert(handle)
    }

    /// The unfinished streams that this one must wait for without being told to. Its clock gains their work.
    fn implicit_dependencies(&mut self, id: StreamId) -> Result<Vec<Handle>> {
        let role = match self.stream(id.handle)?.role {
            Role::Legacy => Role::Blocking,
            Role::Blocking => Role::Legacy,
            Role::NonBlocking => return Ok(Vec::new()),
        };
        let clock = self.clock_of(id.device, &[role]);
        self.stream(id.handle)?.clock.join(&clock);
        let others = || self.streams.iter().filter(|(_, other)| other.role == role && other.is_visible_from(id.device));
        match others().find_map(|(_, other)| other.capture) {
            Some(capture) => Err(self.spoil(capture, Status::CaptureImplicit)),
            None => Ok(others().filter(|(_, other)| !other.is_idle()).map(|(&handle, _)| handle).collect()),
        }
    }

    /// An operation that touches no memory needs no stamp.
    fn enqueue(&mut self, handle: Handle, operation: Operation, stamp: Option<Stamp>, submitted: f64) {
        let Some(stream) = self.streams.get_mut(&handle) else { return };
        let stamp = stamp.unwrap_or_else(|| Stamp {
            timeline: stream.timeline(0),
            sequence: 0,
            clock: Clock::default(),
            may_overlap: false,
        });
        stream.queued.push_back(Queued { operation, stamp, submitted });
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

    /// If the stream is idle, the host learns of its work without having asked.
    pub fn count_as_ended(&mut self, handle: Handle) -> Result {
        let stream = self.stream(handle)?;
        if stream.is_idle() {
            order::learn(&stream.clock);
        }
        Ok(())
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
            locked.retire(handle);
        } else if !stream.is_running
            && let Some(Queued { operation, stamp, submitted }) = stream.queued.pop_front()
        {
            let perform = move |begins| operation.perform(&stamp, device, begins, &|status| device.defer(status));
            locked = occupy(locked, handle, submitted, perform);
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

/// Warns of work that a capturing thread sends to a stream outside its capture.
fn check_not_escaping(id: StreamId, label: &Label) {
    let mut locked = scheduler();
    let Some(origin) = locked.captures.values().find_map(|capture| capture.origin_if_this_threads()) else { return };
    let mut name_of = |handle| locked.stream(handle).map(|stream| stream.timeline(0).name.clone()).unwrap_or_default();
    let cause = format!(
        "{} runs at once on {}, and is left out of the graph that {} is capturing",
        label.name,
        name_of(id.handle),
        name_of(origin)
    );
    drop(locked);
    if !declared::has_host_tensors() {
        // A kernel's label has no place, and its stub has the line of its definition.
        let caller = label.caller.clone().or_else(|| Some(caller::native(1)));
        let label = Label { name: label.name.clone(), kernel: label.kernel.clone(), caller };
        journal::report(&label.finding(FaultKind::EscapedLaunch, &cause, "\n  give it the capturing stream"));
    }
}

pub fn submit_work(id: StreamId, work: Work) -> Result {
    submit(id, Action::work(work))
}

/// Runs the action in the stream's order, or adds it to the graph that the stream is capturing.
pub fn submit(id: StreamId, action: Action) -> Result {
    submit_since(id, &action, now())
}

fn submit_since(id: StreamId, action: &Action, submitted: f64) -> Result {
    if is_capturing(id) {
        let node = action.clone().held();
        let mut locked = scheduler();
        let capture = locked.stream(id.handle)?.capture.ok_or(Status::CaptureInvalidated)?;
        return locked.live_capture(capture)?.add(id.handle, &node);
    }
    if let Action::Work { work, .. } = action {
        check_not_escaping(id, &work.label);
    }
    let mut steps = Vec::new();
    action.add_steps(Vec::new(), &mut steps)?;
    schedule_since(id, steps, submitted)
}

/// For a stream that is not capturing.
pub fn schedule(id: StreamId, operation: Operation) -> Result {
    schedule_since(id, vec![Step { operation, after: Vec::new() }], now())
}

fn schedule_since(id: StreamId, steps: Vec<Step>, submitted: f64) -> Result {
    let has_room = |scheduler: &Scheduler| {
        scheduler.streams.get(&id.handle).is_none_or(|stream| stream.queued.len() < MOST_QUEUED)
    };
    let mut locked = wait_until(scheduler(), has_room);
    for other in locked.implicit_dependencies(id)? {
        let mark = Arc::<Mark>::default();
        locked.enqueue(other, Operation::Record(mark.clone()), None, submitted);
        locked.enqueue(id.handle, Operation::Wait(mark), None, submitted);
    }
    let stamps = locked.stream(id.handle)?.stamp(&steps);
    if !locked.is_idle(id.handle) || steps.iter().any(|step| step.operation.may_block()) {
        for (step, stamp) in steps.into_iter().zip(stamps) {
            locked.enqueue(id.handle, step.operation, Some(stamp), submitted);
        }
        return Ok(());
    }
    let result = Cell::new(Ok(()));
    let fail = |status| result.set(Err(status));
    let perform = |time, (step, stamp): (&Step, _)| step.operation.perform(stamp, id.device, time, &fail);
    drop(occupy(locked, id.handle, submitted, |begins| steps.iter().zip(&stamps).fold(begins, perform)));
    result.get()
}

fn run_stamped_if_idle(id: StreamId, work: &dyn Fn(&Stamp)) -> Result<bool> {
    let mut locked = scheduler();
    if let Some(capture) = locked.stream(id.handle)?.capture {
        return locked.live_capture(capture).map(|_| false);
    }
    let is_free = locked.implicit_dependencies(id)?.is_empty() && locked.is_idle(id.handle);
    if is_free {
        let stamp = locked.stream(id.handle)?.next_stamp();
        drop(occupy(locked, id.handle, now(), |begins| begins + timed(&|| work(&stamp))));
    }
    Ok(is_free)
}

/// Runs the work only if it need be neither queued nor captured, and returns whether it did.
pub fn run_if_idle(id: StreamId, label: &Arc<Label>, work: &dyn Fn(&Turn)) -> Result<bool> {
    let scene = Scene::now(&[]);
    let has_run = run_stamped_if_idle(id, &|stamp| work(&Turn { label, scene: &scene, stamp }))?;
    if has_run {
        check_not_escaping(id, label);
    }
    Ok(has_run)
}

/// For work on host tensors, which cannot be put off: it runs now, and the stream gets only its duration.
pub fn run_ahead(id: StreamId, work: &dyn Fn()) -> Result {
    if run_stamped_if_idle(id, &|_| work())? {
        return Ok(());
    }
    let began = now();
    submit_since(id, &Action::Elapsed(timed(work)), began)
}

pub fn is_capturing(id: StreamId) -> bool {
    scheduler().stream(id.handle).is_ok_and(|stream| stream.capture.is_some())
}

pub fn query(id: StreamId) -> Result {
    let mut locked = scheduler();
    locked.forbid_capture(id)?;
    if !locked.implicit_dependencies(id)?.is_empty() || !locked.is_idle(id.handle) {
        return Err(Status::NotReady);
    }
    order::learn(&locked.stream(id.handle)?.clock);
    Ok(())
}

/// Waits for the stream where the emulator must and a card need not, so the host learns nothing. Gives what it would.
pub fn drain(id: StreamId) -> Result<Clock> {
    let mut locked = scheduler();
    locked.forbid_capture(id)?;
    let others = locked.implicit_dependencies(id)?;
    let clock = locked.stream(id.handle)?.clock.clone();
    drop(wait_until(locked, |scheduler| others.iter().chain([&id.handle]).all(|&handle| scheduler.is_idle(handle))));
    Ok(clock)
}

pub fn synchronise(id: StreamId) -> Result {
    order::learn(&drain(id)?);
    id.device.outcome()
}

/// As [`drain`], for all of the device's streams.
pub fn drain_device(device: Device) -> Clock {
    let is_done = |stream: &Stream| stream.is_idle() || !stream.is_visible_from(device);
    let locked = wait_until(scheduler(), |scheduler| scheduler.streams.values().all(is_done));
    locked.clock_of(device, &[Role::Legacy, Role::Blocking, Role::NonBlocking])
}

pub fn wait_for_device(device: Device) {
    order::learn(&drain_device(device));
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
    device.outcome()
}
