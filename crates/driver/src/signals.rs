//! Catches the host's accesses to device memory, and to pages that the device may still be using.

use std::{
    cell::Cell,
    ffi::{c_int, c_void},
    mem, ptr,
    sync::RwLock,
};

use lltm_protocol::{Access, Fault, FaultKind};

use super::{
    caller::{self, at, place_in},
    context,
    export::without_panic,
    heap::heap,
    journal,
    mapping::{self, Sharing},
    order,
    work::describe_byte,
};

/// The handler that ours replaced, which gets every other fault.
static EARLIER: RwLock<Option<libc::sigaction>> = RwLock::new(None);

thread_local! {
    static IS_PASSING_ON: Cell<bool> = const { Cell::new(false) };
}

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// It is called often, since the program may install a handler of its own at any time.
pub fn install() {
    // SAFETY: zeros are a valid sigaction, and the handler has the signature that SA_SIGINFO asks for.
    unsafe {
        let mut ours: libc::sigaction = mem::zeroed();
        let mut earlier: libc::sigaction = mem::zeroed();
        ours.sa_sigaction = handle as Handler as usize;
        // It runs on the thread's own stack, since a report needs more room than a signal stack has.
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_NODEFER;
        if libc::sigaction(libc::SIGSEGV, &ours, &mut earlier) == 0
            && earlier.sa_sigaction != ours.sa_sigaction
            && let Ok(mut kept) = EARLIER.write()
        {
            *kept = Some(earlier);
        }
    }
}

#[cfg(target_arch = "x86_64")]
fn access_in(context: &libc::ucontext_t) -> Option<Access> {
    const WRITE: i64 = 2;
    Some(if context.uc_mcontext.gregs[libc::REG_ERR as usize] & WRITE == 0 { Access::Read } else { Access::Write })
}

#[cfg(not(target_arch = "x86_64"))]
fn access_in(_: &libc::ucontext_t) -> Option<Access> {
    None
}

fn report_device_access(address: u64, access: Option<Access>) {
    let allocation = heap().allocation_at(address);
    let (byte, allocated) = describe_byte(address, allocation.as_deref(), "device memory");
    let place = caller::of_host_code();
    let message = format!(
        "{} by the host of {byte}, which is on the device\n  in host code{}{allocated}\n  \
         copy it with cudaMemcpy, or allocate it with cudaMallocManaged",
        access.map_or("access", Access::name),
        at(place.clone()),
    );
    let mut fault = Fault::new(FaultKind::HostAccess, message);
    place_in(&mut fault, place);
    journal::report(&fault);
}

/// The fault is the thread's own doing, in the program's code, so it holds none of the emulator's locks.
extern "C" fn handle(signal: c_int, information: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel gives both, and errno is the thread's own.
    let (is_fault, address, access, errno) = unsafe {
        let address = (*information).si_addr() as u64;
        ((*information).si_code > 0, address, access_in(&*context.cast()), *libc::__errno_location())
    };
    match mapping::sharing_at(address).filter(|_| is_fault) {
        Some(Sharing::WithHost) => {
            // A forked child may have inherited a held lock.
            if context::is_forked() || without_panic(|| order::host_touched(address, access)).is_none() {
                order::open_stray(address);
            }
            // SAFETY: as above.
            unsafe { *libc::__errno_location() = errno };
            return;
        }
        Some(Sharing::DeviceOnly) if !context::is_forked() => {
            without_panic(|| report_device_access(address, access));
        }
        _ => {}
    }
    // A handler that came after ours, and then before it again, may raise the signal to pass it back.
    let is_returned = IS_PASSING_ON.replace(true) && !is_fault;
    let earlier = EARLIER.try_read().ok().and_then(|earlier| *earlier).filter(|_| !is_returned);
    // SAFETY: the earlier handler is called as its flags say.
    unsafe {
        match earlier.filter(|earlier| ![libc::SIG_DFL, libc::SIG_IGN].contains(&earlier.sa_sigaction)) {
            Some(earlier) if earlier.sa_flags & libc::SA_RESETHAND != 0 && is_fault => {
                libc::sigaction(signal, &earlier, ptr::null_mut());
            }
            Some(earlier) if earlier.sa_flags & libc::SA_SIGINFO != 0 => {
                mem::transmute::<usize, Handler>(earlier.sa_sigaction)(signal, information, context);
            }
            Some(earlier) => mem::transmute::<usize, extern "C" fn(c_int)>(earlier.sa_sigaction)(signal),
            None => {
                libc::signal(signal, libc::SIG_DFL);
                // A fault happens again when this returns.
                if !is_fault {
                    libc::raise(signal);
                }
            }
        }
    }
    IS_PASSING_ON.set(false);
}
