//! The flags that choose implementations, and the implementations that they choose.

use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use tch::Device;

use super::{
    options::{MachineArgs, positive, whole},
    output,
};
use crate::{
    Error, Result,
    cell::{
        Cell, Dtype, Settings, Shape, cpu,
        cuda::{self, Source},
        op::memory_needed,
    },
    gpu::{self, Target, compile::Toolchain, virtual_gpu::Card},
    op::Value,
};

#[derive(clap::ValueEnum, Debug, Clone, Copy, PartialEq)]
pub enum BuiltIn {
    #[value(alias = "naive")]
    Py,
    #[value(alias = "fused")]
    Cpp,
    Cuda,
}

#[derive(clap::Args, Debug, Clone, Copy)]
pub struct ShapeArgs {
    /// Batch size [default: 16]
    #[arg(short, long, value_name = "B", value_parser = whole::<0>, allow_negative_numbers = true)]
    pub batch_size: Option<usize>,
    /// Input features [default: 32]
    #[arg(short, long, value_name = "F", value_parser = whole::<0>, allow_negative_numbers = true)]
    pub features: Option<usize>,
    /// State size [default: 128]
    #[arg(short, long, value_name = "S", value_parser = whole::<1>, allow_negative_numbers = true)]
    pub state_size: Option<usize>,
    /// Run a sequence of this many steps
    #[arg(long, value_name = "T", value_parser = whole::<1>, allow_negative_numbers = true)]
    pub steps: Option<usize>,
}

pub const DEFAULT_SHAPE: Shape = Shape::new(16, 32, 128);

impl ShapeArgs {
    pub fn or(self, default: Shape) -> Shape {
        let (batch, features) = (self.batch_size.unwrap_or(default.batch), self.features.unwrap_or(default.features));
        Shape::new(batch, features, self.state_size.unwrap_or(default.state)).over(self.steps)
    }

    pub fn is_given(self) -> bool {
        self.batch_size.or(self.features).or(self.state_size).or(self.steps).is_some()
    }
}

/// Comma lists, of which every combination is run.
#[derive(clap::Args, Debug, Clone)]
pub struct ShapeListArgs {
    /// Batch sizes
    #[arg(short, long, value_name = "B,...", default_value = "16", value_parser = whole::<1>)]
    #[arg(value_delimiter = ',', action = clap::ArgAction::Set, allow_negative_numbers = true)]
    batch_size: Vec<usize>,
    /// Input features
    #[arg(short, long, value_name = "F,...", default_value = "32", value_parser = whole::<0>)]
    #[arg(value_delimiter = ',', action = clap::ArgAction::Set, allow_negative_numbers = true)]
    features: Vec<usize>,
    /// State sizes
    #[arg(short, long, value_name = "S,...", default_value = "128", value_parser = whole::<1>)]
    #[arg(value_delimiter = ',', action = clap::ArgAction::Set, allow_negative_numbers = true)]
    state_size: Vec<usize>,
    /// Run sequences of these many steps
    #[arg(long, value_name = "T,...", value_parser = whole::<1>)]
    #[arg(value_delimiter = ',', action = clap::ArgAction::Set, allow_negative_numbers = true)]
    steps: Vec<usize>,
}

impl ShapeListArgs {
    /// Whether they are anything but the default shape.
    pub fn is_given(&self) -> bool {
        self.shapes().is_ok_and(|shapes| shapes != [DEFAULT_SHAPE])
    }

    /// Refuses at once if any shape would not fit in memory.
    pub fn shapes(&self) -> Result<Vec<Shape>> {
        const MOST_SHAPES: usize = 10_000;
        let steps = if self.steps.is_empty() { vec![None] } else { self.steps.iter().copied().map(Some).collect() };
        let (mut shapes, available) = (Vec::new(), crate::memory::available());
        for &batch in &self.batch_size {
            for &features in &self.features {
                for &state in &self.state_size {
                    shapes.extend(steps.iter().map(|&steps| Shape::new(batch, features, state).over(steps)));
                    if shapes.len() > MOST_SHAPES {
                        return Err(Error::Invalid(format!("the lists make more than {MOST_SHAPES} shapes")));
                    }
                }
            }
        }
        let fits = |&shape| crate::memory::require(&format!("shape {shape}"), memory_needed(shape), available);
        shapes.iter().try_for_each(fits).map(|()| shapes)
    }
}

