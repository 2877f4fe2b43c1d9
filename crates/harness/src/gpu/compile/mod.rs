//! Compiles CUDA source at run time, with nvcc or else with libtorch's NVRTC, and caches the result by content.

mod cache;
mod nvcc;
mod nvrtc;
mod stage;

use std::{
    path::Path,
    time::{Duration, Instant},
};

pub use cache::hash;
pub use nvcc::{Compiler, known_tools};
use nvrtc::Nvrtc;
pub use nvrtc::{has_abandoned_compilation, preload_nvrtc};
use stage::Stage;

use crate::{Error, Result, interrupt};

pub const TIME_LIMIT: Duration = Duration::from_secs(300);
/// How often a wait for a compiler looks for Ctrl-C.
const POLL: Duration = Duration::from_millis(50);
const MOST_ERROR_LINES: usize = 40;

/// One file to compile.
#[derive(Clone)]
pub struct Unit<'a> {
    /// What errors and faults call it. Headers are also looked for beside it.
    pub path: &'a Path,
    pub text: &'a str,
    /// Comes before the text, and has no line numbers.
    pub prelude: &'a str,
    /// Names and texts that `#include` always finds.
    pub headers: &'a [(&'a str, &'a str)],
    /// Changes when one of the file's own headers does.
    pub included: &'a str,
    pub time_limit: Duration,
}

pub struct MachineCode {
    /// A fatbin or a cubin.
    pub image: Vec<u8>,
    /// What `ptxas -v` printed.
    pub report: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Product {
    Ptx,
    MachineCode,
}

/// A compiler's output, which is absent if it failed, and what it printed.
struct Compiled {
    output: Option<Vec<u8>>,
    printed: String,
}

pub enum Toolchain {
    Nvcc(Compiler),
    Nvrtc(&'static Nvrtc),
}

impl Toolchain {
    pub fn find() -> Result<Self> {
        Compiler::nvcc().map(Self::Nvcc).or_else(|missing| Nvrtc::load().map(Self::Nvrtc).ok_or(missing))
    }

    pub fn version(&self) -> &str {
        match self {
            Self::Nvcc(nvcc) => &nvcc.version,
            Self::Nvrtc(nvrtc) => &nvrtc.version,
        }
    }

    fn name(&self) -> &'static str {
        if let Self::Nvcc(_) = self { "nvcc" } else { "NVRTC" }
    }
}

impl Unit<'_> {
    /// `architecture` is 90 for sm_90.
    pub fn ptx(&self, architecture: u32) -> Result<String> {
        let (ptx, _) = self.compile(Product::Ptx, architecture)?;
        let true_name = self.path.to_string_lossy().replace('\\', "\\\\").replace('"', "\\\"").replace('\n', " ");
        Ok(String::from_utf8_lossy(&ptx).replace(&format!("{}\"", self.plain_name()), &format!("{true_name}\"")))
    }

    /// A GPU gets this and not PTX, since a driver refuses PTX that is newer than itself.
    pub fn machine_code(&self, architecture: u32) -> Result<MachineCode> {
        self.compile(Product::MachineCode, architecture).map(|(image, report)| MachineCode { image, report })
    }

    /// nvcc writes the name into its PTX without escaping it, and ptxas takes ASCII only.
    fn plain_name(&self) -> String {
        let is_plain = |letter: char| letter == ' ' || (letter.is_ascii_graphic() && !"\"\\".contains(letter));
        self.path.to_string_lossy().replace(|letter| !is_plain(letter), "_")
    }

    fn compile(&self, product: Product, architecture: u32) -> Result<(Vec<u8>, String)> {
        let (toolchain, name) = (Toolchain::find()?, self.plain_name());
        let text = format!("{}\n#line 1 \"{name}\"\n{}\n", self.prelude, self.text);
        let settings = format!("{product:?} {architecture} {:?} {:?}", lltm_system::nvcc::FLAGS, self.headers);
        cache::remembered(&[&text, self.included, &settings, toolchain.version()], || {
            let (stage, deadline) = (Stage::new(self, &text)?, Deadline { unit: self, began: Instant::now() });
            let Compiled { output, printed } = match &toolchain {
                Toolchain::Nvcc(nvcc) => nvcc.compile(&stage, product, architecture, &deadline)?,
                Toolchain::Nvrtc(nvrtc) => nvrtc.compile(&stage, product, architecture, &deadline)?,
            };
            let refusal =
                || format!("{} does not compile with {}:\n{}", self.name(), toolchain.name(), errors(&printed));
            Ok((output.ok_or_else(|| Error::Invalid(refusal()))?, printed))
        })
    }

    fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }
}

/// A long chain of includes would crowd the error out.
fn errors(printed: &str) -> String {
    let is_include = |line: &&str| line.starts_with("In file included from ") || line.trim_start().starts_with("from ");
    printed.lines().filter(|line| !is_include(line)).take(MOST_ERROR_LINES).collect::<Vec<_>>().join("\n")
}

struct Deadline<'a> {
    unit: &'a Unit<'a>,
    began: Instant,
}

impl Deadline<'_> {
    /// Calls `poll`, which may take as long as it is told, until it gives something.
    fn wait_for<T>(&self, mut poll: impl FnMut(Duration) -> Result<Option<T>>) -> Result<T> {
        while self.began.elapsed() < self.unit.time_limit {
            if let Some(done) = poll(POLL)? {
                return Ok(done);
            }
            interrupt::check()?;
        }
        Err(Error::Invalid(format!("{} did not compile within {:?}", self.unit.name(), self.unit.time_limit)))
    }
}
