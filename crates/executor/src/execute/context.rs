//! The state of a running grid, as one warp's operation sees it.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering},
};

use super::{
    address_space::AddressSpace,
    barriers::{BlockBarriers, ClusterBarrier},
    special::unflatten,
    warp::Warp,
};
use crate::{
    Fault, FaultKind, Kernel, Launch,
    checks::{Races, Shadow},
    counters::Tally,
};

static IS_ABANDONED: AtomicBool = AtomicBool::new(false);

/// Makes every launch of this process fail from now on, as at its time limit.
pub fn abandon_launches() {
    IS_ABANDONED.store(true, Ordering::Relaxed);
}

/// Why a warp cannot go on.
pub enum Stop {
    Fault(Box<Fault>),
    /// A sample has had its instructions.
    Sampled,
}

pub type Step<T = ()> = Result<T, Stop>;

pub struct Grid<'a> {
    pub kernel: &'a Kernel,
    pub launch: &'a Launch,
    pub space: AddressSpace<'a>,
    pub races: Option<Races>,
    pub tally: Option<Tally>,
    pub printed: Vec<u8>,
    /// By operation and kind.
    pub survived: BTreeMap<(usize, FaultKind), Fault>,
    /// For each approximate site, whether it has run.
    pub approximated: Vec<bool>,
    pub instructions: u64,
    pub limits: Limits,
    /// Since the scheduler last looked.
    pub wrote_global_memory: bool,
    /// Every thread polls memory that has stopped changing, and no other block can start.
    pub is_stalled: bool,
}

pub struct Limits {
    /// By the thread's CPU clock.
    pub deadline: f64,
    /// The count of instructions at which the clock is read next.
    pub next_look: u64,
    /// The count at which a sample is cut short.
    pub sample_end: u64,
}

/// Blocks that start together. Without clusters, that is one.
pub struct Cluster {
    pub blocks: Vec<Block>,
    pub barrier: ClusterBarrier,
}

pub struct Block {
    /// From 1, in the order in which blocks start.
    pub serial: u32,
    pub index: [u32; 3],
    pub shared: Vec<u128>,
    pub shadow: Shadow,
    pub barriers: BlockBarriers,
}

pub struct Context<'c, 'a> {
    pub grid: &'c mut Grid<'a>,
    pub cluster: &'c mut Cluster,
    pub warp: &'c mut Warp,
    pub pc: usize,
}

impl Grid<'_> {
    /// The index of the block at this place in the order of starting, counted from 0.
    pub fn block_index(&self, position: u64) -> [u32; 3] {
        let Launch { grid, cluster, .. } = *self.launch;
        let size = u64::from(cluster.iter().product::<u32>());
        let outer = unflatten(position / size, std::array::from_fn(|axis| grid[axis] / cluster[axis]));
        let inner = unflatten(position % size, cluster);
        std::array::from_fn(|axis| outer[axis] * cluster[axis] + inner[axis])
    }

    pub fn describe_thread(&self, [x, y, z]: [u32; 3], thread: u16) -> String {
        let [i, j, k] = unflatten(thread.into(), self.launch.block);
        format!("block ({x}, {y}, {z}), thread ({i}, {j}, {k})")
    }

    pub fn describe(&self, block: [u32; 3], thread: u16, pc: usize) -> String {
        format!("{}, at {}", self.describe_thread(block, thread), self.kernel.place(pc, 2))
    }

    #[cold]
    pub fn fault(&self, block: [u32; 3], thread: u16, pc: usize, kind: FaultKind, cause: &str) -> Stop {
        let name = self.kernel.name();
        let message = format!("{cause}\n  in kernel {name}, {}", self.describe(block, thread, pc));
        Stop::Fault(Box::new(Fault {
            origin: self.kernel.place(pc, 2),
            kernel: name.into(),
            ..Fault::new(kind, message)
        }))
    }
}

pub fn thread_cpu_seconds() -> f64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

impl Context<'_, '_> {
    pub fn block(&mut self) -> &mut Block {
        &mut self.cluster.blocks[self.warp.rank]
    }

    #[cold]
    pub fn fault(&self, lane: usize, kind: FaultKind, cause: &str) -> Stop {
        self.grid.fault(self.cluster.blocks[self.warp.rank].index, self.warp.order.thread(lane), self.pc, kind, cause)
    }

    /// For a fault that the kernel can go on from, if the launch asks for that.
    #[cold]
    pub fn survive(&mut self, kind: FaultKind, fault: impl FnOnce(&Self) -> Stop) -> Step {
        if self.grid.survived.contains_key(&(self.pc, kind)) {
            return Ok(());
        }
        match fault(self) {
            Stop::Fault(fault) if self.grid.launch.options.keeps_going => {
                self.grid.survived.insert((self.pc, kind), *fault);
                Ok(())
            }
            stop => Err(stop),
        }
    }

    /// A time after every access so far; none if races are not looked for.
    pub fn tick(&mut self) -> Option<u32> {
        self.grid.races.as_mut().map(Races::tick)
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
        let Grid { instructions, limits, is_stalled, launch, .. } = &mut *self.grid;
        limits.next_look = *instructions + INSTRUCTIONS_BETWEEN_LOOKS;
        if *instructions >= limits.sample_end {
            return Err(Stop::Sampled);
        }
        if thread_cpu_seconds() < limits.deadline && !IS_ABANDONED.load(Ordering::Relaxed) {
            return Ok(());
        }
        let seconds = (launch.options.time_limit * 1e3).round() / 1e3;
        let reason = if *is_stalled { "; a deadlock: every thread waits, and none changes global memory" } else { "" };
        let cause = format!("time limit: still running after {seconds} s (see --time-limit){reason}");
        Err(self.fault(lanes.trailing_zeros() as usize, FaultKind::TimeLimit, &cause))
    }
}
