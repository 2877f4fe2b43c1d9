//! `lltm-bench tune`.

use std::{collections::HashSet, ffi::OsString, path::Path};

use indicatif::ProgressBar;

use super::{
    cells::{CardArgs, CellArgs, DtypeArgs, ShapeListArgs},
    modules::ModuleArgs,
    options::{positive, whole},
    output::{self, TableArgs},
    paths::OutputPath,
    timed::clock_kind,
};
use crate::{
    Error, Result,
    cell::{
        Parameter,
        op::{Kernels, Tunable},
    },
    files,
    gpu::emulator::Observation,
    interrupt,
    report::{
        ClockKind,
        text::{duration, printable},
    },
    run::{self, UserCode},
    tune::{
        self, Entry, Fault, Log, Options, Progress, Request, Shard, Standing, Subject, TunableModule, Tuned, Tuner,
        log, summary, winners,
    },
    worker::{
        self,
        python::{self, Setup},
    },
};

/// A space up to this size is searched in full.
const USUAL_MOST_CANDIDATES: usize = 1000;

#[derive(clap::ValueEnum, Debug, Clone, Copy)]
enum Implementation {
    #[value(alias = "fused")]
    Cpp,
    Cuda,
}

const NOT_FOR_A_MODULE: [&str; 6] = ["implementation", "merge", "batch_size", "features", "state_size", "steps"];

#[derive(clap::Args)]
#[command(mut_arg("module", |arg| arg.requires("reference").conflicts_with_all(NOT_FOR_A_MODULE)))]
#[command(mut_arg("card", |arg| arg.requires("emulate")))]
pub struct Args {
    #[arg(value_name = "IMPL", required_unless_present_any = ["merge", "module"])]
    implementation: Option<Implementation>,
    /// Search these values. With any --param, the other parameters keep their defaults
    #[arg(long, value_name = "NAME=V1,V2", value_parser = parameter)]
    param: Vec<Parameter>,
    /// Leave out candidates for which this C expression is false
    #[arg(long, value_name = "CONDITION")]
    require: Vec<String>,
    /// Finish in about this long, over all shapes
    #[arg(long, value_name = "SECONDS", value_parser = positive, allow_negative_numbers = true)]
    budget: Option<f64>,
    /// Try at most this many for each pass and shape [default: 1000, or all with --budget or --shard]
    #[arg(long, value_name = "N", value_parser = whole::<1>, allow_negative_numbers = true)]
    candidates: Option<usize>,
    /// Append each result to this file, and skip what it already holds
    #[arg(long, value_name = "FILE")]
    log: Option<OutputPath>,
    /// Try again what the log holds as failed
    #[arg(long, requires = "log")]
    retry_failed: bool,
    /// Search only part K of N, counting from 1
    #[arg(long, value_name = "K/N")]
    shard: Option<Shard>,
    /// Measure nothing: rank these logs together, and add their lines to --log
    // These are no `PathBuf`s, since --log may be among them: it is only added to.
    #[arg(long, value_name = "LOG", num_args = 1.., value_hint = clap::ValueHint::FilePath)]
    #[arg(conflicts_with_all = ["implementation", "param", "require", "budget", "shard", "kernel"])]
    merge: Vec<OsString>,
    /// What times a GPU [default: device-warm for one step, and wall for a sequence]
    #[arg(long, value_parser = clock_kind())]
    clock: Option<ClockKind>,
    /// Leave the stored winners as they are
    #[arg(long)]
    no_store: bool,
    #[arg(long, hide = true)]
    worker: bool,
    #[command(flatten)]
    shapes: ShapeListArgs,
    #[command(flatten)]
    dtype: DtypeArgs,
    #[command(flatten)]
    cells: CellArgs,
    #[command(flatten)]
    card: CardArgs,
    #[command(flatten)]
    modules: ModuleArgs,
    /// Forward alone, in eval mode with gradients off
    #[arg(long, requires = "reference")]
    inference: bool,
    /// The module is meant for the reference's sizes alone: check the winner at no ragged ones
    #[arg(long, requires = "reference")]
    fixed_shape: bool,
    #[command(flatten)]
    table: TableArgs,
}

fn parameter(text: &str) -> Result<Parameter, &'static str> {
    let found =
        text.split_once('=').map(|(name, values)| Parameter::new(name.trim(), values.split(',').map(str::trim)));
    found.filter(|found| !found.values.iter().any(|value| value.is_word(""))).ok_or("expected NAME=V1,V2,...")
}

