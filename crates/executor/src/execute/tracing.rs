//! Records the path of a warp of a traced block, with its accesses and its waits.

use lltm_protocol::trace::{Effect, Entry, Event, Line, Operation, Phase, Role, SECTOR_BYTES, WarpTrace};

use super::{
    context::{Context, Grid},
    program::{Action, Program},
};
use crate::{
    Counters, Kernel,
    checks::{Access, Cache, Site},
    counters::{Distinct, wavefronts},
    lanes::each_lane,
    ptx::{Class, Instruction, Opcode, Space, Type},
};

/// The instructions and cache lines that the traces of one launch may hold, which bounds their memory and their replay.
const MOST_RECORDS: u64 = 24 << 20;
/// A longer loop is not taken for one that only waits.
const LONGEST_POLLING_LOOP: u64 = 24;

pub struct Recorder {
    pub trace: WarpTrace,
    most_records: u64,
    last_lanes: u32,
    last_address: u64,
    /// Where the trace stood before the present operation.
    mark: Mark,
    /// The reads since the warp last wrote or passed a barrier, which may be waiting for memory to change.
    polls: Vec<Poll>,
}

#[derive(Clone, Copy, Default)]
struct Mark {
    entries: usize,
    events: usize,
    instructions: u64,
}

struct Poll {
    pc: usize,
    address: u64,
    mark: Mark,
}

impl Recorder {
    pub fn for_block(grid: &Grid, block: [u32; 3]) -> Option<Box<Self>> {
        let traced = &grid.launch.tracing.blocks;
        let warps = traced.len() as u64 * u64::from(grid.launch.block.iter().product::<u32>().div_ceil(32));
        traced.contains(&grid.place_of(block)).then(|| {
            Box::new(Self {
                trace: WarpTrace::default(),
                most_records: MOST_RECORDS / warps,
                last_lanes: u32::MAX,
                last_address: 0,
                mark: Mark::default(),
                polls: Vec::new(),
            })
        })
    }

    fn is_full(&self) -> bool {
        self.trace.untraced_instructions > 0
    }

    fn push(&mut self, pc: usize, effect: Effect) {
        let entry = self.trace.path.len().saturating_sub(1) as u32;
        self.trace.events.push(Event { operation: pc as u32, entry, effect });
    }
}

/// `site` is the instruction's last, if it has one.
pub fn role_of(instruction: &Instruction, site: Option<&Site>) -> Role {
    let is_float = instruction.types().any(Type::is_float);
    match (instruction.opcode, site) {
        (_, Some(site)) if !matches!(site.space, Space::Generic | Space::Global | Space::Shared) => Role::Other,
        (Opcode::Ld | Opcode::Ldu, Some(site)) => Role::Load(site.bytes),
        (Opcode::St, Some(site)) => Role::Store(site.bytes),
        (Opcode::Wmma, _) => Role::Other,
        (Opcode::Mma, _) => Role::Computation,
        (_, Some(_)) | (Opcode::Bar | Opcode::Barrier, _) => Role::Effect,
        (Opcode::Bra | Opcode::Brx, _) => Role::Branch,
        (Opcode::Div, _) if instruction.has("rn") && instruction.has("f32") => Role::Division,
        (opcode, _) => match opcode.class() {
            Class::Arithmetic if is_float => Role::Computation,
            Class::Warp => Role::Computation,
            Class::Arithmetic | Class::Bitwise if !instruction.has("pred") => Role::Integer,
            _ => Role::Other,
        },
    }
}

/// Whether each operation begins a basic block.
pub fn leaders(program: &Program) -> Vec<bool> {
    let mut leads = vec![false; program.operations.len() + 1];
    program.routines.iter().for_each(|routine| leads[routine.entry] = true);
    for (pc, operation) in program.operations.iter().enumerate() {
        match &operation.action {
            Action::Compute(_) | Action::Effect(_) | Action::Collective(_) => continue,
            &Action::Branch(target) | &Action::Jump(target) => leads[target] = true,
            Action::BranchTable(_, targets) => targets.iter().for_each(|&target| leads[target] = true),
            Action::Call(_) | Action::Return | Action::Exit => {}
        }
        leads[pc + 1] = true;
    }
    leads
}

pub fn operations(kernel: &Kernel, counters: &[Counters]) -> Vec<Operation> {
    let program = &kernel.program;
    let mut leader = 0;
    let described = program.origins.iter().zip(counters).enumerate().map(|(pc, (origin, &counters))| {
        leader = if program.leaders[pc] { pc as u32 } else { leader };
        let (file, line) = kernel.lines(pc)[0];
        let ptx_line = origin.is_in_kernels_module.then_some(origin.ptx_line);
        Operation { ptx_line, leader, role: origin.role, file: file.into(), line, counters }
    });
    described.collect()
}

/// The quick sequence of a division needs normal operands, whose quotient is far from overflow and underflow.
fn needs_routine(dividend: f32, divisor: f32) -> bool {
    const SAFE_QUOTIENTS: std::ops::Range<f32> = 1e-30..1e30;
    !(dividend.is_normal() && divisor.is_normal() && SAFE_QUOTIENTS.contains(&(dividend / divisor).abs()))
}

impl Context<'_, '_> {
    fn recorder(&mut self) -> Option<&mut Recorder> {
        self.warp.recorder.as_deref_mut().filter(|recorder| !recorder.is_full())
    }

