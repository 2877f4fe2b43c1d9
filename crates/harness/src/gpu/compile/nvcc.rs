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

use super::{Compiled, Inputs, Job, Product, inputs, stage};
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

    /// None if the file cannot even be preprocessed.
    pub(super) fn inputs(&self, job: &Job) -> Result<Option<Inputs>> {
        let Some(rule) = self.run(job, &["-M"])?.output else { return Ok(None) };
        let dry_run = self.run(job, &[product_flags(job.product), &["--dryrun"]].concat())?;
        Ok(Some(job.inputs(inputs::flags_of_stages(&dry_run.printed), inputs::prerequisites(&rule))))
    }

    pub(super) fn compile(&self, job: &Job) -> Result<Compiled> {
        self.run(job, product_flags(job.product))
    }

    fn run(&self, job: &Job, mode: &[&str]) -> Result<Compiled> {
        let trouble = |cause| Error::Unavailable(format!("cannot run {}: {cause}", self.program.display()));
        let stage = &job.stage;
        let [output, log] = ["output", "log"].map(|name| stage.path().join(name));
        let kind = if job.product == Product::Ptx { "compute" } else { "sm" };
        let mut command = Command::new(&self.program);
        // Warnings are never shown, and they could crowd the errors out.
        command.args(FLAGS).arg("-w").args(mode).arg(format!("-arch={kind}_{}", job.architecture));
        for folder in stage.include_folders() {
            command.arg("-I").arg(folder);
        }
        command.arg(stage.source()).arg("-o").arg(&output).env("TMPDIR", stage.path());
        // A compiler finds its own stages through PATH.
        command.env("PATH", env::var_os("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".into()));
        let printed = fs::File::create(&log).map_err(stage::trouble)?;
        command.stdin(Stdio::null()).stdout(printed.try_clone().map_err(trouble)?).stderr(printed);
        let mut tree = ProcessTree::spawn(command, Group::Own).map_err(trouble)?;
        let status = job.wait_for(|limit| tree.wait_timeout(limit).map_err(trouble))?;
        let compiled = Compiled {
            output: status.success().then(|| fs::read(&output).ok()).flatten(),
            printed: String::from_utf8_lossy(&fs::read(&log).map_err(trouble)?).into_owned(),
        };
        // The next run must not be taken to have made it.
        let _ = fs::remove_file(&output);
        Ok(compiled)
    }
}

fn product_flags(product: Product) -> &'static [&'static str] {
    match product {
        Product::Ptx => &["-ptx"],
        // It holds the PTX too, with the source lines that the virtual GPU reports.
        Product::MachineCode => &["-fatbin", "-Xptxas=-v"],
    }
}

/// What the virtual GPU cannot find for itself.
pub fn known_tools() -> KnownTools {
    let nvcc = const { crate::remembered(option_env!("NVCC")) };
    KnownTools { nvcc: nvcc.map(Into::into), libtorch: torch::library_folder() }
}
