//! The flags that choose shapes, dtypes and implementations.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::{
    options::{MachineArgs, positive, whole},
    output::Terminal,
};
use crate::{
    Error, Result,
    cell::{Dtype, Settings, Shape, op::memory_needed},
    gpu::{Target, virtual_gpu::Card},
    op::Value,
    run::{Choice, Emulation, Numbers},
};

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

impl ShapeArgs {
    pub fn or(self, default: Shape) -> Shape {
        let batch = self.batch_size.unwrap_or(default.batch);
        let features = self.features.unwrap_or(default.features);
        Shape::new(batch, features, self.state_size.unwrap_or(default.state)).over(self.steps)
    }

    /// Absent if no size was given.
    pub fn given(self, default: Shape) -> Option<Shape> {
        self.batch_size.or(self.features).or(self.state_size).or(self.steps).map(|_| self.or(default))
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
        let mut shapes = Vec::new();
        let available = crate::memory::available();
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
    pub fn numbers(self) -> Numbers {
        let chosen = self.dtype.or(self.double.then_some(Dtype::F64)).or(self.tf32.then_some(Dtype::F32));
        Numbers { chosen, tf32: self.tf32 }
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
    #[arg(long, value_parser = lltm_emulate::card)]
    pub arch: Option<Card>,
}

#[derive(clap::Args, Debug, Clone, Copy)]
pub struct CardArgs {
    /// Estimate times on this card, which sets --arch: t4, rtx2080ti, a100, a6000, rtx3090, rtx4090 or h100
    #[arg(long, value_name = "NAME", value_parser = lltm_emulate::estimated_card, conflicts_with = "arch")]
    pub card: Option<Card>,
}

impl CardArgs {
    pub fn apply_to(self, emulator: EmulatorArgs) -> EmulatorArgs {
        EmulatorArgs { arch: self.card.or(emulator.arch), ..emulator }
    }
}

impl From<EmulatorArgs> for Emulation {
    fn from(EmulatorArgs { time_limit, unchecked, arch }: EmulatorArgs) -> Self {
        Self { time_limit, unchecked, arch }
    }
}

/// `--config`, with `--plan` for both passes.
pub fn with_plan(config: Option<Settings>, plan: Option<&str>) -> Settings {
    let mut settings = config.unwrap_or_default();
    for name in ["FORWARD_PLAN", "BACKWARD_PLAN"] {
        plan.iter().for_each(|plan| settings.set(name, Value::parse(plan)));
    }
    settings
}

impl CellArgs {
    pub fn choice(&self) -> Choice {
        Choice {
            machine: (&self.machine).into(),
            emulate: self.emulate,
            kernel: self.kernel.clone(),
            settings: with_plan(self.config.clone(), self.plan.as_deref()),
            emulation: self.emulator.into(),
            observer: &Terminal,
        }
    }
}
