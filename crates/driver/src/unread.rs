//! Errors that the program never reads. Each is entered in the journal at once, and withdrawn if it is read.

use std::cell::RefCell;

use lltm_protocol::FaultKind;

use super::{
    caller, declared, entry_points,
    journal::{self, Ticket},
    return_value,
    status::Status,
    work::Label,
};

#[derive(Default)]
struct Thread {
    /// Why the present call fails, and the kernel that it concerns.
    cause: String,
    kernel: String,
    /// Whether the present launch is a `<<<>>>`, whose result the program cannot take.
    is_chevron: bool,
    unread: Vec<(Status, Ticket, u64)>,
}

thread_local! {
    static THREAD: RefCell<Thread> = RefCell::default();
}

fn with_thread<T: Default>(action: impl FnOnce(&mut Thread) -> T) -> T {
    THREAD.try_with(|thread| action(&mut thread.borrow_mut())).unwrap_or_default()
}

/// Keeps the cause of an error for its report.
pub fn because(status: Status, cause: impl Into<String>) -> Status {
    with_thread(|thread| thread.cause = cause.into());
    status
}

pub fn blame_kernel(name: &str) {
    with_thread(|thread| thread.kernel = name.into());
}

pub fn expect_chevron_launch() {
    with_thread(|thread| thread.is_chevron = true);
}

fn withdraw(is_read: impl Fn(Status) -> bool) {
    with_thread(|thread| {
        thread
            .unread
            .extract_if(.., |(status, ..)| is_read(*status))
            .for_each(|(_, ticket, count)| ticket.withdraw(count));
    });
}

/// The program has asked for the thread's last error.
pub fn mark_read() {
    withdraw(|_| true);
}

/// Whether the call leaves work undone that the program takes for done.
fn matters(call: &str, status: Status) -> bool {
    const WORK: [&str; 6] = ["Launch", "Memcpy", "Memset", "Free", "cublas", "FuncSetAttribute"];
    status.is_programming_error() && WORK.iter().any(|word| call.contains(word))
}

/// To be called as each exported call ends.
pub fn note_result(call: &'static str, error: Option<Status>) {
    let is_chevron = call.contains("LaunchKernel") && with_thread(|thread| std::mem::take(&mut thread.is_chevron));
    let Some(status) = error else { return };
    let (cause, kernel) = with_thread(|thread| (std::mem::take(&mut thread.cause), std::mem::take(&mut thread.kernel)));
    if !matters(call, status) || declared::has_host_tensors() {
        return;
    }
    if !is_chevron && !return_value::is_dropped(&entry_points::return_addresses()) {
        return withdraw(|unread| unread == status);
    }
    let name = if is_chevron { "a launch" } else { call };
    let cause = if cause.is_empty() { status.description() } else { &cause };
    let code = if call.starts_with("cublas") { "an error" } else { status.name() };
    let remedy = if is_chevron { "check cudaGetLastError() after the launch" } else { "check what the call returns" };
    // A kernel's stub has the line of its definition.
    let label = Label { name: name.into(), kernel, caller: Some(caller::native(is_chevron.into())) };
    let headline = format!("{name} failed with {code}, which the program never read: {cause}");
    let Some(ticket) = journal::enter(&label.finding(FaultKind::UnreadError, &headline, &format!("\n  {remedy}")))
    else {
        return;
    };
    with_thread(|thread| match thread.unread.iter_mut().find(|(_, known, _)| *known == ticket) {
        Some((.., count)) => *count += 1,
        None => thread.unread.push((status, ticket, 1)),
    });
}
