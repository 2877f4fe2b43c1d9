//! Runs a command so that nothing which it starts outlives this process, even after `kill -9`.

mod reaper;

use std::{
    io::{self, Read},
    net::Shutdown,
    os::unix::{net::UnixStream, process::ExitStatusExt},
    process::{Child, Command, ExitStatus},
    time::Duration,
};

pub use rustix::process::Signal;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    process::{Pid, kill_process, kill_process_group},
};

/// The process group that a command starts in.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Group {
    /// This process's, so that it can read the terminal and gets Ctrl-C.
    Shared,
    /// A new one, which the terminal's signals miss.
    Own,
}

/// A command and its descendants, whatever groups and sessions they make. Dropping it kills them all, and waits.
#[derive(Debug)]
pub struct ProcessTree {
    /// The command's parent, which adopts its orphans.
    reaper: Child,
    /// Brings the command's id, and then its status. The reaper kills the tree when this end closes.
    socket: UnixStream,
    command: Pid,
    status: Option<ExitStatus>,
}

impl ProcessTree {
    /// Starts the command. Its streams must not be `Stdio::piped`: give it files, or ends of pipes.
    pub fn spawn(mut command: Command, group: Group) -> io::Result<Self> {
        let (socket, reapers_end) = UnixStream::pair()?;
        reaper::insert(&mut command, reapers_end.into(), group);
        let reaper = command.spawn()?;
        // Its copy of the reaper's end would hide the reaper's death.
        drop(command);
        let command = Pid::from_raw(receive(&socket)?).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self { reaper, socket, command, status: None })
    }

    /// The command's process id.
    pub fn id(&self) -> u32 {
        self.command.as_raw_pid() as u32
    }

    /// Waits for the command itself. Its descendants may still run.
    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        let status = match self.status {
            Some(status) => status,
            None => ExitStatus::from_raw(receive(&self.socket)?),
        };
        Ok(*self.status.insert(status))
    }

    /// As [`wait`](Self::wait), but gives `None` after the time limit, or when a signal is handled.
    pub fn wait_timeout(&mut self, limit: Duration) -> io::Result<Option<ExitStatus>> {
        let has_ended = self.status.is_some() || self.is_readable_within(limit)?;
        has_ended.then(|| self.wait()).transpose()
    }

    /// Waits for the command, and then at most so long for all that it started. Returns whether they have ended.
    pub fn wait_for_descendants(&mut self, limit: Duration) -> io::Result<bool> {
        self.wait()?;
        // The reaper leaves with the last of them, which closes its end.
        self.is_readable_within(limit)
    }

    fn is_readable_within(&self, limit: Duration) -> io::Result<bool> {
        match poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Timespec::try_from(limit).ok().as_ref()) {
            Err(Errno::INTR) => Ok(false),
            ready => Ok(ready? > 0),
        }
    }

    /// Signals the command alone, unless it is known to have ended.
    pub fn signal(&self, signal: Signal) {
        if self.status.is_none() {
            let _ = kill_process(self.command, signal);
        }
    }

    /// Signals the group of a command that was started in [`Group::Own`].
    pub fn signal_group(&self, signal: Signal) {
        if self.status.is_none() {
            let _ = kill_process_group(self.command, signal);
        }
    }
}

impl Drop for ProcessTree {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        let _ = self.reaper.wait();
    }
}

fn receive(mut socket: &UnixStream) -> io::Result<i32> {
    let mut bytes = [0; 4];
    socket.read_exact(&mut bytes).map_err(|_| io::Error::other("the process that watched over it was killed"))?;
    Ok(i32::from_ne_bytes(bytes))
}
