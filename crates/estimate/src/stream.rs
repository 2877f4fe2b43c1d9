//! The machine instructions that a warp runs, each access and barrier with its events from the trace.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
};

use lltm_protocol::trace::{Effect, Entry, Event, Operation, Role, Trace, WarpTrace};

use crate::{
    code::MachineCode,
    instruction::Kind,
    placement::Placement,
    walk::{Visit, Walker},
};

pub struct Stream<'a> {
    pub trace: &'a WarpTrace,
    /// Of consecutive instructions.
    pub runs: Vec<Range<u32>>,
    /// For each of them that takes events, its part of the trace's.
    taken: Vec<Range<u32>>,
}

impl<'a> Stream<'a> {
    /// The events of the instruction that is so many after the first that takes any.
    pub fn events(&self, index: usize) -> &'a [Event] {
        self.taken.get(index).map_or(&[], |range| &self.trace.events[range.start as usize..range.end as usize])
    }

    pub fn all_events(&self) -> impl Iterator<Item = &'a Event> {
        (0..self.taken.len()).flat_map(|index| self.events(index))
    }
}

/// An instruction that takes events.
struct Taker {
    operation: Option<u32>,
    /// ptxas may start a load before the basic block that it came from.
    may_run_ahead: bool,
}

/// The blocks that a division runs only for unusual operands.
struct Detour {
    division: u32,
    blocks: Range<usize>,
}

struct Builder<'a> {
    code: &'a MachineCode,
    /// For each machine block.
    takers: Vec<Vec<Taker>>,
    /// For each machine block, the one that its last branch skips.
    detours: Vec<Option<Detour>>,
    /// For each operation, the events of its runs that no instruction has taken yet.
    queues: Vec<VecDeque<Range<u32>>>,
}

fn detour_after(code: &MachineCode, placement: &Placement, operations: &[Operation], block: usize) -> Option<Detour> {
    let skips = code.last_of(block).kind == Kind::Branch && code.last_of(block).is_guarded;
    let call = Some(block + 1).filter(|&call| skips && call < code.blocks.len() && code.calls_routine(call))?;
    let division = placement.origins[code.blocks[call].instructions.end - 1]?;
    let join = code.blocks[block].edges.first()?.to.clamp(call + 1, call + 2).min(code.blocks.len());
    (operations[division as usize].role == Role::Division).then_some(Detour { division, blocks: call..join })
}

impl<'a> Builder<'a> {
    fn new(code: &'a MachineCode, placement: &Placement, operations: &[Operation]) -> Self {
        let taker = |place: usize| {
            let operation = placement.origins[place];
            let is_load = operation.is_some_and(|index| matches!(operations[index as usize].role, Role::Load(_)));
            Taker { operation, may_run_ahead: is_load && !code.instructions[place].is_guarded }
        };
        let takers_in = |runs: &[Range<usize>]| {
            runs.iter().cloned().flatten().filter(|&place| code.instructions[place].takes_events()).map(taker).collect()
        };
        Self {
            code,
            takers: code.blocks.iter().map(|block| takers_in(&block.runs)).collect(),
            detours: (0..code.blocks.len()).map(|block| detour_after(code, placement, operations, block)).collect(),
            queues: vec![VecDeque::new(); operations.len()],
        }
    }

    fn build<'t>(&mut self, trace: &'t WarpTrace, visits: &[Visit]) -> Stream<'t> {
        self.queues.iter_mut().for_each(VecDeque::clear);
        let mut start = 0;
        for run in trace.events.chunk_by(|a, b| (a.operation, a.entry) == (b.operation, b.entry)) {
            self.queues[run[0].operation as usize].push_back(start..start + run.len() as u32);
            start += run.len() as u32;
        }
        let mut stream = Stream { trace, runs: Vec::new(), taken: Vec::new() };
        for &Visit { block, horizon } in visits {
            self.append(&mut stream, block as usize, horizon);
            let Some(Detour { division, blocks }) = &self.detours[block as usize] else { continue };
            let event = self.queues[*division as usize].pop_front().map(|run| &trace.events[run.start as usize]);
            if event.is_some_and(|event| event.effect == Effect::Division { is_slow: true }) {
                blocks.clone().for_each(|block| self.append(&mut stream, block, horizon));
            }
        }
        stream
    }

    fn append(&mut self, stream: &mut Stream, block: usize, horizon: u32) {
        for run in &self.code.blocks[block].runs {
            match stream.runs.last_mut() {
                Some(last) if last.end == run.start as u32 => last.end = run.end as u32,
                _ => stream.runs.push(run.start as u32..run.end as u32),
            }
        }
        for &Taker { operation, may_run_ahead } in &self.takers[block] {
            let is_due =
                |run: &mut Range<u32>| may_run_ahead || stream.trace.events[run.start as usize].entry < horizon;
            let run = operation.and_then(|operation| self.queues[operation as usize].pop_front_if(is_due));
            stream.taken.push(run.unwrap_or_default());
        }
    }
}

/// The streams of each traced block's warps, by its place in the grid.
pub fn streams<'t>(code: &MachineCode, placement: &Placement, trace: &'t Trace) -> HashMap<u64, Vec<Stream<'t>>> {
    let mut walker = Walker::new(code, placement);
    let mut builder = Builder::new(code, placement, &trace.operations);
    // Most warps take the same path.
    let mut walks: HashMap<&[Entry], Vec<Visit>> = HashMap::new();
    let mut stream =
        |warp: &'t WarpTrace| builder.build(warp, walks.entry(&warp.path).or_insert_with(|| walker.walk(&warp.path)));
    trace.blocks.iter().map(|(&place, warps)| (place, warps.iter().map(&mut stream).collect())).collect()
}
