//! Checks kernels on the emulator, and then counts what they do.

use std::path::PathBuf;

use super::{DEFAULT_SHAPE, Emulation, Numbers, UserCode, choice::read_source, user::Request};
use crate::{
    Error, Result,
    cell::{
        Cell, Settings, Shape, cuda,
        op::{Counts, Recipe},
    },
    check::{Passes, Rigour, Verified, when},
    gpu::virtual_gpu::Profile,
    op::Implementation,
    worker::python::Setup,
};

const SEED: u64 = 42;

pub struct Counting {
    /// In place of the built-in kernels.
    pub kernel: Option<PathBuf>,
    /// A second file of kernels.
    pub versus: Option<PathBuf>,
    pub code: UserCode,
    pub shape: Option<Shape>,
    pub numbers: Numbers,
    pub settings: Settings,
    pub emulation: Emulation,
}

pub struct Counted {
    pub name: String,
    /// The shape and dtype.
    pub problem: String,
    pub has_backward: bool,
    pub profile: Profile,
}

impl Counting {
    /// One for the module, or for each file of kernels. Each is checked first.
    pub fn run(&self) -> Result<Vec<Counted>> {
        self.numbers.apply(true)?;
        self.count_module()?.map_or_else(|| self.count_kernels(), |counted| Ok(vec![counted]))
    }

    fn count_kernels(&self) -> Result<Vec<Counted>> {
        let paths = [self.kernel.as_deref()].into_iter().chain(self.versus.as_deref().map(Some));
        let sources = paths.map(read_source).collect::<Result<Vec<_>>>()?;
        let settings = &self.settings;
        settings.require_known(&sources.iter().flat_map(cuda::parameters).collect::<Vec<_>>())?;
        let recipe = Recipe::new(self.shape.unwrap_or(DEFAULT_SHAPE), self.numbers.dtype(), Rigour::Timing);
        let trial = recipe.trial(SEED, Passes::Both)?;
        let count = |source| {
            let cell = Cell::cuda(self.emulation.target(true), source, &settings.only(&cuda::parameters(source)))?;
            let verified = Verified::new(&cell, &trial).map_err(when(&format!("{} at {recipe}", source.name())))?;
            // Two files may differ in their folders alone.
            let name = source.path().map_or(source.name(), |path| path.display().to_string());
            let profile = Counts::of(&cell, verified.case())?.both();
            Ok(Counted { name, problem: recipe.to_string(), has_backward: cell.has_backward(), profile })
        };
        sources.iter().map(count).collect()
    }

    fn count_module(&self) -> Result<Option<Counted>> {
        let setup = self.code.setup(Some(self.emulation.target(true)), self.emulation.time_limit, SEED);
        let shape = self.shape.unwrap_or(DEFAULT_SHAPE);
        let is_shape_given = self.shape.is_some();
        let request = Request { on_gpu: true, is_shape_given, dtype: self.numbers.chosen };
        let Some(user) = self.code.start_with(&Setup { is_profiled: true, ..setup }, request)? else {
            return Ok(None);
        };
        let trial = user.timing_trial(shape, self.numbers.dtype())?;
        let name = user.module.identity().name.clone();
        let problem = trial.op.label(&trial.first.case);
        let verified = Verified::new(&user.module, &trial).map_err(when(&format!("{name} at {problem}")))?;
        let profile = user.module.count(verified.case())?;
        if profile.kernels.is_empty() {
            return Err(Error::Invalid(format!("{name} launches no kernel of its own, and PyTorch's are not counted")));
        }
        Ok(Some(Counted { name, problem, has_backward: user.module.has_backward(), profile }))
    }
}