#[derive(clap::Args, Debug, Clone, Copy)]
pub struct DtypeArgs {
    /// Short for --dtype f64
    #[arg(short, long, overrides_with = "dtype")]
    double: bool,
    /// The 16-bit types are stored as such, and summed in f32 [default: f32]
    #[arg(long, value_parser = dtype(), overrides_with = "double")]
    dtype: Option<Dtype>,
    /// Let a GPU round the operands of f32 products to TF32, with a tolerance to match
    #[arg(long)]
    pub tf32: bool,
}

fn dtype() -> impl TypedValueParser<Value = Dtype> {
    PossibleValuesParser::new(["f32", "f64", "bf16", "f16"]).map(|name| Dtype::named(&name).unwrap_or(Dtype::F32))
}

impl DtypeArgs {
    pub fn dtype(self) -> Dtype {
        self.chosen().unwrap_or(Dtype::F32)
    }

    pub fn chosen(self) -> Option<Dtype> {
        self.dtype.or(self.double.then_some(Dtype::F64)).or(self.tf32.then_some(Dtype::F32))
    }

    /// `has_gpu` says that something is to run on a GPU or the emulator.
    pub fn apply(self, has_gpu: bool) -> Result<()> {
        match self.dtype() {
            _ if !self.tf32 => Ok(()),
            _ if !has_gpu => Err(Error::Invalid("--tf32 is for a GPU's products; add -c or --emulate".into())),
            Dtype::F32 => crate::torch::set_tf32(true),
            other => Err(Error::Invalid(format!("--tf32 is for f32 products, and the dtype is {other}"))),
        }
    }
}

#[derive(clap::Args, Debug, Clone)]
pub struct CellArgs {
    #[command(flatten)]
    pub machine: MachineArgs,
    /// Run the CUDA kernels, or --module, on a virtual GPU
    #[arg(long)]
    pub emulate: bool,
    /// Use the kernels in this file in place of the built-in ones. It is code, and runs with your rights
    #[arg(long, value_name = "FILE.cu")]
    pub kernel: Option<PathBuf>,
    /// Force our own matrix products, or libtorch's with a fused pointwise pass
    #[arg(long, value_parser = ["auto", "fused", "library"])]
    pub plan: Option<String>,
    /// Set tunable parameters by hand
    #[arg(long, value_name = "NAME=VALUE,...")]
    pub config: Option<Settings>,
    #[command(flatten)]
    pub emulator: EmulatorArgs,
}

#[derive(clap::Args, Debug, Clone, Copy)]
pub struct EmulatorArgs {
    /// Seconds after which a kernel or a module counts as hung, beside an allowance for large shapes
    #[arg(long, value_name = "SECONDS", default_value_t = Target::DEFAULT_TIME_LIMIT, value_parser = positive)]
    pub time_limit: f64,
    /// Emulate without looking for races or reads of uninitialised memory, which is faster
    #[arg(long)]
    pub unchecked: bool,
    /// The card that the emulator stands for: sm_75, sm_80, sm_86, sm_87, sm_89 or sm_90 [default: sm_90]
    #[arg(long, value_parser = super::emulate::card)]
    pub arch: Option<Card>,
}

impl EmulatorArgs {
    pub fn target(self, checked: bool) -> Target {
        let architecture = self.arch.map_or(Target::DEFAULT_ARCHITECTURE, |card| card.architecture);
        Target::Emulator { checked: checked && !self.unchecked, time_limit: self.time_limit, architecture }
    }
}

/// The user's kernels, or else the built-in ones.
pub fn read_source(path: Option<&Path>) -> Result<Source> {
    path.map_or_else(|| Ok(Source::built_in()), Source::read)
}

/// `--config`, with `--plan` for both passes.
pub fn with_plan(config: Option<Settings>, plan: Option<&str>) -> Settings {
    let mut settings = config.unwrap_or_default();
    for name in ["FORWARD_PLAN", "BACKWARD_PLAN"] {
        plan.iter().for_each(|plan| settings.set(name, Value::parse(plan)));
    }
    settings
}

