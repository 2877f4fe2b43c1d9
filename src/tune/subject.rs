//! What is tuned: the CPU kernels, or a CUDA file on a GPU or the emulator.

use std::{fs, sync::LazyLock};

use sha2::{Digest, Sha256};
use tch::Device;

use super::{Fault, Key, Outcome, Pass, Resources};
use crate::{
    Error, Result,
    cell::{
        Cell, Dtype, Parameter, Settings, Shape, cpu,
        cuda::{self, Direction, Source},
    },
    gpu::{self, Limits, Target, compile::Toolchain},
    host,
    op::Value,
    report::ClockKind,
    timing::{Clock, WallClock, clock_of},
    torch,
};

const PLANS: [&str; 2] = ["FORWARD_PLAN", "BACKWARD_PLAN"];

pub enum Subject {
    Cpu,
    Cuda { target: Target, source: Box<Source>, clock: Option<ClockKind> },
}

/// A candidate that is ready to run, or the outcome that it has without running.
pub type Prepared = Result<Option<Resources>, Outcome>;

impl Subject {
    /// Whether candidates are only checked.
    pub fn is_on_emulator(&self) -> bool {
        matches!(self, Self::Cuda { target: Target::Emulator { .. }, .. })
    }

    /// Whether its times say nothing about a GPU, and so must not be ranked, shown or stored.
    pub fn is_emulated(&self) -> bool {
        self.is_on_emulator() || gpu::is_emulated(self.device())
    }

    /// Seconds that a call may take beside the time limit.
    pub fn allowance(&self, shape: Shape) -> f64 {
        shape.products()
            * match self {
                Self::Cpu => gpu::SECONDS_PER_PRODUCT_ON_HARDWARE,
                Self::Cuda { target, .. } => target.seconds_per_product(),
            }
    }

    pub fn device(&self) -> Device {
        if let Self::Cuda { target, .. } = self { target.device() } else { Device::Cpu }
    }

    pub fn cell(&self, settings: &Settings) -> Result<Cell> {
        match self {
            Self::Cpu => Cell::fused(Device::Cpu, settings),
            Self::Cuda { target, source, .. } => Cell::cuda(*target, source, settings),
        }
    }

    pub fn clock(&self, kind: ClockKind) -> Result<Box<dyn Clock>> {
        let Self::Cuda { target, .. } = self else { return Ok(Box::new(WallClock::new(Device::Cpu))) };
        clock_of(kind, *target)
    }

    /// The host's overheads would hide what differs between short kernels. A sequence is bound by those overheads.
    pub fn clock_kind(&self, shape: Shape) -> ClockKind {
        match self {
            Self::Cuda { clock: Some(chosen), .. } => *chosen,
            Self::Cuda { .. } if shape.step_count() == 1 => ClockKind::DeviceWarm,
            _ => ClockKind::Wall,
        }
    }

    /// Each with its default first.
    pub fn settable(&self) -> Vec<Parameter> {
        if let Self::Cuda { source, .. } = self { cuda::parameters(source) } else { cpu::settable() }
    }

    /// What is searched unless the user says otherwise.
    pub fn tunable(&self) -> Vec<Parameter> {
        let mut parameters = if let Self::Cpu = self { cpu::parameters() } else { self.settable() };
        for plan in parameters.iter_mut().filter(|found| self.has_launch_plans() && PLANS.contains(&&*found.name)) {
            // It stands for one of the others.
            plan.values.retain(|value| *value != Value::Auto);
        }
        // What cannot vary must not tie the two passes together.
        parameters.retain(|parameter| parameter.values.len() > 1);
        parameters
    }

    /// A kernel's parameters mean something only under the plan that runs it.
    pub fn implied_by(&self, searched: &[Parameter]) -> Vec<Parameter> {
        let implied = |plan: &str| {
            let mut own = searched.iter().filter(|found| Pass::of(&found.name) == Pass::of(plan)).peekable();
            own.peek()?;
            Some(Parameter::new(plan, [if own.all(|found| is_of_library(&found.name)) { "library" } else { "fused" }]))
        };
        PLANS.into_iter().filter(|_| self.has_launch_plans()).filter_map(implied).collect()
    }

