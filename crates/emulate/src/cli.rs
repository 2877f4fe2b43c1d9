//! `emulate`: runs any command on the virtual GPU.

use std::{
    env,
    ffi::{OsStr, OsString},
    io::{self, ErrorKind, Write},
    os::unix::{ffi::OsStrExt, process::ExitStatusExt},
    path::{Path, PathBuf},
    process::{Command, ExitCode, ExitStatus},
    time::Duration,
};

use lltm_system::{
    files,
    process::{Group, ProcessTree, Signal},
};
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM},
    iterator::{SignalsInfo, exfiltrator::WithRawSiginfo},
};

use crate::{
    Card, Error, Journal, KnownTools, Options, Result, Settings, card, control::IgnoreRule,
    environment::prepare_ignoring, journal, summary::Summary,
};

/// How long a signal may wait to be passed on, if another thread has handled it.
const SIGNAL_DELAY: Duration = Duration::from_millis(100);

/// How long what the command has started may outlive it. A `tee` must be able to finish its file.
const GRACE: Duration = Duration::from_secs(2);

/// The flags and the command.
#[derive(clap::Args)]
#[command(after_help = "The exit code is the command's; but 1 if there was a fault, 2 if a kernel or call is not \
                  supported, and 3 if this machine lacks something that is needed.")]
pub struct Args {
    /// The card whose limits apply: sm_75, sm_80, sm_86, sm_87, sm_89 or sm_90
    #[arg(long, default_value = "sm_90", value_parser = card)]
    arch: Card,
    /// How many devices there are
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=16))]
    devices: u8,
    /// Do not look for races or reads of uninitialised memory, which is faster
    #[arg(long)]
    unchecked: bool,
    /// Write exact counts of what each kernel and source line did
    #[arg(long, value_name = "FILE.json")]
    profile: Option<PathBuf>,
    /// Write the findings as data
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Count warnings as faults
    #[arg(long)]
    strict: bool,
    /// Leave out a kind of finding, in all kernels or in those that match a glob; may be repeated
    #[arg(long, value_name = "KIND[@KERNEL]")]
    ignore: Vec<IgnoreRule>,
    /// Cores for the executor; results and findings do not depend on it [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// CPU seconds after which one launch counts as hung
    #[arg(long, value_name = "SECONDS", default_value_t = Options::default().time_limit, value_parser = positive)]
    time_limit: f64,
    /// The program to run, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

fn positive(text: &str) -> Result<f64, String> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0);
    number.ok_or_else(|| "expected a number above 0".into())
}

fn note(text: &str) {
    let _ = writeln!(io::stderr(), "note: {text}");
}

/// The files that a command line may name: each word, the value of each `--flag=value`, and the program on `PATH`.
fn possible_inputs(command: &[OsString]) -> Vec<PathBuf> {
    let values = command.iter().filter_map(|word| word.as_bytes().splitn(2, |&byte| byte == b'=').nth(1));
    let mut inputs: Vec<PathBuf> = command.iter().map(PathBuf::from).collect();
    inputs.extend(values.map(|value| OsStr::from_bytes(value).into()));
    inputs.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()).map(|folder| folder.join(&command[0])));
    inputs
}

fn write_json(path: &Path, value: &impl serde::Serialize) -> Result<()> {
    Ok(files::write_atomically(path, |file| {
        serde_json::to_writer_pretty(&mut *file, value).map_err(Into::into).and(writeln!(file))
    })?)
}

/// Runs the command, and gives its exit code unless the virtual GPU found something.
pub fn run(args: Args, tools: KnownTools) -> Result<ExitCode> {
    let inputs = possible_inputs(&args.command);
    let outputs: Vec<&Path> = args.profile.iter().chain(&args.json).map(PathBuf::as_path).collect();
    files::check_outputs(&outputs, &Vec::from_iter(inputs.iter().map(PathBuf::as_path)))?;
    let checked = !args.unchecked;
    let profiled = args.profile.is_some();
    let threads = args.threads.map_or(0, usize::from);
    let options = Options { checked, profiled, threads, time_limit: args.time_limit, ..Options::default() };
    let settings = Settings { card: args.arch, devices: args.devices.into(), options, tools };
    let folder = lltm_system::scratch::ScratchFolder::new("emulate");
    let folder = folder.map_err(|cause| journal::no_room(&env::temp_dir(), cause))?;
    let mut command = Command::new(&args.command[0]);
    prepare_ignoring(command.args(&args.command[1..]), &settings, folder.path(), &args.ignore)?;

    let Card { model, architecture, .. } = args.arch;
    note(&format!("the GPU is an emulated {model} (sm_{architecture}); times measured on it are not a GPU's"));
    let status = run_to_end(command).map_err(|cause| {
        let text = format!("cannot run {}: {cause}", args.command[0].display());
        if cause.kind() == ErrorKind::NotFound { Error::Unavailable(text) } else { Error::Invalid(text) }
    })?;

    let journal = Journal::read(folder.path())?;
    let summary = Summary::new(&journal, args.strict);
    let _ = io::stderr().write_all(summary.text().as_bytes());
    args.profile.iter().try_for_each(|path| write_json(path, &journal.profile))?;
    args.json.iter().try_for_each(|path| write_json(path, &summary.stored()))?;
    summary.verdict()?;
    // A shell gives a signal the same code.
    Ok(ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8))
}

/// Outlives the command, and passes on the signals that it would otherwise miss.
#[allow(unsafe_code)]
fn run_to_end(command: Command) -> io::Result<ExitStatus> {
    // Under nohup, the command must inherit the ignored signal.
    let is_ignored = |signal| {
        // SAFETY: zeros are a valid sigaction, and with no new action the call only reads.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
        }
    };
    let passed_on = [SIGHUP, SIGINT, SIGQUIT, SIGTERM].into_iter().filter(|&signal| !is_ignored(signal));
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(passed_on)?;
    let mut tree = ProcessTree::spawn(command, Group::Shared)?;
    loop {
        if let Some(status) = tree.wait_timeout(SIGNAL_DELAY)? {
            if !tree.wait_for_descendants(GRACE)? {
                // Their findings would have nobody to read them.
                note("the command left processes running, which are now ended");
            }
            return Ok(status);
        }
        // A terminal has already sent its signal to the whole group, and a second Ctrl-C means more than one.
        let sent = signals.pending().filter(|signal| signal.si_code != libc::SI_KERNEL);
        sent.filter_map(|signal| Signal::from_named_raw(signal.si_signo)).for_each(|signal| tree.signal(signal));
    }
}
