//! Two implementations that are to be timed in turns.

use std::path::Path;

use super::{
    BuiltIn, Choice, UserCode,
    user::{Request, User},
};
use crate::{
    Error, Result,
    cell::{Cell, Dtype, Shape, op::Recipe},
    check::{Passes, Rigour, Trial},
    op::Implementation,
    report::Record,
    worker::python::Entry,
};

enum Contestant {
    Kernels(Cell),
    Module(Box<User>),
}

pub struct Pair {
    contestants: [Contestant; 2],
    /// They differ, even for two files of one name.
    names: [String; 2],
    seed: u64,
    passes: Passes,
}

pub fn has_kernels(entry: &Entry) -> bool {
    Path::new(&entry.path).extension().is_some_and(|end| end == "cu")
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
    /// The first is the user's kernels or module, or else ours.
    pub fn start(second: &Entry, choice: &Choice, code: &UserCode, request: Request) -> Result<Self> {
        let module = |user| Contestant::Module(Box::new(user));
        let is_mixed = if has_kernels(second) { code.module.is_some() } else { choice.kernel.is_some() };
        if is_mixed {
            let cause = "--versus takes a FILE.cu beside --kernel, and a FILE.py beside --module";
            return Err(Error::Invalid(cause.into()));
        }
        let contestants = if has_kernels(second) {
            choice.kernels_and(Path::new(&second.path))?.map(Contestant::Kernels)
        } else if code.module.is_some() {
            code.start_rivals(second, choice, request)?.map(module)
        } else {
            let ours = choice.one(if choice.asks_for_gpu() { BuiltIn::Cuda } else { BuiltIn::Cpp })?;
            let theirs = UserCode { module: Some(second.clone()), ..code.clone() }.start(choice, request)?;
            [Contestant::Kernels(ours), module(theirs.expect("there is a module"))]
        };
        let mut names = contestants.each_ref().map(|one| one.implementation().identity().name.clone());
        if names[0] == names[1] {
            let path = choice.kernel.as_ref().map(|path| path.display().to_string());
            let first = path.or(code.module.as_ref().map(Entry::to_string)).unwrap_or_default();
            let second = if first == second.to_string() { format!("{first} again") } else { second.to_string() };
            names = [first, second];
        }
        Ok(Self { contestants, names, seed: choice.machine.seed, passes: code.timed_passes() })
    }

    pub fn both(&self) -> [&dyn Implementation; 2] {
        self.contestants.each_ref().map(Contestant::implementation)
    }

    pub fn trial(&self, shape: Shape, dtype: Dtype) -> Result<Trial> {
        match &self.contestants[0] {
            Contestant::Module(user) => user.timing_trial(shape, dtype),
            Contestant::Kernels(_) => Recipe::new(shape, dtype, Rigour::Timing).trial(self.seed, self.passes),
        }
    }

    pub fn named(&self, records: Vec<Record>) -> impl Iterator<Item = Record> {
        let [first, second] = self.names.clone();
        let roles = [(first.clone(), None), (second, Some(first))];
        records.into_iter().zip(roles).map(|(record, (name, versus))| Record { name, versus, ..record })
    }
}
