//! Gives two workers that are timed against each other the same addresses and the same cores. Either can make one of
//! two identical processes several percent slower for as long as it lives. Where the system refuses, they do without.
#![allow(unsafe_code)]

use std::{fs, mem, os::unix::process::CommandExt, process::Command, sync::LazyLock};

use libc::cpu_set_t;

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
    all: cpu_set_t,
    of_main_thread: cpu_set_t,
    others: cpu_set_t,
}

/// Main threads get the core that this process was on, which is likely to be free.
// SAFETY: a set of zeros is valid, each call gets a set's true size, and the index is within a set.
static CORES: LazyLock<Option<Cores>> = LazyLock::new(|| unsafe {
    let (mut all, mut of_main_thread) = (mem::zeroed(), mem::zeroed());
    let core = usize::try_from(libc::sched_getcpu()).ok().filter(|&core| core < libc::CPU_SETSIZE as usize)?;
    (libc::sched_getaffinity(0, size_of::<cpu_set_t>(), &mut all) == 0).then_some(())?;
    let mut others = all;
    libc::CPU_SET(core, &mut of_main_thread);
    libc::CPU_CLR(core, &mut others);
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

fn confine(process: u32, choose: impl Fn(&Cores, u32) -> &cpu_set_t) {
    let Some(cores) = &*CORES else { return };
    let entries = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    for thread in entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok()) {
        // SAFETY: it reads a set of that size.
        unsafe { libc::sched_setaffinity(thread as i32, size_of::<cpu_set_t>(), choose(cores, thread)) };
    }
}
