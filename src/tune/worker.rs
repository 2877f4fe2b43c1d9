//! The search's side of the worker process, which it replaces whenever a candidate fails.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, ErrorKind},
    os::{
        fd::OwnedFd,
        unix::{fs::FileExt, net::UnixStream, process::CommandExt},
    },
    process::{Child, Command, Stdio},
    time::Duration,
};

use wait_timeout::ChildExt;

use super::{
    Fault, Key,
    protocol::{Job, Measured, Order, Reply, send},
};
use crate::{Error, Result, interrupt};

/// How often a wait looks for Ctrl-C.
const POLL: Duration = Duration::from_millis(100);
/// For loading libraries and kernels, and for the reference.
const SECONDS_TO_GET_READY: f64 = 600.0;
const MOST_LAST_WORDS: u64 = 500;

/// A candidate's failure, as against one that ends the search.
pub type Attempt<T> = Result<T, (Fault, String)>;

pub struct Worker {
    /// Starts a process that calls [`serve`](super::serve).
    command: Command,
    process: Option<Process>,
    /// The open shape's place in the list, and its key.
    open: Option<(usize, Key)>,
}

impl Worker {
    pub fn new(command: Command) -> Self {
        Self { command, process: None, open: None }
    }

    /// Returns the shape's key and the GPU's architecture. The search itself stays off the GPU.
    pub fn open(&mut self, place: usize) -> Result<(Key, Option<u32>)> {
        match self.ask(&Order::Open(place), SECONDS_TO_GET_READY)? {
            Ok(Reply::Opened { key, architecture }) => {
                self.open = Some((place, (*key).clone()));
                Ok((*key, architecture))
            }
            Ok(_) => Err(out_of_turn()),
            Err((_, cause)) => Err(Error::Failed(format!("the worker did not get ready: {cause}"))),
        }
    }

    /// `time_limit` is for each call of the cell, not for the job.
    pub fn run(&mut self, job: Job, time_limit: f64) -> Result<Attempt<Measured>> {
        if let Some((place, key)) = self.open.clone().filter(|_| self.process.is_none())
            && self.open(place)?.0 != key
        {
            return Err(Error::Invalid(format!("{} or its compiler changed during the search", key.name)));
        }
        match self.ask(&Order::Run(job), time_limit)? {
            Ok(Reply::Done(measured)) => Ok(Ok(measured)),
            Ok(_) => Err(out_of_turn()),
            Err(failure) => {
                // A GPU's fault sticks to its process, and a stray write may have hit anything.
                self.process = None;
                Ok(Err(failure))
            }
        }
    }

    fn ask(&mut self, order: &Order, time_limit: f64) -> Result<Attempt<Reply>> {
        let process = match &mut self.process {
            Some(process) => process,
            none => none.insert(
                Process::start(&mut self.command)
                    .map_err(|cause| Error::Unavailable(format!("cannot start a worker process: {cause}")))?,
            ),
        };
        // If it is dead, reading says how it died.
        let _ = send(process.socket.get_ref(), order);
        let mut limit = SECONDS_TO_GET_READY.max(time_limit);
        loop {
            match process.receive(limit)? {
                Ok(Reply::Alive) if matches!(order, Order::Run(_)) => limit = time_limit,
                Ok(Reply::Alive) => {}
                Ok(Reply::Failed(fault, cause)) => return Ok(Err((fault, cause))),
                Ok(Reply::Unavailable(cause)) => return Err(Error::Unavailable(cause)),
                Ok(Reply::Refused(cause)) => return Err(Error::Invalid(cause)),
                other => return Ok(other),
            }
        }
    }
}

fn out_of_turn() -> Error {
    Error::Failed("the worker answered out of turn".into())
}

struct Process {
    child: Child,
    socket: BufReader<UnixStream>,
    stderr: File,
}

impl Process {
    fn start(command: &mut Command) -> io::Result<Self> {
        let ((ours, theirs), stderr) = (UnixStream::pair()?, tempfile::tempfile()?);
        ours.set_read_timeout(Some(POLL))?;
        // In a group of its own it misses Ctrl-C, which would otherwise be logged as a candidate's crash.
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(stderr.try_clone()?).process_group(0);
        let child = command.spawn();
        // The command's copy of their end would hide the worker's death.
        command.stdin(Stdio::null());
        Ok(Self { child: child?, socket: BufReader::new(ours), stderr })
    }

    fn receive(&mut self, seconds: f64) -> Result<Attempt<Reply>> {
        // Polls are counted, not the clock read, so that a suspended job does not come back to a hang.
        let (mut line, mut waited) = (Vec::new(), 0.0);
        while waited < seconds {
            interrupt::check()?;
            match self.socket.read_until(b'\n', &mut line) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => waited += POLL.as_secs_f64(),
                _ => {
                    let reply = serde_json::from_slice(&line).map_err(|_| (Fault::Crash, self.cause_of_death()));
                    return interrupt::check().map(|()| reply);
                }
            }
        }
        Ok(Err((Fault::Hang, format!("time limit: still running after {seconds:.1} s (see --time-limit)"))))
    }

    fn cause_of_death(&mut self) -> String {
        let Ok(Some(status)) = self.child.wait_timeout(Duration::from_secs(5)) else {
            return "the worker sent nonsense".into();
        };
        let length = self.stderr.metadata().map_or(0, |found| found.len());
        let mut last_words = vec![0; length.min(MOST_LAST_WORDS) as usize];
        let _ = self.stderr.read_exact_at(&mut last_words, length.saturating_sub(MOST_LAST_WORDS));
        format!("the worker died ({status}) {}", String::from_utf8_lossy(&last_words)).trim_end().into()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