    /// Removes what has no effect, so that one candidate is not measured under many names.
    pub fn remove_idle(&self, settings: &mut Settings, dtype: Dtype) {
        for plan in PLANS.into_iter().filter(|_| self.has_launch_plans()) {
            let is = |word| settings.get(plan).is_some_and(|value| value.is_word(word));
            // The tensor-core kernels have no parameters.
            let (library_runs, tiled_runs) = (!is("fused"), !is("library") && !dtype.is_16_bit());
            let runs = |name: &str| if is_of_library(name) { library_runs } else { tiled_runs };
            settings.retain(|name| name == plan || Pass::of(name) != Pass::of(plan) || runs(name));
        }
    }

    fn has_launch_plans(&self) -> bool {
        matches!(self, Self::Cuda { source, .. } if source.path().is_none())
    }

    pub fn validate(&self, name: &str, value: &Value) -> Result<()> {
        let settings = Settings::from_iter([(name.into(), value.clone())]);
        if let Self::Cpu = self {
            return self.cell(&settings).map(drop);
        }
        let known = self.settable();
        let hint = if self.has_launch_plans() { "" } else { ". Declare a parameter with LLTM_PARAM(NAME, default)" };
        settings.require_known(&known).map_err(|cause| Error::Invalid(format!("{cause}{hint}")))?;
        match known.iter().find(|found| found.name == name && self.has_launch_plans() && PLANS.contains(&name)) {
            Some(plan) => {
                let allowed: Vec<String> = plan.values.iter().map(Value::to_string).collect();
                settings.choice(name, &allowed.iter().map(|value| (value.as_str(), ())).collect::<Vec<_>>())
            }
            None => settings.number(name, i32::MIN.into()..=i32::MAX.into()).map(drop),
        }
    }

    /// 90 for sm_90. Absent where there are no resources to report.
    pub fn architecture(&self) -> Result<Option<u32>> {
        if let Self::Cuda { target, .. } = self { target.architecture().map(Some) } else { Ok(None) }
    }

    /// Drops a candidate that cannot launch, and compiles any other into the cache. It runs none of its code.
    pub fn prepare(
        &self,
        settings: &Settings,
        pass: Pass,
        (shape, dtype): (Shape, Dtype),
        architecture: Option<u32>,
    ) -> Result<Prepared> {
        let Self::Cuda { target, source, .. } = self else { return Ok(Ok(None)) };
        let uses_library = |plan: &&str| settings.get(plan).is_some_and(|value| value.is_word("library"));
        let is_tiled = !dtype.is_16_bit() && !PLANS.iter().filter(|plan| Pass::of(plan) == pass).any(uses_library);
        if self.has_launch_plans() && !is_tiled {
            return Ok(Ok(None));
        }
        // A sequence projects its input beforehand, so its steps have no features.
        let step = if shape.steps.is_some() { shape.of_recurrence() } else { shape };
        let limits = Limits::typical(architecture.unwrap_or(Target::DEFAULT_ARCHITECTURE));
        let source = match source
            .with(settings)
            .and_then(|source| source.require_launchable(step, dtype, limits).map(|()| source))
        {
            Ok(source) => source,
            Err(cause) => return Ok(Err(Fault::Dropped.because(cause))),
        };
        let compiled = || {
            if target.device() == Device::Cpu {
                source.image(*target)?;
            }
            let Some(architecture) = architecture else { return Ok(None) };
            source.unit().machine_code(architecture)?;
            Ok(resources(&source, architecture, pass, (shape, dtype)))
        };
        match compiled() {
            Ok(Some(found)) if found.occupancy == 0.0 => {
                let Resources { registers, shared_bytes, .. } = found;
                let needs = format!("{registers} registers a thread and {shared_bytes} bytes of shared memory");
                Ok(Err(Fault::Dropped.because(format!("no block fits on a multiprocessor with {needs}"))))
            }
            Ok(found) => Ok(Ok(found)),
            Err(Error::Invalid(cause) | Error::Failed(cause)) => Ok(Err(Fault::Compile.because(cause))),
            Err(other) => Err(other),
        }
    }

