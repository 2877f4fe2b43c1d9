//! Checks kernels on the emulator, and then counts what they do.

use std::path::PathBuf;

use super::{DEFAULT_SHAPE, Emulation, Numbers, UserCode, choice::read_source, user::Request};
use crate::{
    Error, Result,
    cell::{
        Cell, Settings, Shape, cuda,
        op::{Counts, Recipe, Values, generate},
    },
    check::{Passes, Rigour, Verified, when},
    gpu::{emulator::Observation, virtual_gpu::Profile},
    op::Implementation,
    report::profile::own_kernels,
    worker::python::Setup,
};

const SEED: u64 = 42;

pub struct Counting {
    /// In place of the built-in kernels.
    pub kernel: Option<PathBuf>,
    /// A second file of kernels, or a second module.
    pub versus: Option<PathBuf>,
    pub code: UserCode,
    pub shape: Option<Shape>,
    pub numbers: Numbers,
    pub settings: Settings,
    pub emulation: Emulation,
    pub observation: Observation,
}

pub struct Counted {
    pub name: String,
    /// What ran, such as the shape, the dtype and the passes.
    pub subject: Option<String>,
    pub profile: Profile,
}

fn passes_at(problem: impl std::fmt::Display, has_backward: bool) -> Option<String> {
    Some(format!("{problem}: {}", if has_backward { "one forward and one backward" } else { "one forward" }))
}

impl Counting {
    /// One for each module, or for each file of kernels. Each is checked first, unless blocks are skipped.
    pub fn run(&self) -> Result<Vec<Counted>> {
        self.numbers.apply(true)?;
        if self.code.module.is_none() {
            return self.count_kernels();
        }
        let other = |path: &PathBuf| UserCode { module: path.to_string_lossy().parse().ok(), ..self.code.clone() };
        [self.code.clone()]
            .into_iter()
            .chain(self.versus.as_ref().map(other))
            .map(|code| self.count_module(&code))
            .collect()
    }

    fn count_kernels(&self) -> Result<Vec<Counted>> {
        let paths = [self.kernel.as_deref()].into_iter().chain(self.versus.as_deref().map(Some));
        let sources = paths.map(read_source).collect::<Result<Vec<_>>>()?;
        let settings = &self.settings;
        settings.require_known(&sources.iter().flat_map(cuda::parameters).collect::<Vec<_>>())?;
        let shape = self.shape.unwrap_or(DEFAULT_SHAPE);
        let recipe = Recipe::new(shape, self.numbers.dtype(), Rigour::Timing);
        let trial = (!self.observation.skips_blocks).then(|| recipe.trial(SEED, Passes::Both)).transpose()?;
        let case = generate(shape, self.numbers.dtype(), Values::Normal, SEED)?;
        let count = |source| {
            let cell = Cell::cuda(self.emulation.target(true), source, &settings.only(&cuda::parameters(source)))?;
            if let Some(trial) = &trial {
                Verified::new(&cell, trial).map_err(when(&format!("{} at {recipe}", source.name())))?;
            }
            // Two files may differ in their folders alone.
            let name = source.path().map_or(source.name(), |path| path.display().to_string());
            let profile = Counts::of(&cell, &case, self.observation)?.both();
            Ok(Counted { name, subject: passes_at(recipe, cell.has_backward()), profile })
        };
        sources.iter().map(count).collect()
    }

    fn count_module(&self, code: &UserCode) -> Result<Counted> {
        let setup = code.setup(Some(self.emulation.target(true)), self.emulation.time_limit, SEED);
        let shape = self.shape.unwrap_or(DEFAULT_SHAPE);
        let request = Request { on_gpu: true, is_shape_given: self.shape.is_some(), dtype: self.numbers.chosen };
        let user = code.start_with(&Setup { observation: self.observation, ..setup }, request)?;
        let user = user.expect("the caller has seen --module");
        let name = user.module.identity().name.clone();
        let case = user.case(shape, self.numbers.dtype())?;
        let problem = user.op().label(&case);
        if !self.observation.skips_blocks {
            let trial = user.timing_trial(shape, self.numbers.dtype())?;
            Verified::new(&user.module, &trial).map_err(when(&format!("{name} at {problem}")))?;
        }
        let profile = user.module.count(&case)?;
        if own_kernels(&profile).next().is_none() && profile.card.is_none() {
            return Err(Error::Invalid(format!("{name} launches no kernel of its own, and PyTorch's are not counted")));
        }
        Ok(Counted { name, subject: passes_at(problem, user.module.has_backward() && !code.is_inference), profile })
    }
}
