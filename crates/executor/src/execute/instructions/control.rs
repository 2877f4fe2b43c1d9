//! Branches, calls and the few instructions that belong to no family.

use std::ops::Range;

use crate::{
    FaultKind,
    checks::{Clock, Queue},
    execute::{
        calls::{Call, Callee},
        decoder::{Decoded, Decoder},
        flow,
        printf::built_in,
        program::{Action, compute, effect},
    },
    lanes::each_lane,
    module::demangled,
    ptx::{Opcode, Operand, Type},
};

pub fn decode(decoder: &mut Decoder) -> Decoded<Action> {
    decoder.ignore(&["uni"]);
    let targets = flow::targets(decoder.layout.function, decoder.instruction);
    let opcode = decoder.instruction.opcode;
    Ok(match opcode {
        Opcode::Bra | Opcode::Brx if targets.is_empty() => return Err(decoder.malformed("needs a declared label")),
        Opcode::Bra => Action::Branch(targets[0]),
        Opcode::Brx if decoder.flag("idx") => Action::BranchTable(decoder.source(0, Type::U32)?, targets),
        Opcode::Call => call(decoder)?,
        Opcode::Ret if !decoder.layout.function.is_kernel => Action::Return,
        Opcode::Ret | Opcode::Exit => Action::Exit,
        Opcode::Trap => effect(|context, lanes| {
            Err(context.fault(lanes.trailing_zeros() as usize, FaultKind::Crash, "crash: a trap, as from __trap()"))
        }),
        Opcode::Activemask => {
            let kind = decoder.kind()?;
            let target = decoder.destination(kind)?;
            compute(move |registers, lanes| registers.fill(target, lanes, lanes.into()))
        }
        Opcode::Nanosleep => {
            decoder.kind()?;
            effect(|context, _| {
                context.warp.has_polled = true;
                Ok(())
            })
        }
        Opcode::Griddepcontrol if decoder.flag("wait") => effect(|context, lanes| {
            let ended = Clock::of_queue(0, Queue::EARLIER_GRID, 1);
            let lanes = if context.grid.launch.may_start_early { lanes } else { 0 };
            context.warp.order.knowledge.acquired.add(lanes, context.warp.alive, &ended);
            Ok(())
        }),
        Opcode::Griddepcontrol if decoder.flag("launch_dependents") => {
            decoder.linker.program.lets_next_kernel_start = true;
            effect(|_, _| Ok(()))
        }
        // These advise the caches, a profiler or a scheduler.
        Opcode::Prefetch
        | Opcode::Prefetchu
        | Opcode::Createpolicy
        | Opcode::Applypriority
        | Opcode::Pmevent
        | Opcode::Discard
        | Opcode::Setmaxnreg => {
            decoder.ignore_all();
            compute(|_, _| {})
        }
        _ => return Err(decoder.unsupported()),
    })
}

/// The places in the frame of a list of parameters.
fn places(decoder: &Decoder, list: Option<&Operand>) -> Decoded<Vec<Range<u32>>> {
    let Some(Operand::List(parameters)) = list else { return Ok(Vec::new()) };
    let place = |parameter: &Operand| match parameter {
        Operand::Name(name) if decoder.is_in_frame(parameter) => {
            decoder.own_variable(name).map(|(index, _)| decoder.layout.places[index].clone())
        }
        _ => None,
    };
    parameters
        .iter()
        .map(place)
        .collect::<Option<_>>()
        .ok_or_else(|| decoder.lacking("calls with operands in registers"))
}

fn call(decoder: &mut Decoder) -> Decoded<Action> {
    let operands = &decoder.instruction.operands;
    let position = usize::from(matches!(operands.first(), Some(Operand::List(_))));
    let Operand::Name(name) = decoder.operand(position)? else { return Err(decoder.malformed("needs a function")) };
    let results = places(decoder, operands[..position].first())?;
    let arguments = places(decoder, operands.get(position + 1))?;
    let linker = &decoder.linker;
    let frame = decoder.layout.frame;
    let function = linker.image.functions.get(name).filter(|&&index| !linker.image.unit.functions[index].is_kernel);
    let routine = function.and_then(|function| linker.linked.iter().position(|linked| linked == function));
    decoder.flow.sources.extend(decoder.register(name));
    if let Some(callee) = decoder.register(name).map(Callee::Pointer).or(routine.map(Callee::Routine)) {
        let frame_bytes = decoder.layout.frame_bytes;
        return Ok(Action::Call(Box::new(Call { callee, frame, frame_bytes, arguments, results })));
    }
    let (run, _) = built_in(name)
        .filter(|&(_, count)| count == arguments.len())
        .ok_or_else(|| decoder.lacking(&format!("the device function `{}`", demangled(name))))?;
    // The heap's addresses depend on the order of the calls.
    decoder.linker.program.has_signals |= ["malloc", "free"].contains(&&**name);
    Ok(effect(move |context, lanes| {
        for lane in each_lane(lanes) {
            let base = context.warp.registers.get(frame, lane) as usize;
            let within =
                |place: &Range<u32>| base + place.start as usize..base + place.end.min(place.start + 8) as usize;
            let stack = context.warp.stack(lane);
            let value = |place| stack[within(place)].iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
            let values: Vec<u64> = arguments.iter().map(value).collect();
            let result = run(context, lane, &values)?.to_le_bytes();
            for place in results.iter().map(within) {
                context.warp.stack(lane)[place.clone()].copy_from_slice(&result[..place.len()]);
                if context.grid.is_checked {
                    let start = (lane * context.warp.stack(lane).len() + place.start) as u64;
                    context.warp.local_definedness.define(start..start + place.len() as u64);
                }
            }
        }
        Ok(())
    }))
}