pub fn run(mut args: Args) -> Result<()> {
    args.cells.emulator = args.card.apply_to(args.cells.emulator);
    if let Some(module) = &args.modules.module {
        return search(&args, &[args.tunable_module(module)?], Keeping::InTheCommand);
    }
    let Some(implementation) = args.implementation else { return merge(&args) };
    args.dtype.numbers().apply(matches!(implementation, Implementation::Cuda))?;
    let kernels = args.kernels(implementation)?;
    let at_shape = |shape| Tunable { kernels: kernels.clone(), shape, dtype: args.dtype.numbers().dtype() };
    let subjects: Vec<Tunable> = args.shapes.shapes()?.into_iter().map(at_shape).collect();
    let stores = !args.no_store && args.shard.is_none() && !subjects.iter().any(Subject::is_emulated);
    for (folder, is_needed) in [("tuned", stores), ("kernels", matches!(kernels, Kernels::Cuda { .. }))] {
        is_needed.then(|| files::check_writable(&files::cache_directory(folder)?.join("probe"))).transpose()?;
    }
    search(&args, &subjects, if stores { Keeping::InTheCache } else { Keeping::Nowhere })
}

/// Where a winner goes.
#[derive(Clone, Copy)]
enum Keeping {
    InTheCache,
    /// The user gives it to `--set`.
    InTheCommand,
    Nowhere,
}

fn search(args: &Args, subjects: &[impl Subject], keeping: Keeping) -> Result<()> {
    if args.worker {
        return tune::serve(subjects, args.cells.machine.seed);
    }
    let options = args.options();
    require_candidates(&options, subjects)?;
    let mut tuner = Tuner::new(subjects, options, worker::this_command("--worker"));
    if let Some(path) = &args.log {
        let (log, contents) = Log::open(path)?;
        tuner.resume(log, keep_sound(path, contents));
    }
    interrupt::watch();

    let mut hopeless = Vec::new();
    for (place, shape) in subjects.iter().map(Subject::size).enumerate() {
        if place > 0 && tuner.is_out_of_time() {
            output::note(format!("warning: the budget is spent, so {shape} and the shapes after it are not tuned"));
            break;
        }
        let mut bar = ProgressBar::hidden();
        let tuned = tuner.tune(place, &mut |progress| show(progress, &mut bar));
        drop(bar);
        let tuned = tuned?;
        if !args.conclude(&tuned, keeping)? {
            hopeless.push(shape);
        }
    }
    if hopeless.is_empty() {
        Ok(())
    } else {
        Err(Error::Failed(format!("nothing is right at {}", hopeless.join(", "))))
    }
}

impl Args {
    fn kernels(&self, implementation: Implementation) -> Result<Kernels> {
        let cells = self.cells.choice();
        cells.machine.apply_threads()?;
        match implementation {
            Implementation::Cuda => Ok(Kernels::Cuda {
                source: Box::new(cells.source()?),
                target: cells.target(true)?,
                clock: self.clock,
                estimated: self.card.card,
            }),
            Implementation::Cpp if cells.emulate || cells.kernel.is_some() || cells.machine.wants_gpu() => {
                Err(Error::Invalid("--cuda, --device, --emulate and --kernel go with `tune cuda`".into()))
            }
            Implementation::Cpp if self.clock.is_some_and(|clock| clock != ClockKind::Wall) => {
                Err(Error::Invalid("`tune cpp` runs on the CPU, which has only --clock wall".into()))
            }
            Implementation::Cpp => Ok(Kernels::Cpu),
        }
    }

    fn tunable_module(&self, module: &python::Entry) -> Result<TunableModule> {
        let choice = self.cells.choice();
        let code = UserCode { is_inference: self.inference, ..self.modules.code() };
        code.refuse_kernel_flags(&choice)?;
        let dtype = self.dtype.numbers().chosen;
        let setup = code.setup_for(&choice, run::Request { on_gpu: false, is_shape_given: false, dtype })?;
        self.dtype.numbers().apply(setup.target.is_some())?;
        let clock = self.clock.unwrap_or(ClockKind::Wall);
        if setup.target.is_none() && clock != ClockKind::Wall {
            return Err(Error::Invalid("the CPU has only --clock wall; add --cuda".into()));
        }
        let setup = Setup { observation: Observation::profile(self.card.card, false), ..setup };
        let names = self.param.iter().map(|parameter| parameter.name.clone()).collect();
        Ok(TunableModule {
            setup,
            module: module.clone(),
            names,
            dtype,
            clock,
            has_fixed_shape: self.fixed_shape,
            observer: choice.observer,
        })
    }

    fn options(&self) -> Options {
        let is_bounded_otherwise = self.budget.is_some() || self.shard.is_some();
        let usual_most = if is_bounded_otherwise { usize::MAX } else { USUAL_MOST_CANDIDATES };
        Options {
            request: Request {
                parameters: self.param.clone(),
                fixed: self.cells.choice().settings,
                conditions: self.require.clone(),
                shard: self.shard,
            },
            seed: self.cells.machine.seed,
            budget: self.budget,
            most_candidates: self.candidates.unwrap_or(usual_most),
            time_limit: self.cells.emulator.time_limit,
            retry_failed: self.retry_failed,
        }
    }

