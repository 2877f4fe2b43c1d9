//! Timelines and vector clocks.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

/// A card's queue for one stream is shorter than this, so a launch returns only once older operations have ended.
const MOST_PENDING: u64 = 2048;

/// A stream, or one branch of the graphs that it replays. Its operations are numbered from 1.
pub struct Timeline {
    pub name: String,
    issued: AtomicU64,
    known: AtomicU64,
}

impl Timeline {
    pub fn new(name: String) -> Arc<Self> {
        Arc::new(Self { name, issued: AtomicU64::new(0), known: AtomicU64::new(0) })
    }

    /// The last operation that the host knows to have ended.
    pub fn known(&self) -> u64 {
        self.known.load(SeqCst)
    }
}

/// For each timeline, its last operation that comes before some point. Those that the host knows of may be left out.
#[derive(Clone, Default)]
pub struct Clock(Vec<(Arc<Timeline>, u64)>);

impl Clock {
    /// The timeline's last operation that is ordered before this point.
    pub fn reached(&self, timeline: &Arc<Timeline>) -> u64 {
        let entry = self.0.iter().find(|(own, _)| Arc::ptr_eq(own, timeline));
        entry.map_or(0, |&(_, sequence)| sequence).max(timeline.known())
    }

    pub(super) fn raise(&mut self, timeline: &Arc<Timeline>, sequence: u64) {
        match self.0.iter_mut().find(|(own, _)| Arc::ptr_eq(own, timeline)) {
            Some((_, own)) => *own = sequence.max(*own),
            None => self.0.push((timeline.clone(), sequence)),
        }
    }

    pub fn join(&mut self, other: &Self) {
        other.0.iter().for_each(|(timeline, sequence)| self.raise(timeline, *sequence));
        self.0.retain(|(timeline, sequence)| *sequence > timeline.known());
    }

    /// Adds the timeline's next operation, and gives its number.
    pub fn tick(&mut self, timeline: &Arc<Timeline>) -> u64 {
        let sequence = timeline.issued.fetch_add(1, SeqCst) + 1;
        timeline.known.fetch_max(sequence.saturating_sub(MOST_PENDING), SeqCst);
        self.raise(timeline, sequence);
        sequence
    }

    /// Returns whether it held anything.
    pub(super) fn mark_known(&self) -> bool {
        for (timeline, sequence) in &self.0 {
            timeline.known.fetch_max(*sequence, SeqCst);
        }
        !self.0.is_empty()
    }
}

/// An operation's place in the order.
#[derive(Clone)]
pub struct Stamp {
    pub timeline: Arc<Timeline>,
    /// It is 0 for an operation that touches no memory.
    pub sequence: u64,
    /// It holds the operation itself.
    pub clock: Clock,
    /// Whether the timeline's operation before is the one that an early launch may overlap.
    pub may_overlap: bool,
}
