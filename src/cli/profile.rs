//! `lltm-bench profile`.

use std::path::PathBuf;

use super::{
    cells::{DEFAULT_SHAPE, DtypeArgs, EmulatorArgs, ShapeArgs, note_substitute, read_source, with_plan},
    output::{self, TableArgs},
    save::is_same_file,
};
use crate::{
    Error, Result,
    cell::{Cell, Settings, cuda},
    check::{Passes, Recipe, Rigour, Verified, when},
    counts::Counts,
    files,
    gpu::virtual_gpu::Profile,
    report::{profile, text::printable},
};

const SEED: u64 = 42;

#[derive(clap::Args)]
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
    table: TableArgs,
}

pub fn run(args: Args) -> Result<()> {
    if let Some(json) = &args.json {
        if args.kernel.iter().chain(&args.versus).any(|source| is_same_file(source, json)) {
            return Err(Error::file(json, "--json would overwrite a kernel file"));
        }
        files::check_writable(json)?;
    }
    let paths = [args.kernel.as_deref()].into_iter().chain(args.versus.as_deref().map(Some));
    let sources = paths.map(read_source).collect::<Result<Vec<_>>>()?;
    let settings = with_plan(args.config.clone(), args.plan.as_deref());
    settings.require_known(&sources.iter().flat_map(cuda::parameters).collect::<Vec<_>>())?;
    let recipe = Recipe::new(args.shape.or(DEFAULT_SHAPE), args.dtype.dtype(), Rigour::Timing);
    let trial = recipe.trial(SEED, Passes::Both)?;
    let mut counted = Vec::new();
    for source in &sources {
        let cell = Cell::cuda(args.emulator.target(true), source, &settings.only(&cuda::parameters(source)))?;
        note_substitute(&cell);
        let verified = Verified::new(&cell, &trial).map_err(when(&format!("{} at {recipe}", source.name())))?;
        // Two files may differ in their folders alone.
        let name = source.path().map_or(source.name(), |path| path.display().to_string());
        counted.push((name, Counts::of(&verified)?.both()));
    }
    if let Some(path) = &args.json {
        files::write_atomically(path, |file| Ok(serde_json::to_writer_pretty(file, &counted[0].1)?))?;
    }
    counted.iter().try_for_each(|(name, counts)| args.print(&format!("{name} at {recipe}"), counts))?;
    if let [first, second] = &counted[..] {
        args.table.print(&profile::side_by_side([first, second].map(|(name, counts)| (name.as_str(), counts))))?;
        output::line("")?;
    }
    output::line(profile::CAVEAT)
}

impl Args {
    fn print(&self, title: &str, counts: &Profile) -> Result<()> {
        output::line(format!("{}: one forward and one backward\n", printable(title)))?;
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
