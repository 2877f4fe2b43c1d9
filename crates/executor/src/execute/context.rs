//! The state of a running grid, as one warp's operation sees it.

use std::{
    collections::{BTreeMap, HashMap},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use lltm_protocol::{Profiling, trace::WarpTrace};

use super::{
    address_space::AddressSpace,
    barriers::{BlockBarriers, ClusterBarrier},
    findings::{Findings, Key},
    instructions::Mbarrier,
    judging::Suspects,
    poisoning::Origin,
    schedule::StartOrder,
    special::{flatten, unflatten},
    tensor_core::Matrices,
    warp::Warp,
};
use crate::{
    Fault, FaultKind, Kernel, Launch, Memory,
    checks::{Clock, Definedness, GlobalShadow, History, PENDING, Releases, Visits},
    counters::Tally,
};

static IS_ABANDONED: AtomicBool = AtomicBool::new(false);

/// Makes every launch of this process fail from now on, as at its time limit.
pub fn abandon_launches() {
    IS_ABANDONED.store(true, Relaxed);
}

/// Why a warp cannot go on.
pub enum Stop {
    Fault(Box<Fault>),
    /// A sample has had its instructions, or what another thread found has made this work pointless.
    Cancelled,
}

pub type Step<T = ()> = Result<T, Stop>;

/// What the threads that run one launch share.
pub struct Common<'a> {
    pub kernel: &'a Kernel,
    pub launch: &'a Launch,
    pub memory: &'a Memory,
    pub order: StartOrder,
    pub shadow: GlobalShadow,
    /// The CPU time of all of them.
    pub spent_nanoseconds: AtomicU64,
    /// The place in the order of starting of the first cluster that has had a fatal fault.
    pub first_failure: AtomicU64,
}

/// One thread's part of a launch.
pub struct Grid<'a> {
    pub common: &'a Common<'a>,
    pub kernel: &'a Kernel,
    pub launch: &'a Launch,
    pub space: AddressSpace<'a>,
    pub is_checked: bool,
    /// It advances at each synchronisation.
    pub now: u32,
    pub visits: Visits,
    /// In global memory.
    pub releases: Releases,
    pub suspects: Suspects,
    pub matrices: Matrices,
    /// The blocks up to this number had ended before those that are running began.
    pub ended_blocks: u32,
    pub tally: Option<Tally>,
    /// Of the traced warps that have ended, by their blocks' places in the grid.
    pub traces: BTreeMap<u64, Vec<WarpTrace>>,
    pub printed: Vec<u8>,
    pub findings: Findings,
    /// For each approximate site, whether it has run.
    pub approximated: Vec<bool>,
    pub instructions: u64,
    pub limits: Limits,
    pub activity: Activity,
}

/// What warps have done since the scheduler last looked.
#[derive(Default, Clone, Copy)]
pub struct Activity {
    pub wrote_memory: bool,
    /// It wrote to global memory, or arrived at an mbarrier.
    pub made_progress: bool,
    pub polled: bool,
    /// It polled memory that the host or another stream may change.
    pub polled_outside: bool,
}

pub struct Limits {
    /// The thread's CPU clock, when its time was last counted.
    pub counted_until: u64,
    /// The count of instructions at which the clock is read next.
    pub next_look: u64,
    /// The count at which a sample is cut short.
    pub sample_end: u64,
    /// Every thread polls memory that has stopped changing, and no other block can start.
    pub is_stalled: bool,
}

/// Blocks that start together. Without clusters, that is one.
#[derive(Default)]
pub struct Cluster {
    /// Its place in the order of starting, from 0.
    pub position: u64,
    pub blocks: Vec<Block>,
    pub barrier: ClusterBarrier,
    /// In shared memory.
    pub releases: Releases,
    /// The writes that a `fence.proxy.async` has covered.
    pub proxy_fenced: Clock,
    pub origins: Vec<Origin>,
    /// The thread's count of instructions when it began.
    pub began_at: u64,
}

#[derive(Default)]
pub struct Block {
    /// From 1, in the order in which blocks start.
    pub serial: u32,
    pub index: [u32; 3],
    pub shared: Vec<u128>,
    /// For each line of shared memory.
    pub histories: Vec<History>,
    pub definedness: Definedness,
    pub barriers: BlockBarriers,
    /// By their offsets in shared memory.
    pub mbarriers: HashMap<u32, Mbarrier>,
}

pub struct Context<'c, 'a> {
    pub grid: &'c mut Grid<'a>,
    pub cluster: &'c mut Cluster,
    pub warp: &'c mut Warp,
    pub pc: usize,
}

impl<'a> Common<'a> {
    /// Clusters are shuffled among `window` neighbours.
    pub fn new(kernel: &'a Kernel, launch: &'a Launch, memory: &'a Memory, window: u64) -> Self {
        Self {
            kernel,
            launch,
            memory,
            order: StartOrder::new(launch.clusters(), window),
            shadow: GlobalShadow::default(),
            spent_nanoseconds: 0.into(),
            first_failure: u64::MAX.into(),
        }
    }
}

impl<'a> Grid<'a> {
    pub fn new(common: &'a Common<'a>) -> Self {
        let Common { kernel, launch, .. } = *common;
        Self {
            common,
            kernel,
            launch,
            space: AddressSpace::new(common),
            is_checked: launch.options.checked,
            now: 0,
            visits: Visits::default(),
            releases: Releases::default(),
            suspects: Suspects::default(),
            matrices: Matrices::default(),
            ended_blocks: 0,
            tally: (launch.options.profiling > Profiling::Off).then(|| Tally::new(&kernel.program, &launch.tracing)),
            traces: BTreeMap::new(),
            printed: Vec::new(),
            findings: Findings::default(),
            approximated: vec![false; kernel.program.approximate.len()],
            instructions: 0,
            limits: Limits { counted_until: thread_cpu_time(), next_look: 0, sample_end: u64::MAX, is_stalled: false },
            activity: Activity::default(),
        }
    }

