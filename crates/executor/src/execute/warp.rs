//! Runs one warp. Its lanes move in groups that share a program counter, and the group furthest behind goes first.

use std::hash::{Hash, Hasher};

use super::{
    barriers::Wait,
    calls::Frame,
    context::{Context, Grid, Step},
    instructions::{AsyncCopies, BulkGroups, Products},
    poisoning::Poison,
    program::{Action, Compute, Effect},
    registers::{ALL_LANES, Registers, Slot, Width, for_all_lanes},
    tracing::Recorder,
};
use crate::{
    FaultKind,
    checks::{Definedness, Taint, WarpOrder},
    lanes::{each_lane, mask_where},
};

/// Passes through a loop that polls memory, after which others get a turn.
const POLLS_IN_A_TURN: u32 = 16;
/// The same for any loop, since one may wait on memory in a way that is not taken for polling.
const PASSES_IN_A_TURN: u32 = 1 << 20;

pub struct Warp {
    pub registers: Registers,
    /// Each lane's local memory, one after the other.
    pub stacks: Vec<u128>,
    pub local_definedness: Definedness,
    pub poison: Poison,
    /// Whether any register may be poisoned.
    pub is_poisoned: bool,
    pub calls: [Vec<Frame>; 32],
    /// Of its block, in the cluster.
    pub rank: usize,
    pub alive: u32,
    pub order: WarpOrder,
    /// The barrier that the whole warp waits at.
    pub wait: Option<Wait>,
    /// Of the cluster's barrier, when the warp last arrived there.
    pub cluster_phase: u32,
    pub exchange: Exchange,
    pub copies: AsyncCopies,
    pub bulk_groups: BulkGroups,
    pub products: Products,
    pub last_poll: Option<Poll>,
    /// Since the last backward branch.
    pub has_polled: bool,
    pub recorder: Option<Box<Recorder>>,
    groups: Vec<Group>,
    polls: u32,
    passes: u32,
}

/// A read that may be waiting for memory to change.
#[derive(Clone, Copy)]
pub struct Poll {
    pub pc: usize,
    pub lane: usize,
    /// Its offset, if it is a wait for an mbarrier.
    pub mbarrier: Option<u32>,
}

#[derive(Clone, Copy, Hash)]
struct Group {
    pc: usize,
    lanes: u32,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Hash)]
enum State {
    Ready,
    /// It has had its turn.
    Yielded,
    /// It waits at a collective operation for other lanes.
    Parked,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Turn {
    /// The warp has ended, or waits at a barrier.
    Blocked,
    Yielded,
}

/// An operation that waits for other lanes of the warp.
pub struct Collective {
    /// Lanes meet at operations that have equal keys, wherever those stand.
    pub key: String,
    /// The mask of the lanes that take part; all of them if it is absent.
    pub members: Option<Slot>,
    /// What each lane brings.
    pub value: Option<Slot>,
    /// Runs for the lanes at one place, once all the members have arrived.
    pub finish: Effect,
    /// Does the same faster, when all 32 lanes are members and arrive together.
    pub shortcut: Option<Compute>,
}

#[derive(Default)]
pub struct Exchange {
    pub values: [u64; 32],
    pub taints: [Taint; 32],
    pub members: [u32; 32],
    /// The lanes that are meeting now.
    pub present: u32,
    /// Those of them that `finish` has still to run for, after the present call.
    pub unfinished: u32,
}

impl Exchange {
    /// The lanes whose members are all among these lanes, with the same mask, or have ended.
    fn complete(&self, mut lanes: u32, alive: u32) -> u32 {
        let mut complete = 0;
        while lanes != 0 {
            let members = self.members[lanes.trailing_zeros() as usize];
            let alike = lanes & mask_where(|lane| self.members[lane] == members);
            complete |= if members & alive & !alike == 0 { alike } else { 0 };
            lanes &= !alike;
        }
        complete
    }
}

impl Warp {
    /// Its registers hold what does not change from block to block.
    pub fn new(grid: &Grid, rank: usize, index: u32) -> Self {
        let program = &grid.kernel.program;
        let mut registers = Registers::new(program.rows, program.predicates);
        program.constants.iter().for_each(|&(slot, bits)| registers.fill(slot, ALL_LANES, bits));
        for &(slot, special) in program.specials.iter().filter(|(_, special)| !special.is_uniform()) {
            (0..32).for_each(|lane| registers.set(slot, lane, special.value(grid, [0; 3], 32 * index + lane as u32)));
        }
        Self {
            registers,
            stacks: vec![u128::MAX; 32 * grid.space.stack_bytes as usize / 16],
            local_definedness: Definedness::default(),
            poison: Poison::default(),
            is_poisoned: false,
            calls: Default::default(),
            rank,
            alive: 0,
            order: WarpOrder::new(0, index as u16),
            wait: None,
            cluster_phase: 0,
            exchange: Exchange::default(),
            copies: AsyncCopies::default(),
            bulk_groups: BulkGroups::default(),
            products: Products::default(),
            last_poll: None,
            has_polled: false,
            recorder: None,
            groups: Vec::new(),
            polls: 0,
            passes: 0,
        }
    }

