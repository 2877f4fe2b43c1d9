//! What goes wrong in the user's files is named, with its line and the right exit code.

use super::{Project, SOFTMAX};

#[test(slow)]
fn a_bad_file_is_refused() {
    let Some(project) = Project::new() else { return };
    project.expect("check --module absent.py", 2, &["absent.py", "No such file"]);
    project.write("k.cu", "").expect("check --module k.cu", 2, &["--kernel"]);
    project.write("a.py", "x = 1\ndef f(:\n").expect("check --module a.py", 2, &["a.py:2: SyntaxError"]);
    project.write("a.py", "x = 1\n1 / 0\n").expect("py --module a.py", 2, &["a.py:2: ZeroDivisionError"]);
    project.cell("class LLTM", "class Mine").expect("check --module lltm.py", 2, &["`LLTM`", "it has: Mine", ":NAME"]);
    project.expect("check --module lltm.py:Mine -b 2", 0, &["lltm.py:Mine: Ok"]);
    project.cell("self.bias = ", "self.b = ").expect(
        "check --module lltm.py",
        2,
        &["no parameter `bias`", "weights, b"],
    );
}

#[test]
fn what_the_machine_lacks_is_named() {
    let Some(project) = Project::new() else { return };
    project.cell("import torch\n", "import torch, not_installed\n");
    project.expect("check --module lltm.py", 3, &["lltm.py:3", "not_installed", "--python"]);
    project.expect("check --module lltm.py --python /no/python", 3, &["/no/python", "--python"]);
    // Isolated from every package.
    project.write("bare", "#!/bin/sh\nexec python3 -I -S \"$@\"\n");
    crate::support::succeed(std::process::Command::new("chmod").arg("+x").arg(project.0.path().join("bare")));
    project.expect("check --module lltm.py --python ./bare", 3, &["has no PyTorch", "--python"]);
}

#[test(slow)]
fn an_exception_a_crash_and_a_hang_fail_with_their_line_and_no_time() {
    let Some(project) = Project::new() else { return };
    for (body, cause) in [
        ("raise ValueError('no good')", "mine.py:4: ValueError: no good"),
        ("sys.exit(0)", "mine.py:4: SystemExit"),
        ("import ctypes; ctypes.string_at(0)", "mine.py:4: its process crashed (signal: 11"),
        ("time.sleep(1000)", "mine.py:4: time limit"),
    ] {
        project.softmax(body);
        let limit = if body.contains("sleep") { 2 } else { 60 };
        let found =
            project.expect(&format!("py --reference reference.py --module mine.py --time-limit {limit}"), 1, &[cause]);
        assert_eq!(found.stdout, "");
    }
    project.softmax("os._exit(0)").check("", 1, &["FAILED", "its process crashed (exit status: 0)"]);
}

#[test(slow)]
fn sizes_too_large_for_memory_point_to_set() {
    let Some(project) = Project::new() else { return };
    project.softmax("return x.softmax(-1)").write("reference.py", SOFTMAX.replace("rows = 4", "rows = 10**11"));
    project.check("--fixed-shape", 2, &["--set", "rows=100000000000,columns=7"]);
    project.expect("all --reference reference.py --module mine.py", 2, &["--set", "rows=100000000000,columns=7"]);
    project.check("--set rows=3", 0, &["mine.py: Ok"]);
    project.check("--set rows=3,colums=2", 2, &["`colums`", "rows, columns"]);
    project.softmax("return torch.empty(10**15)").check("", 2, &["mine.py:4", "--set"]);
}

#[test(slow)]
fn a_fault_in_the_reference_is_not_the_modules() {
    let Some(project) = Project::new() else { return };
    project.softmax("return x.softmax(-1)").write("reference.py", SOFTMAX.replace("(-1)", "(5)"));
    project.check("", 2, &["the reference fails: reference.py:6: IndexError"]);
    project.write("reference.py", SOFTMAX.replace("get_inputs", "inputs")).check("", 2, &["`get_inputs`"]);
}

#[test]
fn flags_that_do_not_go_together_are_refused() {
    let Some(project) = Project::new() else { return };
    project.softmax("return x").check("-b 3", 2, &["--set"]);
    project.expect("check --reference reference.py", 2, &["--module"]);
    project.check("--plan library", 2, &["do not go with --module"]);
    project.check("--set rows", 2, &["NAME=VALUE"]);
    project.check("--set rows=many", 2, &["rows=many", "a number"]);
}

#[test]
fn files_are_read_as_editors_save_them() {
    let Some(project) = Project::new() else { return };
    let from_windows = format!("\u{feff}{}", super::PLAIN_CELL.replace('\n', "\r\n"));
    project.write("mein lltm é.py", from_windows);
    crate::support::expect(project.command("check -b 2 --module").arg("mein lltm é.py"), 0, &["mein lltm é.py: Ok"]);
}

#[test]
fn ninja_is_found_beside_the_interpreter() {
    let Some(project) = Project::new() else { return };
    let made = crate::support::python("torch")
        .unwrap()
        .args(["-m", "venv", "--without-pip", "env"])
        .current_dir(project.0.path())
        .status();
    assert!(made.unwrap().success());
    // It stands for any tool that pip has put there, since this machine may have a ninja elsewhere.
    std::os::unix::fs::symlink("/bin/true", project.0.path().join("env/bin/tool-beside-python")).unwrap();
    project.cell("import torch\n", "import subprocess, torch\nsubprocess.run('tool-beside-python', check=True)\n");
    let packages = crate::support::python("torch")
        .unwrap()
        .args(["-c", "import sys; print(':'.join(sys.path[1:]), end='')"])
        .output();
    let mut command = project.command("check --module lltm.py -b 2");
    command
        .env("LLTM_PYTHON", project.0.path().join("env/bin/python"))
        .env("PYTHONPATH", String::from_utf8(packages.unwrap().stdout).unwrap());
    crate::support::expect(&mut command, 0, &["lltm.py: Ok"]);
}
