//! The barriers of one block in a replay. A phase ends when all the arrivals that its streams hold have happened.

use std::collections::HashMap;

use lltm_protocol::trace::{Effect, Phase};

use crate::stream::Stream;

#[derive(Default)]
struct State {
    missing: u32,
    ends_at: f64,
    waiting: Vec<usize>,
}

#[derive(Default)]
pub struct Barriers(HashMap<Phase, State>);

impl Barriers {
    pub fn new(streams: &[Stream]) -> Self {
        let mut phases: HashMap<Phase, State> = HashMap::new();
        for event in streams.iter().flat_map(Stream::all_events) {
            if let Effect::Arrive(phase) = event.effect {
                phases.entry(phase).or_default().missing += 1;
            }
        }
        Self(phases)
    }

    /// If it was the last, gives the warps that may go on, and when.
    pub fn arrive(&mut self, phase: Phase, time: f64) -> Option<(Vec<usize>, f64)> {
        let state = self.0.get_mut(&phase)?;
        state.missing = state.missing.saturating_sub(1);
        state.ends_at = state.ends_at.max(time);
        (state.missing == 0).then(|| (std::mem::take(&mut state.waiting), state.ends_at))
    }

    /// When the warp may go on, if that is known yet.
    pub fn wait(&mut self, phase: Phase, warp: usize) -> Option<f64> {
        let state = self.0.entry(phase).or_default();
        if state.missing > 0 {
            state.waiting.push(warp);
        }
        (state.missing == 0).then_some(state.ends_at)
    }

    /// Ends the earliest phase that has warps waiting, and gives them.
    pub fn give_up(&mut self) -> Vec<usize> {
        let awaited = self.0.values_mut().filter(|state| !state.waiting.is_empty());
        let earliest = awaited.min_by_key(|state| state.waiting[0]);
        earliest.map_or_else(Vec::new, |state| {
            state.missing = 0;
            std::mem::take(&mut state.waiting)
        })
    }
}
