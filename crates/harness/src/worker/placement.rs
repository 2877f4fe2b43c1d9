//! Gives two workers that are timed against each other the same addresses and the same cores. Either can make one of
//! two identical processes several percent slower for as long as it lives. Where the system refuses, they do without.
#![allow(unsafe_code)]

use std::{os::unix::process::CommandExt, process::Command, sync::LazyLock};

use procfs::process::Process;
use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_getcpu, sched_setaffinity};

pub fn fix_layout(command: &mut Command) {
    let without_random_addresses = || {
        // SAFETY: it touches no memory.
        unsafe { libc::personality(libc::ADDR_NO_RANDOMIZE as _) };
        Ok(())
    };
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.env("PYTHONHASHSEED", "0").pre_exec(without_random_addresses) };
}

struct Cores {
    all: CpuSet,
    of_main_thread: CpuSet,
    others: CpuSet,
}

/// Main threads get the core that this process was on, which is likely to be free.
static CORES: LazyLock<Option<Cores>> = LazyLock::new(|| {
    let core = Some(sched_getcpu()).filter(|&core| core < CpuSet::MAX_CPU)?;
    let all = sched_getaffinity(None).ok()?;
    let mut of_main_thread = CpuSet::new();
    of_main_thread.set(core);
    let mut others = all;
    others.unset(core);
    Some(Cores { all, of_main_thread, others })
});

/// While it lives, a worker's main thread has one core, and its other threads have the rest.
pub struct Pinned(u32);

impl Pinned {
    pub fn new(process: u32) -> Self {
        confine(process, |cores, thread| if thread == process { &cores.of_main_thread } else { &cores.others });
        Self(process)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        confine(self.0, |cores, _| &cores.all);
    }
}

fn confine(process: u32, choose: impl Fn(&Cores, u32) -> &CpuSet) {
    let Some(cores) = &*CORES else { return };
    let threads = Process::new(process as i32).and_then(|process| process.tasks());
    for thread in threads.into_iter().flatten().flatten() {
        let _ = sched_setaffinity(Pid::from_raw(thread.tid), choose(cores, thread.tid as u32));
    }
}
