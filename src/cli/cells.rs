//! The flags that choose implementations, and the implementations that they choose.

use std::path::PathBuf;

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
    },
    gpu::{self, Target},
};

#[derive(clap::ValueEnum, Debug, Clone, Copy, PartialEq)]
pub enum Implementation {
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
        let fits =
            |&shape| crate::memory::require(&format!("shape {shape}"), crate::check::memory_needed(shape), available);
        shapes.iter().try_for_each(fits).map(|()| shapes)
    }
}

#[derive(clap::Args, Debug, Clone, Copy)]
pub struct DtypeArgs {
    /// Use f64, not f32
    #[arg(short, long)]
    pub double: bool,
}

impl DtypeArgs {
    pub fn dtype(self) -> Dtype {
        if self.double { Dtype::F64 } else { Dtype::F32 }
    }
}

#[derive(clap::Args, Debug, Clone)]
pub struct CellArgs {
    #[command(flatten)]
    pub machine: MachineArgs,
    /// Run the CUDA kernels on the CPU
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
    /// Seconds after which a kernel counts as hung, beside an allowance for large shapes
    #[arg(long, value_name = "SECONDS", default_value_t = Target::DEFAULT_TIME_LIMIT, value_parser = positive)]
    pub time_limit: f64,
    /// Emulate without judging each memory access, which is faster
    #[arg(long)]
    pub unchecked: bool,
}

impl CellArgs {
    pub fn source(&self) -> Result<Source> {
        self.kernel.as_deref().map_or_else(|| Ok(Source::built_in()), Source::read)
    }

    pub fn settings(&self) -> Settings {
        let mut settings = self.config.clone().unwrap_or_default();
        for name in ["FORWARD_PLAN", "BACKWARD_PLAN"] {
            settings.0.extend(self.plan.clone().map(|plan| (name.to_owned(), plan)));
        }
        settings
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
        let hint = if gpu::device_count() == 0 { ". To run the kernels on the CPU instead, add --emulate" } else { "" };
        gpu::device(index).map(|_| Target::Gpu(index)).map_err(|cause| Error::Unavailable(format!("{cause}{hint}")))
    }

    fn emulator(&self, checked: bool) -> Target {
        Target::Emulator { checked: (checked || self.kernel.is_some()) && !self.unchecked, time_limit: self.time_limit }
    }

    pub fn one(&self, implementation: Implementation) -> Result<Cell> {
        self.one_with(implementation, &self.settings())
    }

    pub fn one_with(&self, implementation: Implementation, settings: &Settings) -> Result<Cell> {
        if implementation == Implementation::Cuda {
            self.machine.apply_threads()?;
            let source = self.source()?;
            return self.cuda(self.target(false)?, &source, settings);
        }
        if self.emulate || self.kernel.is_some() {
            return Err(Error::Invalid("--emulate and --kernel go with `cuda`, not with `py` or `cpp`".into()));
        }
        let device = self.machine.apply()?;
        match implementation {
            Implementation::Py => settings.require_known(&[]).map(|()| Cell::naive(device)),
            _ => Cell::fused(device, settings),
        }
    }

    /// `py`, `cpp` and `cuda`, each with the settings that it knows. With no GPU the last is emulated, with a note.
    pub fn every(&self, checked: bool) -> Result<[Cell; 3]> {
        self.machine.apply_threads()?;
        let source = self.source()?;
        let target = if !self.emulate && !self.machine.wants_gpu() && gpu::device_count() == 0 {
            output::note("note: there is no GPU, so the CUDA kernels are verified on the emulator");
            self.emulator(checked)
        } else {
            self.target(checked)?
        };
        let device = if self.machine.wants_gpu() { target.device() } else { Device::Cpu };
        let known = [if device == Device::Cpu { cpu::settable() } else { Vec::new() }, cuda::parameters(&source)];
        let settings = self.settings();
        settings.require_known(&known.concat())?;
        let [for_cpp, for_cuda] = known.map(|known| settings.only(&known));
        Ok([Cell::naive(device), Cell::fused(device, &for_cpp)?, self.cuda(target, &source, &for_cuda)?])
    }

    fn cuda(&self, target: Target, source: &Source, settings: &Settings) -> Result<Cell> {
        let cell = Cell::cuda(target, source, settings)?;
        if let (Target::Gpu(index), Some(_)) = (target, &self.kernel) {
            super::watchdog::start(index, self.time_limit)?;
        }
        Ok(cell)
    }
}
