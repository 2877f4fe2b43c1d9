//! The virtual GPU's driver inside this process, where it runs kernels on CPU tensors and needs no CUDA half.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    ffi::{CStr, CString},
    sync::LazyLock,
};

use libloading::Library;

use super::{
    Target, driver, known_tools,
    library::memory_file,
    virtual_gpu::{
        self, Card, Fault, Options, Profiling, Sample,
        control::{
            Assembler, Declaration, ENTRY_POINT, EntryPoint, Extent, Findings, LibraryWork, Reply, Request, Totals,
        },
    },
};
use crate::{Error, Result};

/// How launches run while they are observed. [`Options`] explains each field.
#[derive(Debug, Clone, Copy, Default)]
pub struct Observation {
    pub profiling: Profiling,
    pub skips_blocks: bool,
    /// The one that times are estimated for, which must be the target's.
    pub card: Option<Card>,
    pub exact: bool,
    pub keeps_going: bool,
    pub sampled: Option<Sample>,
}

impl Observation {
    /// Counts that follow the machine code, with times if there is a card.
    pub fn profile(card: Option<Card>, skips_blocks: bool) -> Self {
        let profiling = if card.is_some() { Profiling::Estimate } else { Profiling::MachineCode };
        Self { profiling, skips_blocks, card, ..Self::default() }
    }
}

thread_local! {
    static OBSERVATION: Cell<Observation> = Cell::default();
    /// An error keeps only its text on its way through libtorch.
    static LAST_FAULT: RefCell<Option<Fault>> = const { RefCell::new(None) };
}

pub struct Emulator {
    entry_point: EntryPoint,
    _library: Library,
}

impl Emulator {
    /// Its soname is `libcuda.so`, so cudarc finds it from now on, ahead of any real driver.
    pub(super) fn load() -> Result<Self> {
        let trouble = |cause: libloading::Error| Error::Unavailable(format!("cannot load the emulator: {cause:?}"));
        // SAFETY: the library is ours, and speaks the same protocol.
        unsafe {
            let library = Library::new(memory_file(virtual_gpu::IN_PROCESS_DRIVER)?).map_err(trouble)?;
            Ok(Self { entry_point: *library.get(ENTRY_POINT).map_err(trouble)?, _library: library })
        }
    }

    fn ask(&self, request: &Request) -> Result<Reply> {
        let refusal =
            |cause: &dyn std::fmt::Display| Error::Invalid(format!("the emulator refused a request: {cause}"));
        let request = serde_json::to_vec(request).map_err(|cause| refusal(&cause))?;
        let request = CString::new(request).map_err(|cause| refusal(&cause))?;
        // SAFETY: the request ends with a zero. So does the reply, which lives until this thread's next request.
        let reply = unsafe { CStr::from_ptr((self.entry_point)(request.as_ptr())) };
        match serde_json::from_slice(reply.to_bytes()).map_err(|cause| refusal(&cause))? {
            Reply::Refused(cause) => Err(refusal(&cause)),
            reply => Ok(reply),
        }
    }

    /// What this thread has launched and filled.
    pub fn totals(&self) -> Result<Totals> {
        Ok(if let Reply::Totals(totals) = self.ask(&Request::Totals)? { totals } else { Totals::default() })
    }

    fn take_findings(&self, request: &Request) -> Result<Findings> {
        Ok(if let Reply::Findings(findings) = self.ask(request)? { *findings } else { Findings::default() })
    }
}

impl Target {
    /// Says all the memory that this thread's next launches may touch, and the seconds that they may take beside the
    /// time limit. A GPU needs neither.
    ///
    /// # Safety
    /// Each extent that is not sparse stays valid for those launches.
    pub unsafe fn declare(self, extents: impl FnOnce() -> Vec<Extent>, allowance: f64) -> Result<()> {
        let Self::Emulator { checked, time_limit, card } = self else { return Ok(()) };
        LAST_FAULT.set(None);
        let Observation { profiling, skips_blocks, exact, keeps_going, sampled, .. } = OBSERVATION.get();
        // A sample skips the blocks that would write what its own read.
        let checked = checked && sampled.is_none() && !skips_blocks;
        let time_limit = time_limit + allowance;
        let options = Some(Options {
            checked,
            time_limit,
            profiling,
            skips_blocks,
            exact,
            keeps_going,
            sampled,
            ..Options::default()
        });
        let assembler = assembler()?;
        let declaration =
            Declaration { options, card: Some(card), assembler, extents: Some(extents()), host_tensors: true };
        driver::emulator()?.ask(&Request::Declare(declaration)).map(drop)
    }

    /// The emulator's account of a call that has just failed, if it has one.
    pub(super) fn explain(self, error: Error) -> Error {
        let reply = self.gpu_index().is_none().then(|| driver::emulator()?.ask(&Request::TakeFault));
        let Some(Ok(Reply::Fault(Some(fault)))) = reply else { return error };
        let error = if fault.is_limitation() { Error::Invalid } else { Error::Failed }(fault.message.clone());
        LAST_FAULT.set(Some(fault));
        error
    }
}

/// Only a profile needs it, and finding it takes a while.
fn assembler() -> Result<Option<Assembler>> {
    static FOUND: LazyLock<Result<Option<Assembler>>> = LazyLock::new(|| Ok(virtual_gpu::assembler(&known_tools())?));
    if OBSERVATION.get().profiling >= Profiling::MachineCode { FOUND.clone() } else { Ok(None) }
}

/// Adds one of libtorch's launches to the estimates that are being observed, if any are.
pub fn note_library(work: impl FnOnce() -> LibraryWork) -> Result<()> {
    let Some(card) = OBSERVATION.get().card else { return Ok(()) };
    driver::emulator()?.ask(&Request::EstimateLibrary(card, work())).map(drop)
}

/// Makes every launch fail from now on, those that other threads are running too.
pub fn abandon_launches() {
    driver::loaded_emulator().map(|emulator| emulator.ask(&Request::Abandon));
}

/// The emulator's fault that ended this thread's last pass, if one did.
pub fn last_fault() -> Option<Fault> {
    LAST_FAULT.with_borrow(Clone::clone)
}

/// Gives what the emulator found in this thread's launches during `work`; nothing if they went elsewhere.
pub fn observe<T>(observation: Observation, work: impl FnOnce() -> T) -> Result<(T, Findings)> {
    take(&Request::TakeFindings)?;
    let outer = OBSERVATION.replace(observation);
    let value = work();
    OBSERVATION.set(outer);
    Ok((value, take(&Request::TakeFindings)?))
}

/// What a card survives, of this thread's launches since the last call. It may be called within [`observe`].
pub fn take_warnings() -> Result<Vec<Fault>> {
    Ok(take(&Request::TakeWarnings)?.warnings)
}

fn take(request: &Request) -> Result<Findings> {
    driver::loaded_emulator().map_or_else(|| Ok(Findings::default()), |emulator| emulator.take_findings(request))
}
