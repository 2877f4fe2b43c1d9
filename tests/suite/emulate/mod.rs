//! `emulate`, and the virtual GPU under it.

mod api;
mod command;
mod images;
mod pytorch;

use std::{
    collections::BTreeMap,
    fs,
    path::PathBuf,
    sync::{Arc, Mutex, OnceLock},
};

use crate::support::{bench, expect, outcome, program, skip};

/// `emulate FLAGS --`, to which the command is added. None, and the test is skipped, where it cannot work.
fn emulate(flags: &str) -> Option<assert_cmd::Command> {
    static REFUSAL: OnceLock<Option<String>> = OnceLock::new();
    let refusal = REFUSAL.get_or_init(|| {
        let found = outcome(&mut bench("emulate -- true"));
        found.stderr.contains("`emulate` needs").then_some(found.stderr)
    });
    if let Some(refusal) = refusal {
        skip(refusal.trim());
        return None;
    }
    Some(bench(&format!("emulate {flags} --")))
}

/// A file of `tests/fixtures/emulate`, built under `emulate` as a user would. Each is built once in a run.
fn built(name: &str, flags: &str) -> Option<PathBuf> {
    static BUILDS: Mutex<BTreeMap<String, Arc<OnceLock<PathBuf>>>> = Mutex::new(BTreeMap::new());
    if outcome(emulate("")?.args(["nvcc", "--version"])).code != Some(0) {
        skip("needs nvcc");
        return None;
    }
    let file_name = format!("{name}{flags}").replace(|letter: char| !letter.is_alphanumeric(), "-");
    let build = BUILDS.lock().unwrap().entry(file_name.clone()).or_default().clone();
    let path = build.get_or_init(|| {
        let folder = program().with_file_name("test-programs");
        fs::create_dir_all(&folder).unwrap();
        let mut nvcc = emulate("").unwrap();
        nvcc.args(["nvcc", &format!("tests/fixtures/emulate/{name}.cu")]).args(flags.split_whitespace());
        expect(nvcc.arg("-o").arg(folder.join(&file_name)), 0, &[]);
        folder.join(&file_name)
    });
    Some(path.clone())
}

/// One case of `api.cu`.
fn api_case(flags: &str, case: &str) -> Option<assert_cmd::Command> {
    let (program, mut command) = (built("api", "-lcuda")?, emulate(flags)?);
    command.arg(program).arg(case);
    Some(command)
}