pub fn note_substitute(cell: &Cell) {
    if cell.identity().is_substitute {
        let name = &cell.identity().name;
        output::note(format!(
            "note: the emulator lacks an instruction of {name}, so its LLTM_EMULATOR substitute runs"
        ));
    }
}

impl CellArgs {
    pub fn source(&self) -> Result<Source> {
        read_source(self.kernel.as_deref())
    }

    /// Whether a flag asks for a GPU, the emulator or CUDA kernels.
    pub fn asks_for_gpu(&self) -> bool {
        self.machine.wants_gpu() || self.emulate || self.kernel.is_some()
    }

    pub fn settings(&self) -> Settings {
        with_plan(self.config.clone(), self.plan.as_deref())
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
        if self.emulator.arch.is_some() {
            return Err(Error::Invalid("--arch chooses the emulator's card; add --emulate".into()));
        }
        let hint = if gpu::device_count() == 0 { ". To run the kernels on the CPU instead, add --emulate" } else { "" };
        gpu::device(index).map(|_| Target::Gpu(index)).map_err(|cause| Error::Unavailable(format!("{cause}{hint}")))
    }

    fn emulator(&self, checked: bool) -> Target {
        self.emulator.target(checked || self.kernel.is_some())
    }

    fn falls_back_to_emulator(&self) -> bool {
        !self.emulate && !self.machine.wants_gpu() && gpu::device_count() == 0
    }

    pub fn target_or_emulator(&self, checked: bool) -> Result<Target> {
        if self.falls_back_to_emulator() { Ok(self.emulator(checked)) } else { self.target(checked) }
    }

    pub fn one(&self, implementation: BuiltIn) -> Result<Cell> {
        self.one_with(implementation, &self.settings())
    }

    pub fn one_with(&self, implementation: BuiltIn, settings: &Settings) -> Result<Cell> {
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
        let (source, target) = (self.source()?, self.target_or_emulator(checked)?);
        let device = if self.machine.wants_gpu() { target.device() } else { Device::Cpu };
        let known = [if device == Device::Cpu { cpu::settable() } else { Vec::new() }, cuda::parameters(&source)];
        let settings = self.settings();
        settings.require_known(&known.concat())?;
        let [for_cpp, for_cuda] = known.map(|known| settings.only(&known));
        let mut cells = vec![Cell::naive(device), Cell::fused(device, &for_cpp)?];
        let needs_compiler = self.kernel.is_none() && !source.files(&for_cuda)?.iter().all(Source::is_compiled);
        if let Some(Err(cause)) = needs_compiler.then(Toolchain::find) {
            output::note(format!("note: `cuda` is skipped: {cause}"));
            return Ok(cells);
        }
        if self.falls_back_to_emulator() {
            output::note("note: there is no GPU, so the CUDA kernels are verified on the emulator");
        }
        cells.push(self.cuda(target, &source, &for_cuda)?);
        Ok(cells)
    }

    /// `--kernel` or the built-in kernels, and another file's, each with the settings that it knows.
    pub fn kernels_and(&self, other: &Path) -> Result<[Cell; 2]> {
        self.machine.apply_threads()?;
        let (sources, target, settings) =
            ([self.source()?, Source::read(other)?], self.target_or_emulator(true)?, self.settings());
        settings.require_known(&sources.each_ref().map(cuda::parameters).concat())?;
        let watched = Self { kernel: Some(other.into()), ..self.clone() };
        let [first, second] =
            sources.map(|source| watched.cuda(target, &source, &settings.only(&cuda::parameters(&source))));
        Ok([first?, second?])
    }

    fn cuda(&self, target: Target, source: &Source, settings: &Settings) -> Result<Cell> {
        let cell = Cell::cuda(target, source, settings)?;
        note_substitute(&cell);
        if let (Target::Gpu(index), Some(_)) = (target, &self.kernel) {
            super::watchdog::start(index, self.emulator.time_limit)?;
        }
        Ok(cell)
    }
}
