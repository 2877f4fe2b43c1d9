//! Which of the built-in implementations, or of the user's kernels, a run has.

use std::path::{Path, PathBuf};

use tch::Device;

use super::Machine;
use crate::{
    Error, Result,
    cell::{
        Cell, Settings, cpu,
        cuda::{self, Source},
    },
    gpu::{self, Target, compile::Toolchain, virtual_gpu::Card},
    runner::{Observer, watchdog},
};

#[derive(clap::ValueEnum, Debug, Clone, Copy, PartialEq)]
pub enum BuiltIn {
    #[value(alias = "naive")]
    Py,
    #[value(alias = "fused")]
    Cpp,
    Cuda,
}

#[derive(Clone)]
pub struct Choice {
    pub machine: Machine,
    /// Run CUDA kernels on the emulator, even if there is a GPU.
    pub emulate: bool,
    /// In place of the built-in kernels.
    pub kernel: Option<PathBuf>,
    pub settings: Settings,
    pub emulation: Emulation,
    pub observer: &'static dyn Observer,
}

#[derive(Debug, Clone, Copy)]
pub struct Emulation {
    pub time_limit: f64,
    pub unchecked: bool,
    pub arch: Option<Card>,
}

impl Emulation {
    pub fn target(self, checked: bool) -> Target {
        let card = self.arch.unwrap_or(Target::DEFAULT_CARD);
        Target::Emulator { checked: checked && !self.unchecked, time_limit: self.time_limit, card }
    }
}

/// The user's kernels, or else the built-in ones.
pub fn read_source(path: Option<&Path>) -> Result<Source> {
    path.map_or_else(|| Ok(Source::built_in()), Source::read)
}

impl Choice {
    pub fn source(&self) -> Result<Source> {
        read_source(self.kernel.as_deref())
    }

    /// Whether a flag asks for a GPU, the emulator or CUDA kernels.
    pub fn asks_for_gpu(&self) -> bool {
        self.machine.wants_gpu() || self.emulate || self.kernel.is_some()
    }

    /// The GPU, or the emulator if that was asked for. The user's kernels are always checked there.
    pub fn target(&self, checked: bool) -> Result<Target> {
        let index = self.machine.device.unwrap_or(0);
        if self.emulate && index == 0 {
            return Ok(self.emulator(checked));
        }
        if self.emulate {
            return Err(Error::Unavailable(format!("there is no GPU {index}. Devices: 0 (the emulator)")));
        }
        if self.emulation.arch.is_some() {
            return Err(Error::Invalid("--arch chooses the emulator's card; add --emulate".into()));
        }
        let hint = if gpu::device_count() == 0 { ". To run the kernels on the CPU instead, add --emulate" } else { "" };
        gpu::device(index).map(|_| Target::Gpu(index)).map_err(|cause| Error::Unavailable(format!("{cause}{hint}")))
    }

    fn emulator(&self, checked: bool) -> Target {
        self.emulation.target(checked || self.kernel.is_some())
    }

    fn falls_back_to_emulator(&self) -> bool {
        !self.emulate && !self.machine.wants_gpu() && gpu::device_count() == 0
    }

    pub fn target_or_emulator(&self, checked: bool) -> Result<Target> {
        if self.falls_back_to_emulator() { Ok(self.emulator(checked)) } else { self.target(checked) }
    }

    pub fn one(&self, implementation: BuiltIn) -> Result<Cell> {
        let settings = &self.settings;
        if implementation == BuiltIn::Cuda {
            self.machine.apply_threads()?;
            let source = self.source()?;
            return self.cuda(self.target(false)?, &source, settings);
        }
        if self.emulate || self.kernel.is_some() {
            return Err(Error::Invalid("--emulate and --kernel go with `cuda`, not with `py` or `cpp`".into()));
        }
        let device = self.machine.apply()?;
        match implementation {
            BuiltIn::Py => settings.require_known(&[]).map(|()| Cell::naive(device)),
            _ => Cell::fused(device, settings),
        }
    }

    /// `py`, `cpp` and `cuda`, each with the settings that it knows. With no GPU the last is emulated, and with no
    /// compiler for the built-in kernels it is left out; each with a note.
    pub fn every(&self, checked: bool) -> Result<Vec<Cell>> {
        self.machine.apply_threads()?;
        let source = self.source()?;
        let target = self.target_or_emulator(checked)?;
        let device = if self.machine.wants_gpu() { target.device() } else { Device::Cpu };
        let known = [if device == Device::Cpu { cpu::settable() } else { Vec::new() }, cuda::parameters(&source)];
        let settings = &self.settings;
        settings.require_known(&known.concat())?;
        let [for_cpp, for_cuda] = known.map(|known| settings.only(&known));
        let mut cells = vec![Cell::naive(device), Cell::fused(device, &for_cpp)?];
        let needs_compiler = self.kernel.is_none() && !source.files(&for_cuda)?.iter().all(Source::is_compiled);
        if let Some(Err(cause)) = needs_compiler.then(Toolchain::find) {
            self.observer.note(&format!("`cuda` is skipped: {cause}"));
            return Ok(cells);
        }
        if self.falls_back_to_emulator() {
            self.observer.note("there is no GPU, so the CUDA kernels are verified on the emulator");
        }
        cells.push(self.cuda(target, &source, &for_cuda)?);
        Ok(cells)
    }

    /// `--kernel` or the built-in kernels, and another file's, each with the settings that it knows.
    pub fn kernels_and(&self, other: &Path) -> Result<[Cell; 2]> {
        self.machine.apply_threads()?;
        let sources = [self.source()?, Source::read(other)?];
        let target = self.target_or_emulator(true)?;
        let settings = &self.settings;
        settings.require_known(&sources.each_ref().map(cuda::parameters).concat())?;
        let watched = Self { kernel: Some(other.into()), ..self.clone() };
        let [first, second] =
            sources.map(|source| watched.cuda(target, &source, &settings.only(&cuda::parameters(&source))));
        Ok([first?, second?])
    }

    fn cuda(&self, target: Target, source: &Source, settings: &Settings) -> Result<Cell> {
        let cell = Cell::cuda(target, source, settings)?;
        if let (Target::Gpu(index), Some(_)) = (target, &self.kernel) {
            watchdog::start(index, self.emulation.time_limit, self.observer)?;
        }
        Ok(cell)
    }
}
