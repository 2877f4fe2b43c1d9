//! Compiles a kernel file at run time, for a GPU or for the emulator, and caches the result by content.

use std::{
    ffi::OsString,
    fs,
    io::{Read, Seek},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use wait_timeout::ChildExt;

use super::{emulator, flags};
use crate::{
    Error, Result,
    cell::cuda::{
        Source,
        source::{HEADER, hash},
        subset,
    },
    files,
};

const TIME_LIMIT: Duration = Duration::from_secs(300);
const MOST_ERROR_LINES: usize = 40;

macro_rules! shim {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../kernels/emulator/shim/", $name)))),*] };
}
const SHIM: [(&str, &str); 6] = shim!("cuda_runtime.h", "atomics.h", "maths.h", "runtime.h", "vectors.h", "warp.h");
/// Headers that kernels include by habit. The shim has what they would declare.
const EMPTY_HEADERS: [&str; 4] = ["cuda.h", "cuda_runtime_api.h", "device_launch_parameters.h", "vector_types.h"];

pub struct Compiler {
    pub program: PathBuf,
    /// The line of `--version` that holds it.
    pub version: String,
}

impl Compiler {
    /// `NVCC`, or else the one that built this program, or else the machine's.
    pub fn nvcc() -> Result<Self> {
        let home = PathBuf::from(std::env::var_os("CUDA_HOME").unwrap_or("/usr/local/cuda".into()));
        let usual = [env!("LLTM_NVCC").into(), "nvcc".into(), home.join("bin/nvcc")];
        Self::find("NVCC", &usual, "release").ok_or_else(|| {
            Error::Unavailable("no nvcc was found; install the CUDA toolkit, or set NVCC to its path".into())
        })
    }

    pub fn host() -> Result<Self> {
        Self::find("LLTM_CXX", &["g++".into(), "/usr/bin/g++".into()], "")
            .ok_or_else(|| Error::Unavailable("no g++ was found; install it, or set LLTM_CXX to its path".into()))
    }

    fn find(variable: &str, usual: &[PathBuf], marker: &str) -> Option<Self> {
        let chosen = std::env::var_os(variable).map(|path| vec![path.into()]);
        chosen.unwrap_or_else(|| usual.to_vec()).into_iter().find_map(|program| {
            let banner = Command::new(&program).arg("--version").output().ok()?.stdout;
            let version = String::from_utf8_lossy(&banner).lines().find(|line| line.contains(marker))?.to_owned();
            Some(Self { program, version })
        })
    }

    /// Returns what it printed. The user's paths are arguments of their own, and no shell sees them.
    fn run(&self, source: &Source, arguments: &[OsString]) -> Result<String> {
        let trouble = |cause| Error::Unavailable(format!("cannot run {}: {cause}", self.program.display()));
        let mut log = tempfile::tempfile().map_err(trouble)?;
        let mut command = Command::new(&self.program);
        command.args(arguments).stdin(Stdio::null()).stdout(log.try_clone().map_err(trouble)?).process_group(0);
        // A compiler finds its own stages through PATH.
        command.env("PATH", std::env::var_os("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".into()));
        let mut child = command.stderr(log.try_clone().map_err(trouble)?).spawn().map_err(trouble)?;
        let Some(status) = child.wait_timeout(TIME_LIMIT).map_err(trouble)? else {
            child.kill().and_then(|()| child.wait()).map_err(trouble)?;
            return Err(Error::Invalid(format!("{} did not compile within {TIME_LIMIT:?}", source.name())));
        };
        let mut printed = Vec::new();
        log.rewind().and_then(|()| log.read_to_end(&mut printed)).map_err(trouble)?;
        let printed = String::from_utf8_lossy(&printed);
        if status.success() {
            return Ok(printed.into_owned());
        }
        let (name, head) = (self.program.file_name().unwrap_or_default(), printed.lines().take(MOST_ERROR_LINES));
        let head = head.collect::<Vec<_>>().join("\n");
        Err(Error::Invalid(format!("{} does not compile with {}:\n{head}", source.name(), name.display())))
    }
}

pub struct Cubin {
    pub path: PathBuf,
    /// What `ptxas -v` printed.
    pub report: String,
}

/// `architecture` is 90 for sm_90. PTX is avoided, since a driver refuses any that is newer than itself.
pub fn cubin(source: &Source, architecture: u32) -> Result<Cubin> {
    let (nvcc, target) = (Compiler::nvcc()?, format!("-arch=sm_{architecture}"));
    let path = cache_path(source, &nvcc, &[&target, &flags::NVCC.concat()], "cubin")?;
    let report_path = path.with_extension("txt");
    if let Some(report) = fs::read_to_string(&report_path).ok().filter(|_| is_whole(&path)) {
        return Ok(Cubin { path, report });
    }
    // nvcc writes the name into its PTX without escaping it, and ptxas takes ASCII only.
    let name = display_path(source).replace(|letter: char| !letter.is_ascii() || "\"\\".contains(letter), "_");
    let stage = Stage::new(source, &name, &source.text, &[])?;
    // Warnings are never shown, and they could crowd the errors out.
    let arguments = stage.arguments(&[flags::NVCC, &[&target, "-cubin", "-w", "-Xptxas=-v"]].concat(), "output");
    let report = nvcc.run(source, &arguments)?;
    files::write_atomically(&report_path, |file| std::io::Write::write_all(file, report.as_bytes()))?;
    stage.keep("output", &path)?;
    Ok(Cubin { path, report })
}

/// A library for the stand-in driver.
pub fn emulated(source: &Source, checked: bool) -> Result<PathBuf> {
    let text = subset::for_emulator(&source.text);
    let compiler = Compiler::host()?;
    let flags = [flags::EMULATED, if checked { flags::CHECKED } else { flags::UNCHECKED }, &["-c", "-xc++"]].concat();
    let path = cache_path(source, &compiler, &[&flags.concat(), &SHIM.map(|file| file.1).concat(), &text], "so")?;
    if is_whole(&path) {
        return Ok(path);
    }
    let name = display_path(source);
    let stage = Stage::new(source, &name, &text, &[&SHIM[..], &EMPTY_HEADERS.map(|name| (name, ""))].concat())?;
    stage.write("libcuda.so", emulator::DRIVER)?;
    compiler.run(source, &stage.arguments(&flags, "object")).map_err(|error| {
        let printed = error.to_string();
        let missing = subset::missing(&source.text, |line| printed.contains(&format!("{name}:{line}:")));
        missing.map_or(error, |cause| Error::Invalid(format!("{name}:{cause}")))
    })?;
    let inside = |name| stage.path(name).into_os_string();
    let link =
        ["-shared".into(), "-Wl,-z,defs".into(), inside("object"), inside("libcuda.so"), "-o".into(), inside("output")];
    compiler.run(source, &link)?;
    stage.keep("output", &path)?;
    Ok(path)
}

fn display_path(source: &Source) -> String {
    source.path().map_or("built-in.cu".into(), |path| path.display().to_string())
}

fn cache_path(source: &Source, compiler: &Compiler, more: &[&str], extension: &str) -> Result<PathBuf> {
    // The path is part of the result, since faults name it.
    let key = hash(&[&[&source.hash(), &display_path(source), HEADER, &compiler.version], more].concat());
    Ok(files::cache_directory("kernels")?.join(format!("{key}.{extension}")))
}

/// Loading a cut-off library would crash, so each cached file has its length beside it.
fn is_whole(path: &Path) -> bool {
    let expected = fs::read_to_string(path.with_extension("length")).ok();
    expected.is_some() && expected == fs::metadata(path).ok().map(|found| found.len().to_string())
}

/// A temporary folder with all that a compiler needs.
struct Stage {
    folder: tempfile::TempDir,
    own_headers: Option<PathBuf>,
}

impl Stage {
    fn new(source: &Source, name: &str, text: &str, headers: &[(&str, &str)]) -> Result<Self> {
        let folder = tempfile::tempdir().map_err(|cause| Error::file(&std::env::temp_dir(), cause))?;
        let stage = Self { folder, own_headers: None };
        // Errors and faults then name the user's file and not this copy.
        let name = name.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', " ");
        stage.write("kernel.cu", format!("#line 1 \"{name}\"\n{text}\n").as_bytes())?;
        headers.iter().chain(&[("lltm.h", HEADER)]).try_for_each(|(name, text)| stage.write(name, text.as_bytes()))?;
        // nvcc hands its arguments to a shell, so it gets the user's folder through a link with a plain name.
        let beside = source.path().and_then(|path| Some(std::path::absolute(path).ok()?.parent()?.to_owned()));
        let linked = beside.is_some_and(|beside| std::os::unix::fs::symlink(beside, stage.path("beside")).is_ok());
        Ok(Self { own_headers: linked.then(|| stage.path("beside")), ..stage })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        fs::write(self.path(name), bytes).map_err(|cause| Error::file(&self.path(name), cause))
    }

    fn arguments(&self, flags: &[&str], output: &str) -> Vec<OsString> {
        let folders = [self.folder.path()].into_iter().chain(self.own_headers.as_deref());
        let files = [self.path("kernel.cu").into(), "-o".into(), self.path(output).into()];
        flags
            .iter()
            .map(OsString::from)
            .chain(folders.flat_map(|folder| ["-I".into(), folder.into()]))
            .chain(files)
            .collect()
    }

    fn keep(&self, name: &str, path: &Path) -> Result<()> {
        use std::io::Write;
        let bytes = fs::read(self.path(name)).map_err(|cause| Error::file(&self.path(name), cause))?;
        files::write_atomically(path, |file| file.write_all(&bytes))?;
        files::write_atomically(&path.with_extension("length"), |file| write!(file, "{}", bytes.len()))
    }
}
