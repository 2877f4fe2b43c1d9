//! `lltm-bench profile`.

use std::{ffi::OsString, path::PathBuf, process::ExitCode};

use super::{
    cells::{CardArgs, DtypeArgs, EmulatorArgs, ShapeArgs, with_plan},
    modules::ModuleArgs,
    output::{self, TableArgs},
    paths::OutputPath,
};
use crate::{
    Error, Result,
    cell::Settings,
    files,
    gpu::{
        self, Target,
        emulator::Observation,
        virtual_gpu::{self, Options},
    },
    report::{
        profile::{self, Part},
        text::printable,
    },
    run::{Counted, Counting, DEFAULT_SHAPE, UserCode},
};

const NOT_FOR_A_COMMAND: [&str; 11] =
    ["kernel", "module", "config", "plan", "batch_size", "features", "state_size", "steps", "double", "dtype", "tf32"];

#[derive(clap::Args)]
#[command(mut_arg("module", |arg| arg.conflicts_with_all(["kernel", "config", "plan"])))]
pub struct Args {
    /// Count the kernels in this file in place of the built-in ones
    #[arg(long, value_name = "FILE.cu")]
    kernel: Option<PathBuf>,
    /// Show the two side by side, and with --card say which is likely faster: a second kernel file or module, or a saved profile
    #[arg(long, value_name = "OTHER")]
    versus: Option<PathBuf>,
    #[command(flatten)]
    card: CardArgs,
    /// Run only a few blocks of a large launch, and scale the counts. The results are then not valid, and not checked
    #[arg(long)]
    sample: bool,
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
    /// Save the first one's counts and estimates, for each kernel and source line
    #[arg(long, value_name = "FILE")]
    json: Option<OutputPath>,
    #[command(flatten)]
    emulator: EmulatorArgs,
    #[command(flatten)]
    modules: ModuleArgs,
    /// Forward alone, in eval mode with gradients off
    #[arg(long, requires = "reference")]
    inference: bool,
    #[command(flatten)]
    table: TableArgs,
    /// Any program, with its arguments, in place of the LLTM's kernels
    #[arg(last = true, conflicts_with_all = NOT_FOR_A_COMMAND, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let saved = args.saved_rival()?;
    let (mut counted, code) =
        if args.has_command() { args.count_command()? } else { (args.count()?, Ok(ExitCode::SUCCESS)) };
    if let Some(path) = &args.json {
        files::write_atomically(path, |file| Ok(serde_json::to_writer_pretty(file, &counted[0].profile)?))?;
    }
    counted.extend(saved);
    let mut parts = Vec::new();
    for Counted { name, subject, profile } in &counted {
        let title = subject.as_ref().map_or(name.clone(), |subject| format!("{name} at {subject}"));
        parts.extend([Part::Text(printable(&title))].into_iter().chain(profile::parts(profile)));
    }
    if let [first, second] = &counted[..] {
        parts.extend(profile::comparison([first, second].map(|one| (one.name.as_str(), &one.profile))));
    }
    parts.iter().try_for_each(|part| args.print(part).and_then(|()| output::line("")))?;
    args.print(&profile::caveat(&Vec::from_iter(counted.iter().map(|one| &one.profile))))?;
    code
}

impl Args {
    pub fn has_command(&self) -> bool {
        !self.command.is_empty()
    }

    fn observation(&self) -> Observation {
        Observation::profile(self.card.card, self.sample)
    }

    /// `--versus`, if that is a saved profile. For a command it must be one.
    fn saved_rival(&self) -> Result<Option<Counted>> {
        let is_saved = |path: &&PathBuf| self.has_command() || path.extension().is_some_and(|own| own == "json");
        let Some(path) = self.versus.as_ref().filter(is_saved) else { return Ok(None) };
        let profile = profile::read(path)?;
        if let Some(card) = self.card.card.filter(|&card| profile.card != Some(card)) {
            return Err(Error::file(path, format!("it has no estimates for {0}; save it with --card {0}", card.name)));
        }
        Ok(Some(Counted { name: path.display().to_string(), subject: None, profile }))
    }

    fn count(&self) -> Result<Vec<Counted>> {
        Counting {
            kernel: self.kernel.clone(),
            versus: self.versus.clone().filter(|path| path.extension().is_none_or(|own| own != "json")),
            code: UserCode { is_inference: self.inference, ..self.modules.code() },
            shape: self.shape.given(DEFAULT_SHAPE),
            numbers: self.dtype.numbers(),
            settings: with_plan(self.config.clone(), self.plan.as_deref()),
            emulation: self.card.apply_to(self.emulator).into(),
            observation: self.observation(),
        }
        .run()
    }

    /// With the exit code that `emulate` would have.
    fn count_command(&self) -> Result<(Vec<Counted>, Result<ExitCode>)> {
        let EmulatorArgs { time_limit, unchecked, arch } = self.card.apply_to(self.emulator);
        let usual = Options::default();
        let options = Options {
            checked: !unchecked && !self.sample,
            // A command's launches get no allowance for their shape.
            time_limit: if time_limit == Target::DEFAULT_TIME_LIMIT { usual.time_limit } else { time_limit },
            profiling: self.observation().profiling,
            skips_blocks: self.sample,
            ..usual
        };
        let card = arch.unwrap_or(Target::DEFAULT_CARD);
        let settings = virtual_gpu::Settings { card, devices: 1, options, tools: gpu::known_tools() };
        let emulation = virtual_gpu::Emulation { command: &self.command, settings, ignored: &[], is_strict: false };
        emulation.check_outputs(self.json.as_deref().as_slice())?;
        let ended = emulation.run()?;
        let code = ended.exit_code().map_err(Into::into);
        let name = self.command.iter().map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        Ok((vec![Counted { name, subject: None, profile: ended.profile }], code))
    }

    fn print(&self, part: &Part) -> Result<()> {
        match part {
            Part::Text(text) => output::line(text),
            Part::Table(table) => self.table.print(table),
            Part::Remarks(remarks) => remarks.iter().try_for_each(|remark| self.table.print_remark(remark)),
        }
    }
}
