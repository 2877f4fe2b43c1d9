//! The one rule for where a command may write.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use crate::{Error, Result, files::check_writable};

/// Code reads other files than those that are named: headers, imports, and an extension's sources.
const SOURCE_EXTENSIONS: [&str; 20] = [
    "c", "cc", "cpp", "cu", "cuh", "cxx", "h", "hh", "hip", "hpp", "hxx", "inc", "inl", "ipynb", "ptx", "py", "pyi",
    "rs", "sh", "so",
];

/// Refuses an output that is an input, another output or source code, under any name, or that cannot be written.
pub fn check_outputs(outputs: &[&Path], inputs: &[&Path]) -> Result<()> {
    for (index, &output) in outputs.iter().enumerate() {
        let refuse = |cause: &str| Err(Error::file(output, format!("{cause}; choose another name")));
        if let Some(input) = inputs.iter().find(|input| is_same_file(input, output)) {
            return refuse(&format!("this output would overwrite the input {}", input.display()));
        }
        if outputs[..index].iter().any(|earlier| is_same_file(earlier, output)) {
            return refuse("two outputs need a file each");
        }
        if is_source(output) || output.canonicalize().is_ok_and(|target| is_source(&target)) {
            return refuse("this output would overwrite source code, or be taken for it");
        }
        check_writable(output)?;
    }
    Ok(())
}

fn is_source(path: &Path) -> bool {
    path.extension().is_some_and(|found| SOURCE_EXTENSIONS.iter().any(|known| found.eq_ignore_ascii_case(known)))
}

/// Neither need exist yet.
fn is_same_file(first: &Path, second: &Path) -> bool {
    let inode = |path: &Path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
    let place = |path: &Path| {
        let path = std::path::absolute(path).ok()?;
        Some((inode(path.parent()?)?, path.file_name()?.to_owned()))
    };
    inode(first).is_some_and(|found| Some(found) == inode(second))
        || place(first).is_some_and(|found| Some(found) == place(second))
}
