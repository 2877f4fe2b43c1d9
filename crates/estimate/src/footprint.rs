//! How much of what a multiprocessor asks of L2 the other multiprocessors have already brought there.
//!
//! Only a few blocks are traced. What one shares with its neighbour along each axis is extended to any run of blocks.

use std::{collections::HashMap, ops::Range};

use lltm_protocol::{
    Access, LINE_BYTES,
    trace::{Effect, SECTOR_BYTES, Trace},
};

use crate::sample::Sample;

/// One kind of access to one allocation. What is in no allocation has the index after the last.
pub type Flow = (usize, Access);

/// Lines, with their sectors.
type Sectors = HashMap<u64, u8>;

struct Extent {
    /// Of one block.
    bytes: f64,
    /// For each axis, the share of those that the next block does not touch.
    fresh: [f64; 3],
    /// Of the whole allocation.
    most_bytes: f64,
}

impl Extent {
    /// The distinct bytes of so many blocks in a row.
    fn of_run(&self, grid: [u64; 3], blocks: u64) -> f64 {
        let mut rest = blocks as f64;
        let mut bytes = self.bytes;
        for (size, fresh) in grid.into_iter().zip(self.fresh) {
            let along = rest.clamp(1.0, size as f64);
            bytes *= 1.0 + (along - 1.0) * fresh;
            rest /= along;
        }
        bytes.min(self.most_bytes)
    }
}

#[derive(Clone, Copy)]
pub struct Sharing {
    /// The share of a block's distinct sectors that go to or come from DRAM.
    pub dram_share: f64,
    /// The distinct sectors of all the blocks that run together.
    pub wave_sectors: f64,
}

pub struct Footprint<'a> {
    /// In order.
    allocations: &'a [Range<u64>],
    sharing: HashMap<Flow, Sharing>,
    /// For a flow that the middle block does not have.
    otherwise: Sharing,
    /// The distinct bytes of the whole launch.
    pub bytes: f64,
    /// As much of L2 as one multiprocessor's data gets, when the others' competes for it.
    pub own_l2_bytes: f64,
}

fn allocation_of(allocations: &[Range<u64>], line: u64) -> usize {
    let index = allocations.partition_point(|allocation| allocation.end <= line * LINE_BYTES);
    let holds = allocations.get(index).is_some_and(|allocation| allocation.start < (line + 1) * LINE_BYTES);
    if holds { index } else { allocations.len() }
}

/// With the factor by which the block went on after its trace was full.
fn touched(trace: &Trace, block: u64, allocations: &[Range<u64>]) -> (HashMap<Flow, Sectors>, f64) {
    let mut flows: HashMap<Flow, Sectors> = HashMap::new();
    let warps = trace.blocks.get(&block).map_or(&[][..], Vec::as_slice);
    for warp in warps {
        for event in &warp.events {
            let Effect::Global { lines, access, .. } = &event.effect else { continue };
            let lines = &warp.lines[lines.start as usize..lines.end as usize];
            let Some(first) = lines.first() else { continue };
            let sectors = flows.entry((allocation_of(allocations, first.number()), *access)).or_default();
            lines.iter().for_each(|line| *sectors.entry(line.number()).or_default() |= line.sectors());
        }
    }
    (flows, crate::untraced_factor(warps))
}

fn count(masks: impl Iterator<Item = u8>) -> f64 {
    masks.map(u8::count_ones).sum::<u32>().into()
}

impl<'a> Footprint<'a> {
    pub fn new(trace: &Trace, sample: &Sample, allocations: &'a [Range<u64>], l2_bytes: u64) -> Self {
        let l2_bytes = l2_bytes as f64;
        let (own, factor) = touched(trace, sample.centre, allocations);
        let neighbours = sample.neighbours.map(|block| block.map(|block| touched(trace, block, allocations).0));
        let extent = |(flow, sectors): (&Flow, &Sectors)| {
            let all = count(sectors.values().copied());
            let fresh = std::array::from_fn(|axis| {
                let other = neighbours[axis].as_ref().and_then(|flows| flows.get(flow));
                let in_other = |line| other.and_then(|other| other.get(line)).copied().unwrap_or(0);
                count(sectors.iter().map(|(line, mask)| mask & !in_other(line))) / all
            });
            let most_bytes = allocations.get(flow.0).map_or(f64::INFINITY, |range| (range.end - range.start) as f64);
            let bytes = (all * SECTOR_BYTES as f64 * factor).min(most_bytes);
            (*flow, Extent { bytes, fresh, most_bytes })
        };
        let mut extents: Vec<(Flow, Extent)> = own.iter().map(extent).collect();
        extents.sort_by_key(|(flow, _)| *flow);
        // What is updated in place takes its room once.
        let room = |blocks| -> f64 {
            let largest = |flows: &[(Flow, Extent)]| {
                flows.iter().map(|(_, extent)| extent.of_run(sample.grid, blocks)).fold(0.0, f64::max)
            };
            extents.chunk_by(|a, b| a.0.0 == b.0.0).map(largest).sum()
        };
        let wave = sample.blocks.min(sample.resident * sample.busy_multiprocessors);
        let mut window = wave;
        while window < sample.blocks && room((2 * window).min(sample.blocks)) <= l2_bytes {
            window = (2 * window).min(sample.blocks);
        }
        // Data that fits is taken to be there from the launch before, as in a timing loop.
        let is_warm = room(sample.blocks) <= l2_bytes;
        let sharing = |(flow, extent): &(Flow, Extent)| {
            let share = extent.of_run(sample.grid, window) / (extent.bytes * window as f64);
            let wave_sectors = extent.of_run(sample.grid, wave) / SECTOR_BYTES as f64;
            (*flow, Sharing { dram_share: if is_warm { 0.0 } else { share }, wave_sectors })
        };
        Self {
            allocations,
            sharing: extents.iter().map(sharing).collect(),
            otherwise: Sharing { dram_share: if is_warm { 0.0 } else { 1.0 }, wave_sectors: f64::INFINITY },
            bytes: extents.iter().map(|(_, extent)| extent.of_run(sample.grid, sample.blocks)).sum(),
            own_l2_bytes: l2_bytes * (room(1) * sample.resident.min(sample.share) as f64 / room(wave)).min(1.0),
        }
    }

    pub fn sharing(&self, line: u64, access: Access) -> Sharing {
        *self.sharing.get(&(allocation_of(self.allocations, line), access)).unwrap_or(&self.otherwise)
    }
}
