//! The C boundary: exported names, the runtime's last error, and panics.

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
};

use super::{
    blas, journal,
    status::{Result, Status},
    unread,
};

/// Exports each body under each of its names. With `also "SUFFIX";` first, every name is exported with that suffix
/// too, which is how a program asks for per-thread default streams.
macro_rules! export {
    (@one $name:expr, ($($argument:ident: $type:ty),* $(,)?), $body:block) => {
        const _: () = {
            #[unsafe(export_name = $name)]
            extern "C" fn exported($($argument: $type),*) -> u32 {
                $crate::export::call($name, || $body)
            }
        };
    };
    (also $suffix:literal; $(fn $($name:ident)|+ ($($arguments:tt)*) $body:block)*) => {
        $(export!(@each ["", $suffix], [$($name)+], ($($arguments)*), $body);)*
    };
    (@each $suffixes:tt, [$($name:ident)+], $arguments:tt, $body:block) => {
        $(export!(@suffixed $suffixes, $name, $arguments, $body);)+
    };
    (@suffixed [$($suffix:literal),+], $name:ident, $arguments:tt, $body:block) => {
        $(export!(@one concat!(stringify!($name), $suffix), $arguments, $body);)+
    };
    ($(fn $($name:ident)|+ ($($arguments:tt)*) $body:block)*) => {
        $(export!(@each [""], [$($name)+], ($($arguments)*), $body);)*
    };
}

thread_local! {
    static CURRENT_CALL: Cell<&'static str> = const { Cell::new("") };
    static LAST_ERROR: Cell<Option<Status>> = const { Cell::new(None) };
}

pub fn call(name: &'static str, body: impl FnOnce() -> Result) -> u32 {
    let outer = CURRENT_CALL.replace(name);
    let result = without_panic(body).unwrap_or(Err(Status::Unknown));
    if name.trim_start_matches('_').starts_with("cuda") && !matches!(result, Ok(()) | Err(Status::NotReady)) {
        LAST_ERROR.set(result.err());
    }
    without_panic(|| unread::note_result(plain_call_name(), result.err()));
    CURRENT_CALL.set(outer);
    result.err().map_or(0, |status| if name.starts_with("cublas") { blas::status_code(status) } else { status as u32 })
}

pub fn without_panic<T>(body: impl FnOnce() -> T) -> Option<T> {
    let result = catch_unwind(AssertUnwindSafe(body)).ok();
    if result.is_none() {
        journal::unsupported("the emulator itself failed; please report this as a bug");
    }
    result
}

pub fn current_call() -> &'static str {
    CURRENT_CALL.get()
}

/// As the program's source spells it.
pub fn plain_call_name() -> &'static str {
    current_call().trim_start_matches('_').split('_').next().unwrap_or_default()
}

/// cuBLAS uses the runtime, so it too makes a context current by itself.
pub fn is_runtime_call() -> bool {
    current_call().trim_start_matches('_').starts_with("cuda") || current_call().starts_with("cublas")
}

pub fn wants_per_thread_stream() -> bool {
    current_call().ends_with("_ptsz") || current_call().ends_with("_ptds")
}

/// For the few errors that the runtime and the driver number differently.
pub fn by_interface(runtime: Status, driver: Status) -> Status {
    if is_runtime_call() { runtime } else { driver }
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> u32 {
    unread::mark_read();
    LAST_ERROR.take().map_or(0, |status| status as u32)
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> u32 {
    unread::mark_read();
    LAST_ERROR.get().map_or(0, |status| status as u32)
}
