//! Runs that the worker makes and times itself, a turn at a time.

use super::{
    orders::{Order, Ran},
    run_queue::RunQueue,
    session::Session,
};
use crate::{
    Result,
    op::{Feed, NamedTensors, TimedCalls},
    timing::Stopwatch,
    worker::placement::Pinned,
};

pub struct Runs<'a> {
    session: &'a Session,
    elements: f64,
    queue: RunQueue,
    pinned: Option<Pinned>,
}

impl<'a> Runs<'a> {
    pub fn new(session: &'a Session, elements: f64) -> Self {
        Self { session, elements, queue: RunQueue::default(), pinned: None }
    }
}

impl TimedCalls for Runs<'_> {
    fn run(&mut self, feeds: &mut dyn FnMut() -> Feed, watch: &mut Stopwatch) -> Result<Vec<(usize, NamedTensors)>> {
        let clock = watch.clock_kind();
        let passes = watch.passes();
        let exchange = &self.session.exchange;
        let mut results = Vec::new();
        self.queue.take(&["forward", "backward"], watch, |runs| {
            let feeds: Vec<Feed> = (0..runs).map(|_| feeds()).collect();
            let order = Order::Run { clock, passes, feeds: &feeds };
            let Ran { runs, kept } = self.session.ask(&order, self.elements * passes as f64)?;
            for (set, places) in &kept {
                results.push((*set, exchange.receive_all(places)?));
            }
            if !kept.is_empty() {
                exchange.clear()?;
            }
            Ok(runs)
        })?;
        Ok(results)
    }

    fn announce(&mut self, runs: usize) {
        self.queue.announce(runs);
    }

    fn process(&self) -> Option<u32> {
        Some(self.session.id)
    }

    fn suspend(&mut self) {
        self.pinned.get_or_insert_with(|| Pinned::new(self.session.id));
        self.session.suspend();
    }
}
