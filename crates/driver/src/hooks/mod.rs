//! Loads the hooks into a process that has libtorch's CUDA half.

mod compile;
mod services;

use std::{
    ffi::{CStr, CString, OsStr, c_char, c_void},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use lltm_protocol::control::Hooks;

use self::services::{SERVICES, Services};
use super::{
    journal::{self, session},
    python,
    status::Result,
};

const AT_EXIT: &CStr = match CStr::from_bytes_with_nul(concat!(include_str!("at_exit.py"), "\0").as_bytes()) {
    Ok(source) => source,
    Err(_) => panic!("the source has a null byte"),
};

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
            ATTACHED.get_or_init(|| {
                python::run_soon(AT_EXIT);
                load(&libtorch, &session.hooks).map_err(report)
            });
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

pub fn are_attached() -> bool {
    ATTACHED.get().is_some()
}
