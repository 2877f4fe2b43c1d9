//! `lltm-bench new-kernel`.

use std::{io::Write, path::PathBuf};

use super::output;
use crate::{Error, Result, cell::cuda::Rung, files};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "FILE.cu")]
    file: PathBuf,
    /// The kernels to start from
    #[arg(long, value_name = "NAME", default_value = "tiled")]
    from: Rung,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
}

pub fn run(Args { file, from, force }: Args) -> Result<()> {
    if !force && file.symlink_metadata().is_ok() {
        return Err(Error::file(&file, "it exists; choose another name, or add --force to replace it"));
    }
    files::write_atomically(&file, |out| out.write_all(from.starter().as_bytes()))?;
    output::note(format!("Wrote {}. Edit it, then give it to `lltm-bench check --kernel`.", file.display()));
    Ok(())
}
