//! Whether other programs had our cores, by the system's own accounting.

use procfs::{CurrentSI, KernelStats, process::Process};

use super::Workload;

/// The unit of /proc/stat.
const TICK_SECONDS: f64 = 0.01;

/// Watches this process and the workloads' own, from its start.
pub struct CoreWait {
    read: Box<dyn Fn() -> Option<Reading>>,
    /// The first reading, moved on by all that was left out since.
    start: Option<Reading>,
}

#[derive(Clone, Copy)]
struct Reading {
    ours: Seconds,
    machine: Seconds,
}

impl Reading {
    fn take(processes: &[u32]) -> Option<Self> {
        Some(Self { ours: of_threads(processes)?, machine: of_machine()? })
    }

    fn since(self, before: Self) -> Self {
        Self { ours: self.ours.since(before.ours), machine: self.machine.since(before.machine) }
    }
}

#[derive(Clone, Copy)]
struct Seconds {
    running: f64,
    /// Ready to run, with no core.
    waiting: f64,
}

impl Seconds {
    fn since(self, before: Self) -> Self {
        // A thread that has ended takes its counts with it.
        Self { running: (self.running - before.running).max(0.0), waiting: (self.waiting - before.waiting).max(0.0) }
    }

    fn waiting_share(self) -> f64 {
        if self.waiting > 0.0 { self.waiting / (self.running + self.waiting) } else { 0.0 }
    }
}

impl CoreWait {
    pub fn start(workloads: &[&mut dyn Workload]) -> Self {
        let others = workloads.iter().filter_map(|workload| workload.process());
        let processes: Vec<u32> = others.chain([std::process::id()]).collect();
        Self::watch(move || Reading::take(&processes))
    }

    fn watch(read: impl Fn() -> Option<Reading> + 'static) -> Self {
        Self { start: read(), read: Box::new(read) }
    }

    /// Does not count what happens during `work`.
    pub fn leave_out<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let counted = self.counted();
        let outcome = work();
        self.start = (self.read)().zip(counted).map(|(now, counted)| now.since(counted));
        outcome
    }

    fn counted(&self) -> Option<Reading> {
        Some((self.read)()?.since(self.start?))
    }

    /// The share of their time that our threads waited for other programs, or that a hypervisor withheld the cores.
    pub fn share(&self) -> Option<f64> {
        let Reading { ours, machine } = self.counted()?;
        // Our threads also wait for each other, as at a change of turns.
        let waiting = ours.waiting.min(machine.running - ours.running);
        Some(Seconds { waiting, ..ours }.waiting_share().max(machine.waiting_share()))
    }
}

fn of_threads(processes: &[u32]) -> Option<Seconds> {
    let threads = processes.iter().filter_map(|&process| Process::new(process as i32).ok()?.tasks().ok());
    let each = threads.flatten().filter_map(|thread| thread.ok()?.schedstat().ok()).map(|nanoseconds| Seconds {
        running: nanoseconds.sum_exec_runtime as f64 * 1e-9,
        waiting: nanoseconds.run_delay as f64 * 1e-9,
    });
    each.reduce(|sum, one| Seconds { running: sum.running + one.running, waiting: sum.waiting + one.waiting })
}

fn of_machine() -> Option<Seconds> {
    let ticks = KernelStats::current().ok()?.total;
    let running = (ticks.user + ticks.nice + ticks.system) as f64 * TICK_SECONDS;
    Some(Seconds { running, waiting: ticks.steal? as f64 * TICK_SECONDS })
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, rc::Rc};

    use super::*;

    /// What happened on the machine in some span, in seconds.
    #[derive(Default)]
    struct Span {
        we_ran: f64,
        we_waited: f64,
        others_ran: f64,
        stolen: f64,
    }

    /// A watch on scripted accounts, and a way to add to them.
    fn scripted() -> (CoreWait, impl Fn(Span)) {
        let earlier = Seconds { running: 100.0, waiting: 50.0 };
        let accounts = Rc::new(Cell::new(Reading { ours: earlier, machine: earlier }));
        let watched = accounts.clone();
        let pass = move |span: Span| {
            let mut now = accounts.get();
            now.ours.running += span.we_ran;
            now.ours.waiting += span.we_waited;
            now.machine.running += span.we_ran + span.others_ran;
            now.machine.waiting += span.stolen;
            accounts.set(now);
        };
        (CoreWait::watch(move || Some(watched.get())), pass)
    }

    #[test]
    fn a_wait_counts_only_as_far_as_other_programs_ran() {
        let (core_wait, pass) = scripted();
        pass(Span { we_ran: 3.0, we_waited: 3.0, ..Span::default() });
        assert_eq!(core_wait.share(), Some(0.0));
        pass(Span { others_ran: 1.0, ..Span::default() });
        assert_eq!(core_wait.share(), Some(0.25));
    }

    #[test]
    fn what_is_left_out_neither_adds_to_the_share_nor_clears_it() {
        let (mut core_wait, pass) = scripted();
        pass(Span { we_ran: 3.0, stolen: 1.0, ..Span::default() });
        core_wait.leave_out(|| pass(Span { we_ran: 1.0, we_waited: 9.0, others_ran: 9.0, stolen: 9.0 }));
        assert_eq!(core_wait.share(), Some(0.25));
        pass(Span { we_ran: 4.0, ..Span::default() });
        assert_eq!(core_wait.share(), Some(0.125));
    }
}
