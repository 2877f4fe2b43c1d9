//! How a grid fills the card, and which of its blocks stand for the rest.

use std::array::from_fn;

use lltm_protocol::{
    Card, Launch,
    trace::{Trace, WarpTrace},
};

use crate::region::{Probe, Region, stratified};

/// Different blocks that are replayed. More slots than this repeat them, at other addresses.
const MOST_REPLAYED: u64 = 8;
/// The fewest waves that show a steady rate: one to fill the multiprocessor, one to measure, and one to keep it full.
const LEAST_WAVES: u64 = 3;
/// More are replayed while they fit in so many instructions, since blocks take some waves to fall out of step.
const REPLAYED_INSTRUCTIONS: u64 = 4 << 20;
const MOST_WAVES: u64 = 12;

/// A launch, as the blocks that have work. Those that return at once only cost their dispatch.
#[derive(Debug, Clone)]
pub struct Sample {
    /// The extent of the part of the grid that has work.
    pub grid: [u64; 3],
    pub blocks: u64,
    pub idle_blocks: u64,
    /// The blocks that fit on one multiprocessor together.
    pub resident: u64,
    /// The multiprocessors that get a block.
    pub busy_multiprocessors: u64,
    /// The blocks of the one that gets the most.
    pub share: u64,
    /// The places in the grid of the blocks that are replayed.
    pub spread: Vec<u64>,
    /// A block in the middle, and its neighbour along each axis that has one. They show what data blocks share.
    pub centre: u64,
    pub neighbours: [Option<u64>; 3],
    /// The last block along each axis from the middle. It is often partly empty, so `spread` leaves its kind out.
    pub edges: [Option<u64>; 3],
}

impl Sample {
    pub fn new(launch: &Launch, registers: u32, shared_bytes: u32, probe: Probe) -> Self {
        let whole = launch.grid.map(u64::from);
        let region = Region::find(whole, probe);
        let Region { blocks, centre, bounds, .. } = region;
        let grid = region.extent();

        let threads: u32 = launch.block.iter().product();
        let by_registers = Card::resident_warps(registers) / threads.div_ceil(32);
        let resident = u64::from(launch.card.resident_blocks(threads, shared_bytes).min(by_registers).max(1));
        let cluster: u32 = launch.cluster.iter().product();
        let busy_multiprocessors = u64::from(launch.card.multiprocessors / cluster * cluster).min(blocks);
        let share = blocks.div_ceil(busy_multiprocessors);

        let has_edge =
            |axis: usize| region.is_solid && share > resident && region.coordinate(centre, axis) < bounds[axis][1];
        let is_inner =
            |place: &u64| (0..3).all(|axis| !has_edge(axis) || region.coordinate(*place, axis) < bounds[axis][1]);
        let inner: Vec<u64> = region.busy.iter().copied().filter(is_inner).collect();
        let neighbour = |axis: usize| {
            let own = region.coordinate(centre, axis);
            region.moved(centre, axis, if own < bounds[axis][1] { own + 1 } else { own - 1 })
        };
        Self {
            grid,
            blocks,
            idle_blocks: whole.iter().product::<u64>() - blocks,
            resident,
            busy_multiprocessors,
            share,
            spread: stratified(share.min(MOST_REPLAYED), inner.len() as u64)
                .map(|index| inner[index as usize])
                .collect(),
            centre,
            neighbours: from_fn(|axis| (grid[axis] > 1).then(|| neighbour(axis))),
            edges: from_fn(|axis| has_edge(axis).then(|| region.moved(centre, axis, bounds[axis][1]))),
        }
    }

    /// The PTX instructions of the mean block that has work.
    pub fn mean_instructions(&self, trace: &Trace) -> f64 {
        // The total would include the idle blocks' instructions.
        if self.is_whole(trace) && self.idle_blocks == 0 {
            return trace.instructions() as f64 / self.blocks as f64;
        }
        let of = |place: &u64| {
            trace.blocks.get(place).into_iter().flatten().map(WarpTrace::all_instructions).sum::<u64>() as f64
        };
        let along = |(edge, &size): (&Option<u64>, &u64)| {
            edge.map_or(1.0, |edge| 1.0 + (of(&edge) / of(&self.centre).max(1.0) - 1.0) / size as f64)
        };
        let inner = self.spread.iter().map(of).sum::<f64>() / self.spread.len() as f64;
        inner * self.edges.iter().zip(&self.grid).map(along).product::<f64>()
    }

    /// Whether every block ran.
    pub fn is_whole(&self, trace: &Trace) -> bool {
        trace.counted_blocks >= self.blocks + self.idle_blocks
    }

    /// The blocks that the replay starts: all of a share, or some whole waves and the same last one.
    pub fn replayed(&self, instructions_in_a_block: u64) -> u64 {
        let waves = REPLAYED_INSTRUCTIONS / (self.resident * instructions_in_a_block).max(1);
        self.share.min(waves.clamp(LEAST_WAVES, MOST_WAVES) * self.resident + self.share % self.resident)
    }

    pub fn traced(&self) -> impl Iterator<Item = u64> {
        self.spread.iter().copied().chain([self.centre]).chain(self.neighbours.into_iter().chain(self.edges).flatten())
    }
}