    pub fn restart(&mut self, grid: &Grid, serial: u32, block: [u32; 3]) {
        let program = &grid.kernel.program;
        let index = self.order.warp;
        for &(slot, special) in program.specials.iter().filter(|(_, special)| special.is_uniform()) {
            self.registers.fill(slot, ALL_LANES, special.value(grid, block, 0));
        }
        let threads = grid.launch.block.iter().product::<u32>() - 32 * u32::from(index);
        self.alive = ALL_LANES >> 32u32.saturating_sub(threads);
        self.order = WarpOrder::new(serial, index);
        self.wait = None;
        self.cluster_phase = 0;
        self.copies = AsyncCopies::default();
        self.bulk_groups = BulkGroups::default();
        self.products = Products::default();
        self.poison.clear();
        self.is_poisoned = false;
        self.last_poll = None;
        self.recorder = Recorder::for_block(grid, block);
        (self.has_polled, self.polls, self.passes) = (false, 0, 0);
        if grid.is_checked && !self.stacks.is_empty() {
            self.local_definedness.reset(size_of_val(&self.stacks[..]));
        }
        self.calls.iter_mut().for_each(Vec::clear);
        self.groups.clear();
        self.push(program.routines.last().map_or(0, |kernel| kernel.entry), self.alive, State::Ready);
    }

    pub fn hash_state(&self, hasher: &mut impl Hasher) {
        (&self.registers, &self.groups, self.wait.is_some()).hash(hasher);
    }

    /// Makes the next backward branch give way to other warps.
    pub fn yield_soon(&mut self) {
        self.polls = POLLS_IN_A_TURN;
    }

    pub fn stack(&mut self, lane: usize) -> &mut [u8] {
        let length = self.stacks.len() / 32;
        bytemuck::cast_slice_mut(&mut self.stacks[lane * length..][..length])
    }

    fn push(&mut self, pc: usize, lanes: u32, state: State) {
        if lanes == 0 {
            return;
        }
        let is_parked = |state| state == State::Parked;
        match self.groups.iter_mut().find(|group| group.pc == pc && is_parked(group.state) == is_parked(state)) {
            Some(group) => *group = Group { pc, lanes: group.lanes | lanes, state },
            None => self.groups.push(Group { pc, lanes, state }),
        }
    }

    pub fn resume_at(&mut self, pc: usize, lanes: u32) {
        self.push(pc, lanes, State::Ready);
    }

    /// Counts a backward branch, and says whether the lanes that took it have had their turn.
    fn has_had_turn(&mut self) -> bool {
        self.polls += u32::from(std::mem::take(&mut self.has_polled));
        self.passes += 1;
        let is_over = self.polls >= POLLS_IN_A_TURN || self.passes >= PASSES_IN_A_TURN;
        if is_over {
            (self.polls, self.passes) = (0, 0);
        }
        is_over
    }
}

impl Context<'_, '_> {
    pub fn run_warp(&mut self) -> Step<Turn> {
        loop {
            self.release_parked()?;
            let groups = &mut self.warp.groups;
            let ready = groups.iter().enumerate().filter(|(_, group)| group.state == State::Ready);
            let Some((index, _)) = ready.min_by_key(|(_, group)| group.pc).filter(|_| self.warp.wait.is_none()) else {
                return self.end_turn();
            };
            let Group { pc, lanes, .. } = groups.swap_remove(index);
            let ahead = groups.iter().filter(|group| group.state != State::Parked && group.pc > pc);
            let limit = ahead.map(|group| group.pc).min().unwrap_or(usize::MAX);
            self.pc = pc;
            self.check_limits(lanes)?;
            self.run_group(pc, lanes, limit)?;
        }
    }

