//! Calls and returns. Each function has its own registers, and its parameters lie in its frame of local memory.

use std::ops::Range;

use super::{
    address_space::function_address,
    context::{Context, Step},
    program::Action,
    registers::Slot,
    warp::Warp,
};
use crate::{FaultKind, lanes::each_lane};

pub struct Call {
    pub callee: Callee,
    /// The caller's.
    pub frame: Slot,
    pub frame_bytes: u32,
    /// Within the caller's frame.
    pub arguments: Vec<Range<u32>>,
    pub results: Vec<Range<u32>>,
}

pub enum Callee {
    Routine(usize),
    Pointer(Slot),
}

/// One lane's call that has not returned.
pub struct Frame {
    call_pc: usize,
    routine: usize,
    /// The registers of an outer call of the same function.
    saved: Vec<u64>,
}

/// Copies values between two of a lane's frames, of which each is a base and the places within it.
fn copy(warp: &mut Warp, lane: usize, from: (u64, &[Range<u32>]), to: (u64, &[Range<u32>])) {
    let stack_start = (lane * warp.stack(lane).len()) as u64;
    for (source, target) in from.1.iter().zip(to.1) {
        let length = source.len().min(target.len());
        let source = from.0 + u64::from(source.start);
        let target = to.0 + u64::from(target.start);
        warp.stack(lane).copy_within(source as usize..source as usize + length, target as usize);
        if !warp.local_definedness.defined.is_empty() {
            warp.local_definedness
                .copy(stack_start + source..stack_start + source + length as u64, stack_start + target);
        }
    }
}

impl Context<'_, '_> {
    pub fn call(&mut self, call: &Call, lanes: u32) -> Step {
        let routines = &self.grid.kernel.program.routines;
        let callable = &routines[..routines.len() - 1];
        for lane in each_lane(lanes) {
            let registers = &self.warp.registers;
            let index = match call.callee {
                Callee::Routine(index) => Some(index),
                Callee::Pointer(slot) => {
                    callable.iter().position(|routine| function_address(routine.function) == registers.get(slot, lane))
                }
            };
            let index =
                index.ok_or_else(|| self.fault(lane, FaultKind::Crash, "crash: a call through a bad pointer"))?;
            let routine = &routines[index];
            let caller = registers.get(call.frame, lane);
            // Every call takes some room, so that endless recursion overflows.
            let callee = caller + u64::from(call.frame_bytes.max(1).next_multiple_of(16));
            if callee + u64::from(routine.frame_bytes) > self.grid.space.stack_bytes.into() {
                return Err(self.fault(lane, FaultKind::Crash, "crash: stack overflow"));
            }
            let is_recursive = self.warp.calls[lane].iter().any(|frame| frame.routine == index);
            let saved = routine.slots.iter().filter(|_| is_recursive).map(|&slot| registers.get(slot, lane)).collect();
            self.warp.calls[lane].push(Frame { call_pc: self.pc, routine: index, saved });
            copy(self.warp, lane, (caller, &call.arguments), (callee, &routine.parameters));
            self.warp.registers.set(routine.frame, lane, callee);
            self.warp.resume_at(routine.entry, 1 << lane);
        }
        Ok(())
    }

    pub fn return_from_call(&mut self, lanes: u32) {
        let program = &self.grid.kernel.program;
        let warp = &mut *self.warp;
        for lane in each_lane(lanes) {
            let Frame { call_pc, routine, saved } = warp.calls[lane].pop().expect("only a called function returns");
            let Action::Call(call) = &program.operations[call_pc].action else { unreachable!("a frame is a call's") };
            let routine = &program.routines[routine];
            let callee = warp.registers.get(routine.frame, lane);
            routine.slots.iter().zip(saved).for_each(|(&slot, bits)| warp.registers.set(slot, lane, bits));
            let caller = warp.registers.get(call.frame, lane);
            copy(warp, lane, (callee, &routine.results), (caller, &call.results));
            warp.resume_at(call_pc + 1, 1 << lane);
        }
    }
}
