//! What each kernel takes from a multiprocessor, and how many of its warps then fit. It needs no GPU.

use super::{Direction, Scope, Source};
use crate::{
    Error, Result,
    cell::{Dtype, Shape},
    gpu::Limits,
};

/// The size of a block that nothing in the file gives.
pub const USUAL_THREADS: u32 = 256;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Role {
    pub dtype: Dtype,
    pub direction: Direction,
    /// Whether it may run at the shape.
    pub applies: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct KernelResources {
    pub entry: String,
    /// Absent for a kernel that is not declared as a launch.
    pub role: Option<Role>,
    /// In a block.
    pub threads: u32,
    /// For a thread.
    pub registers: u32,
    /// For a block, static and dynamic together.
    pub shared_bytes: u32,
    /// Spill stores and loads in a thread's code.
    pub spill_bytes: u32,
    /// A thread's stack frame, which holds its spills too.
    pub local_bytes: u32,
    /// Resident warps as a share of the most possible. At 0 the kernel cannot launch.
    pub occupancy: f64,
    /// What stops one more block from fitting: `warps`, `blocks`, `registers` or `shared memory`.
    pub limiter: &'static str,
}

/// One entry for each launch and dtype, and then one for each other kernel. `shape` decides the
/// dynamic shared memory.
pub fn resources(source: &Source, architecture: u32, shape: Shape) -> Result<Vec<KernelResources>> {
    let multiprocessor = Multiprocessor::of(architecture)?;
    let limits = Limits { shared_bytes: multiprocessor.most_shared_bytes_per_block(), ..Limits::typical(architecture) };
    let mut launches = Vec::new();
    for (launch, dtype) in
        source.launches().iter().flat_map(|launch| launch.dtypes.iter().map(move |&dtype| (launch, dtype)))
    {
        let is_sequence = launch.scope == Scope::Sequence;
        let step = if shape.steps.is_some() && !is_sequence { shape.of_recurrence() } else { shape };
        let variables = source.variables(step, dtype, limits);
        let has_sizes = launch.applies(&variables)? && !(is_sequence && launch.exceeds(&variables, limits));
        let shared_bytes = if has_sizes { launch.config(&variables)?.shared_mem_bytes } else { 0 };
        let role =
            Role { dtype, direction: launch.direction, applies: has_sizes && (shape.steps.is_some() || !is_sequence) };
        launches.push((
            launch.entry(dtype),
            role,
            <[u32; 3]>::from(launch.block(&variables)?).iter().product(),
            shared_bytes,
        ));
    }
    let report = source.unit().machine_code(architecture)?.report;
    let describe = |entry: &str, role, threads, dynamic_shared_bytes: u32| {
        let Usage { registers, shared_bytes, spill_bytes, local_bytes } = Usage::parse(&report, entry)
            .ok_or_else(|| Error::Invalid(format!("{}: the entry point {entry} is missing", source.name())))?;
        let entry = demangled(entry);
        let shared_bytes = shared_bytes + dynamic_shared_bytes;
        let (occupancy, limiter) = multiprocessor.occupancy(threads, registers, shared_bytes);
        Ok::<_, Error>(KernelResources {
            entry,
            role,
            threads,
            registers,
            shared_bytes,
            spill_bytes,
            local_bytes,
            occupancy,
            limiter,
        })
    };
    let mut found = Vec::new();
    for (entry, role, threads, shared_bytes) in launches {
        found.push(describe(&entry, Some(role), threads, shared_bytes)?);
    }
    let entries = report.split("Compiling entry function '").skip(1).filter_map(|rest| rest.split('\'').next());
    let mut others: Vec<&str> = entries.filter(|entry| found.iter().all(|known| known.entry != *entry)).collect();
    others.sort();
    let ptx = if others.is_empty() { String::new() } else { source.unit().ptx(architecture)?.text };
    for entry in others {
        found.push(describe(entry, None, launch_bound(&ptx, entry).unwrap_or(USUAL_THREADS), 0)?);
    }
    Ok(found)
}

fn demangled(symbol: &str) -> String {
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let parsed = symbol.starts_with("_Z").then(|| cpp_demangle::Symbol::new(symbol).ok()).flatten();
    parsed.and_then(|parsed| parsed.demangle(&options).ok()).unwrap_or_else(|| symbol.into())
}

/// The threads that `__launch_bounds__` allows.
fn launch_bound(ptx: &str, entry: &str) -> Option<u32> {
    let head = ptx.split_once(&format!(".entry {entry}("))?.1.split('{').next()?;
    head.split_once(".maxntid")?.1.lines().next()?.split(',').map(|size| size.trim().parse::<u32>().ok()).product()
}

/// What `ptxas -v` says of one entry point.
#[derive(Debug, PartialEq)]
struct Usage {
    registers: u32,
    shared_bytes: u32,
    spill_bytes: u32,
    local_bytes: u32,
}

impl Usage {
    fn parse(report: &str, entry: &str) -> Option<Self> {
        let (_, rest) = report.split_once(&format!("Function properties for {entry}\n"))?;
        let own = rest.split("Function properties for").next()?;
        let before = |label: &str| own.split_once(label)?.0.split_whitespace().next_back()?.parse::<u32>().ok();
        Some(Self {
            registers: before("registers")?,
            shared_bytes: before("bytes smem").unwrap_or(0),
            spill_bytes: before("bytes spill stores")? + before("bytes spill loads")?,
            // The first counts the functions that were not inlined too.
            local_bytes: before("bytes cumulative stack size").or_else(|| before("bytes stack frame"))?,
        })
    }
}

/// The limits of one streaming multiprocessor.
#[derive(Debug, Clone, Copy)]
pub struct Multiprocessor {
    pub architecture: u32,
    pub warps: u32,
    pub blocks: u32,
    pub shared_bytes: u32,
}

/// Each of a multiprocessor's four schedulers has its own quarter of the registers.
const SCHEDULERS: u32 = 4;
const REGISTERS_PER_SCHEDULER: u32 = 16 << 10;
/// A warp gets its registers in multiples of this.
const REGISTER_UNIT: u32 = 256;

impl Multiprocessor {
    pub const KNOWN: [Self; 11] = [
        Self::new(75, 32, 16, 64),
        Self::new(80, 64, 32, 164),
        Self::new(86, 48, 16, 100),
        Self::new(87, 48, 16, 164),
        Self::new(89, 48, 24, 100),
        Self::new(90, 64, 32, 228),
        Self::new(100, 64, 32, 228),
        Self::new(103, 64, 32, 228),
        Self::new(110, 48, 24, 228),
        Self::new(120, 48, 24, 100),
        Self::new(121, 48, 24, 100),
    ];

    const fn new(architecture: u32, warps: u32, blocks: u32, shared_kibibytes: u32) -> Self {
        Self { architecture, warps, blocks, shared_bytes: shared_kibibytes << 10 }
    }

    pub fn of(architecture: u32) -> Result<Self> {
        Self::KNOWN.into_iter().find(|known| known.architecture == architecture).ok_or_else(|| {
            let known = Self::KNOWN.map(|known| format!("sm_{}", known.architecture)).join(", ");
            Error::Invalid(format!("the limits of sm_{architecture} are not known; these are: {known}"))
        })
    }

    /// From sm_80 on, the driver keeps 1 KiB of each block's shared memory for itself.
    fn reserved_shared_bytes(self) -> u32 {
        if self.architecture >= 80 { 1024 } else { 0 }
    }

    fn most_shared_bytes_per_block(self) -> u32 {
        self.shared_bytes - self.reserved_shared_bytes()
    }

    /// The share of warps that are resident, and what limits it. Of equal limits, it names the one hardest to lift.
    pub fn occupancy(self, threads: u32, registers: u32, shared_bytes: u32) -> (f64, &'static str) {
        let warps = threads.div_ceil(32).max(1);
        let warp_registers = (32 * registers.max(1)).next_multiple_of(REGISTER_UNIT);
        let unit = if self.architecture >= 80 { 128 } else { 256 };
        let block_shared = (shared_bytes + self.reserved_shared_bytes()).next_multiple_of(unit);
        let limits = [
            (self.blocks, "blocks"),
            (REGISTERS_PER_SCHEDULER / warp_registers * SCHEDULERS / warps, "registers"),
            (self.shared_bytes.checked_div(block_shared).unwrap_or(u32::MAX), "shared memory"),
        ];
        let tighter =
            |least: (u32, &'static str), next: (u32, &'static str)| if next.0 < least.0 { next } else { least };
        let (blocks, limiter) = limits.into_iter().fold((self.warps / warps, "warps"), tighter);
        (f64::from(blocks * warps) / f64::from(self.warps), limiter)
    }
}

#[cfg(test)]
mod tests {
    use super::Usage;

    #[test]
    fn each_entry_gets_its_own_figures() {
        let report = "ptxas info    : Function properties for long_f32\n\
            \x20   64 bytes stack frame, 12 bytes spill stores, 20 bytes spill loads\n\
            ptxas info    : Used 255 registers, used 0 barriers, 80 bytes cumulative stack size\n\
            ptxas info    : Function properties for g_f32\n\
            \x20   8 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\n\
            ptxas info    : Used 56 registers, used 1 barriers, 4096 bytes smem\n";
        let usage = |registers, shared_bytes, spill_bytes, local_bytes| {
            Some(Usage { registers, shared_bytes, spill_bytes, local_bytes })
        };
        assert_eq!(Usage::parse(report, "long_f32"), usage(255, 0, 32, 80));
        assert_eq!(Usage::parse(report, "g_f32"), usage(56, 4096, 0, 8));
        assert_eq!(Usage::parse(report, "g_f64"), None);
    }
}
