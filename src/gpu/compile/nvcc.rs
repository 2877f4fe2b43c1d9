//! Runs nvcc, and leaves none of its processes behind.

use std::{
    env, fs, io,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use wait_timeout::ChildExt;

use super::{Compiled, Deadline, Product, Stage};
use crate::{Error, Result, gpu::flags};

pub struct Compiler {
    pub program: PathBuf,
    /// The line of `--version` that holds it.
    pub version: String,
}

impl Compiler {
    /// `NVCC`, or else the one that built this program, or else the machine's.
    pub fn nvcc() -> Result<Self> {
        let home = PathBuf::from(env::var_os("CUDA_HOME").unwrap_or("/usr/local/cuda".into()));
        let usual = vec![env!("LLTM_NVCC").into(), "nvcc".into(), home.join("bin/nvcc")];
        let found = env::var_os("NVCC").map_or(usual, |path| vec![path.into()]).into_iter().find_map(|program| {
            let banner = Command::new(&program).arg("--version").output().ok()?.stdout;
            let version = String::from_utf8_lossy(&banner).lines().find(|line| line.contains("release"))?.to_owned();
            Some(Self { program, version })
        });
        let remedy = "install the CUDA toolkit, or `pip install 'cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]==13.0.2'`";
        found.ok_or_else(|| Error::Unavailable(format!("no nvcc was found; {remedy}, and set NVCC to its path")))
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
        command.args(flags::NVCC).arg("-w");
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
        let mut group = ProcessGroup::spawn(&mut command).map_err(trouble)?;
        let status = deadline.wait_for(|patience| group.member.wait_timeout(patience).map_err(trouble))?;
        Ok(Compiled {
            output: status.success().then(|| fs::read(&output)).transpose().map_err(trouble)?,
            printed: String::from_utf8_lossy(&fs::read(&log).map_err(trouble)?).into_owned(),
        })
    }
}

/// A command and all that it starts. Their leader kills them when its pipe closes, as it does however this process ends.
struct ProcessGroup {
    leader: Child,
    member: Child,
}

impl ProcessGroup {
    fn spawn(command: &mut Command) -> io::Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", "read -r nothing; kill -s KILL 0"]).process_group(0);
        let leader = shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let member = command.process_group(leader.id() as i32).spawn()?;
        Ok(Self { leader, member })
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // Waiting closes the pipe.
        let _ = self.leader.wait().and_then(|_| self.member.wait());
    }
}
