//! The one rule that keeps outputs off inputs. It goes by the types of the arguments, so no command can forget it.

use std::{
    ffi::OsString,
    ops::Deref,
    path::{Path, PathBuf},
};

use clap::ArgMatches;

use super::models::ModelList;
use crate::{Result, files, worker::python::Entry};

/// A file that the command writes. Any `PathBuf` among the arguments is one that it reads.
#[derive(Debug, Clone)]
pub struct OutputPath(PathBuf);

impl From<OsString> for OutputPath {
    fn from(text: OsString) -> Self {
        Self(text.into())
    }
}

impl Deref for OutputPath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

/// Refuses, before any work, an output that cannot be written or would replace something of the user's.
pub fn protect_inputs(program: &ArgMatches) -> Result<()> {
    let Some((_, command)) = program.subcommand() else { return Ok(()) };
    let outputs: Vec<&Path> = values::<OutputPath>(command).map(Deref::deref).collect();
    let paths = values::<PathBuf>(command).map(PathBuf::as_path);
    let entries = values::<Entry>(command).map(|entry| Path::new(&entry.path));
    let models = values::<ModelList>(command).flat_map(ModelList::files).map(Path::new);
    let inputs: Vec<&Path> = paths.chain(entries).chain(models).collect();
    Ok(files::check_outputs(&outputs, &inputs)?)
}

/// Of every argument of this type.
fn values<T: Clone + Send + Sync + 'static>(command: &ArgMatches) -> impl Iterator<Item = &T> {
    command.ids().filter_map(|id| command.try_get_many::<T>(id.as_str()).ok().flatten()).flatten()
}
