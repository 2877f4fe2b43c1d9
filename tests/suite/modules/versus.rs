//! `all --versus`.

use super::{PLAIN_CELL, Project};
use crate::support::{has_card, has_gpu};

const TINY: &str = "-b 2 -f 3 -s 4 -r 12 --threads 1";

#[test]
fn two_modules_of_one_name_get_a_verdict_in_the_table_and_on_the_page() {
    let Some(project) = Project::new() else { return };
    std::fs::create_dir(project.0.path().join("new")).unwrap();
    project.write("lltm.py", PLAIN_CELL).write("new/lltm.py", PLAIN_CELL);
    let command = format!("all --module lltm.py --versus new/lltm.py {TINY} --processes 2 --json pair.json");
    let found = project.expect(&command, 0, &["95% interval", "both"]);
    let conclusion = found.stdout.lines().last().unwrap();
    assert!(conclusion.starts_with("At 2x3x4, new/lltm.py ") && conclusion.ends_with(" lltm.py."), "{conclusion}");
    project.expect("report pair.json --output page.html", 0, &[]);
    assert!(std::fs::read_to_string(project.0.path().join("page.html")).unwrap().contains(conclusion));
}

#[test]
fn a_wrong_rival_gets_no_verdict() {
    let Some(project) = Project::new() else { return };
    project.cell("o.sigmoid()", "i.sigmoid()");
    let found = project.expect(&format!("all --versus lltm.py {TINY}"), 1, &["lltm.py at 2x3x4", "is wrong"]);
    assert!(!found.stdout.contains("verdict"), "{}", found.stdout);
    project.expect("all --module lltm.py --versus my.cu", 2, &["FILE.cu beside --kernel"]);
}

#[test]
fn any_op_has_rivals_too() {
    let Some(project) = Project::new() else { return };
    let command = "all --reference reference.py --module mine.py --versus mine.py -r 12 --threads 1";
    project.softmax("return x.softmax(1)").expect(command, 0, &["At 4x7, mine.py again "]);
}

#[test]
fn kernel_files_are_ranked_only_on_a_card() {
    let project = Project(tempfile::tempdir().unwrap());
    project.write("my.cu", include_str!("../../fixtures/kernels/per-element-v1.cu"));
    let command = format!("all --versus my.cu {TINY}");
    project.expect(&command, 0, &[if has_gpu() { "At 2x3x4, my.cu " } else { "no verdict without a GPU" }]);
    if !has_card() && crate::support::on_gpu() {
        project.expect(&command, 0, &["emulated times say nothing", "my.cu cannot be told from cuda"]);
    }
}
