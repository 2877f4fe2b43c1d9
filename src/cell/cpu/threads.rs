//! Shares work among libtorch's threads for as long as that saves time.
//!
//! Those threads spin for each other, so one that has lost its core to another program holds up the rest for a whole
//! slice of the scheduler's. After such a wait, the calling thread does all parts itself for a while. The parts stay the
//! same, and so do the results.

use std::{
    cell::Cell,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use crate::torch;

/// Waking a thread that sleeps takes less than this.
const LEAST_WAIT: Duration = Duration::from_micros(300);
/// A longer wait counts as a slice of the scheduler's, so that one pause of a virtual machine does not decide.
const MOST_WAIT: Duration = Duration::from_millis(4);
/// A wait is made up for by this many times as long alone. Each also leaves the other threads spinning.
const REPAYMENT: u32 = 100;
/// An idle machine has a wait now and then, so this much may be owed.
const ALLOWED_DEBT: Duration = Duration::from_millis(800);

/// The time that a calling thread owes for waits.
#[derive(Clone, Copy, Default)]
struct Debt {
    paid_at: Option<Instant>,
}

thread_local! {
    static DEBT: Cell<Debt> = const { Cell::new(Debt { paid_at: None }) };
}

impl Debt {
    fn left(self, now: Instant) -> Duration {
        self.paid_at.map_or(Duration::ZERO, |paid_at| paid_at.saturating_duration_since(now))
    }

    fn allows_threads(self, now: Instant) -> bool {
        self.left(now) <= ALLOWED_DEBT
    }

    /// `lost` is the time by which the threads took longer than one would have.
    fn after(self, lost: Duration, now: Instant) -> Self {
        if lost < LEAST_WAIT {
            return self;
        }
        Self { paid_at: Some(now + self.left(now) + lost.min(MOST_WAIT) * REPAYMENT) }
    }
}

/// Calls `work` with each number below `parts`, and waits for all of them.
pub fn parallel(parts: usize, work: impl Fn(usize) + Sync) {
    let started = (parts > 1).then(Instant::now);
    let Some(started) = started.filter(|&now| DEBT.get().allows_threads(now)) else {
        return (0..parts).for_each(work);
    };
    let [total, longest] = [0, 0].map(AtomicU64::new);
    torch::parallel(parts, |part| {
        let started = Instant::now();
        work(part);
        let nanoseconds = started.elapsed().as_nanos() as u64;
        total.fetch_add(nanoseconds, Relaxed);
        longest.fetch_max(nanoseconds, Relaxed);
    });
    // The longest part may be one that lost its core, so it counts as the mean of the others.
    let others = Duration::from_nanos(total.into_inner() - longest.into_inner());
    let alone = others + others / (parts - 1) as u32;
    let now = Instant::now();
    DEBT.set(DEBT.get().after((now - started).saturating_sub(alone), now));
}

#[cfg(test)]
mod tests {
    use std::{sync::Mutex, thread};

    use super::*;

    #[test]
    fn one_wait_is_forgiven_and_many_are_a_small_share_of_the_time() {
        let start = Instant::now();
        let wait = Duration::from_millis(3);
        assert!(Debt::default().after(wait, start).allows_threads(start));
        assert!(Debt::default().after(Duration::from_secs(60), start).allows_threads(start));

        let (mut debt, mut now, mut waits) = (Debt::default(), start, 0);
        while now < start + 10_000 * wait {
            let shares = debt.allows_threads(now);
            now += wait;
            if shares {
                (debt, waits) = (debt.after(wait, now), waits + 1);
            }
        }
        assert!((10_000 / REPAYMENT..11_000 / REPAYMENT).contains(&waits), "{waits}");
    }

    #[test]
    fn a_caller_in_debt_does_every_part_itself() {
        DEBT.set(Debt { paid_at: Some(Instant::now() + Duration::from_secs(3600)) });
        let done = Mutex::new(Vec::new());
        parallel(3, |part| done.lock().unwrap().push((part, thread::current().id())));
        assert_eq!(done.into_inner().unwrap(), [0, 1, 2].map(|part| (part, thread::current().id())));
    }
}
