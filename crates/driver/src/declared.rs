//! The control entry point, and what each thread has declared through it.

use std::{
    cell::RefCell,
    ffi::{CString, c_char},
    sync::{Arc, Mutex},
};

use lltm_executor::{Contents, Memory};
use lltm_protocol::{
    Card, Fault, KernelProfile, Options, Outcome, Profiling, Severity,
    control::{Assembler, Declaration, Extent, ExtentContents, Findings, LibraryWork, Reply, Request, Totals},
};

use super::{
    export::without_panic,
    heap,
    journal::{self, session},
    lock,
    pointers::In,
};

#[derive(Default)]
struct Thread {
    card: Option<Card>,
    assembler: Option<Assembler>,
    options: Option<Options>,
    memory: Option<Memory>,
    host_tensors: bool,
    /// Shared with queued launches, which another thread may run.
    findings: Arc<Mutex<Findings>>,
    totals: Totals,
    reply: CString,
}

thread_local! {
    static THREAD: RefCell<Thread> = RefCell::default();
}

/// Exit handlers call CUDA after the thread's own variables are gone.
fn with_thread<T: Default>(action: impl FnOnce(&mut Thread) -> T) -> T {
    THREAD.try_with(|thread| action(&mut thread.borrow_mut())).unwrap_or_default()
}

pub fn card() -> Card {
    with_thread(|thread| thread.card).or_else(|| Some(session()?.card)).unwrap_or(Card::H100)
}

pub fn assembler() -> Option<Assembler> {
    with_thread(|thread| thread.assembler.clone()).or_else(|| session()?.assembler.clone())
}

pub fn options() -> Options {
    with_thread(|thread| thread.options).or_else(journal::options).unwrap_or_default()
}

pub fn memory() -> Option<Memory> {
    with_thread(|thread| thread.memory.clone())
}

/// Without a session there are no device tensors.
pub fn has_host_tensors() -> bool {
    session().is_none() || with_thread(|thread| thread.host_tensors)
}

pub fn findings() -> Arc<Mutex<Findings>> {
    with_thread(|thread| thread.findings.clone())
}

pub fn count(change: impl FnOnce(&mut Totals)) {
    with_thread(|thread| change(&mut thread.totals));
}

pub fn add_fault(fault: Fault) {
    lock(&findings()).fault.get_or_insert(fault);
}

pub fn add_outcome(findings: &mut Findings, outcome: Outcome) {
    findings.fault = findings.fault.take().or(outcome.fault);
    findings.instructions += outcome.instructions;
    for found in outcome.survived {
        let known = if found.severity == Severity::Warning { &mut findings.warnings } else { &mut findings.survived };
        if !known.iter().any(|known| known.is_same_defect(&found)) {
            known.push(found);
        }
    }
    for approximation in outcome.approximations {
        if !findings.approximations.contains(&approximation) {
            findings.approximations.push(approximation);
        }
    }
    findings.approximations.sort_by(|first, second| second.bound.total_cmp(&first.bound));
}

pub fn add_profile(findings: &Mutex<Findings>, launch: KernelProfile) {
    journal::record_profile(launch.clone());
    lock(findings).profile.add(launch);
}

/// Does nothing unless times are being estimated.
pub fn estimate_library(work: &LibraryWork) {
    if let Some(launch) = lltm_estimate::library(card(), work).filter(|_| options().profiling == Profiling::Estimate) {
        add_profile(&findings(), launch);
    }
}

/// `Memory` holds no overlaps, and one tensor may be given as two arguments.
fn join_overlaps(mut extents: Vec<Extent>) -> Vec<Extent> {
    extents.retain(|extent| extent.bytes > 0);
    extents.sort_by_key(|extent| extent.start);
    extents.dedup_by(|next, kept| {
        let overlaps = next.start < kept.start + kept.bytes;
        if overlaps {
            kept.bytes = kept.bytes.max(next.start + next.bytes - kept.start);
            kept.name = format!("{} or {}", kept.name, next.name);
            if kept.contents != next.contents {
                kept.contents = ExtentContents::Initialised;
            }
        }
        overlaps
    });
    extents
}

fn memory_of(extents: Vec<Extent>) -> Memory {
    let mut memory = Memory::default();
    for Extent { name, start, bytes, contents } in join_overlaps(extents) {
        let contents = match contents {
            ExtentContents::Uninitialised => Contents::Uninitialised,
            ExtentContents::Initialised => Contents::Initialised,
            ExtentContents::ReadOnly => Contents::ReadOnly,
            ExtentContents::Sparse => Contents::Sparse,
        };
        // SAFETY: whoever declares an extent promises that it is there for the launches that follow.
        memory.insert(unsafe { heap::allocation(start..start + bytes, &name, contents, None) });
    }
    memory
}

fn declare(Declaration { options, card, assembler, extents, host_tensors }: Declaration) -> Result<Reply, String> {
    if let Some(extent) = extents.iter().flatten().find(|extent| extent.start.checked_add(extent.bytes).is_none()) {
        return Err(format!("{} ends beyond the last address", extent.name));
    }
    with_thread(|thread| {
        (thread.card, thread.options, thread.host_tensors) = (card, options, host_tensors);
        thread.assembler = assembler;
        thread.memory = extents.map(memory_of);
    });
    Ok(Reply::Done)
}

fn answer(request: &In<u8>) -> Result<Reply, String> {
    let text = request.text().map_err(|_| "the request is not text")?;
    match serde_json::from_str(text).map_err(|cause| cause.to_string())? {
        Request::Declare(declaration) => declare(declaration),
        Request::Forget => declare(Declaration::default()),
        Request::TakeFindings => Ok(Reply::Findings(Box::new(std::mem::take(&mut lock(&findings()))))),
        Request::TakeFault => Ok(Reply::Fault(lock(&findings()).fault.take())),
        Request::TakeWarnings => {
            let warnings = std::mem::take(&mut lock(&findings()).warnings);
            Ok(Reply::Findings(Box::new(Findings { warnings, ..Findings::default() })))
        }
        Request::Totals => Ok(Reply::Totals(with_thread(|thread| thread.totals))),
        Request::EstimateLibrary(card, work) => {
            lltm_estimate::library(card, &work).into_iter().for_each(|launch| add_profile(&findings(), launch));
            Ok(Reply::Done)
        }
        Request::Abandon => {
            lltm_executor::abandon_launches();
            Ok(Reply::Done)
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn lltm_emulator_control(request: In<u8>) -> *const c_char {
    let reply = without_panic(|| answer(&request)).unwrap_or_else(|| Err("the emulator failed".into()));
    let text = serde_json::to_vec(&reply.unwrap_or_else(Reply::Refused)).unwrap_or_default();
    let kept = with_thread(|thread| {
        thread.reply = CString::new(text).unwrap_or_default();
        Some(thread.reply.as_ptr())
    });
    kept.unwrap_or(c"".as_ptr())
}
