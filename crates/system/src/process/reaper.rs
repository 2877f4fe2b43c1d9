//! The process between a program and its command. It is a subreaper, so every orphan below it becomes its child.
//!
//! It is forked from a program with threads and never calls `exec`, so it must not allocate, lock or panic.
#![allow(unsafe_code)]

use std::{
    ffi::CStr,
    io,
    mem::MaybeUninit,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::Command,
    ptr,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::{Mode, OFlags, RawDir, open, openat},
    io::{read, write},
    process::{
        Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, set_parent_process_death_signal, setpgid,
        wait,
    },
};

use super::Group;

/// Makes the command's process fork again. The first stays as the reaper, and the second runs the command.
pub fn insert(command: &mut Command, socket: OwnedFd, group: Group) {
    let fork_again = move || {
        set_child_subreaper(Some(getpid()))?;
        // The reaper must neither run the program's handlers nor die of a signal that is meant for the command.
        let inherited = block(&all_signals());
        // SAFETY: this process has one thread.
        match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()),
            0 => {
                block(&inherited);
                set_parent_process_death_signal(Some(Signal::KILL))?;
                if group == Group::Own {
                    setpgid(None, None)?;
                }
                Ok(())
            }
            command => {
                let _ = watch(socket.as_fd(), command);
                kill_descendants();
                // SAFETY: it runs none of the program's exit handlers.
                unsafe { libc::_exit(0) }
            }
        }
    };
    // SAFETY: the closure makes only system calls.
    unsafe { command.pre_exec(fork_again) };
}

fn all_signals() -> libc::sigset_t {
    let mut signals = MaybeUninit::uninit();
    // SAFETY: sigfillset initialises the set.
    unsafe {
        libc::sigfillset(signals.as_mut_ptr());
        signals.assume_init()
    }
}

/// Blocks these signals and no others, and returns those that were blocked.
fn block(signals: &libc::sigset_t) -> libc::sigset_t {
    let mut before = all_signals();
    // SAFETY: both sets are initialised.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, signals, &mut before) };
    before
}

/// Reports the command's id and status. It returns when the program has gone, or when no descendant is left.
fn watch(socket: BorrowedFd, command: i32) -> io::Result<()> {
    // A SIGKILL for the program's whole group must miss the reaper.
    setpgid(None, None)?;
    // So must `killall -9` with the program's name.
    rustix::thread::set_name(c"reaper")?;
    write(socket, &command.to_ne_bytes())?;
    close_all_but(socket)?;
    // SAFETY: the set is initialised, and the new descriptor is never closed. An ignored SIGCHLD would lose statuses.
    let signals = unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        match libc::signalfd(-1, ptr::from_ref(&all_signals()), 0) {
            -1 => return Err(io::Error::last_os_error()),
            descriptor => BorrowedFd::borrow_raw(descriptor),
        }
    };
    loop {
        while let Some((child, status)) = wait(WaitOptions::NOHANG)? {
            if child.as_raw_pid() == command {
                write(socket, &status.as_raw().to_ne_bytes())?;
            }
        }
        let mut events = [socket, signals].map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
        poll(&mut events, None)?;
        let [program, _] = &events;
        if !program.revents().is_empty() {
            return Ok(());
        }
        read(signals, &mut [0; size_of::<libc::signalfd_siginfo>()])?;
    }
}

/// Calls `visit` with the folder and each entry of it whose name is a number.
fn for_each_number(path: &CStr, mut visit: impl FnMut(BorrowedFd, &CStr, i32)) -> io::Result<()> {
    let folder = open(path, OFlags::DIRECTORY, Mode::empty())?;
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(&folder, &mut buffer);
    while let Some(entry) = entries.next() {
        let entry = entry?;
        if let Some(number) = entry.file_name().to_str().ok().and_then(|name| name.parse().ok()) {
            visit(folder.as_fd(), entry.file_name(), number);
        }
    }
    Ok(())
}

/// The reaper's copies would keep the program's pipes and locks open.
fn close_all_but(socket: BorrowedFd) -> io::Result<()> {
    for_each_number(c"/proc/self/fd", |folder, _, descriptor| {
        if descriptor != socket.as_raw_fd() && descriptor != folder.as_raw_fd() {
            // SAFETY: this process never returns to the code that owns it.
            unsafe { rustix::io::close(descriptor) }
        }
    })
}

fn parent_of(processes: BorrowedFd, name: &CStr) -> Option<Pid> {
    let process = openat(processes, name, OFlags::DIRECTORY, Mode::empty()).ok()?;
    let mut line = [0; 128];
    let length = read(openat(process, c"stat", OFlags::RDONLY, Mode::empty()).ok()?, &mut line).ok()?;
    // The line is `id (name) state parent`, and the name may hold anything.
    let after_name = line[..length].rsplit(|&byte| byte == b')').next()?;
    Pid::from_raw(str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?.parse().ok()?)
}

/// Each child that dies leaves its own children to the reaper, so this goes down the tree a level at a time.
fn kill_descendants() {
    let reaper = getpid();
    while wait(WaitOptions::NOHANG).is_ok() {
        let mut killed = 0;
        let _ = for_each_number(c"/proc", |processes, name, id| {
            let child = Pid::from_raw(id).filter(|_| parent_of(processes, name) == Some(reaper));
            killed += usize::from(child.is_some_and(|child| kill_process(child, Signal::KILL).is_ok()));
        });
        // What is left belongs to another user.
        if killed == 0 {
            return;
        }
        for _ in 0..killed {
            let _ = wait(WaitOptions::empty());
        }
    }
}
