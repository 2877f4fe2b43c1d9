//! The LLTM as the tuner sees it: the CPU kernels, or a CUDA file on a GPU or the emulator.

use std::{fs, sync::LazyLock};

use sha2::{Digest, Sha256};
use tch::Device;

use super::{Counts, Recipe};
use crate::{
    Error, Result,
    cell::{
        Cell, Dtype, Parameter, Settings, Shape, cpu,
        cuda::{self, Direction, Source},
    },
    check::{Passes, Rigour, Trial},
    gpu::{
        self, Limits, Target,
        compile::Toolchain,
        emulator::Observation,
        virtual_gpu::{Card, Profile},
    },
    host,
    op::{Case, Value},
    report::ClockKind,
    torch,
    tune::{Fault, Key, Pass, Prepared, Resources, Subject, device_name, winners},
};

const PLANS: [&str; 2] = ["FORWARD_PLAN", "BACKWARD_PLAN"];

#[derive(Clone)]
pub enum Kernels {
    Cpu,
    Cuda { target: Target, source: Box<Source>, clock: Option<ClockKind>, estimated: Option<Card> },
}

pub struct Tunable {
    pub kernels: Kernels,
    pub shape: Shape,
    pub dtype: Dtype,
}

impl Subject for Tunable {
    type Candidate = Cell;

    fn target(&self) -> Option<Target> {
        if let Kernels::Cuda { target, .. } = self.kernels { Some(target) } else { None }
    }

    fn size(&self) -> String {
        self.shape.to_string()
    }

    fn variables(&self) -> Vec<(String, i64)> {
        let Shape { batch, features, state, .. } = self.shape;
        let sizes = [
            ("batch", batch),
            ("features", features),
            ("state", state),
            ("steps", self.shape.step_count()),
            ("element_bytes", self.dtype.bytes()),
        ];
        sizes.map(|(name, size)| (name.into(), size as i64)).into()
    }

    fn allowance(&self) -> f64 {
        self.shape.products() * self.target().map_or(gpu::SECONDS_PER_PRODUCT_ON_HARDWARE, Target::seconds_per_product)
    }

    fn trial(&self, seed: u64) -> Result<Trial> {
        let trial = Recipe::new(self.shape, self.dtype, Rigour::Timing).trial(seed, Passes::Both)?;
        if self.device() != Device::Cpu {
            // Loading cuBLAS takes seconds, which must not count against the first candidate.
            trial.run(&Cell::naive(self.device()))?;
        }
        Ok(trial)
    }

    fn build(&self, settings: &Settings, _: &Trial) -> Result<Cell> {
        self.cell(settings)
    }

    fn count(&self, cell: &Cell, case: &Case, pass: Pass) -> Result<Profile> {
        let counts = Counts::of(cell, case, Observation::profile(self.estimated(), false))?;
        Ok(match pass {
            Pass::Forward => counts.forward,
            Pass::Backward => counts.backward,
            Pass::Both => counts.both(),
        })
    }

    /// The host's overheads would hide what differs between short kernels. A sequence is bound by those overheads.
    fn clock_kind(&self) -> ClockKind {
        match &self.kernels {
            Kernels::Cuda { clock: Some(chosen), .. } => *chosen,
            Kernels::Cuda { .. } if self.shape.step_count() == 1 => ClockKind::DeviceWarm,
            _ => ClockKind::Wall,
        }
    }

    fn settable(&self) -> Vec<Parameter> {
        if let Kernels::Cuda { source, .. } = &self.kernels { cuda::parameters(source) } else { cpu::settable() }
    }

    fn tunable(&self) -> Vec<Parameter> {
        let mut parameters = if let Kernels::Cpu = &self.kernels { cpu::parameters() } else { self.settable() };
        for plan in parameters.iter_mut().filter(|found| self.has_launch_plans() && PLANS.contains(&&*found.name)) {
            // It stands for one of the others.
            plan.values.retain(|value| *value != Value::Auto);
        }
        // What cannot vary must not tie the two passes together.
        parameters.retain(|parameter| parameter.values.len() > 1);
        parameters
    }

    /// A kernel's parameters mean something only under the plan that runs it.
    fn implied_by(&self, searched: &[Parameter]) -> Vec<Parameter> {
        let implied = |plan: &str| {
            let mut own = searched.iter().filter(|found| Pass::of(&found.name) == Pass::of(plan)).peekable();
            own.peek()?;
            Some(Parameter::new(plan, [if own.all(|found| is_of_library(&found.name)) { "library" } else { "fused" }]))
        };
        PLANS.into_iter().filter(|_| self.has_launch_plans()).filter_map(implied).collect()
    }