    /// Prints and stores one shape's result. Returns false if all that was tried failed.
    fn conclude(&self, Tuned { standings, winner, other_clocks }: &Tuned, keeping: Keeping) -> Result<bool> {
        standings.iter().try_for_each(|(standing, size)| self.print(standing, Some(*size)))?;
        if let (Some(winner), Some((Standing { key, .. }, _))) = (winner, standings.first()) {
            let steps = key.steps.map(|steps| format!(" over {steps} steps")).unwrap_or_default();
            let settings = printable(summary::name(&winner.to_string()));
            output::line(format!("Winner at {}{steps}: {settings}\n", key.shape))?;
            match keeping {
                Keeping::InTheCache => {
                    winners::store(key, winner, other_clocks)?;
                    output::note("note: stored; later runs at this shape use it, unless they have --no-tuned");
                }
                Keeping::InTheCommand if !winner.is_empty() => {
                    output::note("note: to use it, write those values in the file, or give them to --set");
                }
                _ => {}
            }
        }
        let mut tried = standings.iter().flat_map(|(standing, _)| standing.all());
        Ok(standings.is_empty() || tried.any(|tried| tried.fault().is_none()))
    }

    fn print(&self, standing: &Standing, size: Option<usize>) -> Result<()> {
        output::line(format!("{}\n{}\n", summary::title(standing), summary::counts(standing, size)))?;
        summary::tables(standing)
            .iter()
            .try_for_each(|table| self.table.print(table).and_then(|()| output::line("")))?;
        output::line(format!("{}\n", summary::verdict(standing)))
    }
}

fn require_candidates(options: &Options, subjects: &[impl Subject]) -> Result<()> {
    for subject in subjects {
        if !options.request.spaces(subject)?.is_empty() {
            return Ok(());
        }
    }
    let remedy = "give values with --param or LLTM_PARAM, or loosen --require";
    Err(Error::Invalid(format!("there is nothing to try but the default; {remedy}")))
}

fn show(progress: Progress, bar: &mut ProgressBar) {
    let line = match progress {
        Progress::Warning(text) => format!("warning: {text}"),
        Progress::Began { standing, size } => {
            *bar = output::progress_bar(size, standing.pass.name());
            bar.set_position(standing.candidates.len() as u64);
            let key = &standing.key;
            let known = standing.candidates.len();
            let resumed = if known > 0 { format!(", {known} of them in the log") } else { String::new() };
            format!("tuning {} {} at {}: {size} candidates{resumed}", key.name, standing.pass.name(), key.shape)
        }
        Progress::Tried { standing, tried } => {
            let done = standing.candidates.len();
            let name = summary::name(&tried.settings);
            bar.set_position(done as u64);
            let gain = tried.speed_up().map(|gain| format!(", {gain:.2}x")).unwrap_or_default();
            match (tried.fault(), tried.seconds()) {
                (Some((Fault::Dropped, _)), _) => return,
                (Some((fault, _)), _) => format!("{done:5}  {}: {name}", fault.name()),
                (None, Some(seconds)) if standing.ranked()[0] == tried => {
                    format!("{done:5}  best so far: {}{gain}  {name}", duration(seconds))
                }
                (None, None) if bar.is_hidden() => format!("{done:5}  verified: {name}"),
                (None, _) => return,
            }
        }
    };
    output::note(printable(&line));
}

/// The entries of a log, with a warning if some of its lines are lost.
pub fn keep_sound(path: &Path, contents: log::Contents) -> Vec<Entry> {
    if contents.damaged > 0 {
        output::note(format!("warning: {}: skipped {} damaged line(s)", path.display(), contents.damaged));
    }
    contents.entries
}

fn merge(args: &Args) -> Result<()> {
    let mut added = Vec::new();
    for path in args.merge.iter().map(Path::new) {
        added.extend(keep_sound(path, log::read(path)?));
    }
    let mut entries = Vec::new();
    let mut target = None;
    if let Some(path) = &args.log {
        let (log, contents) = Log::open(path)?;
        (entries, target) = (keep_sound(path, contents), Some(log));
    }
    let mut seen: HashSet<String> = entries.iter().map(|entry| format!("{entry:?}")).collect();
    for entry in added.into_iter().filter(|entry| seen.insert(format!("{entry:?}"))) {
        target.iter().try_for_each(|log| log.append(&entry))?;
        entries.push(entry);
    }
    let standings = tune::standings(entries);
    if standings.is_empty() {
        return Err(Error::Invalid("these logs hold no results".into()));
    }
    standings.iter().try_for_each(|standing| {
        output::line(printable(&format!("Source {}; {}", standing.key.source, standing.key.compiler)))?;
        args.print(standing, None)
    })
}
