//! Compiles CUDA source at run time, with nvcc or else with libtorch's NVRTC, and caches what nvcc makes.
//!
//! NVRTC cannot list the headers that it reads, so nothing of its is cached.

mod cache;
mod inputs;
mod nvcc;
mod nvrtc;
mod stage;

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

pub use cache::hash;
use inputs::Inputs;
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
    /// Names and texts that `#include` always finds.
    pub headers: &'a [(&'a str, &'a str)],
    pub time_limit: Duration,
}

pub struct Ptx {
    pub text: String,
    /// See [`Unit::fingerprint`].
    pub fingerprint: String,
}

pub struct MachineCode {
    /// A fatbin or a cubin.
    pub image: Vec<u8>,
    /// What `ptxas -v` printed.
    pub report: String,
    /// See [`Unit::fingerprint`].
    pub fingerprint: String,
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

struct Built {
    code: Vec<u8>,
    report: String,
    fingerprint: String,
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
    pub fn ptx(&self, architecture: u32) -> Result<Ptx> {
        let Built { code, fingerprint, .. } = self.build(Product::Ptx, architecture)?;
        let true_name = self.path.to_string_lossy().replace('\\', "\\\\").replace('"', "\\\"").replace('\n', " ");
        let text = String::from_utf8_lossy(&code)
            .trim_end_matches('\0')
            .replace(&format!("{}\"", self.plain_name()), &format!("{true_name}\""));
        Ok(Ptx { text, fingerprint })
    }

    /// A GPU gets this and not PTX, since a driver refuses PTX that is newer than itself.
    pub fn machine_code(&self, architecture: u32) -> Result<MachineCode> {
        let Built { code, report, fingerprint } = self.build(Product::MachineCode, architecture)?;
        Ok(MachineCode { image: code, report, fingerprint })
    }

    /// Changes with each header that the compiler finds, and with each flag that the environment gives it.
    pub fn fingerprint(&self, architecture: u32) -> Result<String> {
        let job = Job::new(self, Product::MachineCode, architecture)?;
        let inputs = match Toolchain::find()? {
            Toolchain::Nvcc(nvcc) => nvcc.inputs(&job)?,
            Toolchain::Nvrtc(nvrtc) => nvrtc.compile(&job)?.1,
        };
        // With other parameters it may compile after all.
        inputs.map_or_else(|| job.stage.require_room().map(|()| "none".into()), |inputs| Ok(inputs.fingerprint()))
    }

    /// nvcc writes the name into its PTX without escaping it, and ptxas takes ASCII only.
    fn plain_name(&self) -> String {
        let is_plain = |letter: char| letter == ' ' || (letter.is_ascii_graphic() && !"\"\\".contains(letter));
        self.path.to_string_lossy().replace(|letter| !is_plain(letter), "_")
    }

    fn build(&self, product: Product, architecture: u32) -> Result<Built> {
        let toolchain = Toolchain::find()?;
        let job = Job::new(self, product, architecture)?;
        let (Compiled { output, printed }, inputs) = match &toolchain {
            Toolchain::Nvcc(nvcc) => job.compile_unless_cached(nvcc)?,
            Toolchain::Nvrtc(nvrtc) => nvrtc.compile(&job)?,
        };
        let Some(code) = output else {
            job.stage.require_room()?;
            let name = self.name();
            let compiler = toolchain.name();
            return Err(Error::Invalid(format!("{name} does not compile with {compiler}:\n{}", errors(&printed))));
        };
        let fingerprint = inputs.map_or_else(|| cache::hash_bytes(&code), |inputs| inputs.fingerprint());
        Ok(Built { code, report: printed, fingerprint })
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

/// One compilation.
struct Job<'a> {
    unit: &'a Unit<'a>,
    product: Product,
    architecture: u32,
    stage: Stage,
    began: Instant,
}

impl<'a> Job<'a> {
    fn new(unit: &'a Unit<'a>, product: Product, architecture: u32) -> Result<Self> {
        let stage = Stage::new(unit, &format!("#line 1 \"{}\"\n{}\n", unit.plain_name(), unit.text))?;
        Ok(Self { unit, product, architecture, stage, began: Instant::now() })
    }

    /// Listing the headers anew each time also finds one that has come to shadow another.
    fn compile_unless_cached(&self, nvcc: &Compiler) -> Result<(Compiled, Option<Inputs>)> {
        let inputs = nvcc.inputs(self)?;
        let name = self.unit.plain_name();
        let product = format!("{:?}", self.product);
        let key = inputs.as_ref().and_then(Inputs::cache_key);
        let entry =
            key.map(|key| cache::Entry::new(&[self.unit.text, &name, &product, &nvcc.version, &key])).transpose()?;
        if let Some((code, printed)) = entry.as_ref().and_then(cache::Entry::read) {
            return Ok((Compiled { output: Some(code), printed }, inputs));
        }
        let compiled = nvcc.compile(self)?;
        // A header may have been saved while the compiler ran.
        if let (Some(entry), Some(code)) = (entry, &compiled.output)
            && nvcc.inputs(self)? == inputs
        {
            entry.write(code, &compiled.printed)?;
        }
        Ok((compiled, inputs))
    }

    /// Without the unit itself, which a compiler lists by the name that `#line` gives it.
    fn inputs(&self, flags: String, files: impl Iterator<Item = PathBuf>) -> Inputs {
        let own = PathBuf::from(self.unit.plain_name());
        Inputs::new(flags, files.filter(|file| *file != own), self.stage.path())
    }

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
