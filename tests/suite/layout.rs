//! The order of imports that docs/architecture.md states.

use std::{collections::BTreeSet, fs, path::Path};

/// The harness's modules. Each may import only those before it.
const HARNESS: [&str; 10] = ["torch", "gpu", "timing", "tensors", "op", "check", "bench", "worker", "runner", "tune"];

/// The first name of each path from the crate's root, in the file or folder.
fn imports(path: &Path) -> BTreeSet<String> {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().flat_map(|entry| imports(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let code: String = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    code.split("crate::").skip(1).flat_map(first_names).collect()
}

/// `a` for `a::b`, and `a` and `c` for `{a::{b}, c}`.
fn first_names(path: &str) -> Vec<String> {
    let name = |text: &str| text.trim_start().chars().take_while(|letter| letter.is_alphanumeric()).collect();
    if !path.starts_with('{') {
        return vec![name(path)];
    }
    let mut names = Vec::new();
    let mut depth = 0;
    for (offset, letter) in path.char_indices() {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        match depth {
            0 => break,
            1 if matches!(letter, '{' | ',') => names.push(name(&path[offset + 1..])),
            _ => {}
        }
    }
    names
}

#[test]
fn the_harnesss_imports_go_one_way() {
    for (place, module) in HARNESS.iter().enumerate() {
        let folder = Path::new("crates/harness/src").join(module);
        let found = imports(&if folder.is_dir() { folder } else { folder.with_extension("rs") });
        assert!(found.contains("Result"), "no import of `{module}` was read");
        for higher in &HARNESS[place + 1..] {
            assert!(!found.contains(*higher), "`{module}` imports `{higher}`");
        }
    }
}

#[test]
fn only_the_root_package_and_the_harness_depend_on_tch() {
    let lock = fs::read_to_string("Cargo.lock").unwrap();
    let needs_libtorch = |package: &&str| {
        [" \"tch\",", " \"torch-sys\",", " \"lltm-harness\","].iter().any(|line| package.contains(line))
    };
    let packages = lock.split("[[package]]").filter(needs_libtorch);
    let names: Vec<&str> = packages.map(|package| package.split('"').nth(1).unwrap()).collect();
    assert_eq!(names, ["lltm-bench", "lltm-harness", "tch"]);
}
