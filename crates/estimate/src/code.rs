//! A kernel's machine code, as basic blocks.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap, HashMap},
    ops::Range,
};

use crate::instruction::{Instruction, Kind};

/// The labels of the routines that ptxas adds, for division and the like. They have no PTX.
const ROUTINE_PREFIX: &str = "$__internal";

/// A kernel's machine code, with the functions that it calls.
pub struct MachineCode {
    pub(crate) instructions: Vec<Instruction>,
    /// The entry is the first.
    pub(crate) blocks: Vec<Block>,
    /// For each thread.
    pub registers: u32,
    /// For each thread.
    pub local_bytes: u32,
}

#[derive(Default)]
pub struct Block {
    pub instructions: Range<usize>,
    /// What it runs: its own instructions, and the shortest way through any routine of ptxas's that it ends by calling.
    pub runs: Vec<Range<usize>>,
    pub edges: Vec<Edge>,
    pub is_reachable: bool,
}

#[derive(Clone, Copy)]
pub struct Edge {
    pub to: usize,
    /// Whether it goes round a loop.
    pub is_back: bool,
}

/// The blocks after a start, up to and with a goal.
#[derive(Clone)]
pub struct Route {
    pub blocks: Vec<usize>,
    pub loops: bool,
}

/// The kernel's instructions, and the places of its labels among them.
fn read_listing(listing: &str, kernel: &str) -> (Vec<Instruction>, HashMap<String, usize>) {
    let start = format!(".text.{kernel}:");
    let mut lines = listing.lines().map(str::trim).skip_while(|line| *line != start);
    let mut instructions = Vec::new();
    let mut labels = HashMap::new();
    let mut ptx_line = 0;
    while let Some(line) = lines.next().filter(|line| !line.starts_with(".section")) {
        if let Some((_, number)) = line.strip_prefix("//## File").and_then(|rest| rest.rsplit_once("line ")) {
            ptx_line = number.parse().unwrap_or(ptx_line);
        } else if let Some((_, rest)) = line.strip_prefix("/*").and_then(|rest| rest.split_once("*/")) {
            let upper = lines.next().unwrap_or_default().trim_start_matches("/* 0x").trim_end_matches(" */");
            let text = rest.split("/* 0x").next().unwrap_or_default();
            instructions.push(Instruction::parse(text, u64::from_str_radix(upper, 16).unwrap_or(0), ptx_line));
        } else if let Some(label) = line.strip_suffix(':') {
            labels.insert(label.into(), instructions.len());
        }
    }
    (instructions, labels)
}

impl MachineCode {
    /// Reads what `nvdisasm -c -gp -hex` prints. None if the kernel is not in it.
    pub fn parse(listing: &str, kernel: &str, registers: u32, local_bytes: u32) -> Option<Self> {
        let (instructions, labels) = read_listing(listing, kernel);
        let ends_block = |kind| matches!(kind, Kind::Branch | Kind::Call | Kind::Return | Kind::Exit);
        let ends = instructions.iter().zip(1..).filter(|(instruction, _)| ends_block(instruction.kind));
        let starts: BTreeSet<usize> =
            ends.map(|(_, next)| next).chain(labels.values().copied()).chain([0, instructions.len()]).collect();
        let starts = Vec::from_iter(starts);
        let block = |pair: &[usize]| Block { instructions: pair[0]..pair[1], ..Block::default() };
        let blocks: Vec<Block> = starts.windows(2).map(block).collect();
        let block_at =
            |(label, start): (String, usize)| Some((label, starts[..blocks.len()].binary_search(&start).ok()?));
        let labels: HashMap<String, usize> = labels.into_iter().filter_map(block_at).collect();
        let mut code = (!blocks.is_empty()).then_some(Self { instructions, blocks, registers, local_bytes })?;
        code.connect(&labels);
        code.mark_back_edges();
        code.inline_routines(&labels);
        Some(code)
    }

    pub(crate) fn last_of(&self, block: usize) -> &Instruction {
        &self.instructions[self.blocks[block].instructions.end - 1]
    }

    pub(crate) fn calls_routine(&self, block: usize) -> bool {
        let last = self.last_of(block);
        last.kind == Kind::Call && last.targets.first().is_some_and(|label| label.starts_with(ROUTINE_PREFIX))
    }

    /// By line of the PTX, the bytes a lane of each access that may be to shared memory.
    pub(crate) fn shared_widths(&self) -> HashMap<u32, u32> {
        let mut widths = HashMap::new();
        for instruction in &self.instructions {
            if let Kind::Access { bytes, may_be_shared: true } = instruction.kind {
                let widest = widths.entry(instruction.ptx_line).or_default();
                *widest = bytes.max(*widest);
            }
        }
        widths
    }

