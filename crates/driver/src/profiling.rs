//! Runs a launch so that its profile follows its machine code.

use std::sync::Arc;

use lltm_estimate::{MachineCode, Subject};
use lltm_executor::{Kernel, Memory};
use lltm_protocol::{KernelProfile, Launch, Outcome, Profiling};

use super::{functions::Function, journal, status::Result};

/// Without it, a profile counts the PTX alone, and nothing can be estimated or sampled.
pub fn machine_code_for(function: &Function, launch: &Launch) -> Result<Option<Arc<MachineCode>>> {
    if launch.options.profiling < Profiling::MachineCode {
        return Ok(None);
    }
    let code = function.machine_code();
    if code.is_none() && (launch.options.profiling == Profiling::Estimate || launch.options.skips_blocks) {
        return Err(journal::unavailable(&format!(
            "--card and --sample need the machine code of {}, and ptxas or nvdisasm is missing or failed; both must \
             be beside nvcc (pip install nvidia-cuda-nvdisasm)",
            function.kernel.short_name()
        )));
    }
    Ok(code)
}

/// There is a profile if the launch's options ask for one.
pub fn run(
    kernel: &Kernel,
    code: Option<&MachineCode>,
    launch: &Launch,
    memory: &Memory,
) -> (Outcome, Option<KernelProfile>) {
    let subject = code.map(|code| {
        let static_shared_bytes = kernel.static_shared_bytes();
        let known =
            lltm_estimate::Kernel { name: kernel.name(), code, static_shared_bytes, may_poll: kernel.may_poll() };
        Subject::new(known, launch, |places| kernel.busy_blocks(launch, memory, places))
    });
    let traced = subject.as_ref().map(|subject| Launch { tracing: subject.tracing(), ..launch.clone() });
    let mut outcome = kernel.run(traced.as_ref().unwrap_or(launch), memory);
    let profile = outcome.trace.take().map(|trace| match subject.filter(|_| outcome.fault.is_none()) {
        Some(subject) => {
            subject.profile(trace, &Vec::from_iter(memory.live().iter().map(|found| found.start..found.end())))
        }
        None => trace.profile(kernel.name()),
    });
    (outcome, profile)
}
