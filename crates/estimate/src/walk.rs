//! Turns a warp's path through the PTX into its path through the machine code.
//!
//! For each PTX block in turn, the walk stays where it is if that machine block holds an unused copy. Otherwise it
//! takes the shortest route to a block that holds one. Of the copies of an unrolled loop, it takes the largest that
//! the passes to come will fill.

use std::{cmp::Reverse, collections::HashMap};

use lltm_protocol::trace::Entry;

use crate::{
    code::{MachineCode, Route},
    instruction::Kind,
    placement::Placement,
};

/// One run of a machine block.
#[derive(Clone, Copy)]
pub struct Visit {
    pub block: u32,
    /// The entries of the path before this one have happened by its end.
    pub horizon: u32,
}

pub struct Walker<'a> {
    code: &'a MachineCode,
    placement: &'a Placement,
    /// By the machine block, the PTX block, and whether a loop may be taken.
    routes: HashMap<(usize, u32, bool), Vec<Route>>,
}

/// The state of one walk.
struct Walk {
    visits: Vec<Visit>,
    block: usize,
    /// By PTX block, the unused copies in the present machine block.
    unused: Vec<u32>,
    /// By PTX block, the last pass in which the walk left an unused copy behind.
    left_in: Vec<u32>,
    /// It counts the times that the PTX has gone back.
    pass: u32,
}

impl Walk {
    fn enter(&mut self, placement: &Placement, block: usize, horizon: usize) {
        for &(leader, _) in &placement.contents[self.block] {
            if std::mem::take(&mut self.unused[leader as usize]) > 0 {
                self.left_in[leader as usize] = self.pass;
            }
        }
        placement.contents[block].iter().for_each(|&(leader, copies)| self.unused[leader as usize] = copies);
        self.block = block;
        self.visits.push(Visit { block: block as u32, horizon: horizon as u32 });
    }
}

/// How well a machine block suits the path's next entries. Greater is better.
fn fit(placement: &Placement, block: usize, path: &[Entry]) -> (Reverse<u32>, usize) {
    let mut unused = placement.contents[block].clone();
    let placed = path.iter().filter(|entry| !placement.places[entry.leader as usize].copies.is_empty());
    let used = placed.take_while(|entry| {
        let found = unused.iter_mut().find(|(leader, copies)| *leader == entry.leader && *copies > 0);
        found.map(|(_, copies)| *copies -= 1).is_some()
    });
    let used = used.count();
    (Reverse(unused.iter().find(|(leader, _)| *leader == path[0].leader).map_or(0, |&(_, copies)| copies)), used)
}

impl<'a> Walker<'a> {
    pub fn new(code: &'a MachineCode, placement: &'a Placement) -> Self {
        Self { code, placement, routes: HashMap::new() }
    }

    pub fn walk(&mut self, path: &[Entry]) -> Vec<Visit> {
        let Self { code, placement, .. } = *self;
        let operations = placement.places.len();
        let mut walk =
            Walk { visits: Vec::new(), block: 0, unused: vec![0; operations], left_in: vec![0; operations], pass: 1 };
        walk.enter(placement, 0, 0);
        // The machine code goes round a loop only if the PTX has.
        let mut may_loop = false;
        let mut has_diverged = false;
        for (position, entry) in path.iter().enumerate() {
            let has_gone_back = position > 0 && entry.leader <= path[position - 1].leader;
            walk.pass += u32::from(has_gone_back || entry.has_diverged);
            may_loop |= has_gone_back && !entry.has_diverged;
            has_diverged |= entry.has_diverged;
            let leader = entry.leader as usize;
            let place = &placement.places[leader];
            if !place.copies.is_empty() {
                if walk.unused[leader] == 0 && walk.left_in[leader] != walk.pass {
                    let rest = &path[position..];
                    if let Some(route) = self.best_route(walk.block, rest, may_loop && !has_diverged) {
                        may_loop &= !route.loops;
                        route.blocks.iter().for_each(|&block| walk.enter(placement, block, position + 1));
                    } else if has_diverged || place.is_certain {
                        let best = place.copies.keys().rev().max_by_key(|&&block| fit(placement, block, rest));
                        best.into_iter().for_each(|&block| walk.enter(placement, block, position + 1));
                    }
                }
                walk.unused[leader] = walk.unused[leader].saturating_sub(1);
                has_diverged = false;
            }
            walk.visits.last_mut().expect("a walk starts with a visit").horizon = position as u32 + 1;
        }
        let exits = |block| code.last_of(block).kind == Kind::Exit;
        if !exits(walk.block) {
            let ending = code.routes(walk.block, false, 1, exits, |block| !placement.leaves_a_mark[block]);
            ending
                .into_iter()
                .flat_map(|route| route.blocks)
                .for_each(|block| walk.enter(placement, block, path.len()));
        }
        walk.visits
    }

    fn best_route(&mut self, from: usize, path: &[Entry], may_loop: bool) -> Option<&Route> {
        let Self { code, placement, .. } = *self;
        let copies = &placement.places[path[0].leader as usize].copies;
        let routes = self.routes.entry((from, path[0].leader, may_loop)).or_insert_with(|| {
            let is_goal = |block| copies.contains_key(&block);
            code.routes(from, may_loop, copies.len(), is_goal, |block| !placement.leaves_a_mark[block])
        });
        match &routes[..] {
            [only] => Some(only),
            // The shortest wins a tie.
            all => all.iter().rev().max_by_key(|route| route.blocks.last().map(|&block| fit(placement, block, path))),
        }
    }
}
