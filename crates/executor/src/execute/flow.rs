//! Orders a function's basic blocks so that lanes which part meet again as soon as they can.
//!
//! The lanes that are furthest behind run first. That is enough if each block comes after all that lead to it, and
//! each loop's body before its exits. nvcc's own order puts rarely taken blocks last, so it does not do.

use std::ops::Range;

use crate::ptx::{Declared, Function, Instruction, Opcode, Operand};

pub struct BasicBlock {
    pub instructions: Range<usize>,
    pub falls_through: bool,
}

/// The instructions that a branch may go to. Others, and a branch to what is no label, have none.
pub fn targets(function: &Function, instruction: &Instruction) -> Vec<usize> {
    let declared = |operand: &Operand| match operand {
        Operand::Name(name) => function.find(instruction.scope, name),
        _ => None,
    };
    let label =
        |operand: &Operand| if let Some(Declared::Label(index)) = declared(operand) { Some(index) } else { None };
    match (instruction.opcode, &instruction.operands[..]) {
        (Opcode::Bra, [target]) => label(target).into_iter().collect(),
        (Opcode::Brx, [_, table]) => match declared(table) {
            Some(Declared::BranchTargets(labels)) => {
                labels.iter().map(label).collect::<Option<_>>().unwrap_or_default()
            }
            _ => Vec::new(),
        },
        _ => Vec::new(),
    }
}

fn leaves(instruction: &Instruction) -> bool {
    matches!(instruction.opcode, Opcode::Bra | Opcode::Brx | Opcode::Ret | Opcode::Exit | Opcode::Trap)
}

/// The blocks that can be reached, the entry first. An empty one stands for the function's end.
pub fn ordered_blocks(function: &Function) -> Vec<BasicBlock> {
    let code = &function.instructions;
    let mut starts = vec![0, code.len()];
    for (index, instruction) in code.iter().enumerate().filter(|(_, instruction)| leaves(instruction)) {
        starts.push(index + 1);
        starts.extend(targets(function, instruction));
    }
    starts.sort_unstable();
    starts.dedup();
    let block = |index: usize| {
        let instructions = starts[index]..starts.get(index + 1).copied().unwrap_or(code.len());
        let falls_through = code[instructions.clone()].last().is_some_and(|last| !leaves(last) || last.guard.is_some());
        BasicBlock { instructions, falls_through }
    };
    let successors = |index: usize| {
        let BasicBlock { instructions, falls_through } = block(index);
        let taken = code[instructions].last().map(|last| targets(function, last)).unwrap_or_default();
        let taken = taken.into_iter().map(|target| starts.partition_point(|&start| start < target));
        taken.chain(falls_through.then_some(index + 1)).collect()
    };
    let successors: Vec<Vec<usize>> = (0..starts.len()).map(successors).collect();
    with_loops_together(&reverse_postorder(&successors), &successors).into_iter().map(block).collect()
}

fn reverse_postorder(successors: &[Vec<usize>]) -> Vec<usize> {
    let mut order = Vec::new();
    let mut seen = vec![false; successors.len()];
    let mut path = vec![(0, successors[0].iter())];
    seen[0] = true;
    while let Some((block, rest)) = path.last_mut() {
        match rest.next() {
            Some(&next) if !std::mem::replace(&mut seen[next], true) => path.push((next, successors[next].iter())),
            Some(_) => {}
            None => {
                order.push(*block);
                path.pop();
            }
        }
    }
    order.reverse();
    order
}

/// Sorts each block by the ranks of the headers of the loops around it, outermost first, and then by its own.
fn with_loops_together(order: &[usize], successors: &[Vec<usize>]) -> Vec<usize> {
    let mut rank = vec![0; successors.len()];
    order.iter().enumerate().for_each(|(position, &block)| rank[block] = position);
    let mut predecessors = vec![Vec::new(); successors.len()];
    for &block in order {
        successors[block].iter().for_each(|&next| predecessors[next].push(block));
    }
    let mut keys: Vec<Vec<usize>> = vec![Vec::new(); successors.len()];
    for &header in order {
        // Walks back from the header. It finds the loop's body, or nothing if this is no header.
        let mut pending = predecessors[header].clone();
        while let Some(block) = pending.pop() {
            if rank[block] > rank[header] && keys[block].last() != Some(&rank[header]) {
                keys[block].push(rank[header]);
                pending.extend(&predecessors[block]);
            }
        }
        keys[header].push(rank[header]);
    }
    let mut order = order.to_vec();
    order.sort_by_key(|&block| &keys[block]);
    order
}
