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

use lltm_results::profile;
use lltm_system::{
    files,
    process::{Group, ProcessTree, Signal},
};
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM},
    iterator::{SignalsInfo, exfiltrator::WithRawSiginfo},
};

use crate::{
    Card, Error, Journal, KnownTools, Options, Profile, Profiling, Result, Settings, card, control::IgnoreRule,
    environment::prepare_ignoring, estimated_card, journal, summary::Summary,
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
    /// Estimate each kernel's time on this card, which sets --arch: t4, rtx2080ti, a100, a6000, rtx3090, rtx4090 or h100
    #[arg(long, value_name = "NAME", value_parser = estimated_card, conflicts_with = "arch")]
    card: Option<Card>,
    /// Profile only a few blocks of a large launch, and scale the counts. The program's results are then not valid
    #[arg(long, conflicts_with = "json")]
    sample: bool,
    /// How many devices there are
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=16))]
    devices: u8,
    /// Do not look for races or reads of uninitialised memory, which is faster
    #[arg(long)]
    unchecked: bool,
    /// Print counts of what each kernel did, and write them here with those of each source line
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

/// One command on the virtual GPU.
pub struct Emulation<'a> {
    /// The program and its arguments.
    pub command: &'a [OsString],
    /// The virtual GPU.
    pub settings: Settings,
    /// The findings that are left out.
    pub ignored: &'a [IgnoreRule],
    /// Whether warnings count as faults.
    pub is_strict: bool,
}

/// What an [`Emulation`] came to.
pub struct Ended {
    /// Empty unless one was asked for.
    pub profile: Profile,
    summary: Summary,
    status: ExitStatus,
}

impl Emulation<'_> {
    /// Refuses outputs that the command may read.
    pub fn check_outputs(&self, outputs: &[&Path]) -> Result<()> {
        let inputs = possible_inputs(self.command);
        Ok(files::check_outputs(outputs, &Vec::from_iter(inputs.iter().map(PathBuf::as_path)))?)
    }

    /// Runs the command, and prints the summary of its findings.
    pub fn run(&self) -> Result<Ended> {
        let folder = lltm_system::scratch::ScratchFolder::new("emulate");
        let folder = folder.map_err(|cause| journal::no_room(&env::temp_dir(), cause))?;
        let mut command = Command::new(&self.command[0]);
        prepare_ignoring(command.args(&self.command[1..]), &self.settings, folder.path(), self.ignored)?;

        let card @ Card { model, architecture, .. } = self.settings.card;
        note(&format!("the GPU is an emulated {model} (sm_{architecture}); times measured on it are not a GPU's"));
        if self.settings.options.skips_blocks {
            note("with --sample most blocks do not run, so the program's results are not valid, and are not checked");
        }
        let status = run_to_end(command).map_err(|cause| {
            let text = format!("cannot run {}: {cause}", self.command[0].display());
            if cause.kind() == ErrorKind::NotFound { Error::Unavailable(text) } else { Error::Invalid(text) }
        })?;

        let journal = Journal::read(folder.path())?;
        let summary = Summary::new(&journal, self.is_strict);
        let _ = io::stderr().write_all(summary.text().as_bytes());
        let card = (self.settings.options.profiling == Profiling::Estimate).then_some(card);
        let mut profile = Profile { card, ..journal.profile };
        if let Err(failure) = summary.verdict() {
            profile.fail(failure.to_string());
        }
        Ok(Ended { profile, summary, status })
    }
}

impl Ended {
    /// The command's, unless the virtual GPU found something.
    pub fn exit_code(&self) -> Result<ExitCode> {
        self.summary.verdict()?;
        // A shell gives a signal the same code.
        Ok(ExitCode::from(self.status.code().or(self.status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8))
    }
}

/// Runs the command, and gives its exit code unless the virtual GPU found something.
pub fn run(args: Args, tools: KnownTools) -> Result<ExitCode> {
    let profiling = match args.card {
        Some(_) => Profiling::Estimate,
        None if args.profile.is_some() || args.sample => Profiling::MachineCode,
        None => Profiling::Off,
    };
    let options = Options {
        checked: !args.unchecked && !args.sample,
        profiling,
        skips_blocks: args.sample,
        threads: args.threads.map_or(0, usize::from),
        time_limit: args.time_limit,
        ..Options::default()
    };
    let settings = Settings { card: args.card.unwrap_or(args.arch), devices: args.devices.into(), options, tools };
    let emulation = Emulation { command: &args.command, settings, ignored: &args.ignore, is_strict: args.strict };
    emulation.check_outputs(&Vec::from_iter(args.profile.iter().chain(&args.json).map(PathBuf::as_path)))?;
    let ended = emulation.run()?;
    if profiling > Profiling::Off {
        // The command owns stdout.
        let _ = writeln!(io::stderr(), "\n{}", profile::text(&ended.profile));
    }
    args.profile.iter().try_for_each(|path| write_json(path, &ended.profile))?;
    args.json.iter().try_for_each(|path| write_json(path, &ended.summary.stored()))?;
    ended.exit_code()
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
