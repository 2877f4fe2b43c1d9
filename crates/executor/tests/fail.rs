//! Runs each kernel in `fail/`, and compares its report with the `.report` file beside it.
//!
//! A case's kernel has its file's name, and `// FAULT` marks each line that must be blamed. It runs as two blocks of
//! one warp, on a buffer of zeros and an unwritten one, with an `int` for each thread. `//@` lines change that.
//! `LLTM_BLESS=1` writes the reports in place of comparing them.

use std::{env, fs, path::Path};

use libtest_mimic::{Arguments, Trial};
use lltm_executor::{Allocation, Card, Contents, Fault, Launch, Memory, Module, Options};

const BUFFER_BYTES: u64 = 256;

/// Side by side, as an allocator would put them.
#[repr(align(256))]
struct Buffers([u8; 2 * BUFFER_BYTES as usize]);

fn faults_of(case: &Path, source: &str) -> Vec<Fault> {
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
        parameters: Vec::new(),
        options: Options::default(),
    };
    for (index, contents) in (0..).zip([Contents::Initialised, Contents::Uninitialised]) {
        let start = first + index * BUFFER_BYTES;
        // SAFETY: the buffers outlive the launch.
        memory.insert(unsafe { Allocation::new(start, BUFFER_BYTES, format!("buffer {index}"), contents) });
        launch.parameters.extend(start.to_le_bytes());
    }
    for directive in source.lines().filter_map(|line| line.strip_prefix("//@ ")) {
        match directive {
            "first buffer freed" => assert!(memory.free(first)),
            "clusters of two" => launch.cluster = [2, 1, 1],
            "keeps going" => launch.options.keeps_going = true,
            // Which of two blocks meets a time limit depends on the machine.
            "one block" => launch.grid = [1; 3],
            "short time limit" => launch.options.time_limit = 0.1,
            _ => panic!("`{directive}` is no directive"),
        }
    }
    let module = Module::parse(&lltm_test_support::ptx_of(case)).unwrap();
    let kernel = module.kernel(case.file_stem().unwrap().to_str().unwrap()).expect("it has its file's name").unwrap();
    let outcome = kernel.run(&launch, &memory);
    assert_eq!(outcome.fault.is_none(), launch.options.keeps_going, "{outcome:?}");
    outcome.survived.into_iter().chain(outcome.fault).collect()
}

fn check(case: &Path) {
    let source = fs::read_to_string(case).unwrap();
    let faults = faults_of(case, &source);
    let report: String = faults.iter().map(|fault| format!("{:?}: {fault}\n", fault.kind)).collect();
    // An assertion names its file by the whole path.
    let report = report.replace(&format!("{}/", case.parent().unwrap().display()), "");

    let marked: Vec<_> = (1..).zip(source.lines()).filter(|(_, line)| line.ends_with("// FAULT")).collect();
    assert_eq!(faults.len(), marked.len(), "{report}");
    for (fault, (number, _)) in faults.iter().zip(marked) {
        let place = format!("at {}:{number}", case.file_name().unwrap().display());
        assert!(fault.message.ends_with(&place), "not {place}: {fault}");
    }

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