    fn end_turn(&mut self) -> Step<Turn> {
        let mut turn = Turn::Blocked;
        for group in self.warp.groups.iter_mut().filter(|group| group.state == State::Yielded) {
            (group.state, turn) = (State::Ready, Turn::Yielded);
        }
        if turn == Turn::Yielded || self.warp.wait.is_some() || self.warp.groups.is_empty() {
            return Ok(turn);
        }
        // Every lane is parked. A barrier waits for all of them, so another operation is the one to blame.
        let blamed = self
            .warp
            .groups
            .iter()
            .min_by_key(|group| self.collective_at(group.pc).is_some_and(|found| found.members.is_none()));
        let Group { pc, lanes, .. } = *blamed.unwrap_or(&self.warp.groups[0]);
        let lane = lanes.trailing_zeros() as usize;
        let mask = self.warp.exchange.members[lane];
        self.pc = pc;
        let cause = format!("divergent warp operation: not every lane in mask {mask:#010x} reaches it with that mask");
        Err(self.fault(lane, FaultKind::Divergence, &cause))
    }

    /// Until the lanes part, wait, or come up to `limit`, where others are.
    fn run_group(&mut self, mut pc: usize, group: u32, limit: usize) -> Step {
        let operations = &self.grid.kernel.program.operations[..];
        let is_profiled = self.grid.tally.is_some();
        let mut is_watched = self.is_watched();
        while pc < limit {
            let operation = &operations[pc];
            let lanes = operation.guard.map_or(group, |guard| group & self.warp.registers.mask(guard));
            if is_watched {
                self.pc = pc;
                self.watch(group, lanes);
            }
            if let Action::Compute(run) = &operation.action {
                self.grid.instructions += 1;
                if is_profiled && let Some(tally) = &mut self.grid.tally {
                    tally.count_operation(pc, lanes);
                }
                run(&mut self.warp.registers, lanes);
                pc += 1;
                continue;
            }
            self.count(pc, &operation.action, group, lanes);
            self.pc = pc;
            pc += 1;
            match &operation.action {
                _ if lanes == 0 => {}
                Action::Compute(run) => run(&mut self.warp.registers, lanes),
                Action::Effect(run) => run(self, lanes)?,
                &(Action::Branch(target) | Action::Jump(target)) => {
                    let is_backward = target < pc;
                    if is_backward {
                        self.check_limits(lanes)?;
                    }
                    let state = if is_backward && self.warp.has_had_turn() { State::Yielded } else { State::Ready };
                    if lanes != group || state == State::Yielded {
                        self.warp.resume_at(pc, group & !lanes);
                        self.warp.push(target, lanes, state);
                        return Ok(());
                    }
                    pc = target;
                }
                Action::Collective(collective) => {
                    if !self.arrive(collective, lanes)? {
                        self.warp.resume_at(pc, group & !lanes);
                        self.warp.push(pc - 1, lanes, State::Parked);
                        return Ok(());
                    }
                    if self.warp.wait.is_some() {
                        break;
                    }
                }
                leaving => {
                    self.warp.resume_at(pc, group & !lanes);
                    return self.leave(leaving, lanes);
                }
            }
            is_watched = self.is_watched();
        }
        self.warp.resume_at(pc, group);
        Ok(())
    }

    #[inline(always)]
    fn is_watched(&self) -> bool {
        self.warp.is_poisoned || self.warp.products.is_in_flight || self.warp.recorder.is_some()
    }

    fn watch(&mut self, group: u32, lanes: u32) {
        self.trace_operation(group, lanes);
        if self.warp.is_poisoned {
            self.follow_poison(group, lanes);
        }
        if self.warp.products.is_in_flight && lanes != 0 {
            self.follow_products(lanes);
        }
    }

    #[inline]
    fn count(&mut self, pc: usize, action: &Action, group: u32, lanes: u32) {
        if matches!(action, Action::Jump(_)) {
            return;
        }
        self.grid.instructions += 1;
        if let Some(tally) = &mut self.grid.tally {
            let is_divergent = matches!(action, Action::Branch(_)) && lanes != 0 && lanes != group;
            tally.count_operation(pc, lanes);
            tally.counters[pc].divergent_branches += u64::from(is_divergent);
        }
    }

