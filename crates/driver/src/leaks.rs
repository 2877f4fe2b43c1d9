//! Warns of memory that was never freed.

use std::{
    collections::BTreeMap,
    ffi::{c_int, c_void},
};

use lltm_protocol::{Fault, FaultKind};

use super::{
    caller::{at, place_in},
    context::{self, Device},
    export::without_panic,
    heap::{Kind, heap},
    hooks,
    journal::{self, session},
};

/// A small program may well leave its few buffers to the system.
const LEAST_BYTES_AT_EXIT: u64 = 1 << 20;
/// Looking up a place is slow, so only the largest blocks get one.
const MOST_PLACED: usize = 256;

/// Reports the live blocks of one device or of all, if they have at least so many bytes.
fn report(device: Option<Device>, least_bytes: u64, occasion: &str) {
    // libtorch keeps its blocks on purpose.
    if session().is_none() || hooks::are_attached() {
        return;
    }
    let mut blocks: Vec<_> = heap().live().map(|(block, caller)| (block, caller.clone())).collect();
    blocks.retain(|(block, _)| {
        block.kind.sharing().is_some() && block.kind != Kind::Reserved && device.is_none_or(|one| one == block.device)
    });
    let bytes: u64 = blocks.iter().map(|(block, _)| block.bytes).sum();
    if bytes < least_bytes {
        return;
    }
    blocks.sort_by_key(|(block, _)| std::cmp::Reverse(block.bytes));
    let mut by_place: BTreeMap<Option<String>, u64> = BTreeMap::new();
    for (block, caller) in blocks.iter().take(MOST_PLACED) {
        *by_place.entry(caller.as_ref().and_then(|caller| caller())).or_default() += block.bytes;
    }
    let Some((place, most)) = by_place.into_iter().max_by_key(|&(_, bytes)| bytes) else { return };
    let count = if blocks.len() == 1 { "1 allocation".into() } else { format!("{} allocations", blocks.len()) };
    let mut message = format!("leak: {bytes} bytes in {count} had not been freed at {occasion}");
    if place.is_some() {
        message += &format!("\n  {most} of them come from one call{}", at(place.clone()));
    }
    let mut fault = Fault::new(FaultKind::Leak, message);
    place_in(&mut fault, place);
    journal::report(&fault);
}

pub fn report_at_reset(device: Device) {
    report(Some(device), 1, "cudaDeviceReset");
}

extern "C" fn report_at_exit(status: c_int, _: *mut c_void) {
    // A program that gives up, or whose device has failed, need not tidy up.
    if status == 0 && context::is_in_use() && Device::all().all(|device| device.healthy().is_ok()) {
        without_panic(|| report(None, LEAST_BYTES_AT_EXIT, "the program's exit"));
    }
}

/// A handler that is added while a preloaded library starts runs after the destructors of all libraries.
extern "C" fn watch_exit() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    // SAFETY: this library is never unloaded.
    unsafe { on_exit(report_at_exit, std::ptr::null_mut()) };
}

#[used]
#[unsafe(link_section = ".init_array")]
static WATCH_EXIT: extern "C" fn() = watch_exit;
