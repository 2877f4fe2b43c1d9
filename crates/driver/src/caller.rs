//! The place in the user's program from which a call came.

use std::{
    backtrace::Backtrace,
    cell::RefCell,
    sync::{Arc, LazyLock},
};

use lltm_executor::Caller;
use lltm_protocol::Fault;

use super::{hooks, journal::session, python};

thread_local! {
    /// The Python line behind libtorch's present operation.
    static NOTED: RefCell<Option<Caller>> = const { RefCell::new(None) };
}

/// `my.cu:12` for a backtrace's `at /src/my.cu:12:5`, unless the file is a library's.
fn users_line(line: &str) -> Option<String> {
    const EXTENSIONS: [&str; 8] = ["cu", "cuh", "cpp", "cc", "cxx", "c", "h", "hpp"];
    /// Installed headers, glibc, what nvcc generates, and CPython.
    const LIBRARIES: [&str; 7] = ["/include/", "sysdeps/", "tmpxft", "Include/", "Modules/", "Objects/", "Python/"];
    let mut parts = line.trim().strip_prefix("at ")?.split(':');
    let path = parts.next()?;
    let is_users = EXTENSIONS.contains(&path.rsplit('.').next()?) && !LIBRARIES.iter().any(|part| path.contains(part));
    is_users.then_some(format!("{}:{}", path.rsplit('/').next()?, parts.next()?))
}

/// From the machine's stack, whose lines are looked up only if they are asked for. The first `skipped` of the user's
/// are passed over, if there are more.
pub fn native(skipped: usize) -> Caller {
    let backtrace = Backtrace::force_capture();
    let place = LazyLock::new(move || backtrace.to_string().lines().filter_map(users_line).take(skipped + 1).last());
    Arc::new(move || place.clone())
}

/// The line that is running now. No lock may be held.
pub fn of_host_code() -> Option<String> {
    python::users_line().or_else(|| native(0)())
}

/// Under PyTorch it is the line that was noted, since the allocator's lock may be held.
pub fn here() -> Option<Caller> {
    session()?;
    if hooks::are_attached() { NOTED.try_with(|noted| noted.borrow().clone()).ok()? } else { Some(native(0)) }
}

/// Returns whether it did, which it does not within an operation that has.
pub fn note_python_line() -> bool {
    if NOTED.try_with(|noted| noted.borrow().is_some()).unwrap_or(true) {
        return false;
    }
    let place = python::users_line();
    NOTED.set(Some(Arc::new(move || place.clone())));
    true
}

pub fn forget_python_line() {
    NOTED.set(None);
}

/// `, at my.cu:12`, or nothing.
pub fn at(place: Option<String>) -> String {
    place.map_or_else(String::new, |place| format!(", at {place}"))
}

/// Makes the place the fault's file and line, and part of what tells it from others.
pub fn place_in(fault: &mut Fault, place: Option<String>) {
    if let Some((file, line)) = place.as_ref().and_then(|place| place.rsplit_once(':')) {
        fault.file = file.rsplit('/').next().unwrap_or(file).into();
        fault.line = line.parse().unwrap_or_default();
    }
    fault.origin += &at(place);
}
