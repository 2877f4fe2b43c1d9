//! What the virtual GPU finds.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

macro_rules! kinds {
    ($($(#[$doc:meta])* $variant:ident $name:literal $severity:ident,)*) => {
        /// What went wrong.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum FaultKind {
            $($(#[$doc])* $variant,)*
        }

        impl FaultKind {
            /// Every kind.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// As `--ignore` and the JSON reports spell it.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// That of most findings of this kind.
            pub fn usual_severity(self) -> Severity {
                match self {
                    $(Self::$variant => Severity::$severity,)*
                }
            }
        }
    };
}

kinds! {
    /// Out of bounds, or a write to what is read-only.
    IllegalAddress "illegal-address" Fault,
    /// An access to memory that has been freed.
    UseAfterFree "use-after-free" Fault,
    /// An address that is no multiple of the access's size.
    Misaligned "misaligned" Fault,
    /// The use of a value that nothing has written.
    Uninitialised "uninitialised" Fault,
    /// Two accesses, of which one writes, that nothing orders.
    Race "race" Fault,
    /// A barrier or a warp operation that not all of its threads reach.
    Divergence "divergence" Fault,
    /// A wait that can never end.
    Deadlock "deadlock" Fault,
    /// The launch ran past [`Options::time_limit`](crate::Options::time_limit).
    TimeLimit "time-limit" Fault,
    /// A failed `assert`.
    Assertion "assertion" Fault,
    /// A trap, a stack overflow or a division by zero.
    Crash "crash" Fault,
    /// The host has touched device memory.
    HostAccess "host-access" Fault,
    /// A call failed, and the program never asked why.
    UnreadError "unread-error" Fault,
    /// Work that ran at once, while its thread was capturing a graph.
    EscapedLaunch "escaped-launch" Warning,
    /// Memory that was never freed.
    Leak "leak" Warning,
    /// A check has reached one of its stated limits.
    Limit "limit" NotJudged,
    /// Valid CUDA that the emulator lacks.
    Unsupported "unsupported" NotJudged,
    /// PTX that cannot be read.
    Malformed "malformed" NotJudged,
}

impl FromStr for FaultKind {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let names = || Self::ALL.iter().map(|kind| kind.name()).collect::<Vec<_>>().join(", ");
        Self::ALL.iter().copied().find(|kind| kind.name() == name).ok_or_else(|| format!("choose one of {}", names()))
    }
}

/// What a finding means for the verdict, from least to most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Severity {
    /// Every card does the same with it, but it breaks a rule or is probably a slip.
    #[serde(rename = "warning")]
    Warning,
    /// The emulator could not tell.
    #[serde(rename = "not judged")]
    NotJudged,
    /// A card can give a wrong result, a crash or a hang.
    #[serde(rename = "fault")]
    Fault,
}

/// A defect of a program, or something that the emulator lacks.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    /// What went wrong.
    pub kind: FaultKind,
    /// What it means for the verdict.
    pub severity: Severity,
    /// The cause on its first line, and then the kernel, thread and source line.
    pub message: String,
    /// The source lines, which two reports of one defect share.
    pub origin: String,
    /// Demangled and whole. It is empty if no kernel is to blame.
    pub kernel: String,
    /// The innermost of the user's own files, without its folder. It may be empty.
    pub file: String,
    /// In that file, from 1.
    pub line: u32,
    /// How often it happened. In a kernel, that is once for each warp's instruction.
    pub count: u64,
}

impl Fault {
    /// A fault with no source lines.
    pub fn new(kind: FaultKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            severity: kind.usual_severity(),
            message: message.into(),
            origin: String::new(),
            kernel: String::new(),
            file: String::new(),
            line: 0,
            count: 1,
        }
    }

    /// Whether the emulator is at fault, and not the program.
    pub fn is_limitation(&self) -> bool {
        self.severity == Severity::NotJudged
    }

    /// Whether both report one defect.
    pub fn is_same_defect(&self, other: &Self) -> bool {
        (self.kind, self.severity, &self.kernel, &self.origin)
            == (other.kind, other.severity, &other.kernel, &other.origin)
            && (!self.origin.is_empty() || self.message == other.message)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for Fault {}
