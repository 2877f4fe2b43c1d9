//! The session that `emulate` set up, and what is reported back to it. Everything is written at once, since a
//! process may be killed, or leave without running its exit handlers.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File, OpenOptions},
    io::Write,
    path::PathBuf,
    sync::{LazyLock, Mutex},
    time::SystemTime,
};

use lltm_protocol::{
    Fault, FaultKind, KernelProfile, Profile,
    control::{FAULTS_FILE, PROFILE_EXTENSION, SESSION_VARIABLE, SETUP_FILE, Session, UNAVAILABLE_FILE},
};

use super::{declared, entry_points, lock, status::Status};

/// None when lltm-bench has loaded the library for itself, even under `emulate`.
pub fn session() -> Option<&'static Session> {
    static SESSION: LazyLock<Option<Session>> = LazyLock::new(|| {
        let is_preloaded = entry_points::own_path().is_some_and(|path| path.to_bytes().ends_with(b"/libcuda.so.1"));
        let text = std::env::var(SESSION_VARIABLE).ok().filter(|_| is_preloaded)?;
        serde_json::from_str(&text).inspect_err(|cause| say(&format!("{SESSION_VARIABLE} is ignored: {cause}"))).ok()
    });
    SESSION.as_ref()
}

/// One write, so that the lines of several processes do not mix.
fn say(text: &str) {
    let _ = std::io::stderr().write_all(format!("lltm-bench emulate: {text}\n").as_bytes());
}

/// Returns whether it was new.
pub fn say_once(text: &str) -> bool {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let is_new = lock(&SAID).insert(text.into());
    if is_new {
        say(text);
    }
    is_new
}

pub fn record_fault(fault: &Fault) {
    let heading = if fault.is_limitation() { "not supported" } else { "kernel fault" };
    if say_once(&format!("{heading}: {fault}"))
        && let Some(session) = session()
        && let Ok(line) = serde_json::to_string(fault)
    {
        // The folder is gone if this process has outlived `emulate`, and then nobody is left to tell.
        let file = OpenOptions::new().create(true).append(true).open(session.journal.join(FAULTS_FILE));
        let _ = file.and_then(|mut file| file.write_all(format!("{line}\n").as_bytes()));
    }
}

/// Reports what the calling thread asked for and cannot have.
pub fn refuse(fault: Fault) -> Status {
    let status = fault.kind.into();
    if session().is_some() && !declared::has_host_tensors() {
        record_fault(&fault);
    }
    declared::add_fault(fault);
    status
}

pub fn unsupported(what: impl Into<String>) -> Status {
    refuse(Fault::new(FaultKind::Unsupported, what))
}

/// Reports that the machine lacks something.
pub fn unavailable(message: &str) -> Status {
    say_once(message);
    if let Some(session) = session() {
        let _ = fs::write(session.journal.join(UNAVAILABLE_FILE), message);
    }
    Status::NotSupported
}

/// Until the file is dropped, whoever watches this process does not count its silence as a hang.
pub fn pause_time_limits() -> Option<File> {
    File::create(session()?.journal.join(SETUP_FILE)).ok().filter(|file| file.lock_shared().is_ok())
}

pub fn record_profile(launch: KernelProfile) {
    /// By process too, since a forked child inherits them.
    static SUMS: Mutex<BTreeMap<(u32, String), (PathBuf, Profile)>> = Mutex::new(BTreeMap::new());
    let Some(session) = session().filter(|session| session.options.profiled) else { return };
    let (process, mut sums) = (std::process::id(), lock(&SUMS));
    let (path, sum) = sums.entry((process, launch.name.clone())).or_insert_with(|| {
        let age = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        (session.journal.join(format!("{age:024}-{process}")), Profile::default())
    });
    sum.add(launch);
    let written = serde_json::to_vec(&sum.kernels[0]).map_err(Into::into).and_then(|text| fs::write(&path, text));
    if let Err(cause) = written.and_then(|()| fs::rename(&path, path.with_extension(PROFILE_EXTENSION))) {
        say_once(&format!("warning: the profile is incomplete: {cause}"));
    }
}