    fn remove_idle(&self, settings: &mut Settings) {
        for plan in PLANS.into_iter().filter(|_| self.has_launch_plans()) {
            let is = |word| settings.get(plan).is_some_and(|value| value.is_word(word));
            // The tensor-core kernels have no parameters.
            let library_runs = !is("fused");
            let tiled_runs = !is("library") && !self.dtype.is_16_bit();
            let runs = |name: &str| if is_of_library(name) { library_runs } else { tiled_runs };
            settings.retain(|name| name == plan || Pass::of(name) != Pass::of(plan) || runs(name));
        }
    }

    fn validate(&self, name: &str, value: &Value) -> Result<()> {
        let settings = Settings::from_iter([(name.into(), value.clone())]);
        if let Kernels::Cpu = &self.kernels {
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

    fn prepare(&self, settings: &Settings, pass: Pass, architecture: Option<u32>) -> Result<Prepared> {
        let Self { shape, dtype, .. } = *self;
        let Kernels::Cuda { target, source, .. } = &self.kernels else { return Ok(Ok(None)) };
        let uses_library = |plan: &&str| settings.get(plan).is_some_and(|value| value.is_word("library"));
        let is_tiled = !dtype.is_16_bit() && !PLANS.iter().filter(|plan| Pass::of(plan) == pass).any(uses_library);
        if self.has_launch_plans() && !is_tiled {
            return Ok(Ok(None));
        }
        // A sequence projects its input beforehand, so its steps have no features.
        let step = if shape.steps.is_some() { shape.of_recurrence() } else { shape };
        let limits = Limits::typical(architecture.unwrap_or(Target::DEFAULT_CARD.architecture));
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

    fn key(&self) -> Result<Key> {
        let compiler = match &self.kernels {
            Kernels::Cpu => this_build()?,
            Kernels::Cuda { target, source, .. } => {
                let inputs = source.unit().fingerprint(target.architecture()?)?;
                format!("{}; headers and flags {inputs}", Toolchain::find()?.version())
            }
        };
        Ok(Key { compiler, ..self.key_for_any_compiler() })
    }

    fn may_be_edited(&self) -> bool {
        matches!(&self.kernels, Kernels::Cuda { source, .. } if source.path().is_some())
    }

    fn source_hash(&self) -> String {
        if let Kernels::Cuda { source, .. } = &self.kernels { source.hash() } else { "built in".into() }
    }
}

impl Tunable {
    /// With the settings that `tune` has stored, if they are not the defaults.
    pub fn tuned(&self) -> Result<Option<Cell>> {
        winners::tuned(self, &self.key_for_any_compiler())?.map(|settings| self.cell(&settings)).transpose()
    }

    fn cell(&self, settings: &Settings) -> Result<Cell> {
        match &self.kernels {
            Kernels::Cpu => Cell::fused(Device::Cpu, settings),
            Kernels::Cuda { target, source, .. } => Cell::cuda(*target, source, settings),
        }
    }

    fn estimated(&self) -> Option<Card> {
        if let Kernels::Cuda { estimated, .. } = self.kernels { estimated } else { None }
    }

    /// Quick, since it runs no compiler.
    fn key_for_any_compiler(&self) -> Key {
        let Self { shape, dtype, .. } = *self;
        let (name, device) = match &self.kernels {
            Kernels::Cpu => ("cpp".into(), format!("{} ({})", host::cpu_name(), cpu::instruction_sets()[0])),
            Kernels::Cuda { target, source, estimated, .. } => (source.name(), device_name(*target, *estimated)),
        };
        Key {
            device,
            name,
            source: self.source_hash(),
            compiler: String::new(),
            threads: matches!(&self.kernels, Kernels::Cpu).then(|| tch::get_num_threads() as usize),
            dtype: if torch::tf32_is_chosen() { "tf32".into() } else { dtype.to_string() },
            shape: shape.label(),
            steps: shape.steps,
            clock: (!self.is_emulated()).then(|| self.clock_kind().name().into()),
        }
    }

    fn has_launch_plans(&self) -> bool {
        matches!(&self.kernels, Kernels::Cuda { source, .. } if source.path().is_none())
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
