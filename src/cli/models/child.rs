//! Runs each job in a process of its own, so that a crash or the out-of-memory killer takes only
//! that job, and so that its peak memory is its own.
//!
//! The child gets the parent's arguments and `--job INDEX`, and answers in lines of JSON.

use std::{
    env, fs,
    io::{self, BufRead, BufReader},
    os::unix::process::ExitStatusExt,
    process::{ChildStdout, Command, ExitStatus, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use signal_hook::{consts::SIGKILL, low_level};
use tch::Device;

use super::{Args, job::Job};
use crate::{Error, Result, cli::output, gpu, interrupt, memory, models, report::Phase};

/// Starts each message, since a user's module may print too.
const MARK: &str = "\u{1e}lltm-bench ";
/// How often the parent looks for Ctrl-C. It sleeps in between, to leave the cores to the child.
const POLL: Duration = Duration::from_millis(200);

#[derive(Serialize, Deserialize)]
pub struct Measured {
    pub phases: Vec<Phase>,
    pub peak_memory_bytes: Option<f64>,
}

#[derive(Serialize, Deserialize)]
enum Message {
    Progress { runs_done: usize, runs_planned: usize },
    Done(Measured),
    Refused(String),
    Faulted(String),
}

/// The child's side.
pub fn serve(job: &Job, args: &Args, device: Device) -> Result<()> {
    models::keep_freed_memory();
    // The parent holds the other end of stdin, and however it dies, that closes.
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        let _ = io::stdin().lines().map_while(io::Result::ok).try_for_each(|line| sender.send(line));
        low_level::exit(1);
    });
    // If memory runs out, the kernel should end this job and not the user's other programs.
    let _ = fs::write("/proc/self/oom_score_adj", "1000");

    let mut percent_sent = None;
    let outcome = job.measure(args, device, &mut |progress| {
        // Each message wakes the parent, which would disturb very short runs.
        let percent = Some(100 * progress.runs_done / progress.runs_planned);
        if std::mem::replace(&mut percent_sent, percent) != percent {
            let _ = send(&Message::Progress { runs_done: progress.runs_done, runs_planned: progress.runs_planned });
            if args.paced {
                let _ = lines.recv();
            }
        }
    });
    let peak_memory_bytes = memory::peak_resident().filter(|_| device == Device::Cpu);
    send(&match outcome.map_err(|error| gpu::blame_fault(device, error)) {
        Ok(phases) => Message::Done(Measured { phases, peak_memory_bytes }),
        Err(Error::Failed(fault)) => Message::Faulted(fault),
        Err(cause) => Message::Refused(cause.to_string()),
    })
}

fn send(message: &Message) -> Result<()> {
    let text = serde_json::to_string(message).map_err(|cause| Error::Failed(cause.to_string()))?;
    output::line(format!("{MARK}{text}"))
}

/// The parent's side. `tick` is called now and then with the runs done and planned, once those are known.
pub fn run(index: usize, tick: &mut dyn FnMut(Option<(usize, usize)>)) -> Result<Measured> {
    let lost = |cause: io::Error| Error::Failed(format!("cannot run its process: {cause}"));
    // The link still works after an upgrade has replaced the program's file.
    let program = env::current_exe().ok().filter(|path| path.exists()).unwrap_or("/proc/self/exe".into());
    let mut child = Command::new(program)
        .args(env::args_os().skip(1).filter(|argument| argument != "--"))
        .arg(format!("--job={index}"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .map_err(lost)?;
    let messages = listen(child.stdout.take().expect("stdout is piped"));
    let answer = await_answer(&messages, tick);
    if answer.is_some() {
        // It has nothing more to say, or is being interrupted.
        let _ = child.kill();
    }
    let status = child.wait().map_err(lost)?;
    answer.unwrap_or_else(|| {
        // Ctrl-C reaches the child too, and that is no crash.
        interrupt::check()?;
        Err(Error::Failed(cause_of_death(status)))
    })
}

/// Nothing if the child ends without an answer.
fn await_answer(
    messages: &Receiver<Message>,
    tick: &mut dyn FnMut(Option<(usize, usize)>),
) -> Option<Result<Measured>> {
    let mut runs = None;
    loop {
        match messages.recv_timeout(POLL) {
            Ok(Message::Done(measured)) => return Some(Ok(measured)),
            Ok(Message::Refused(cause)) => return Some(Err(Error::Invalid(cause))),
            Ok(Message::Faulted(fault)) => return Some(Err(Error::Failed(fault))),
            Ok(Message::Progress { runs_done, runs_planned }) => runs = Some((runs_done, runs_planned)),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return None,
        }
        tick(runs);
        if let Err(interrupted) = interrupt::check() {
            return Some(Err(interrupted));
        }
    }
}

/// Passes on the child's messages, and moves anything else that it prints to stderr.
fn listen(stdout: ChildStdout) -> Receiver<Message> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        for line in BufReader::new(stdout).split(b'\n').map_while(io::Result::ok) {
            let line = String::from_utf8_lossy(&line);
            match line.split_once(MARK).and_then(|(_, text)| serde_json::from_str(text).ok()) {
                Some(message) => drop(sender.send(message)),
                None => output::note(line),
            }
        }
    });
    receiver
}

fn cause_of_death(status: ExitStatus) -> String {
    match status.signal() {
        Some(SIGKILL) => "killed by SIGKILL, most likely for lack of memory; try a smaller batch or image".into(),
        _ => format!("its process ended without a result ({status})"),
    }
}
