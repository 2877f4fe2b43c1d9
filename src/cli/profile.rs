//! `lltm-bench profile`.

use std::path::PathBuf;

use super::{
    cells::{DEFAULT_SHAPE, DtypeArgs, EmulatorArgs, ShapeArgs, note_substitute, read_source, with_plan},
    modules::{ModuleArgs, Request},
    output::{self, TableArgs},
    save::is_same_file,
};
use crate::{
    Error, Result,
    cell::{
        Cell, Settings, cuda,
        op::{Counts, Recipe},
    },
    check::{Passes, Rigour, Verified, when},
    files,
    gpu::virtual_gpu::Profile,
    op::Implementation,
    report::{profile, text::printable},
    worker::python::Setup,
};

const SEED: u64 = 42;

#[derive(clap::Args)]
#[command(mut_arg("module", |arg| arg.conflicts_with_all(["kernel", "versus", "config", "plan"])))]
pub struct Args {
    /// Count the kernels in this file in place of the built-in ones
    #[arg(long, value_name = "FILE.cu")]
    kernel: Option<PathBuf>,
    /// Count this file's too, and show the two side by side
    #[arg(long, value_name = "OTHER.cu")]
    versus: Option<PathBuf>,
    #[command(flatten)]
    shape: ShapeArgs,
    #[command(flatten)]
    dtype: DtypeArgs,
    /// Set tunable parameters by hand, in each file that has them
    #[arg(long, value_name = "NAME=VALUE,...")]
    config: Option<Settings>,
    /// Force the built-in kernels' own matrix products, or libtorch's, which are not counted
    #[arg(long, value_parser = ["auto", "fused", "library"])]
    plan: Option<String>,
    /// Save the first file's counts, for each kernel and source line
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    #[command(flatten)]
    emulator: EmulatorArgs,
    #[command(flatten)]
    modules: ModuleArgs,
    #[command(flatten)]
    table: TableArgs,
}

pub fn run(args: Args) -> Result<()> {
    if let Some(json) = &args.json {
        let modules = args.modules.module.iter().chain(&args.modules.reference).map(|entry| entry.path.as_ref());
        if args
            .kernel
            .iter()
            .chain(&args.versus)
            .map(PathBuf::as_path)
            .chain(modules)
            .any(|source| is_same_file(source, json))
        {
            return Err(Error::file(json, "--json would overwrite a kernel file"));
        }
        files::check_writable(json)?;
    }
    args.dtype.apply(true)?;
    let counted = args.count_module()?.map_or_else(|| args.count_kernels(), |counted| Ok(vec![counted]))?;
    if let Some(path) = &args.json {
        files::write_atomically(path, |file| Ok(serde_json::to_writer_pretty(file, &counted[0].profile)?))?;
    }
    counted.iter().try_for_each(|counted| args.print(counted))?;
    if let [first, second] = &counted[..] {
        args.table.print(&profile::side_by_side([first, second].map(|one| (one.name.as_str(), &one.profile))))?;
        output::line("")?;
    }
    output::line(profile::CAVEAT)
}

struct Counted {
    name: String,
    /// The shape and dtype.
    problem: String,
    has_backward: bool,
    profile: Profile,
}

impl Args {
    fn count_kernels(&self) -> Result<Vec<Counted>> {
        let paths = [self.kernel.as_deref()].into_iter().chain(self.versus.as_deref().map(Some));
        let sources = paths.map(read_source).collect::<Result<Vec<_>>>()?;
        let settings = with_plan(self.config.clone(), self.plan.as_deref());
        settings.require_known(&sources.iter().flat_map(cuda::parameters).collect::<Vec<_>>())?;
        let recipe = Recipe::new(self.shape.or(DEFAULT_SHAPE), self.dtype.dtype(), Rigour::Timing);
        let trial = recipe.trial(SEED, Passes::Both)?;
        let count = |source| {
            let cell = Cell::cuda(self.emulator.target(true), source, &settings.only(&cuda::parameters(source)))?;
            note_substitute(&cell);
            let verified = Verified::new(&cell, &trial).map_err(when(&format!("{} at {recipe}", source.name())))?;
            // Two files may differ in their folders alone.
            let name = source.path().map_or(source.name(), |path| path.display().to_string());
            let profile = Counts::of(&cell, verified.case())?.both();
            Ok(Counted { name, problem: recipe.to_string(), has_backward: cell.has_backward(), profile })
        };
        sources.iter().map(count).collect()
    }

    fn count_module(&self) -> Result<Option<Counted>> {
        let setup = self.modules.setup(Some(self.emulator.target(true)), self.emulator.time_limit, SEED);
        let (shape, is_shape_given) = (self.shape.or(DEFAULT_SHAPE), self.shape.is_given());
        let request = Request { on_gpu: true, shape, is_shape_given, dtype: self.dtype.chosen() };
        let Some(user) = self.modules.start_with(&Setup { is_profiled: true, ..setup }, request)? else {
            return Ok(None);
        };
        let trial = user.timing_trial(shape, self.dtype.dtype())?;
        let (name, problem) = (user.module.identity().name.clone(), trial.first.case.to_string());
        let verified = Verified::new(&user.module, &trial).map_err(when(&format!("{name} at {problem}")))?;
        let profile = user.module.count(verified.case())?;
        if profile.kernels.is_empty() {
            return Err(Error::Invalid(format!("{name} launches no kernel of its own, and PyTorch's are not counted")));
        }
        Ok(Some(Counted { name, problem, has_backward: user.module.has_backward(), profile }))
    }

    fn print(&self, Counted { name, problem, has_backward, profile: counts }: &Counted) -> Result<()> {
        let passes = if *has_backward { "one forward and one backward" } else { "one forward" };
        output::line(format!("{} at {problem}: {passes}\n", printable(name)))?;
        self.table.print(&profile::kernels(counts))?;
        output::line("")?;
        let waste = profile::waste(counts);
        if waste.is_empty() {
            output::line("No line wastes much.")?;
        }
        waste.iter().try_for_each(|sentence| self.table.print_remark(sentence))?;
        output::line("")
    }
}
