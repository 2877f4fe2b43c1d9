//! Which record of one file goes with which of the other.

use std::collections::{HashMap, HashSet, VecDeque};

use crate::{
    Error, Result,
    {Record, text::printable},
};

pub struct Pairing<'a> {
    pub pairs: Vec<(&'a Record, &'a Record)>,
    pub only_old: Vec<&'a Record>,
    pub only_new: Vec<&'a Record>,
}

/// Pairs records that agree in everything, then those that differ only in GPU model, threads or configuration.
pub fn pair<'a>(old: &'a [Record], new: &'a [Record]) -> Result<Pairing<'a>> {
    let mut pairing = Pairing { pairs: Vec::new(), only_old: old.iter().collect(), only_new: new.iter().collect() };
    pairing.match_by(|record| (work(record), timer(record), &record.device, record.threads, &record.configuration));
    pairing.match_by(|record| (work(record), timer(record), is_on_gpu(record)));
    pairing.refuse_mixed_clocks()?;
    Ok(pairing)
}

fn work(record: &Record) -> impl std::hash::Hash + Eq {
    (
        &record.workload,
        &record.name,
        &record.shape,
        record.steps,
        &record.dtype,
        record.tf32 == Some(true),
        &record.mode,
    )
}

fn timer(record: &Record) -> impl std::hash::Hash + Eq {
    (record.clock, record.emulated)
}

/// The emulator stands in for a GPU.
fn is_on_gpu(record: &Record) -> bool {
    record.emulated || record.device != "cpu"
}

impl<'a> Pairing<'a> {
    /// Records that share a key are paired in order.
    fn match_by<Key: std::hash::Hash + Eq>(&mut self, key: impl Fn(&'a Record) -> Key) {
        let mut waiting: HashMap<Key, VecDeque<usize>> = HashMap::new();
        for (index, record) in self.only_old.iter().enumerate() {
            waiting.entry(key(record)).or_default().push_back(index);
        }
        let mut unmatched: Vec<_> = self.only_old.iter().copied().map(Some).collect();
        self.only_new.retain(|new| {
            let partner = waiting.get_mut(&key(new)).and_then(|queue| unmatched[queue.pop_front()?].take());
            self.pairs.extend(partner.map(|old| (old, *new)));
            partner.is_none()
        });
        self.only_old = unmatched.into_iter().flatten().collect();
    }

    /// Fails if both files timed the same work, but never by the same clock.
    fn refuse_mixed_clocks(&self) -> Result<()> {
        let key = |record: &'a Record| (work(record), is_on_gpu(record));
        let paired: HashSet<_> = self.pairs.iter().map(|(old, _)| key(old)).collect();
        let left: HashMap<_, _> =
            self.only_old.iter().filter(|old| old.is_timed()).map(|old| (key(old), old)).collect();
        for new in self.only_new.iter().filter(|new| new.is_timed() && !paired.contains(&key(new))) {
            if let Some(old) = left.get(&key(new)) {
                let what = if old.emulated == new.emulated {
                    "times from different clocks"
                } else {
                    "an emulated time with a real one"
                };
                let message = format!("cannot compare {what}: {} against {}", old.label(), new.label());
                return Err(Error::Invalid(printable(&message)));
            }
        }
        Ok(())
    }
}
