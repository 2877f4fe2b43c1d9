//! Devices and their contexts. Each device has one, which the runtime makes current by itself.

use std::{
    cell::{Cell, RefCell},
    sync::{
        LazyLock, Mutex, MutexGuard, Once,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use super::{
    CUDA_VERSION,
    entry_points::runtime_version,
    export::is_runtime_call,
    heap, hooks,
    journal::{self, session},
    leaks, lock, modules,
    pointers::Out,
    queue,
    status::{Result, Status},
    unread::because,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device(usize);

#[derive(Default)]
struct State {
    active: AtomicBool,
    /// What every call answers after a fault.
    fault: Mutex<Option<Status>>,
    /// What the next synchronisation answers, for queued work that could not be run.
    deferred: Mutex<Option<Status>>,
    /// A bit for each device whose memory its kernels may use.
    peers: AtomicU64,
    executing: Mutex<()>,
    limits: Mutex<[usize; DEFAULT_LIMITS.len()]>,
}

/// The stack, `printf`'s buffer, the device's heap, two limits of nested launches, and two of the L2 cache.
const DEFAULT_LIMITS: [usize; 7] = [1 << 10, 1 << 20, 8 << 20, 2, 2048, 64, 0];
const FIRST_CONTEXT: usize = 1 << 56;
const CONTEXT_SPACING: usize = 64;

static INITIALISED: AtomicBool = AtomicBool::new(false);
/// Whether this is the child of a process that was using CUDA.
static FORKED: AtomicBool = AtomicBool::new(false);
static DEVICES: LazyLock<Vec<State>> = LazyLock::new(|| {
    let count = visible(installed_devices());
    (0..count).map(|_| State { limits: Mutex::new(DEFAULT_LIMITS), ..State::default() }).collect()
});

thread_local! {
    static CURRENT: Cell<Option<Device>> = const { Cell::new(None) };
    static PUSHED: RefCell<Vec<Option<Device>>> = const { RefCell::new(Vec::new()) };
}

pub fn installed_devices() -> usize {
    session().map_or(1, |session| session.devices)
}

/// The devices are alike, so only the number that `CUDA_VISIBLE_DEVICES` names matters.
fn visible(installed: usize) -> usize {
    let Some(list) = session().and(std::env::var("CUDA_VISIBLE_DEVICES").ok()) else { return installed };
    let exists = |entry: &&str| entry.trim().parse().is_ok_and(|index: usize| index < installed);
    list.split(',').take_while(exists).count().min(installed)
}

pub fn is_forked() -> bool {
    FORKED.load(Relaxed)
}

pub fn is_in_use() -> bool {
    INITIALISED.load(Relaxed) && !is_forked()
}

fn initialise() {
    extern "C" fn in_child() {
        FORKED.store(true, Relaxed);
    }
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        INITIALISED.store(true, Relaxed);
        // SAFETY: the handler only sets a flag.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
}

fn check_initialised() -> Result {
    if is_forked() {
        return Err(because(Status::NotInitialised, "this process was forked after CUDA had been initialised"));
    }
    journal::check_open()?;
    if is_runtime_call() {
        initialise();
        hooks::attach()?;
    }
    match INITIALISED.load(Relaxed) {
        false => Err(Status::NotInitialised),
        true if DEVICES.is_empty() => Err(Status::NoDevice),
        true => Ok(()),
    }
}

impl Device {
    pub fn numbered(ordinal: i32) -> Result<Self> {
        check_initialised()?;
        usize::try_from(ordinal).ok().filter(|&index| index < DEVICES.len()).map(Self).ok_or(Status::InvalidDevice)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..DEVICES.len()).map(Self)
    }

    /// The device of the thread's context, even after a fault.
    pub fn bound() -> Result<Self> {
        if queue::is_in_host_function() {
            return Err(Status::NotPermitted);
        }
        check_initialised()?;
        match CURRENT.get() {
            Some(device) => Ok(device),
            None if is_runtime_call() => Ok(Self(0).bind()),
            None => Err(Status::InvalidContext),
        }
    }

    /// The device of the thread's context, if it can still work.
    pub fn current() -> Result<Self> {
        Self::bound()?.healthy()
    }

    /// For the driver's calls that need no context.
    pub fn current_or_first() -> Result<Self> {
        CURRENT.get().map_or_else(|| Self::numbered(0), Self::healthy)
    }

    pub fn defer(self, status: Status) {
        lock(&self.state().deferred).get_or_insert(status);
    }

    /// What a call answers that has waited for the device's work.
    pub fn outcome(self) -> Result {
        self.healthy()?;
        lock(&self.state().deferred).take().map_or(Ok(()), Err)
    }

    pub fn can_reach(self, peer: Self) -> bool {
        self.state().peers.load(Relaxed) & 1 << peer.0 != 0
    }

    pub fn set_reach(self, peer: Self, is_allowed: bool) {
        match is_allowed {
            true => self.state().peers.fetch_or(1 << peer.0, Relaxed),
            false => self.state().peers.fetch_and(!(1 << peer.0), Relaxed),
        };
    }

    pub fn healthy(self) -> Result<Self> {
        lock(&self.state().fault).map_or(Ok(self), Err)
    }

    pub fn fail(self, status: Status) {
        lock(&self.state().fault).get_or_insert(status);
    }

    /// One kernel runs at a time.
    pub fn take_turn(self) -> MutexGuard<'static, ()> {
        lock(&self.state().executing)
    }

    pub fn index(self) -> usize {
        self.0
    }

    pub fn context(self) -> usize {
        FIRST_CONTEXT + CONTEXT_SPACING * self.0
    }

    pub fn of_context(context: usize) -> Result<Self> {
        check_initialised()?;
        Self::all().find(|device| device.context() == context).ok_or(Status::InvalidContext)
    }

    fn state(self) -> &'static State {
        &DEVICES[self.0]
    }

    fn activate(self) -> Self {
        self.state().active.store(true, Relaxed);
        self
    }

    fn bind(self) -> Self {
        CURRENT.set(Some(self));
        self.activate()
    }

    fn push(self) {
        let _ = PUSHED.try_with(|pushed| pushed.borrow_mut().push(CURRENT.get()));
        self.bind();
    }

    fn reset(self) -> Result {
        queue::wait_for_device(self);
        if self.healthy().is_ok() {
            leaks::report_at_reset(self);
        }
        self.state().peers.store(0, Relaxed);
        heap::free_all(self);
        modules::unload_all(self);
        *lock(&self.state().fault) = None;
        Ok(())
    }
}

