//! A cluster that has started, with its warps.

use std::hash::{Hash, Hasher};

use lltm_protocol::LINE_BYTES;

use super::{
    barriers::{Awaited, ClusterBarrier},
    context::{Block, Cluster, Context, Grid, Step, Stop},
    warp::{Turn, Warp},
};
use crate::{
    FaultKind,
    checks::{Clock, History, Releases},
};

pub struct Resident {
    cluster: Cluster,
    warps: Vec<Warp>,
}

impl Cluster {
    pub fn new(grid: &Grid) -> Self {
        let bytes = grid.space.shared_bytes as usize;
        let lines = if grid.is_checked { bytes / LINE_BYTES as usize } else { 0 };
        let block =
            |_| Block { shared: vec![0; bytes / 16], histories: vec![History::default(); lines], ..Block::default() };
        Self { blocks: (0..grid.launch.cluster.iter().product::<u32>()).map(block).collect(), ..Self::default() }
    }
}

impl Resident {
    pub fn new(grid: &Grid) -> Self {
        let cluster = Cluster::new(grid);
        let count = grid.launch.block.iter().product::<u32>().div_ceil(32);
        let warps =
            (0..cluster.blocks.len()).flat_map(|rank| (0..count).map(move |index| Warp::new(grid, rank, index)));
        Self { warps: warps.collect(), cluster }
    }

    pub fn restart(&mut self, grid: &Grid, position: u64) {
        let cluster = &mut self.cluster;
        let first = position * cluster.blocks.len() as u64;
        let warps = self.warps.len() / cluster.blocks.len();
        for (block, position) in cluster.blocks.iter_mut().zip(first..) {
            block.serial = (position % u64::from(u32::MAX)) as u32 + 1;
            block.index = grid.block_index(position);
            block.barriers.restart(warps as u32);
            block.mbarriers.clear();
            block.histories.iter_mut().for_each(History::clear);
            block.definedness.reset(block.histories.len() * LINE_BYTES as usize);
            // All ones is a NaN, which shows if it is used.
            block.shared.fill(u128::MAX);
        }
        cluster.position = position;
        cluster.barrier = ClusterBarrier::default();
        cluster.releases = Releases::default();
        cluster.proxy_fenced = Clock::default();
        cluster.origins.clear();
        cluster.began_at = grid.instructions;
        for warp in &mut self.warps {
            let Block { serial, index, .. } = cluster.blocks[warp.rank];
            warp.restart(grid, serial, index);
        }
    }

    pub fn has_ended(&self) -> bool {
        self.cluster.blocks.iter().all(|block| block.barriers.live_warps == 0)
    }

    /// Until it ends, or one of its warps gives way.
    pub fn take_turn(&mut self, grid: &mut Grid) -> Step {
        while !self.has_ended() {
            let mut has_run = false;
            let mut has_yielded = false;
            for warp in self.warps.iter_mut().filter(|warp| warp.alive != 0) {
                let mut context = Context { grid, cluster: &mut self.cluster, warp, pc: 0 };
                if context.try_to_pass_barrier() {
                    has_run = true;
                    has_yielded |= context.run_warp()? == Turn::Yielded;
                }
            }
            if has_yielded {
                break;
            }
            if !has_run {
                return Err(self.deadlock(grid));
            }
        }
        Ok(())
    }

    /// Of all that decides what its warps do next, but for memory.
    pub fn hash_state(&self, hasher: &mut impl Hasher) {
        self.cluster.position.hash(hasher);
        self.warps.iter().filter(|warp| warp.alive != 0).for_each(|warp| warp.hash_state(hasher));
    }

    /// Blames a warp that polls, if one does, since those at barriers are waiting for it.
    pub fn endless_poll(&self, grid: &Grid) -> Option<Stop> {
        let polling = self.warps.iter().filter(|warp| warp.alive != 0 && warp.wait.is_none());
        let polls = polling.filter_map(|warp| Some((warp, warp.last_poll?)));
        let mbarrier = |warp: &Warp, offset| self.cluster.blocks[warp.rank].mbarriers.get(&offset);
        // A wrong count of bytes leaves every other mbarrier of a pipeline waiting too.
        let (warp, poll) = polls.min_by_key(|(warp, poll)| {
            !poll.mbarrier.and_then(|offset| mbarrier(warp, offset)).is_some_and(|found| found.awaits_bytes())
        })?;
        let cause = match poll.mbarrier.and_then(|offset| mbarrier(warp, offset)) {
            Some(mbarrier) => mbarrier.shortfall(),
            None => "this waits for memory to change, and no thread that is left will change it".into(),
        };
        let block = self.cluster.blocks[warp.rank].index;
        let thread = warp.order.thread(poll.lane);
        Some(Stop::Fault(grid.fault(block, thread, poll.pc, FaultKind::Deadlock, &format!("deadlock: {cause}"))))
    }

    fn deadlock(&self, grid: &Grid) -> Stop {
        let waiting = self.warps.iter().filter_map(|warp| Some((warp, warp.wait.as_ref()?)));
        let blamed = waiting.min_by_key(|(_, wait)| matches!(wait.on, Awaited::Cluster));
        let (warp, wait) = blamed.expect("a live warp runs or waits");
        let block = &self.cluster.blocks[warp.rank];
        let cause = match wait.on {
            Awaited::Barrier(barrier) => block.barriers.shortfall(barrier),
            Awaited::Cluster => "not every thread of the cluster arrives at its barrier".into(),
            Awaited::Products(_) | Awaited::Warpgroup(_) => "not all four warps of the warpgroup run this wgmma".into(),
        };
        let thread = warp.order.thread(warp.alive.trailing_zeros() as usize);
        Stop::Fault(grid.fault(block.index, thread, wait.pc, FaultKind::Deadlock, &format!("deadlock: {cause}")))
    }
}