    fn leave(&mut self, action: &Action, lanes: u32) -> Step {
        match action {
            Action::Call(call) => self.call(call, lanes),
            Action::Return => {
                self.return_from_call(lanes);
                Ok(())
            }
            Action::BranchTable(index, targets) => each_lane(lanes).try_for_each(|lane| {
                let target = targets.get(self.warp.registers.get(*index, lane) as usize);
                let target =
                    target.ok_or_else(|| self.fault(lane, FaultKind::Crash, "crash: a jump outside its table"))?;
                self.warp.resume_at(*target, 1 << lane);
                Ok(())
            }),
            _exit => self.exit(lanes),
        }
    }

    /// Returns whether the lanes could finish at once.
    fn arrive(&mut self, collective: &Collective, lanes: u32) -> Step<bool> {
        let Warp { registers, exchange, alive, poison, is_poisoned, .. } = &mut *self.warp;
        let members = collective.members.map_or([ALL_LANES; 32], |slot| *registers.row(slot));
        let has_all_members = members.iter().fold(ALL_LANES, |all, own| all & own) == ALL_LANES;
        let is_poisoned = *is_poisoned && poison.lanes_of_any(&self.grid.kernel.program.flows[self.pc].sources) != 0;
        if let Some(run) =
            collective.shortcut.as_ref().filter(|_| has_all_members && lanes == ALL_LANES && !is_poisoned)
        {
            self.grid.kernel.program.flows[self.pc].targets.iter().for_each(|&target| poison.clean(target, lanes));
            run(registers, lanes);
            return Ok(true);
        }
        let values = match collective.value {
            Some(slot) if slot.width == Width::Narrow => registers.row::<u32>(slot).map(u64::from),
            Some(slot) => for_all_lanes(|lane| registers.get(slot, lane)),
            None => [0; 32],
        };
        if let Some(slot) = collective.value {
            each_lane(lanes).for_each(|lane| exchange.taints[lane] = poison.get(slot, lane));
        }
        let is_whole_warp = lanes == *alive && has_all_members;
        if is_whole_warp {
            (exchange.members, exchange.values) = (members, values);
        } else {
            if let Some(lane) = each_lane(lanes).find(|&lane| members[lane] >> lane & 1 == 0) {
                let cause =
                    format!("divergent warp operation: lane {lane} is not in its own mask {:#010x}", members[lane]);
                return Err(self.fault(lane, FaultKind::Divergence, &cause));
            }
            each_lane(lanes)
                .for_each(|lane| (exchange.members[lane], exchange.values[lane]) = (members[lane], values[lane]));
            if exchange.complete(lanes, *alive) != lanes {
                return Ok(false);
            }
        }
        (exchange.present, exchange.unfinished) = (lanes, 0);
        (collective.finish)(self, lanes).map(|()| true)
    }

    fn release_parked(&mut self) -> Step {
        if self.warp.groups.iter().all(|group| group.state != State::Parked) {
            return Ok(());
        }
        let parked = self.warp.groups.iter().filter(|group| group.state == State::Parked);
        let mut parked: Vec<_> = parked.filter_map(|group| Some((*group, self.collective_at(group.pc)?))).collect();
        parked.sort_by_key(|(group, collective)| (&collective.key, group.pc));
        self.warp.groups.retain(|group| group.state != State::Parked);
        for alike in parked.chunk_by(|a, b| a.1.key == b.1.key) {
            let arrived = alike.iter().fold(0, |lanes, (group, _)| lanes | group.lanes);
            let present = self.warp.exchange.complete(arrived, self.warp.alive);
            (self.warp.exchange.present, self.warp.exchange.unfinished) = (present, present);
            for (Group { pc, lanes, .. }, collective) in alike {
                if lanes & present != 0 {
                    self.pc = *pc;
                    self.warp.exchange.unfinished &= !lanes;
                    (collective.finish)(self, lanes & present)?;
                }
                self.warp.resume_at(pc + 1, lanes & present);
                self.warp.push(*pc, lanes & !present, State::Parked);
            }
        }
        Ok(())
    }
}

impl<'a> Context<'_, 'a> {
    fn collective_at(&self, pc: usize) -> Option<&'a Collective> {
        if let Action::Collective(collective) = &self.grid.kernel.program.operations[pc].action {
            Some(collective)
        } else {
            None
        }
    }
}
