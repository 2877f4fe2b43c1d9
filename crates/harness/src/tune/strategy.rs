//! The order of a search. It reaches every candidate in the end, and the promising ones first.

use std::collections::HashMap;

use rand::{SeedableRng, seq::SliceRandom};
use rand_pcg::Pcg64Mcg;

use super::{Space, space::Point};

/// Whose nearest untried neighbour each pick is, by rank. A pick at random keeps the search out of a rut.
const ROTA: [Option<usize>; 6] = [Some(0), Some(0), None, Some(0), Some(1), None];

pub struct Strategy<'a> {
    /// In seeded order.
    untried: Vec<&'a Point>,
    choices: HashMap<&'a str, &'a [usize]>,
    picks: usize,
}

impl<'a> Strategy<'a> {
    pub fn new(space: &'a Space, seed: u64, is_done: impl Fn(&str) -> bool) -> Self {
        let mut untried: Vec<&Point> = space.points.iter().collect();
        untried.shuffle(&mut Pcg64Mcg::seed_from_u64(seed));
        untried.retain(|point| !is_done(&point.settings));
        let choices = space.points.iter().map(|point| (&*point.settings, &*point.choices));
        Self { untried, choices: choices.chain([("", &*space.origin)]).collect(), picks: 0 }
    }

    /// `leaders` are the best settings so far, best first.
    pub fn next(&mut self, leaders: &[&str]) -> Option<&'a str> {
        let leader = ROTA[self.picks % ROTA.len()].and_then(|rank| self.choices.get(leaders.get(rank)?));
        self.picks += 1;
        let place = match leader {
            Some(leader) => (0..self.untried.len()).min_by_key(|&place| {
                self.untried[place].choices.iter().zip(*leader).filter(|(own, other)| own != other).count()
            }),
            None => self.untried.len().checked_sub(1),
        };
        Some(&self.untried.remove(place?).settings)
    }
}