fn pop() -> Result<Device> {
    let device = Device::bound()?;
    CURRENT.set(PUSHED.try_with(|pushed| pushed.borrow_mut().pop()).ok().flatten().flatten());
    Ok(device)
}

fn change_peer_access(peer: Device, is_allowed: bool) -> Result {
    let device = Device::current()?;
    match (device.can_reach(peer), is_allowed) {
        _ if device == peer => return Err(Status::InvalidDevice),
        (true, true) => return Err(Status::PeerAccessEnabled),
        (false, false) => return Err(Status::PeerAccessNotEnabled),
        _ => device.set_reach(peer, is_allowed),
    }
    Ok(())
}

fn create(context: &Out<usize>, ordinal: i32) -> Result {
    let device = Device::numbered(ordinal)?;
    context.set(device.context()).map(|()| device.push())
}

export! {
    fn cuInit(flags: u32) {
        if flags != 0 {
            return Err(Status::InvalidValue);
        }
        initialise();
        check_initialised()
    }

    fn cuDriverGetVersion | cudaDriverGetVersion(version: Out<i32>) {
        version.set(CUDA_VERSION)
    }

    fn cudaRuntimeGetVersion(version: Out<i32>) {
        version.set(runtime_version())
    }

    fn cuDeviceGetCount | cudaGetDeviceCount(count: Out<i32>) {
        count.set(0)?;
        check_initialised()?;
        count.set(DEVICES.len() as i32)
    }

    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        Device::numbered(ordinal)?;
        device.set(ordinal)
    }

    fn cudaGetDevice(ordinal: Out<i32>) {
        check_initialised()?;
        ordinal.set(CURRENT.get().map_or(0, |device| device.0 as i32))
    }

    fn cudaSetDevice(ordinal: i32) {
        Device::numbered(ordinal)?.bind();
        Ok(())
    }

    fn cudaInitDevice(ordinal: i32, _device_flags: u32, _flags: u32) {
        Device::numbered(ordinal)?.activate();
        Ok(())
    }

    fn cuDevicePrimaryCtxRetain(context: Out<usize>, ordinal: i32) {
        context.set(Device::numbered(ordinal)?.activate().context())
    }

    fn cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2(ordinal: i32) {
        Device::numbered(ordinal).map(drop)
    }

    fn cuDevicePrimaryCtxSetFlags | cuDevicePrimaryCtxSetFlags_v2(ordinal: i32, _flags: u32) {
        Device::numbered(ordinal).map(drop)
    }

    fn cuDevicePrimaryCtxGetState(ordinal: i32, flags: Out<u32>, active: Out<i32>) {
        active.set(Device::numbered(ordinal)?.state().active.load(Relaxed).into())?;
        flags.set(0)
    }

    fn cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2(ordinal: i32) {
        Device::numbered(ordinal)?.reset()
    }

    fn cudaDeviceReset | cudaThreadExit() {
        Device::bound()?.reset()
    }

    fn cuCtxCreate_v2(context: Out<usize>, _flags: u32, ordinal: i32) {
        create(&context, ordinal)
    }

    fn cuCtxCreate_v4(context: Out<usize>, _parameters: usize, _flags: u32, ordinal: i32) {
        create(&context, ordinal)
    }

    fn cuCtxDestroy_v2(context: usize) {
        if CURRENT.get() == Some(Device::of_context(context)?) { pop().map(drop) } else { Ok(()) }
    }

    fn cuCtxGetCurrent(context: Out<usize>) {
        check_initialised()?;
        context.set(CURRENT.get().map_or(0, Device::context))
    }

    fn cuCtxSetCurrent(context: usize) {
        check_initialised()?;
        CURRENT.set((context != 0).then(|| Device::of_context(context)).transpose()?);
        Ok(())
    }

    fn cuCtxPushCurrent_v2(context: usize) {
        Device::of_context(context).map(Device::push)
    }

    fn cuCtxPopCurrent_v2(context: Out<usize>) {
        pop().map(|device| context.set_if_wanted(device.context()))
    }

    fn cuCtxGetDevice(ordinal: Out<i32>) {
        ordinal.set(Device::bound()?.0 as i32)
    }

    fn cuCtxSynchronize | cudaDeviceSynchronize | cudaThreadSynchronize() {
        queue::synchronise_device(Device::current()?)
    }

    fn cuCtxGetLimit | cudaDeviceGetLimit | cudaThreadGetLimit(value: Out<usize>, limit: u32) {
        value.set(*lock(&Device::current()?.state().limits).get(limit as usize).ok_or(Status::InvalidValue)?)
    }

    fn cuCtxSetLimit | cudaDeviceSetLimit | cudaThreadSetLimit(limit: u32, value: usize) {
        *lock(&Device::current()?.state().limits).get_mut(limit as usize).ok_or(Status::InvalidValue)? = value;
        Ok(())
    }

    fn cuDeviceCanAccessPeer | cudaDeviceCanAccessPeer(can: Out<i32>, ordinal: i32, peer: i32) {
        can.set((Device::numbered(ordinal)? != Device::numbered(peer)?).into())
    }

    // Its rank in performance is the best, and it has access, atomics and arrays.
    fn cuDeviceGetP2PAttribute | cudaDeviceGetP2PAttribute(value: Out<i32>, number: u32, ordinal: i32, peer: i32) {
        const RANK: u32 = 1;
        (Device::numbered(ordinal)? != Device::numbered(peer)?).then_some(()).ok_or(Status::InvalidDevice)?;
        value.set((number != RANK).into())
    }

    fn cudaDeviceEnablePeerAccess(peer: i32) { change_peer_access(Device::numbered(peer)?, true) }
    fn cudaDeviceDisablePeerAccess(peer: i32) { change_peer_access(Device::numbered(peer)?, false) }
    fn cuCtxEnablePeerAccess(peer: usize) { change_peer_access(Device::of_context(peer)?, true) }
    fn cuCtxDisablePeerAccess(peer: usize) { change_peer_access(Device::of_context(peer)?, false) }

    fn cuCtxGetApiVersion(context: usize, version: Out<u32>) {
        const SINCE_CUDA_3_2: u32 = 3020;
        if context == 0 { Device::bound() } else { Device::of_context(context) }?;
        version.set(SINCE_CUDA_3_2)
    }

    fn cuCtxGetDevice_v2(ordinal: Out<i32>, context: usize) {
        ordinal.set(if context == 0 { Device::bound() } else { Device::of_context(context) }?.0 as i32)
    }

    fn cuCtxSynchronize_v2(context: usize) {
        queue::synchronise_device(if context == 0 { Device::bound() } else { Device::of_context(context) }?.healthy()?)
    }

    // These tune a card or its profiler, and change no result.
    fn cudaSetDeviceFlags | cuCtxSetFlags | cudaDeviceSetCacheConfig | cuCtxSetCacheConfig | cudaProfilerStart
        | cudaProfilerStop | cuProfilerStart | cuProfilerStop | cudaCtxResetPersistingL2Cache
        | cuCtxResetPersistingL2Cache | cudaDeviceSetSharedMemConfig() {
        Device::current().map(drop)
    }

    fn cudaGetDeviceFlags | cuCtxGetFlags | cudaDeviceGetCacheConfig | cuCtxGetCacheConfig(flags: Out<u32>) {
        Device::current()?;
        flags.set(0)
    }
}