    fn connect(&mut self, labels: &HashMap<String, usize>) {
        let is_function = |(label, &block): (&String, &usize)| label.starts_with('$').then_some(block);
        let functions: BTreeSet<usize> = labels.iter().filter_map(is_function).collect();
        let targets = |block| self.last_of(block).targets.iter().filter_map(|label| labels.get(label).copied());
        let is_call = |&block: &usize| self.last_of(block).kind == Kind::Call && !self.calls_routine(block);
        let calls: Vec<usize> = (0..self.blocks.len()).filter(is_call).collect();
        let successors = |block: usize| -> Vec<usize> {
            let last = self.last_of(block);
            let next = last.is_guarded.then_some(block + 1);
            match last.kind {
                // These two choose a slow copy of the code for a warp whose lanes are apart.
                Kind::Branch if last.name.contains(".DIV") => vec![block + 1],
                Kind::Branch if last.name.contains(".CONV") => targets(block).collect(),
                Kind::Branch => targets(block).chain(next).collect(),
                Kind::Call if calls.contains(&block) && targets(block).next().is_some() => {
                    targets(block).chain(next).collect()
                }
                Kind::Return => {
                    let function = functions.range(..=block).next_back().copied();
                    let callers = calls.iter().filter(|&&call| function.is_some() && targets(call).next() == function);
                    callers.map(|call| call + 1).chain(next).collect()
                }
                Kind::Exit => next.into_iter().collect(),
                _ => vec![block + 1],
            }
        };
        let successors: Vec<Vec<usize>> = (0..self.blocks.len()).map(successors).collect();
        let count = self.blocks.len();
        for (block, successors) in self.blocks.iter_mut().zip(successors) {
            block.edges =
                successors.into_iter().filter(|&to| to < count).map(|to| Edge { to, is_back: false }).collect();
        }
    }

    /// Addresses do not tell, since ptxas puts rarely run blocks last.
    fn mark_back_edges(&mut self) {
        let mut is_on_path = vec![false; self.blocks.len()];
        let mut path = vec![(0, 0)];
        while let Some((block, edge)) = path.pop() {
            self.blocks[block].is_reachable = true;
            is_on_path[block] = edge < self.blocks[block].edges.len();
            let Some(Edge { to, is_back }) = self.blocks[block].edges.get_mut(edge) else { continue };
            *is_back = is_on_path[*to];
            let to = *to;
            path.push((block, edge + 1));
            if !self.blocks[to].is_reachable {
                path.push((to, 0));
            }
        }
    }

    fn inline_routines(&mut self, labels: &HashMap<String, usize>) {
        for block in 0..self.blocks.len() {
            let entry = self.calls_routine(block).then(|| labels.get(&self.last_of(block).targets[0])).flatten();
            let returns = |block| self.last_of(block).kind == Kind::Return;
            let rest =
                entry.filter(|&&entry| !returns(entry)).map(|&entry| self.routes(entry, true, 1, returns, |_| true));
            let rest = rest.into_iter().flatten().flat_map(|route| route.blocks);
            let parts = [block].into_iter().chain(entry.copied()).chain(rest);
            self.blocks[block].runs = parts.map(|part| self.blocks[part].instructions.clone()).collect();
        }
    }

    /// The shortest routes from the end of `start` to the nearest goals, so many at most.
    pub(crate) fn routes(
        &self,
        start: usize,
        may_loop: bool,
        most: usize,
        is_goal: impl Fn(usize) -> bool,
        is_passable: impl Fn(usize) -> bool,
    ) -> Vec<Route> {
        let onward = |from: Option<usize>, length: usize, loops: bool| {
            let edges = self.blocks[from.unwrap_or(start)].edges.iter().filter(move |edge| may_loop || !edge.is_back);
            edges.map(move |edge| Reverse((length, edge.to, from, loops || edge.is_back)))
        };
        let mut pending: BinaryHeap<_> = onward(None, 0, false).collect();
        let mut came_from = HashMap::new();
        let mut routes = Vec::new();
        while let Some(Reverse((length, block, from, loops))) = pending.pop().filter(|_| routes.len() < most) {
            if came_from.contains_key(&block) {
                continue;
            }
            came_from.insert(block, from);
            if is_goal(block) {
                let mut blocks: Vec<usize> = std::iter::successors(Some(block), |block| came_from[block]).collect();
                blocks.reverse();
                routes.push(Route { blocks, loops });
            } else if is_passable(block) {
                pending.extend(onward(Some(block), length + self.blocks[block].instructions.len(), loops));
            }
        }
        routes
    }
}
