//! Loads the hooks into a process that has libtorch's CUDA half. Their `services.h` is the other side.

mod compile;

use std::{
    ffi::{CStr, CString, OsStr, c_char, c_void},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use lltm_executor::{Allocation, Contents};
use lltm_protocol::{Fault, FaultKind, control::Hooks};

use super::{
    Handle,
    export::call,
    heap::heap,
    journal::{self, session},
    pointers::{In, Out},
    queue::{self, Operation},
    status::{Result, Status},
};

#[repr(C)]
struct Services {
    run_if_idle: extern "C" fn(Handle, extern "C" fn(usize), usize, Out<bool>) -> u32,
    submit: extern "C" fn(Handle, extern "C" fn(usize) -> In<u8>, extern "C" fn(usize), usize) -> u32,
    mark_written: extern "C" fn(u64, u64),
    take_over: extern "C" fn(u64),
    hand_out: extern "C" fn(u64, u64, In<u8>),
    take_back: extern "C" fn(u64),
    report_unsupported: extern "C" fn(In<u8>),
}

static SERVICES: Services =
    Services { run_if_idle, submit, mark_written, take_over, hand_out, take_back, report_unsupported };

/// A library with kernels has been loaded since the last look.
static IS_WORTH_LOOKING: AtomicBool = AtomicBool::new(false);
/// Holds `lltm_hooks_before_allocation`.
static ATTACHED: OnceLock<Result<extern "C" fn()>> = OnceLock::new();

pub fn notice_new_library() {
    IS_WORTH_LOOKING.store(true, Relaxed);
}

/// The folder of libtorch's libraries, if this process has loaded the one for CUDA.
fn libtorch_folder() -> Option<PathBuf> {
    let mut folder = [0_u8; libc::PATH_MAX as usize + 1];
    // SAFETY: with RTLD_NOLOAD, nothing is loaded. The buffer has room for any path.
    let is_loaded = unsafe {
        let library = libc::dlopen(c"libtorch_cuda.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        !library.is_null() && libc::dlinfo(library, libc::RTLD_DI_ORIGIN, folder.as_mut_ptr().cast()) == 0
    };
    let folder = CStr::from_bytes_until_nul(&folder).ok().filter(|_| is_loaded)?;
    let folder = Path::new(OsStr::from_bytes(folder.to_bytes()));
    Some(folder.canonicalize().unwrap_or_else(|_| folder.into()))
}

fn load(libtorch: &Path, hooks: &Hooks) -> std::result::Result<extern "C" fn(), String> {
    let library = compile::library_for(libtorch, hooks)?;
    let path = CString::new(library.as_os_str().as_bytes()).map_err(|cause| cause.to_string())?;
    // SAFETY: the library has the functions of services.h. Their messages, and the loader's, are C strings.
    unsafe {
        let text = |message: *const c_char| CStr::from_ptr(message).to_string_lossy().into_owned();
        let found = |address: *mut c_void| match address.is_null() {
            true => Err(format!("{}; delete that file to have it compiled again", text(libc::dlerror()))),
            false => Ok(address),
        };
        let library = found(libc::dlopen(path.as_ptr(), libc::RTLD_NOW))?;
        let attach: extern "C" fn(&'static Services) -> *const c_char =
            std::mem::transmute(found(libc::dlsym(library, c"lltm_hooks_attach".as_ptr()))?);
        let before_allocation: extern "C" fn() =
            std::mem::transmute(found(libc::dlsym(library, c"lltm_hooks_before_allocation".as_ptr()))?);
        let refusal = attach(&SERVICES);
        if refusal.is_null() { Ok(before_allocation) } else { Err(text(refusal)) }
    }
}

pub fn attach() -> Result {
    if ATTACHED.get().is_none()
        && IS_WORTH_LOOKING.load(Relaxed)
        && let Some(session) = session()
    {
        if let Some(libtorch) = libtorch_folder() {
            let report = |cause| journal::unavailable(&format!("PyTorch cannot use the virtual GPU: {cause}"));
            ATTACHED.get_or_init(|| load(&libtorch, &session.hooks).map_err(report));
        } else {
            IS_WORTH_LOOKING.store(false, Relaxed);
        }
    }
    ATTACHED.get().map_or(Ok(()), |attached| attached.map(drop))
}

pub fn before_allocation() {
    if let Some(Ok(notify)) = ATTACHED.get() {
        notify();
    }
}

/// The hooks' work counts as the runtime's launches do.
const AS_LAUNCH: &str = "cudaLaunchKernel";

extern "C" fn run_if_idle(stream: Handle, work: extern "C" fn(usize), data: usize, ran: Out<bool>) -> u32 {
    call(AS_LAUNCH, || ran.set(queue::run_if_idle(queue::resolve(stream)?, &|| work(data))?))
}

struct Owned {
    data: usize,
    release: extern "C" fn(usize),
}

impl Drop for Owned {
    fn drop(&mut self) {
        (self.release)(self.data);
    }
}

extern "C" fn submit(
    stream: Handle,
    work: extern "C" fn(usize) -> In<u8>,
    release: extern "C" fn(usize),
    data: usize,
) -> u32 {
    let owned = Arc::new(Owned { data, release });
    call(AS_LAUNCH, || {
        let stream = queue::resolve(stream)?;
        let run = move || {
            if let Ok(message) = work(owned.data).c_string() {
                journal::record_fault(&Fault::new(FaultKind::Assertion, message.to_string_lossy()));
                stream.device.fail(Status::Assertion);
            }
        };
        queue::submit(stream, Operation::Work(Arc::new(run)))
    })
}

extern "C" fn mark_written(start: u64, bytes: u64) {
    if let Some(view) = heap().view_of(start) {
        view.mark_written(start, bytes);
    }
}

extern "C" fn take_over(start: u64) {
    if let Some(view) = heap().view_of(start) {
        view.remove(start);
    }
}

extern "C" fn hand_out(start: u64, bytes: u64, name: In<u8>) {
    if let Some(view) = heap().view_of(start) {
        // SAFETY: it is part of a block, and those stay mapped.
        view.insert(unsafe { Allocation::new(start, bytes, name.text().unwrap_or_default(), Contents::Uninitialised) });
    }
}

extern "C" fn take_back(start: u64) {
    if let Some(view) = heap().view_of(start) {
        view.free(start);
    }
}

extern "C" fn report_unsupported(what: In<u8>) {
    journal::unsupported(what.text().unwrap_or_default());
}
