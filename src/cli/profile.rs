//! `lltm-bench profile`.

use std::path::PathBuf;

use super::{
    cells::{DtypeArgs, EmulatorArgs, ShapeArgs, with_plan},
    modules::ModuleArgs,
    output::{self, TableArgs},
    paths::OutputPath,
};
use crate::{
    Result,
    cell::Settings,
    files,
    report::{profile, text::printable},
    run::{Counted, Counting, DEFAULT_SHAPE},
};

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
    json: Option<OutputPath>,
    #[command(flatten)]
    emulator: EmulatorArgs,
    #[command(flatten)]
    modules: ModuleArgs,
    #[command(flatten)]
    table: TableArgs,
}

pub fn run(args: Args) -> Result<()> {
    let counting = Counting {
        kernel: args.kernel.clone(),
        versus: args.versus.clone(),
        code: args.modules.code(),
        shape: args.shape.given(DEFAULT_SHAPE),
        numbers: args.dtype.numbers(),
        settings: with_plan(args.config.clone(), args.plan.as_deref()),
        emulation: args.emulator.into(),
    };
    let counted = counting.run()?;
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

impl Args {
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
