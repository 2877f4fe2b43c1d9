//! The parent's side of a worker: starting it, waiting for its answers, and finding that it has died or hung.

use std::{
    env,
    fs::{self, File},
    io::{self, BufRead, BufReader, ErrorKind},
    os::{
        fd::OwnedFd,
        unix::{fs::FileExt, net::UnixStream, process::ExitStatusExt},
    },
    process::{Command, ExitStatus, Stdio},
    time::Duration,
};

use lltm_system::process::{Group, ProcessTree, Signal};
use serde::{Serialize, de::DeserializeOwned};

use super::protocol::{Reply, send};
use crate::{
    Error, Result, interrupt,
    op::{Attempt, Defect, Fault},
    timing::Progress,
};

/// How often a wait looks for Ctrl-C.
const POLL: Duration = Duration::from_millis(100);
/// For a worker that has closed its socket to end.
const DYING: Duration = Duration::from_secs(5);
/// For a worker that is interrupted to clean up, as a build does when it removes its lock.
const GRACE: Duration = Duration::from_millis(500);
const MOST_LAST_WORDS: u64 = 500;

/// What becomes of a worker's stdout and stderr.
#[derive(Clone, Copy, PartialEq)]
pub enum Prints {
    /// Both go to our stderr.
    Shown,
    /// Only the end of stderr is shown, and only if the worker dies.
    Hidden,
}

/// Seconds of silence after which a worker has hung.
#[derive(Clone, Copy)]
pub struct Timeouts {
    /// Until its first sign of progress.
    pub at_first: f64,
    pub later: f64,
}

impl Timeouts {
    pub fn of(seconds: f64) -> Self {
        Self { at_first: seconds, later: seconds }
    }
}

/// This program, with its arguments and one more.
pub fn this_command(flag: &str) -> Command {
    // The link still works after an upgrade has replaced the program's file.
    let program = env::current_exe().ok().filter(|path| path.exists()).unwrap_or("/proc/self/exe".into());
    let mut command = Command::new(program);
    command.args(env::args_os().skip(1).filter(|argument| argument != "--")).arg(flag);
    command
}

/// Its process, and all that this has started, end when it is dropped or when this process dies.
pub struct Worker {
    tree: ProcessTree,
    socket: BufReader<UnixStream>,
    stderr: Option<File>,
    is_busy: bool,
    is_suspended: bool,
    is_excused: Box<dyn Fn() -> bool>,
}

impl Worker {
    pub fn start(command: Command, prints: Prints) -> Result<Self> {
        let program = command.get_program().to_owned();
        Self::spawn(command, prints)
            .map_err(|cause| Error::Unavailable(format!("cannot start {} as a worker: {cause}", program.display())))
    }

    fn spawn(mut command: Command, prints: Prints) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(POLL))?;
        let stderr = (prints == Prints::Hidden).then(tempfile::tempfile).transpose()?;
        match &stderr {
            Some(file) => command.stdout(Stdio::null()).stderr(file.try_clone()?),
            None => command.stdout(io::stderr()),
        };
        command.stdin(OwnedFd::from(theirs));
        // In a group of its own it misses Ctrl-C, which would otherwise be taken for a crash.
        let tree = ProcessTree::spawn(command, Group::Own)?;
        // If memory runs out, the kernel should end the worker and not the user's other programs.
        let _ = fs::write(format!("/proc/{}/oom_score_adj", tree.id()), "1000");
        Ok(Self {
            tree,
            socket: BufReader::new(ours),
            stderr,
            is_busy: false,
            is_suspended: false,
            is_excused: Box::new(|| false),
        })
    }

    /// Time in which this is true does not count against its limits.
    pub fn excuse_while(&mut self, is_excused: impl Fn() -> bool + 'static) {
        self.is_excused = Box::new(is_excused);
    }

    pub fn id(&self) -> u32 {
        self.tree.id()
    }

    /// An order that has no answer. If the worker is dead, the next order finds out.
    pub fn tell(&self, order: &impl Serialize) {
        let _ = send(self.socket.get_ref(), order);
    }

    pub fn ask<Answer: DeserializeOwned>(&mut self, order: &impl Serialize, timeouts: Timeouts) -> Attempt<Answer> {
        self.ask_with_progress(order, timeouts, &mut |_| {})
    }

    /// `tick` is called now and then, with the last progress that the worker has reported.
    pub fn ask_with_progress<Answer: DeserializeOwned>(
        &mut self,
        order: &impl Serialize,
        timeouts: Timeouts,
        tick: &mut dyn FnMut(Option<Progress>),
    ) -> Attempt<Answer> {
        self.tell(order);
        if std::mem::take(&mut self.is_suspended) {
            self.signal(Signal::CONT);
        }
        let mut limit = timeouts.at_first;
        let mut progress = None;
        self.is_busy = true;
        let outcome = loop {
            match self.receive(limit, &mut || tick(progress))? {
                Reply::Alive => {}
                Reply::Progress(reported) => progress = Some(reported),
                Reply::Done(answer) => break Ok(answer),
                Reply::Failed(fault) => break Err(fault.into()),
                Reply::Refused(cause) => break Err(Error::Invalid(cause).into()),
                Reply::Unavailable(cause) => break Err(Error::Unavailable(cause).into()),
            }
            limit = timeouts.later;
        };
        self.is_busy = false;
        outcome
    }

    fn receive<Answer: DeserializeOwned>(&mut self, seconds: f64, tick: &mut dyn FnMut()) -> Attempt<Reply<Answer>> {
        // Polls are counted, not the clock read, so that a suspended job does not come back to a hang.
        let mut line = Vec::new();
        let mut waited = 0.0;
        while waited < seconds {
            tick();
            interrupt::check()?;
            match self.socket.read_until(b'\n', &mut line) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock && (self.is_excused)() => {}
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => waited += POLL.as_secs_f64(),
                _ => return serde_json::from_slice(&line).map_err(|_| self.death().into()),
            }
        }
        let message = format!("time limit: still running after {seconds:.1} s (see --time-limit)");
        Err(Fault::new(Defect::Hang, message).into())
    }

    fn death(&mut self) -> Fault {
        // An error means that its reaper was killed, which kills the worker too.
        let killed = ExitStatus::from_raw(Signal::KILL.as_raw());
        let Some(status) = self.tree.wait_timeout(DYING).unwrap_or(Some(killed)) else {
            return Fault::new(Defect::Death { status: 0 }, "the worker sent nonsense");
        };
        let mut last_words = Vec::new();
        if let Some(stderr) = &self.stderr {
            let length = stderr.metadata().map_or(0, |found| found.len());
            last_words.resize(length.min(MOST_LAST_WORDS) as usize, 0);
            let _ = stderr.read_exact_at(&mut last_words, length.saturating_sub(MOST_LAST_WORDS));
        }
        let message = format!("the worker died ({status}) {}", String::from_utf8_lossy(&last_words));
        Fault::new(Defect::Death { status: status.into_raw() }, message.trim_end())
    }

    /// Until its next order.
    pub fn suspend(&mut self) {
        self.is_suspended = true;
        self.signal(Signal::STOP);
    }

    /// To the worker alone.
    pub fn signal(&self, signal: Signal) {
        self.tree.signal(signal);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.is_busy {
            self.tree.signal_group(Signal::INT);
            let _ = self.tree.wait_timeout(GRACE);
        }
    }
}
