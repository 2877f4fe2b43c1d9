//! `lltm-bench inspect`.

use std::path::PathBuf;

use super::{
    cells::ShapeArgs,
    output::{self, TableArgs},
};
use crate::{
    Error, Result,
    cell::{
        Settings,
        cuda::{self, Direction, KernelResources, Multiprocessor, Source, USUAL_THREADS, resources},
    },
    report::table::Table,
    run::DEFAULT_SHAPE,
};

#[derive(clap::Args)]
pub struct Args {
    /// Inspect the kernels of any CUDA file in place of the built-in ones
    #[arg(long, value_name = "FILE.cu")]
    kernel: Option<PathBuf>,
    /// Architectures, as sm_90, 90 or 9.0
    #[arg(long, value_name = "ARCH,...", default_value = "sm_90", value_parser = architecture)]
    #[arg(value_delimiter = ',', action = clap::ArgAction::Set)]
    arch: Vec<u32>,
    /// Set tunable parameters by hand
    #[arg(long, value_name = "NAME=VALUE,...")]
    config: Option<Settings>,
    #[command(flatten, next_help_heading = "The shape, for dynamic shared memory")]
    shape: ShapeArgs,
    #[command(flatten, next_help_heading = "Output")]
    table: TableArgs,
}

pub fn run(args: Args) -> Result<()> {
    let source = args.kernel.as_deref().map_or_else(|| Ok(Source::built_in()), Source::read_any)?;
    let settings = args.config.unwrap_or_default();
    settings.require_known(&cuda::parameters(&source))?;
    let sources = source.files(&settings)?;

    let header = ["kernel", "arch", "threads", "registers", "shared B", "spills B", "local B", "occupancy", "limiter"];
    let mut table = Table::new(header).keyed_by(2);
    let mut has_plain_kernels = false;
    for &architecture in &args.arch {
        let mut kernels: Vec<KernelResources> = Vec::new();
        for source in &sources {
            // Two of the built-in files have the gates' kernels in common.
            let mut found = resources(source, architecture, args.shape.or(DEFAULT_SHAPE))?;
            found.retain(|kernel| kernels.iter().all(|known| known.entry != kernel.entry) || args.kernel.is_some());
            kernels.extend(found);
        }
        kernels.sort_by_key(|kernel| !kernel.role.is_some_and(|role| role.direction == Direction::Forward));
        has_plain_kernels |= kernels.iter().any(|kernel| kernel.role.is_none());
        for kernel in kernels {
            if kernel.occupancy == 0.0 {
                let KernelResources { entry, limiter, .. } = &kernel;
                output::note(format!("warning: {entry} cannot launch on sm_{architecture}, for lack of {limiter}"));
            }
            table.row(row(kernel, architecture));
        }
    }
    if let Some(path) = args.kernel.filter(|_| table.rows.is_empty()) {
        return Err(Error::file(&path, "it has no kernel; a template needs an instance"));
    }
    if has_plain_kernels {
        output::note(format!(
            "note: a kernel that is not declared as a launch is taken to have no dynamic shared memory, and as many \
             threads as its launch bound, or else {USUAL_THREADS}"
        ));
    }
    args.table.print(&table)
}

fn row(kernel: KernelResources, architecture: u32) -> Vec<String> {
    let counts = [kernel.threads, kernel.registers, kernel.shared_bytes, kernel.spill_bytes, kernel.local_bytes];
    let mut cells = vec![kernel.entry, format!("sm_{architecture}")];
    cells.extend(counts.map(|count| count.to_string()));
    cells.extend([format!("{:.0}%", 100.0 * kernel.occupancy), kernel.limiter.into()]);
    cells
}

fn architecture(text: &str) -> Result<u32, String> {
    let digits = text.strip_prefix("sm_").unwrap_or(text).replacen('.', "", 1);
    let number = digits.parse().map_err(|_| "expected an architecture such as sm_90")?;
    Multiprocessor::of(number).map(|known| known.architecture).map_err(|cause| cause.to_string())
}
