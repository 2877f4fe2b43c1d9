//! `all --versus`: two implementations in turns, and a verdict.

use std::path::Path;

use super::{
    cells::{BuiltIn, CellArgs},
    compare::percentage,
    modules::{ModuleArgs, Request, User},
    output::{self, TableArgs},
};
use crate::{
    Error, Result,
    cell::{Cell, Dtype, Shape, op::Recipe},
    check::{Passes, Rigour, Trial},
    op::Implementation,
    report::{
        Record, Results,
        compare::{VERSUS_THRESHOLD, in_turns},
        summary,
    },
    worker::python::Entry,
};

#[derive(clap::Args)]
pub struct VersusArgs {
    /// Time this kernel file or module in turns with --kernel or --module, or else with ours, and say if it is faster
    #[arg(long, value_name = "FILE")]
    pub versus: Option<Entry>,
    /// With --versus, the change in time that matters
    #[arg(long, value_name = "PERCENT", value_parser = percentage, allow_negative_numbers = true, requires = "versus")]
    #[arg(default_value_t = VERSUS_THRESHOLD * 100.0)]
    threshold: f64,
}

enum Contestant {
    Kernels(Cell),
    Module(Box<User>),
}

pub struct Pair {
    contestants: [Contestant; 2],
    /// They differ, even for two files of one name.
    names: [String; 2],
    seed: u64,
}

impl VersusArgs {
    pub fn has_kernels(&self) -> bool {
        self.versus.as_ref().is_some_and(|entry| Path::new(&entry.path).extension().is_some_and(|end| end == "cu"))
    }

    /// Nothing, without `--versus`.
    pub fn start(&self, cells: &CellArgs, modules: &ModuleArgs, request: Request) -> Result<Option<Pair>> {
        let Some(second) = &self.versus else { return Ok(None) };
        let module = |user| Contestant::Module(Box::new(user));
        let is_mixed = if self.has_kernels() { modules.module.is_some() } else { cells.kernel.is_some() };
        if is_mixed {
            let cause = "--versus takes a FILE.cu beside --kernel, and a FILE.py beside --module";
            return Err(Error::Invalid(cause.into()));
        }
        let contestants = if self.has_kernels() {
            cells.kernels_and(Path::new(&second.path))?.map(Contestant::Kernels)
        } else if modules.module.is_some() {
            modules.start_rivals(second, cells, request)?.map(module)
        } else {
            let ours = cells.one(if cells.asks_for_gpu() { BuiltIn::Cuda } else { BuiltIn::Cpp })?;
            let theirs = ModuleArgs { module: Some(second.clone()), ..modules.clone() }.start(cells, request)?;
            [Contestant::Kernels(ours), module(theirs.expect("there is a module"))]
        };
        let mut names = contestants.each_ref().map(|one| one.implementation().identity().name.clone());
        if names[0] == names[1] {
            let path = cells.kernel.as_ref().map(|path| path.display().to_string());
            let first = path.or(modules.module.as_ref().map(Entry::to_string)).unwrap_or_default();
            let second = if first == second.to_string() { format!("{first} again") } else { second.to_string() };
            names = [first, second];
        }
        Ok(Some(Pair { contestants, names, seed: cells.machine.seed }))
    }

    pub fn print(&self, results: &Results, style: TableArgs) -> Result<()> {
        let (comparison, mut remarks) = (in_turns(&results.records, self.threshold / 100.0), summary::remarks(results));
        if !comparison.timings.is_empty() {
            style.print(&comparison.table(["first", "second"]))?;
            output::line("")?;
        } else if results.records.iter().any(|record| record.emulated && record.skipped.is_some()) {
            remarks.push("There is no verdict without a GPU. `profile --versus` compares two files' counts.".into());
        }
        let mut lines = remarks.into_iter().chain(comparison.remarks()).chain(comparison.conclusions());
        lines.try_for_each(|line| style.print_remark(&line))
    }
}

impl Contestant {
    fn implementation(&self) -> &dyn Implementation {
        match self {
            Self::Kernels(cell) => cell,
            Self::Module(user) => &user.module,
        }
    }
}

impl Pair {
    pub fn both(&self) -> [&dyn Implementation; 2] {
        self.contestants.each_ref().map(Contestant::implementation)
    }

    pub fn trial(&self, shape: Shape, dtype: Dtype) -> Result<Trial> {
        match &self.contestants[0] {
            Contestant::Module(user) => user.timing_trial(shape, dtype),
            Contestant::Kernels(_) => Recipe::new(shape, dtype, Rigour::Timing).trial(self.seed, Passes::Both),
        }
    }

    pub fn named(&self, records: Vec<Record>) -> impl Iterator<Item = Record> {
        let [first, second] = self.names.clone();
        let roles = [(first.clone(), None), (second, Some(first))];
        records.into_iter().zip(roles).map(|(record, (name, versus))| Record { name, versus, ..record })
    }
}
