//! Runs nvcc, and leaves none of its processes behind.

use std::{
    env, fs,
    path::PathBuf,
    process::{Command, Stdio},
};

use lltm_system::{
    nvcc::{FLAGS, Nvcc},
    process::{Group, ProcessTree},
};

use super::{Compiled, Deadline, Product, Stage};
use crate::{Error, Result, gpu::virtual_gpu::KnownTools, torch};

pub struct Compiler {
    pub program: PathBuf,
    /// The line of `--version` that holds it.
    pub version: String,
}

impl Compiler {
    /// `NVCC`, or else the one that built this program, or else the machine's.
    pub fn nvcc() -> Result<Self> {
        let found = Nvcc::find(known_tools().nvcc.as_deref()).map_err(|cause| Error::Unavailable(cause.to_string()))?;
        Ok(Self { program: found.program, version: found.version })
    }

    pub(super) fn compile(
        &self,
        stage: &Stage,
        product: Product,
        architecture: u32,
        deadline: &Deadline,
    ) -> Result<Compiled> {
        let trouble = |cause| Error::Unavailable(format!("cannot run {}: {cause}", self.program.display()));
        let [output, log] = ["output", "log"].map(|name| stage.path().join(name));
        let mut command = Command::new(&self.program);
        // Warnings are never shown, and they could crowd the errors out.
        command.args(FLAGS).arg("-w");
        match product {
            Product::Ptx => command.args(["-ptx", &format!("-arch=compute_{architecture}")]),
            // It holds the PTX too, with the source lines that the virtual GPU reports.
            Product::MachineCode => command.args(["-fatbin", "-Xptxas=-v", &format!("-arch=sm_{architecture}")]),
        };
        for folder in stage.include_folders() {
            command.arg("-I").arg(folder);
        }
        command.arg(stage.source()).arg("-o").arg(&output).env("TMPDIR", stage.path());
        // A compiler finds its own stages through PATH.
        command.env("PATH", env::var_os("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".into()));
        let printed = fs::File::create(&log).map_err(trouble)?;
        command.stdin(Stdio::null()).stdout(printed.try_clone().map_err(trouble)?).stderr(printed);
        let mut tree = ProcessTree::spawn(command, Group::Own).map_err(trouble)?;
        let status = deadline.wait_for(|limit| tree.wait_timeout(limit).map_err(trouble))?;
        Ok(Compiled {
            output: status.success().then(|| fs::read(&output)).transpose().map_err(trouble)?,
            printed: String::from_utf8_lossy(&fs::read(&log).map_err(trouble)?).into_owned(),
        })
    }
}

/// What the virtual GPU cannot find for itself.
pub fn known_tools() -> KnownTools {
    let nvcc = const { crate::remembered(option_env!("NVCC")) };
    KnownTools { nvcc: nvcc.map(Into::into), libtorch: torch::library_folder() }
}
