//! Vector clocks. A launch has one counter of time, which advances at each synchronisation.

use std::sync::{Arc, OnceLock};

/// Asynchronous work that ends in order. No barrier orders it: only its own wait does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Queue(pub(super) u32);

impl Queue {
    /// The kernel before, in a launch that may start early.
    pub const EARLIER_GRID: Self = Self(0);

    pub fn products(warp: u16) -> Self {
        Self(1 << 24 | u32::from(warp))
    }

    pub fn bulk_reads(thread: u16) -> Self {
        Self(2 << 24 | u32::from(thread))
    }

    pub fn bulk_writes(thread: u16) -> Self {
        Self(3 << 24 | u32::from(thread))
    }

    /// The copies that complete on the mbarrier at this offset of shared memory.
    pub fn mbarrier(offset: u32) -> Self {
        Self(4 << 24 | offset)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Who {
    pub block: u32,
    pub part: Part,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    Whole,
    Warp(u16),
    Thread(u16),
    Queue(Queue),
}

/// For some blocks, warps, threads and queues, the time before which all their accesses are known. Clones share it.
#[derive(Debug, Clone, Default)]
pub struct Clock(Option<Arc<Times>>);

#[derive(Debug, Clone, Default)]
struct Times {
    /// Sorted.
    entries: Vec<(Who, u32)>,
    /// By block, the time of its [`Part::Whole`]. After a grid's barrier, nearly every access asks for that.
    wholes: OnceLock<Vec<u32>>,
}

/// A search of so many entries is as quick as any table.
const FEW: usize = 48;

impl Times {
    /// Empty if the blocks are few and far between.
    fn wholes(&self) -> Vec<u32> {
        let blocks = self.entries.last().map_or(0, |(who, _)| who.block as usize + 1);
        let mut wholes = vec![0; if blocks <= 8 * self.entries.len() { blocks } else { 0 }];
        for &(who, time) in self.entries.iter().filter(|(who, _)| who.part == Part::Whole) {
            wholes.get_mut(who.block as usize).into_iter().for_each(|whole| *whole = time);
        }
        wholes
    }
}

impl Clock {
    /// One that knows this queue's work from before `time`.
    pub fn of_queue(block: u32, queue: Queue, time: u32) -> Self {
        let mut clock = Self::default();
        clock.raise(Who { block, part: Part::Queue(queue) }, time);
        clock
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(super) fn raise(&mut self, who: Who, time: u32) {
        if time > self.time(who) {
            let Times { entries, wholes } = Arc::make_mut(self.0.get_or_insert_default());
            wholes.take();
            match entries.binary_search_by_key(&who, |entry| entry.0) {
                Ok(index) => entries[index].1 = time,
                Err(index) => entries.insert(index, (who, time)),
            }
        }
    }

    fn time(&self, who: Who) -> u32 {
        let Some(Times { entries, .. }) = self.0.as_deref() else { return 0 };
        entries.binary_search_by_key(&who, |entry| entry.0).map_or(0, |index| entries[index].1)
    }

    #[inline]
    pub(super) fn knows_warp(&self, block: u32, warp: u16, time: u32) -> bool {
        let Some(times) = &self.0 else { return false };
        let table = (times.entries.len() > FEW).then(|| times.wholes.get_or_init(|| times.wholes()));
        let whole = table.and_then(|table| table.get(block as usize).copied());
        time < whole.unwrap_or_else(|| self.time(Who { block, part: Part::Whole }))
            || time < self.time(Who { block, part: Part::Warp(warp) })
    }

    pub(super) fn knows_thread(&self, block: u32, thread: u16, time: u32) -> bool {
        self.knows_warp(block, thread / 32, time) || time < self.time(Who { block, part: Part::Thread(thread) })
    }

    pub(super) fn knows_queue(&self, block: u32, queue: Queue, time: u32) -> bool {
        time < self.time(Who { block, part: Part::Queue(queue) })
    }

    #[inline]
    pub fn join(&mut self, other: &Self) {
        match (&self.0, &other.0) {
            (_, None) => {}
            (None, _) => self.clone_from(other),
            (Some(own), Some(theirs)) if Arc::ptr_eq(own, theirs) => {}
            (_, Some(theirs)) if theirs.entries.len() <= 4 => {
                theirs.entries.iter().for_each(|&(who, time)| self.raise(who, time))
            }
            (Some(own), Some(theirs)) => self.0 = Some(merged(own, theirs)),
        }
    }
}

/// One of the two, if it already knows all that the other does.
fn merged(first: &Arc<Times>, second: &Arc<Times>) -> Arc<Times> {
    let mut entries = Vec::with_capacity(first.entries.len().max(second.entries.len()) + 1);
    let mut others = second.entries.iter().copied().peekable();
    for &(who, time) in &first.entries {
        entries.extend(std::iter::from_fn(|| others.next_if(|other| other.0 < who)));
        entries.push((who, others.next_if(|other| other.0 == who).map_or(time, |other| time.max(other.1))));
    }
    entries.extend(others);
    let unchanged = [second, first].into_iter().find(|known| known.entries == entries).cloned();
    unchanged.unwrap_or_else(|| Times { entries, ..Times::default() }.into())
}

/// A clock for each lane of a warp. They mostly agree.
#[derive(Debug, Clone, Default)]
pub struct LaneClocks {
    pub(super) common: Clock,
    /// What only the lanes of a mask know.
    extra: Vec<(u32, Clock)>,
}

impl LaneClocks {
    pub fn is_empty(&self) -> bool {
        self.common.is_empty() && self.extra.is_empty()
    }

    pub fn add(&mut self, lanes: u32, alive: u32, clock: &Clock) {
        if clock.is_empty() || lanes == 0 {
            return;
        }
        if alive & !lanes == 0 {
            return self.common.join(clock);
        }
        if self.extra.len() > 64 {
            self.extra = (0..32).map(|lane| (1 << lane, self.of(1 << lane))).collect();
        }
        match self.extra.iter_mut().find(|(mask, _)| *mask == lanes) {
            Some((_, own)) => own.join(clock),
            None => self.extra.push((lanes, clock.clone())),
        }
    }

    /// All that any of these lanes knows.
    pub fn of(&self, lanes: u32) -> Clock {
        let mut clock = self.common.clone();
        self.extra.iter().filter(|(mask, _)| mask & lanes != 0).for_each(|(_, extra)| clock.join(extra));
        clock
    }

    /// The lanes tell each other what they know.
    #[inline]
    pub(super) fn pool(&mut self, lanes: u32, alive: u32) {
        if !self.extra.is_empty() {
            let pooled = self.of(lanes);
            self.extra.retain(|(mask, _)| mask & alive & !lanes != 0);
            self.add(lanes, alive, &pooled);
        }
    }

    pub(super) fn holds_for(&self, lane: usize, test: impl Fn(&Clock) -> bool) -> bool {
        test(&self.common) || self.extra.iter().any(|(mask, clock)| mask >> lane & 1 != 0 && test(clock))
    }
}