    /// Before each operation of a traced warp.
    pub fn trace_operation(&mut self, group: u32, lanes: u32) {
        let program = &self.grid.kernel.program;
        let Some(recorder) = self.warp.recorder.as_deref_mut() else { return };
        if matches!(program.operations[self.pc].action, Action::Jump(_)) {
            return;
        }
        let trace = &mut recorder.trace;
        let is_leader = program.leaders[self.pc];
        let has_no_room = is_leader && trace.instructions + trace.lines.len() as u64 > recorder.most_records;
        if trace.untraced_instructions > 0 || has_no_room {
            trace.untraced_instructions += 1;
            return;
        }
        if is_leader {
            trace.path.push(Entry { leader: self.pc as u32, has_diverged: group & recorder.last_lanes == 0 });
        }
        trace.instructions += 1;
        recorder.last_lanes = group;
        recorder.mark =
            Mark { entries: trace.path.len(), events: trace.events.len(), instructions: trace.instructions };
        if program.origins[self.pc].role == Role::Division
            && let &[.., dividend, divisor] = &program.flows[self.pc].sources[..]
        {
            let operands = |lane| self.warp.registers.get_each([dividend, divisor], lane);
            let mut operands = each_lane(lanes).map(|lane| operands(lane).map(|bits| f32::from_bits(bits as u32)));
            let is_slow = operands.any(|[dividend, divisor]| needs_routine(dividend, divisor));
            recorder.push(self.pc, Effect::Division { is_slow });
        }
    }

    pub fn trace_shared(&mut self, site: &Site, addresses: &[u64; 32], lanes: [u32; 2], wavefronts: u64) {
        let [lanes, remote_lanes] = lanes;
        let Some(recorder) = self.recorder() else { return };
        recorder.last_address = addresses[lanes.trailing_zeros() as usize];
        if site.access == Access::Write {
            recorder.polls.clear();
        }
        let remote_sectors = Distinct::new(addresses, remote_lanes, SECTOR_BYTES).as_slice().len() as u16;
        recorder.push(site.pc, Effect::Shared { wavefronts: wavefronts as u16, remote_sectors });
    }

    pub fn trace_global(&mut self, site: &Site, addresses: &[u64; 32], lanes: u32) {
        if self.recorder().is_some() {
            let sectors = Distinct::new(addresses, lanes, SECTOR_BYTES);
            let is_one_pass = sectors.as_slice().len() == 1 && site.access != Access::Atomic && site.bytes <= 4;
            let passes = if is_one_pass { 1 } else { wavefronts(site, site.bytes, addresses, lanes).actual };
            self.trace_ranges(site, sectors.as_slice().iter().map(|&start| start..start + SECTOR_BYTES), passes);
            self.recorder()
                .into_iter()
                .for_each(|recorder| recorder.last_address = addresses[lanes.trailing_zeros() as usize]);
        }
    }

    /// For an access to these ranges of global memory.
    pub fn trace_ranges(&mut self, site: &Site, ranges: impl Iterator<Item = std::ops::Range<u64>>, wavefronts: u64) {
        let Some(recorder) = self.recorder() else { return };
        let first = recorder.trace.lines.len();
        for range in ranges {
            Line::cover(&mut recorder.trace.lines, first, range);
        }
        if site.access == Access::Write {
            recorder.polls.clear();
        }
        let effect = Effect::Global {
            lines: first as u32..recorder.trace.lines.len() as u32,
            wavefronts: wavefronts as u16,
            access: site.access,
            skips_l1: site.cache == Cache::Shared,
            is_strong: site.scope.is_some(),
        };
        recorder.push(site.pc, effect);
    }

    pub fn trace_arrival(&mut self, phase: Phase) {
        self.trace_barrier(Effect::Arrive(phase));
    }

    pub fn trace_wait(&mut self, phase: Phase) {
        self.trace_barrier(Effect::Wait(phase));
    }

    fn trace_barrier(&mut self, effect: Effect) {
        let pc = self.pc;
        let Some(recorder) = self.recorder() else { return };
        recorder.polls.clear();
        // Each lane may do the same.
        if !recorder.trace.events[recorder.mark.events..].iter().any(|event| event.effect == effect) {
            recorder.push(pc, effect);
        }
    }

    /// After a read that may be waiting for memory to change. How often a wait spins here says nothing of a card, so
    /// a pass that only repeats the last is dropped.
    pub fn trace_poll(&mut self) {
        let pc = self.pc;
        let Some(Recorder { trace, last_address, mark, polls, .. }) = self.recorder() else { return };
        polls.retain(|poll| mark.instructions - poll.mark.instructions <= LONGEST_POLLING_LOOP);
        let Some(place) = polls.iter().position(|poll| (poll.pc, poll.address) == (pc, *last_address)) else {
            return polls.push(Poll { pc, address: *last_address, mark: *mark });
        };
        let earlier = polls[place].mark;
        polls.truncate(place + 1);
        trace.events.drain(earlier.events..mark.events);
        trace.events[earlier.events..].iter_mut().for_each(|event| event.entry = earlier.entries as u32 - 1);
        trace.path.truncate(earlier.entries);
        trace.dropped_instructions += trace.instructions - earlier.instructions;
        trace.instructions = earlier.instructions;
        *mark = earlier;
    }
}
