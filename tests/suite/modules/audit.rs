//! What is timed is what was checked.

use super::Project;

#[test(slow)]
fn the_first_call_is_judged() {
    let Some(project) = Project::new() else { return };
    project.case("cheats").run("check", "WrongAtFirst", 1, &["FAILED at x=(4,5) f32: `output` is wrong"]);
}

#[test(slow)]
fn a_module_that_is_wrong_only_among_the_timed_runs_gets_no_time() {
    let Some(project) = Project::new() else { return };
    project.case("cheats").run("py", "Model", 0, &["Forward: "]);
    for cheat in ["WrongEvery64th", "NoGradientWhenRepeated"] {
        assert_eq!(project.run("py", cheat, 1, &["is wrong"]).stdout, "");
    }
}

#[test(slow)]
fn results_are_plain_tensors_that_the_next_call_leaves_alone() {
    let Some(project) = Project::new() else { return };
    project.case("cheats").run("py", "Subclass", 1, &["`output` is a Promise; expected a plain"]);
    project.run("check", "OneOutputBuffer", 1, &["has overwritten the `output`"]);
}

#[test]
fn whole_numbers_change_between_runs_if_nothing_else_does() {
    let Some(project) = Project::new() else { return };
    let op = "import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return x.cumsum(0)
class Counts(Model):
    seen = set()
    def forward(self, x):
        self.seen.add(tuple(x.tolist()))
        if len(self.seen) == 20: print('twenty different inputs')
        return x.cumsum(0)
def get_inputs():
    return [torch.randint(100, (50,))]
";
    project.write("op.py", op).run("py", "Counts -r 60 --pacing burst", 0, &["twenty different inputs"]);
}