    pub fn key(&self, shape: Shape, dtype: Dtype) -> Result<Key> {
        let compiler = match self {
            Self::Cpu => this_build()?,
            Self::Cuda { .. } => Toolchain::find()?.version().into(),
        };
        Ok(Key { compiler, ..self.key_for_any_compiler(shape, dtype) })
    }

    /// Quick, since it runs no compiler.
    pub fn key_for_any_compiler(&self, shape: Shape, dtype: Dtype) -> Key {
        let (name, device) = match self {
            Self::Cpu => ("cpp".into(), format!("{} ({})", host::cpu_name(), cpu::instruction_sets()[0])),
            Self::Cuda { target: Target::Emulator { checked, architecture, .. }, source, .. } => {
                let kind = if *checked { "checked" } else { "unchecked" };
                (source.name(), format!("the {kind} emulator, with resources for sm_{architecture}"))
            }
            Self::Cuda { target, source, .. } => (source.name(), gpu::device_name(target.device())),
        };
        Key {
            device,
            name,
            source: self.source_hash(),
            compiler: String::new(),
            threads: matches!(self, Self::Cpu).then(|| tch::get_num_threads() as usize),
            dtype: if torch::tf32_is_chosen() { "tf32".into() } else { dtype.to_string() },
            shape: shape.label(),
            steps: shape.steps,
            clock: (!self.is_emulated()).then(|| self.clock_kind(shape).name().into()),
        }
    }

    pub fn source_hash(&self) -> String {
        if let Self::Cuda { source, .. } = self { source.hash() } else { "built in".into() }
    }
}

fn is_of_library(name: &str) -> bool {
    static PARAMETERS: LazyLock<Vec<Parameter>> = LazyLock::new(cuda::library_parameters);
    PARAMETERS.iter().any(|parameter| parameter.name == name)
}

/// The CPU kernels are part of this program, so its bytes stand for their source and their compiler.
fn this_build() -> Result<String> {
    static BUILD: LazyLock<Result<String>> = LazyLock::new(|| {
        let program = "/proc/self/exe".as_ref();
        let digest = Sha256::digest(fs::read(program).map_err(|cause| Error::file(program, cause))?);
        let hash: String = digest.iter().take(12).map(|byte| format!("{byte:02x}")).collect();
        Ok(format!("lltm-bench {} build {hash}", env!("CARGO_PKG_VERSION")))
    });
    BUILD.clone()
}

/// Absent on a GPU whose limits are not known, which can be tuned all the same.
fn resources(source: &Source, architecture: u32, pass: Pass, (shape, dtype): (Shape, Dtype)) -> Option<Resources> {
    let kernels = cuda::resources(source, architecture, shape).ok()?.into_iter().filter(|kernel| {
        kernel.role.is_some_and(|role| {
            let own = if role.direction == Direction::Forward { Pass::Forward } else { Pass::Backward };
            role.applies && role.dtype == dtype && pass.includes(own)
        })
    });
    let each = kernels.map(|kernel| Resources {
        registers: kernel.registers.into(),
        shared_bytes: kernel.shared_bytes.into(),
        spill_bytes: kernel.spill_bytes.into(),
        occupancy: kernel.occupancy,
    });
    each.reduce(|one, other| Resources {
        registers: one.registers.max(other.registers),
        shared_bytes: one.shared_bytes.max(other.shared_bytes),
        spill_bytes: one.spill_bytes.max(other.spill_bytes),
        occupancy: one.occupancy.min(other.occupancy),
    })
}
