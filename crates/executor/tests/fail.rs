//! Runs each kernel in `fail/`, and compares its report with the `.report` file beside it.
//!
//! A case's kernel has its file's name, and `// FAULT` or `// WARNING` marks each line that must be blamed. It runs as
//! two blocks of one warp, on a buffer of zeros and an unwritten one, with an `int` for each thread. `//@` lines change
//! that. A kernel that takes a third parameter, `fixed`, must have no finding when that is true.
//! `LLTM_BLESS=1` writes the reports in place of comparing them.

use std::{env, fs, path::Path};

use libtest_mimic::{Arguments, Trial};
use lltm_executor::{Allocation, Card, Contents, Fault, Launch, Memory, Module, Options};
use lltm_protocol::Severity;

const BUFFER_BYTES: u64 = 256;

/// Side by side, as an allocator would put them.
#[repr(align(256))]
struct Buffers([u8; 2 * BUFFER_BYTES as usize]);

fn faults_of(case: &Path, source: &str, is_fixed: bool) -> Vec<Fault> {
    let mut buffers = Buffers([0; _]);
    let first = buffers.0.as_mut_ptr() as u64;
    let mut memory = Memory::default();
    let mut launch = Launch {
        card: Card::H100,
        grid: [2, 1, 1],
        block: [32, 1, 1],
        cluster: [1; 3],
        dynamic_shared_bytes: 0,
        cooperative: false,
        may_start_early: false,
        parameters: Vec::new(),
        options: Options::default(),
        tracing: Default::default(),
    };
    for (index, contents) in (0..).zip([Contents::Initialised, Contents::Uninitialised]) {
        let start = first + index * BUFFER_BYTES;
        // SAFETY: the buffers outlive the launch.
        memory.insert(unsafe { Allocation::new(start, BUFFER_BYTES, format!("buffer {index}"), contents) });
        launch.parameters.extend(start.to_le_bytes());
    }
    launch.parameters.push(is_fixed.into());
    for directive in source.lines().filter_map(|line| line.strip_prefix("//@ ")) {
        match directive {
            "first buffer freed" => assert!(memory.free(first)),
            "clusters of two" => launch.cluster = [2, 1, 1],
            "keeps going" => launch.options.keeps_going = true,
            // Which of two blocks meets a time limit depends on the machine.
            "one block" => launch.grid = [1; 3],
            "short time limit" => launch.options.time_limit = 0.1,
            _ if let Some(count) = directive.strip_suffix(" threads") => launch.block[0] = count.parse().unwrap(),
            _ => panic!("`{directive}` is no directive"),
        }
    }
    let module = Module::parse(&lltm_test_support::ptx_of(case)).unwrap();
    let kernel = module.kernel(case.file_stem().unwrap().to_str().unwrap()).expect("it has its file's name").unwrap();
    let outcome = kernel.run(&launch, &memory);
    assert!(outcome.fault.is_none() || !launch.options.keeps_going, "{outcome:?}");
    outcome.survived.into_iter().chain(outcome.fault).collect()
}

fn check(case: &Path) {
    let source = fs::read_to_string(case).unwrap();
    if source.contains("bool fixed") {
        assert_eq!(faults_of(case, &source, true), []);
    }
    let faults = faults_of(case, &source, false);
    let report: String = faults.iter().map(|fault| format!("{}: {fault}\n", fault.kind.name())).collect();
    // An assertion names its file by the whole path.
    let report = report.replace(&format!("{}/", case.parent().unwrap().display()), "");

    let severity = |line: &str| match line.rsplit_once("// ")?.1 {
        "FAULT" => Some(Severity::Fault),
        "WARNING" => Some(Severity::Warning),
        _ => None,
    };
    let file = case.file_name().unwrap().to_str().unwrap();
    let marked: Vec<_> =
        source.lines().zip(1..).filter_map(|(line, number)| Some((file, number, severity(line)?))).collect();
    let blamed: Vec<_> = faults.iter().map(|fault| (&*fault.file, fault.line, fault.severity)).collect();
    assert_eq!(blamed, marked, "{report}");

    let expected = case.with_extension("report");
    if env::var_os("LLTM_BLESS").is_some() {
        fs::write(&expected, &report).unwrap();
    }
    assert_eq!(report, fs::read_to_string(expected).expect("a report; LLTM_BLESS=1 writes it"));
}

fn main() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fail");
    let mut cases: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    cases.retain(|path| path.extension().is_some_and(|extension| extension == "cu"));
    cases.sort();
    let trials = cases.into_iter().map(|case| {
        Trial::test(case.file_stem().unwrap().display().to_string(), move || {
            check(&case);
            Ok(())
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}
