//! Ragged sizes, and sizes that shrink by themselves.

use super::Project;

#[test(slow)]
fn a_module_that_is_silently_wrong_at_ragged_sizes_fails() {
    let Some(project) = Project::new() else { return };
    let phrases = ["FAILED at rows=7,columns=63 f32, ragged sizes", "--fixed-shape"];
    let failure = project.case("row_maximum").run("check", "WholeTilesOnly", 1, &phrases);
    project.replay(&failure, 1, &["FAILED at rows=7,columns=63 f32"]);
    project.run("check", "WholeTilesOnly --fixed-shape", 0, &["Ok"]);
}

#[test(slow)]
fn a_module_that_raises_at_ragged_sizes_has_refused_them() {
    let Some(project) = Project::new() else { return };
    let merged = "It refuses rows=7,columns=63 f32, ragged sizes; rows=8,columns=63 f32, ragged sizes: op.py:";
    project.case("row_maximum").run("check", "AssertsWholeTiles", 0, &["Ok", merged, "whole tiles only"]);
}

#[test(slow)]
fn sizes_shrink_by_themselves_and_the_verdict_says_how_to_repeat_them() {
    let Some(project) = Project::new() else { return };
    let huge =
        super::SOFTMAX.replace("rows = 4", "rows = 2**20").replace("columns = 7", "columns = rows_again = 2**22");
    let shrunk = project.softmax("return x.softmax(1)").write("reference.py", huge).check("-v", 0, &["Ok", "shrunk"]);
    let (_, values) = shrunk.stdout.split_once("To repeat them: ").unwrap();
    let repeated = project.check(&format!("-v {}", values.lines().next().unwrap()), 0, &["Ok"]);
    assert!(!repeated.stdout.contains("shrunk"));
    assert_eq!(repeated.stdout.lines().next(), shrunk.stdout.lines().next());
    project
        .softmax("return x.view(2**20, -1).softmax(1)")
        .write("reference.py", super::SOFTMAX.replace("rows = 4", "rows = 2**30"));
    project.check("", 2, &["not judged", "it raises at these sizes", "--fixed-shape"]);
}

#[test(slow)]
fn sizes_shrink_for_an_intermediate_also_if_the_constructor_reads_a_value() {
    let Some(project) = Project::new() else { return };
    let reference = "import torch
rows = 2**20
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.ones(1).item()
    def forward(self, x):
        return (self.scale * x @ x.T).softmax(1) @ x
def get_inputs():
    return [torch.randn(rows, 2)]
";
    project.write("op.py", reference).run("check", "Model", 0, &["Ok", "To repeat them: --set rows="]);
}
