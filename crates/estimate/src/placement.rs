//! Finds each basic block of the PTX in the machine code.
//!
//! Every machine instruction names a line of the PTX, but ptxas hoists, sinks, merges and copies them. So the
//! instructions of a PTX block vote, and those that are least often moved count the most.

use std::collections::{BTreeMap, HashMap};

use lltm_protocol::trace::{Operation, Role};

use crate::{
    code::MachineCode,
    instruction::{Instruction, Kind},
};

/// The weight of one access to memory. So many votes are taken for certain.
const CERTAIN: u32 = 8;

/// A machine block, and how many copies of a PTX block it holds.
type Copies = BTreeMap<usize, u32>;

#[derive(Default, Clone)]
pub struct Place {
    /// It is empty for a block of which nothing reliable is left.
    pub copies: Copies,
    pub is_certain: bool,
}

pub struct Placement {
    /// By the PTX block's first operation.
    pub places: Vec<Place>,
    /// For each machine block, the PTX blocks that it holds, with their copies.
    pub contents: Vec<Vec<(u32, u32)>>,
    /// For each machine block, whether it has an effect that the trace would show if it had run.
    pub leaves_a_mark: Vec<bool>,
    /// For each machine instruction, the operation that it came from.
    pub origins: Vec<Option<u32>>,
}

/// The weight of an operation's vote, if this instruction is what it became.
fn weight(role: Role, instruction: &Instruction) -> Option<u32> {
    match (role, instruction.kind) {
        // A wider one may do the work of several passes through a loop.
        (Role::Load(own) | Role::Store(own), Kind::Access { bytes, .. }) => (own == bytes).then_some(CERTAIN),
        (Role::Effect, _) => instruction.takes_events().then_some(CERTAIN),
        (Role::Computation, _) => (!instruction.is_helper()).then_some(CERTAIN / 2),
        (Role::Integer, _) => (!instruction.is_helper()).then_some(CERTAIN / 4),
        (Role::Branch, Kind::Branch | Kind::Exit) => instruction.is_guarded.then_some(1),
        _ => None,
    }
}

#[derive(Default)]
struct Vote {
    weight: u32,
    copies: Copies,
    /// The blocks in which it has an effect under no predicate.
    marked: Vec<usize>,
}

impl Placement {
    pub fn new(code: &MachineCode, operations: &[Operation]) -> Self {
        // Inline assembly may have several on a line.
        let mut by_line = HashMap::new();
        for (operation, index) in operations.iter().zip(0u32..) {
            let known = operation.ptx_line.map(|line| by_line.entry(line).or_insert(index));
            if let Some(known) =
                known.filter(|_| matches!(operation.role, Role::Load(_) | Role::Store(_) | Role::Effect))
            {
                *known = index;
            }
        }
        let origins: Vec<_> = code.instructions.iter().map(|found| by_line.get(&found.ptx_line).copied()).collect();
        let mut placement = Self {
            places: vec![Place::default(); operations.len()],
            contents: vec![Vec::new(); code.blocks.len()],
            leaves_a_mark: vec![false; code.blocks.len()],
            origins,
        };
        let mut polls: BTreeMap<u32, BTreeMap<Copies, Vote>> = BTreeMap::new();
        for (operation, vote) in placement.votes(code, operations) {
            let sum = polls.entry(operations[operation as usize].leader).or_default().entry(vote.copies).or_default();
            sum.weight += vote.weight;
            sum.marked.extend(vote.marked);
        }
        for (leader, poll) in polls {
            let winner = poll.into_iter().max_by_key(|(copies, vote)| (vote.weight, copies.values().sum::<u32>()));
            let Some((copies, vote)) = winner else { continue };
            copies.iter().for_each(|(&block, &count)| placement.contents[block].push((leader, count)));
            vote.marked.into_iter().for_each(|block| placement.leaves_a_mark[block] = true);
            placement.places[leader as usize] = Place { copies, is_certain: vote.weight >= CERTAIN };
        }
        placement
    }

    fn votes(&self, code: &MachineCode, operations: &[Operation]) -> HashMap<u32, Vote> {
        let mut votes: HashMap<u32, Vote> = HashMap::new();
        for (index, block) in code.blocks.iter().enumerate().filter(|(_, block)| block.is_reachable) {
            // An operation that becomes several instructions seldom has two of one name.
            let mut counts = HashMap::new();
            for place in block.instructions.clone() {
                let instruction = &code.instructions[place];
                let Some(operation) = self.origins[place] else { continue };
                let Some(weight) = weight(operations[operation as usize].role, instruction) else { continue };
                let count = counts.entry((operation, &instruction.name)).or_insert(0);
                *count += 1;
                let vote = votes.entry(operation).or_default();
                vote.weight = weight;
                let copies = vote.copies.entry(index).or_default();
                *copies = (*count).max(*copies);
                vote.marked.extend((weight == CERTAIN && !instruction.is_guarded).then_some(index));
            }
        }
        votes
    }
}
