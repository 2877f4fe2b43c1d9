//! The session that `emulate` set up, and what is reported back to it. Everything is written at once, since a
//! process may be killed, or leave without running its exit handlers.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, Write},
    path::PathBuf,
    sync::{LazyLock, Mutex},
    time::SystemTime,
};

use lltm_protocol::{
    Fault, FaultKind, KernelProfile, Options, Profile, Profiling,
    control::{SESSION_VARIABLE, Session},
    journal::{Entry, Finding, LAUNCHES_FILE, LaunchNote, PROFILE_EXTENSION, SETUP_FILE, UNPROFILED_FILE},
};

use super::{
    declared,
    entries::Entries,
    entry_points, lock,
    status::{Result, Status},
};

/// None when lltm-bench has loaded the library for itself, even under `emulate`.
pub fn session() -> Option<&'static Session> {
    static SESSION: LazyLock<Option<Session>> = LazyLock::new(|| {
        let is_preloaded = entry_points::own_path().is_some_and(|path| path.to_bytes().ends_with(b"/libcuda.so.1"));
        let text = std::env::var(SESSION_VARIABLE).ok().filter(|_| is_preloaded)?;
        serde_json::from_str(&text).inspect_err(|cause| say(&format!("{SESSION_VARIABLE} is ignored: {cause}"))).ok()
    });
    SESSION.as_ref()
}

/// The session's.
pub fn options() -> Option<Options> {
    let Session { options, journal, .. } = session()?;
    let is_paused = options.profiling > Profiling::Off && journal.join(UNPROFILED_FILE).exists();
    Some(if is_paused { Options { profiling: Profiling::Off, skips_blocks: false, ..*options } } else { *options })
}

/// The session's file of entries, or None without a session.
fn entries() -> Option<&'static io::Result<&'static Entries>> {
    static ENTRIES: LazyLock<Option<io::Result<&Entries>>> = LazyLock::new(|| Some(Entries::map(&session()?.journal)));
    ENTRIES.as_ref()
}

/// A process that could not report a fault gets no GPU.
pub fn check_open() -> Result {
    let Some(Err(cause)) = entries() else { return Ok(()) };
    say_once(&format!("there is no GPU, since this process cannot open the file for its findings: {cause}"));
    Err(Status::NotSupported)
}

/// Says the text and makes the entry, unless this process has done so already.
fn record(text: &str, entry: Entry) {
    // The entry comes first, since writing to stderr may block or kill the process.
    if is_new(text) {
        if let Some(Ok(entries)) = entries() {
            entries.add(&entry, 1, false);
        }
        say(text);
    }
}

/// One write, so that the lines of several processes do not mix.
fn say(text: &str) {
    let _ = io::stderr().write_all(format!("lltm-emulate: {text}\n").as_bytes());
}

fn is_new(text: &str) -> bool {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    lock(&SAID).insert(text.into())
}

pub fn say_once(text: &str) {
    if is_new(text) {
        say(text);
    }
}

/// Stands for a finding's entry.
#[derive(Clone, Copy, PartialEq)]
pub struct Ticket {
    number: usize,
    is_fault: bool,
}

impl Ticket {
    fn count(self, change: i64) {
        if let Some(Ok(entries)) = entries() {
            entries.count(self.number, change, self.is_fault);
        }
    }

    /// Takes back so many of its occurrences.
    pub fn withdraw(self, count: u64) {
        self.count(-(count as i64));
    }
}

/// Counts the fault, and gives its finding if this process has not had it before.
fn count(fault: &Fault) -> Option<(Ticket, Option<Finding>)> {
    static KNOWN: Mutex<Vec<(Fault, Ticket)>> = Mutex::new(Vec::new());
    let entries = entries()?.as_ref().ok()?;
    let mut known = lock(&KNOWN);
    if let Some(&(_, ticket)) = known.iter().find(|(known, _)| known.is_same_defect(fault)) {
        ticket.count(fault.count as i64);
        return Some((ticket, None));
    }
    // pytest adds the test's phase, as in `test_add.py::test_sum (call)`.
    let test = std::env::var("PYTEST_CURRENT_TEST").ok();
    let test = test.map(|test| test.rsplit_once(" (").map_or(&*test, |(name, _)| name).into());
    let is_ignored = session()?.ignored.iter().any(|rule| rule.matches(fault));
    let finding = Finding { fault: fault.clone(), test, is_ignored };
    let is_fault = finding.is_fault();
    let ticket =
        Ticket { number: entries.add(&Entry::Finding(finding.clone()), fault.count as i64, is_fault), is_fault };
    known.push((fault.clone(), ticket));
    Some((ticket, Some(finding)))
}

/// Counts the finding, and prints it the first time. The entry comes first, since writing to stderr may block or kill
/// the process.
pub fn report(fault: &Fault) {
    if let Some((_, Some(finding))) = count(fault)
        && !finding.is_ignored
    {
        say(&finding.to_string());
    }
}

/// Counts a finding that may yet be withdrawn. `emulate` prints it at the end.
pub fn enter(fault: &Fault) -> Option<Ticket> {
    count(fault).map(|(ticket, _)| ticket)
}

pub fn note_launch(kernel: &str, refused: Option<String>) {
    let Some(session) = session() else { return };
    let line = serde_json::to_string(&LaunchNote { kernel: kernel.into(), refused }).unwrap_or_default() + "\n";
    if is_new(&line) {
        let file = File::options().create(true).append(true).open(session.journal.join(LAUNCHES_FILE));
        let _ = file.and_then(|mut file| file.write_all(line.as_bytes()));
    }
}

/// Reports what the calling thread asked for and cannot have.
pub fn refuse(fault: Fault) -> Status {
    let status = fault.kind.into();
    if session().is_some() && !declared::has_host_tensors() {
        report(&fault);
    }
    declared::add_fault(fault);
    status
}

pub fn unsupported(what: impl Into<String>) -> Status {
    refuse(Fault::new(FaultKind::Unsupported, what))
}

/// Reports that the machine lacks something.
pub fn unavailable(message: &str) -> Status {
    record(message, Entry::Unavailable(message.into()));
    Status::NotSupported
}

/// Until the file is dropped, whoever watches this process does not count its silence as a hang.
pub fn pause_time_limits() -> Option<File> {
    File::create(session()?.journal.join(SETUP_FILE)).ok().filter(|file| file.lock_shared().is_ok())
}

pub fn record_profile(launch: KernelProfile) {
    /// By process too, since a forked child inherits them.
    static SUMS: Mutex<BTreeMap<(u32, String), (PathBuf, Profile)>> = Mutex::new(BTreeMap::new());
    let Some(session) = session().filter(|session| session.options.profiling > Profiling::Off) else { return };
    let (process, mut sums) = (std::process::id(), lock(&SUMS));
    let (path, sum) = sums.entry((process, launch.name.clone())).or_insert_with(|| {
        let age = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        (session.journal.join(format!("{age:024}-{process}")), Profile::default())
    });
    sum.add(launch);
    let written = serde_json::to_vec(&sum.kernels[0]).map_err(Into::into).and_then(|text| fs::write(&path, text));
    if let Err(cause) = written.and_then(|()| fs::rename(&path, path.with_extension(PROFILE_EXTENSION))) {
        let cause = format!("cannot write in {}: {cause}", session.journal.display());
        record(&format!("the profile is incomplete: {cause}"), Entry::ProfileLost(cause));
    }
}
