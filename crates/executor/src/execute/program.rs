//! A kernel and the functions that it calls, decoded into one list of operations.

use std::ops::Range;

use lltm_protocol::trace::Role;

use super::{
    calls::Call,
    context::{Context, Step},
    poisoning::Flow,
    registers::{Registers, Slot},
    special::Special,
    warp::Collective,
};
use crate::{checks::Site, ptx::Location};

#[derive(Default)]
pub struct Program {
    /// Lanes at the lowest index run first, so the order of this list decides where they meet again.
    pub operations: Vec<Operation>,
    /// One for each operation.
    pub origins: Vec<Origin>,
    /// One for each operation.
    pub flows: Vec<Flow>,
    /// For each operation, whether it begins a basic block.
    pub leaders: Vec<bool>,
    /// The kernel's own is the last.
    pub routines: Vec<Routine>,
    pub sites: Vec<Site>,
    pub approximate: Vec<ApproximateSite>,
    pub rows: usize,
    pub predicates: usize,
    pub constants: Vec<(Slot, u64)>,
    pub specials: Vec<(Slot, Special)>,
    pub parameters: Vec<Range<usize>>,
    /// The offsets of the parameters' words that [`Provenance`](crate::checks::Provenance) counts.
    pub pointer_offsets: Vec<usize>,
    pub shared_arrays: Vec<SharedArray>,
    pub static_shared_bytes: u32,
    /// Where dynamic shared memory begins.
    pub dynamic_shared_offset: u32,
    pub has_fences: bool,
    pub lets_next_kernel_start: bool,
    /// Its blocks can signal each other through global memory, so the order in which they run can matter.
    pub has_signals: bool,
}

pub struct Operation {
    pub guard: Option<Slot>,
    pub action: Action,
}

pub type Compute = Box<dyn Fn(&mut Registers, u32) + Send + Sync>;
pub type Effect = Box<dyn Fn(&mut Context, u32) -> Step + Send + Sync>;

/// Each closure takes the mask of the lanes that run it. Only a computation's may be empty.
pub enum Action {
    Compute(Compute),
    Effect(Effect),
    Branch(usize),
    /// Joins blocks that were reordered. It is not in the PTX, and is not counted.
    Jump(usize),
    BranchTable(Slot, Vec<usize>),
    Collective(Box<Collective>),
    Call(Box<Call>),
    Return,
    Exit,
}

#[derive(Clone, Copy)]
pub struct Origin {
    pub location: Option<Location>,
    pub ptx_line: u32,
    /// Whether that line is its own, and in the same text as the kernel.
    pub is_in_kernels_module: bool,
    pub role: Role,
    pub only_reads: bool,
}

/// A linked function.
pub struct Routine {
    /// Its index in the module.
    pub function: usize,
    pub entry: usize,
    /// Holds the local address of its frame.
    pub frame: Slot,
    pub frame_bytes: u32,
    /// Within the frame.
    pub parameters: Vec<Range<u32>>,
    pub results: Vec<Range<u32>>,
    /// What a recursive call must save.
    pub slots: Vec<Slot>,
}

pub struct ApproximateSite {
    pub pc: usize,
    pub instruction: String,
    pub bound: f64,
}

pub struct SharedArray {
    pub name: String,
    pub extent: SharedExtent,
}

#[derive(Clone, Copy, PartialEq)]
pub enum SharedExtent {
    Static {
        offset: u32,
        bytes: u32,
    },
    Dynamic {
        offset: u32,
    },
    /// The driver's own, which cooperative groups use.
    Reserved,
}

/// With the other extensions that came with it.
#[cfg(target_arch = "x86_64")]
#[inline]
pub fn has_avx2() -> bool {
    use std::is_x86_feature_detected as has;
    has!("avx2") && has!("fma") && has!("bmi1") && has!("bmi2")
}

/// Compiles a closure for AVX2 as well, and boxes the version that this CPU can run.
macro_rules! vectorised {
    ($(#[$doc:meta])* $name:ident, $boxed:ident, $state:ty $(, $result:ty)?) => {
        $(#[$doc])*
        pub fn $name(run: impl Fn(&mut $state, u32) $(-> $result)? + Send + Sync + 'static) -> Action {
            #[cfg(target_arch = "x86_64")]
            {
                #[target_feature(enable = "avx2,fma,bmi1,bmi2")]
                fn with_avx2(run: impl Fn(&mut $state, u32) $(-> $result)? + Send + Sync + 'static) -> $boxed {
                    Box::new(move |state, lanes| run(state, lanes))
                }
                if has_avx2() {
                    // SAFETY: the CPU has those features.
                    return Action::$boxed(unsafe { with_avx2(run) });
                }
            }
            Action::$boxed(Box::new(run))
        }
    };
}

vectorised!(
    /// The closure must be `#[inline(always)]`.
    vector_compute, Compute, Registers
);
vectorised!(
    /// The closure must be `#[inline(always)]`.
    vector_effect, Effect, Context, Step
);

pub fn compute(run: impl Fn(&mut Registers, u32) + Send + Sync + 'static) -> Action {
    Action::Compute(Box::new(run))
}

pub fn effect(run: impl Fn(&mut Context, u32) -> Step + Send + Sync + 'static) -> Action {
    Action::Effect(Box::new(run))
}