    /// Adds this thread's CPU time to the launch's, and returns that in seconds.
    pub fn count_time(&mut self) -> f64 {
        let now = thread_cpu_time();
        let added = now.saturating_sub(std::mem::replace(&mut self.limits.counted_until, now));
        (self.common.spent_nanoseconds.fetch_add(added, Relaxed) + added) as f64 / 1e9
    }

    /// The index of the block at this place in the order of starting, counted from 0.
    pub fn block_index(&self, position: u64) -> [u32; 3] {
        let Launch { grid, cluster, .. } = *self.launch;
        let size = u64::from(cluster.iter().product::<u32>());
        let clusters = std::array::from_fn(|axis| grid[axis] / cluster[axis]);
        let outer = unflatten(self.common.order.cluster_at(position / size), clusters);
        let inner = unflatten(position % size, cluster);
        std::array::from_fn(|axis| outer[axis] * cluster[axis] + inner[axis])
    }

    /// A block's place in the grid, counted along x first.
    pub fn place_of(&self, block: [u32; 3]) -> u64 {
        flatten(block, self.launch.grid)
    }

    pub fn describe_thread(&self, [x, y, z]: [u32; 3], thread: u16) -> String {
        let [i, j, k] = unflatten(thread.into(), self.launch.block);
        format!("block ({x}, {y}, {z}), thread ({i}, {j}, {k})")
    }

    pub fn describe(&self, block: [u32; 3], thread: u16, pc: usize) -> String {
        format!("{}, at {}", self.describe_thread(block, thread), self.kernel.place(pc, 2))
    }

    /// Lines of `cause` after its first are notes, which follow the place.
    #[cold]
    pub fn fault(&self, block: [u32; 3], thread: u16, pc: usize, kind: FaultKind, cause: &str) -> Box<Fault> {
        let (headline, notes) = cause.split_at(cause.find('\n').unwrap_or(cause.len()));
        let place = self.describe(block, thread, pc);
        let message = format!("{headline}\n  in kernel {}, {place}{notes}", self.kernel.short_name());
        let (file, line) = self.kernel.lines(pc)[0];
        let origin = self.kernel.place(pc, 2);
        Box::new(Fault {
            origin,
            kernel: self.kernel.name().into(),
            file: file.into(),
            line,
            ..Fault::new(kind, message)
        })
    }
}

/// In nanoseconds.
pub fn thread_cpu_time() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

impl Context<'_, '_> {
    pub fn block(&mut self) -> &mut Block {
        &mut self.cluster.blocks[self.warp.rank]
    }

    #[cold]
    pub fn finding(&self, lane: usize, kind: FaultKind, cause: &str) -> Box<Fault> {
        self.grid.fault(self.cluster.blocks[self.warp.rank].index, self.warp.order.thread(lane), self.pc, kind, cause)
    }

    #[cold]
    pub fn fault(&self, lane: usize, kind: FaultKind, cause: &str) -> Stop {
        Stop::Fault(self.finding(lane, kind, cause))
    }

    /// For a finding that a card would go on from.
    #[cold]
    pub fn note(&mut self, key: Key, describe: impl FnOnce(&Self) -> Box<Fault>) {
        if !self.grid.findings.count_again(key, 1) {
            let fault = describe(self);
            self.grid.findings.add(key, *fault);
        }
    }

    /// For a fault that ends a launch on a card. This one goes on if it was asked to.
    #[cold]
    pub fn survive(&mut self, kind: FaultKind, describe: impl FnOnce(&Self) -> Box<Fault>) -> Step {
        if !self.grid.launch.options.keeps_going {
            return Err(Stop::Fault(describe(self)));
        }
        self.note(Key::new(kind, self.pc), describe);
        Ok(())
    }

    /// A time after every access so far; none if races are not looked for.
    pub fn tick(&mut self) -> Option<u32> {
        self.grid.now = (self.grid.now + 1).min(PENDING - 1);
        self.grid.is_checked.then_some(self.grid.now)
    }

    /// To be called wherever a kernel could go on for ever. CPU time is used, so that a busy machine does not turn a
    /// slow kernel into a hung one.
    #[inline]
    pub fn check_limits(&mut self, lanes: u32) -> Step {
        if self.grid.instructions < self.grid.limits.next_look { Ok(()) } else { self.read_clock(lanes) }
    }

    #[cold]
    fn read_clock(&mut self, lanes: u32) -> Step {
        const INSTRUCTIONS_BETWEEN_LOOKS: u64 = 20_000;
        let grid = &mut *self.grid;
        grid.limits.next_look = grid.instructions + INSTRUCTIONS_BETWEEN_LOOKS;
        if grid.instructions >= grid.limits.sample_end
            || grid.common.shadow.must_undo.load(Relaxed)
            || grid.common.first_failure.load(Relaxed) < self.cluster.position
        {
            return Err(Stop::Cancelled);
        }
        let time_limit = grid.launch.options.time_limit;
        if grid.count_time() < time_limit && !IS_ABANDONED.load(Relaxed) {
            return Ok(());
        }
        let seconds = (time_limit * 1e3).round() / 1e3;
        let reason = if grid.limits.is_stalled {
            "; a deadlock: every thread waits, and none changes global memory"
        } else {
            ""
        };
        let cause = format!("time limit: still running after {seconds} s (see --time-limit){reason}");
        Err(self.fault(lanes.trailing_zeros() as usize, FaultKind::TimeLimit, &cause))
    }
}
