//! Runs a grid. Blocks go one after another, and more are started only while those in hand wait on memory.

use std::collections::BTreeMap;

use lltm_protocol::Sample;

use super::{
    address_space::AddressSpace,
    barriers::{BlockBarriers, ClusterBarrier},
    context::{Block, Cluster, Context, Grid, Limits, Step, Stop, thread_cpu_seconds},
    warp::{Turn, Warp},
};
use crate::{Approximation, Counters, FaultKind, Kernel, Launch, Memory, Outcome, checks::Races, counters::Tally};

/// Rounds in which no block ends, after which more are started although those in hand still write.
const PATIENT_ROUNDS: u32 = 256;

/// A cluster that has started, with its warps.
struct Resident {
    cluster: Cluster,
    warps: Vec<Warp>,
}

pub fn run(kernel: &Kernel, launch: &Launch, memory: &Memory) -> Outcome {
    let program = &kernel.program;
    let options = launch.options;
    let mut grid = Grid {
        kernel,
        launch,
        space: AddressSpace::new(kernel, launch, memory),
        races: options.checked.then(|| Races::new(&program.sites, program.replicates_work)),
        tally: options.profiled.then(|| Tally(vec![Counters::default(); program.operations.len()])),
        printed: Vec::new(),
        survived: BTreeMap::new(),
        approximated: vec![false; program.approximate.len()],
        instructions: 0,
        limits: Limits { deadline: thread_cpu_seconds() + options.time_limit, next_look: 0, sample_end: u64::MAX },
        wrote_global_memory: false,
        is_stalled: false,
    };
    let clusters = (0..3).map(|axis| u64::from(launch.grid[axis] / launch.cluster[axis])).product();
    let ended = match options.sampled {
        Some(sample) => run_sample(&mut grid, clusters, sample),
        None => run_all(&mut grid, clusters),
    };
    let ran = program.approximate.iter().zip(&grid.approximated).filter(|(_, has_run)| **has_run);
    let mut approximations: Vec<_> = ran
        .map(|(site, _)| Approximation {
            instruction: site.instruction.clone(),
            place: kernel.place(site.pc, 1),
            bound: site.bound,
        })
        .collect();
    approximations.sort_by(|a, b| b.bound.total_cmp(&a.bound).then_with(|| a.place.cmp(&b.place)));
    approximations.dedup();
    Outcome {
        fault: if let Err(Stop::Fault(fault)) = ended { Some(*fault) } else { None },
        survived: grid.survived.into_values().collect(),
        instructions: grid.instructions,
        profile: grid.tally.map(|tally| tally.profile(kernel)),
        printed: grid.printed,
        footprint: Vec::new(),
        has_released: false,
        approximations,
    }
}

fn run_all(grid: &mut Grid, clusters: u64) -> Step {
    let Launch { card, block, cluster, dynamic_shared_bytes, .. } = *grid.launch;
    let blocks = card.resident_blocks(block.iter().product(), grid.kernel.static_shared_bytes() + dynamic_shared_bytes);
    let most_residents = (blocks * card.multiprocessors / cluster.iter().product::<u32>()).max(1) as usize;
    let mut unstarted = 0..clusters;
    let mut running = Vec::new();
    let mut spare = Vec::new();
    let mut wanted = 1;
    let mut rounds_without_end = 0;
    loop {
        for position in unstarted.by_ref().take(usize::saturating_sub(wanted, running.len())) {
            let mut resident = spare.pop().unwrap_or_else(|| Resident::new(grid));
            resident.restart(grid, position);
            running.push(resident);
        }
        if running.is_empty() {
            return Ok(());
        }
        grid.wrote_global_memory = false;
        running.iter_mut().try_for_each(|resident| resident.take_turn(grid))?;
        let before = running.len();
        spare.extend(running.extract_if(.., |resident| resident.has_ended()));
        rounds_without_end = if running.len() < before { 0 } else { rounds_without_end + 1 };
        let is_idle = rounds_without_end > 0 && !grid.wrote_global_memory;
        grid.is_stalled = is_idle && (unstarted.is_empty() || wanted == most_residents);
        if is_idle || (rounds_without_end + 1) % PATIENT_ROUNDS == 0 || (grid.launch.cooperative && !running.is_empty())
        {
            wanted = (2 * wanted).min(most_residents);
        }
    }
}

/// Indices are largest in the last block, and are spread over the others in ways that cannot be known.
fn run_sample(grid: &mut Grid, clusters: u64, Sample { other_blocks, instructions }: Sample) -> Step {
    let spread =
        (0..other_blocks).map(|index| (u128::from(clusters) * u128::from(index) / u128::from(other_blocks)) as u64);
    let mut positions: Vec<u64> = spread.chain([clusters.saturating_sub(1)]).collect();
    positions.dedup();
    grid.limits.sample_end = instructions;
    let mut resident = Resident::new(grid);
    for position in positions.into_iter().rev() {
        resident.restart(grid, position);
        while !resident.has_ended() {
            resident.take_turn(grid)?;
        }
    }
    Ok(())
}

impl Resident {
    fn new(grid: &Grid) -> Self {
        let ranks = 0..grid.launch.cluster.iter().product::<u32>() as usize;
        let block = |_| Block {
            serial: 0,
            index: [0; 3],
            shared: vec![u128::MAX; grid.space.shared_bytes as usize / 16],
            shadow: grid.space.shared_shadow(),
            barriers: BlockBarriers::default(),
        };
        let warps = grid.launch.block.iter().product::<u32>().div_ceil(32);
        Self {
            cluster: Cluster { blocks: ranks.clone().map(block).collect(), barrier: ClusterBarrier::default() },
            warps: ranks.flat_map(|rank| (0..warps).map(move |index| Warp::new(grid, rank, index))).collect(),
        }
    }

    fn restart(&mut self, grid: &Grid, position: u64) {
        let Cluster { blocks, barrier } = &mut self.cluster;
        let first = position * blocks.len() as u64;
        let warps = self.warps.len() / blocks.len();
        for (block, position) in blocks.iter_mut().zip(first..) {
            (block.serial, block.index) = ((position % u64::from(u32::MAX)) as u32 + 1, grid.block_index(position));
            block.barriers.restart(warps as u32);
        }
        *barrier = ClusterBarrier::default();
        self.warps.iter_mut().for_each(|warp| warp.restart(grid, blocks[warp.rank].serial, blocks[warp.rank].index));
    }

    fn has_ended(&self) -> bool {
        self.cluster.blocks.iter().all(|block| block.barriers.live_warps == 0)
    }

    /// Until it ends, or one of its warps gives way.
    fn take_turn(&mut self, grid: &mut Grid) -> Step {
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

    fn deadlock(&self, grid: &Grid) -> Stop {
        let waiting = self.warps.iter().filter_map(|warp| Some((warp, warp.wait.as_ref()?)));
        let (warp, wait) = waiting.min_by_key(|(_, wait)| wait.barrier.is_none()).expect("a live warp runs or waits");
        let block = &self.cluster.blocks[warp.rank];
        let cause = match wait.barrier {
            Some(barrier) => block.barriers.shortfall(barrier),
            None => "not every thread of the cluster arrives at its barrier".into(),
        };
        let thread = warp.order.thread(warp.alive.trailing_zeros() as usize);
        grid.fault(block.index, thread, wait.pc, FaultKind::Deadlock, &format!("deadlock: {cause}"))
    }
}
