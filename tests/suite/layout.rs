//! The order of imports that docs/architecture.md states.

use std::{fs, path::Path};

/// Whether a statement in the file or folder reaches `cell` from the crate's root.
fn imports_cell(path: &Path) -> bool {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().any(|entry| imports_cell(&entry.unwrap().path()));
    }
    let text = fs::read_to_string(path).unwrap();
    let statements = text.split("crate::").skip(1).filter_map(|rest| rest.split(';').next());
    statements
        .flat_map(|statement| statement.split(|letter: char| !letter.is_alphanumeric()))
        .any(|word| word == "cell")
}

#[test]
fn the_harness_imports_nothing_from_the_cell() {
    assert!(imports_cell(Path::new("src/cli")));
    for part in ["check", "timing", "worker", "op", "gpu", "bench.rs"] {
        assert!(!imports_cell(&Path::new("src").join(part)), "src/{part} imports from `cell`");
    }
}
