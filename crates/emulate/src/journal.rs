//! Reads what the processes of one session have reported.

use std::{
    fs::{self, File},
    path::Path,
    sync::atomic::Ordering::Relaxed,
};

use lltm_protocol::{
    Fault, Profile, Severity,
    journal::{
        ENTRIES_FILE, ENTRIES_FILE_BYTES, Entry, Finding, Header, LAUNCHES_FILE, LaunchNote, PROFILE_EXTENSION,
        SETUP_FILE, UNPROFILED_FILE,
    },
};

use crate::{Error, Result};

/// What the processes of one session have left in its journal.
#[derive(Debug, Default)]
pub struct Journal {
    /// In the order in which they were found. Each is there once, with its count in all processes.
    pub findings: Vec<Finding>,
    /// Those of them that are neither warnings nor ignored.
    pub faults: Vec<Fault>,
    /// How many more there were, for which the journal had no room.
    pub lost: u64,
    /// Summed over the processes.
    pub profile: Profile,
    /// Each different one, once for each process.
    pub launches: Vec<LaunchNote>,
}

/// Takes the disk space now, while a lack of it can still be refused.
pub(crate) fn create(folder: &Path) -> Result<()> {
    fs::write(folder.join(ENTRIES_FILE), vec![0; ENTRIES_FILE_BYTES]).map_err(|cause| no_room(folder, cause))
}

pub(crate) fn no_room(folder: &Path, cause: std::io::Error) -> Error {
    let remedy = "free some space there, or set TMPDIR to another folder";
    Error::Unavailable(format!("cannot keep findings in {}: {cause}; {remedy}", folder.display()))
}

impl Journal {
    /// Unless it holds a fault, a journal that is incomplete or that names a missing tool is an error.
    pub fn read(folder: &Path) -> Result<Self> {
        let unreadable = |cause: &dyn std::fmt::Display| {
            Error::Invalid(format!("not judged: the findings in {} cannot be read: {cause}", folder.display()))
        };
        let file = fs::read(folder.join(ENTRIES_FILE)).map_err(|cause| unreadable(&cause))?;
        let whole = Header::split(&file).filter(|_| file.len() == ENTRIES_FILE_BYTES);
        let (header, lines) = whole.ok_or_else(|| unreadable(&"their file has been changed"))?;
        let numbered = lines.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
        let counted = |(number, entry): (usize, Entry)| Some((entry, header.counts.get(number)?.load(Relaxed)));
        let entries: Vec<(Entry, u64)> = numbered.filter_map(counted).collect();
        let findings = merged(&entries);
        let lost = header.entries.load(Relaxed).saturating_sub(entries.len() as u64);
        if !findings.iter().any(Finding::is_fault) {
            check_complete(&header, &entries, lost)?;
        }
        let is_counted = |finding: &&Finding| !finding.is_ignored && finding.fault.severity != Severity::Warning;
        let faults = findings.iter().filter(is_counted).map(|finding| finding.fault.clone()).collect();
        let launches = fs::read_to_string(folder.join(LAUNCHES_FILE)).unwrap_or_default();
        let launches = launches.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        Ok(Self { findings, faults, lost, profile: read_profile(folder)?, launches })
    }

    /// Turns off, or on again, the profile that the session was prepared with.
    pub fn pause_profile(folder: &Path, is_paused: bool) -> Result<()> {
        let path = folder.join(UNPROFILED_FILE);
        if is_paused { fs::write(&path, []) } else { fs::remove_file(&path) }.map_err(|cause| Error::file(&path, cause))
    }

    /// Whether a process is waiting for PyTorch's hooks to be compiled. That time must not count towards a hang.
    pub fn is_setting_up(folder: &Path) -> bool {
        File::open(folder.join(SETUP_FILE)).is_ok_and(|file| file.try_lock().is_err())
    }
}

fn merged(entries: &[(Entry, u64)]) -> Vec<Finding> {
    let mut findings: Vec<Finding> = Vec::new();
    // A forked child may withdraw what its parent withdraws too.
    for (entry, count) in entries.iter().filter(|(_, count)| count.cast_signed() > 0) {
        let Entry::Finding(finding) = entry else { continue };
        match findings.iter_mut().find(|known| known.fault.is_same_defect(&finding.fault)) {
            Some(known) => known.fault.count = known.fault.count.saturating_add(*count),
            None => {
                findings.push(Finding { fault: Fault { count: *count, ..finding.fault.clone() }, ..finding.clone() })
            }
        }
    }
    findings
}

fn check_complete(header: &Header, entries: &[(Entry, u64)], lost: u64) -> Result<()> {
    if lost > 0 && header.faults.load(Relaxed) > 0 {
        return Err(Error::Failed("there was a fault, which is described only on its program's stderr".into()));
    }
    for (entry, _) in entries {
        match entry {
            Entry::Finding(_) => {}
            Entry::Unavailable(message) => return Err(Error::Unavailable(message.clone())),
            Entry::ProfileLost(cause) => return Err(Error::Invalid(format!("the profile is incomplete: {cause}"))),
        }
    }
    if lost > 0 {
        return Err(Error::Invalid("not judged: a finding is described only on its program's stderr".into()));
    }
    Ok(())
}

fn read_profile(folder: &Path) -> Result<Profile> {
    let files = fs::read_dir(folder).map_err(|cause| Error::file(folder, cause))?;
    let mut paths: Vec<_> = files.flatten().map(|file| file.path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == PROFILE_EXTENSION));
    paths.sort();
    let mut profile = Profile::default();
    for path in paths {
        let text = fs::read(&path).map_err(|cause| Error::file(&path, cause))?;
        profile.add(serde_json::from_slice(&text).map_err(|cause| Error::file(&path, cause))?);
    }
    Ok(profile)
}
