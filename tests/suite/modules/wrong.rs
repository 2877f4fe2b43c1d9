//! Modules that look right on one call, and are not.

use super::Project;

#[test(slow)]
fn each_way_of_cheating_or_slipping_is_caught() {
    let Some(project) = Project::new() else { return };
    for (body, phrases) in [
        ("return x.softmax(0)", &["`output` is wrong"][..]),
        ("return x.softmax(-1).double()", &["`output` is f64; expected f32"]),
        ("return x.exp() / x.exp().sum(-1, keepdim=True)", &["large values", "NaN"]),
        ("y = x.clone().softmax(-1); x.data.mul_(2); return y", &["write to an input", "`x`"]),
        (
            "return vars(self).setdefault('seen', {}).setdefault(x.data_ptr(), x.detach().clone()).add(x - x.detach()).softmax(-1)",
            &["on a second call, with new values"],
        ),
        ("return x.as_strided(x.shape, (x.shape[1], 1)).softmax(-1)", &["with non-contiguous inputs"]),
        ("return x.softmax(-1) if x.requires_grad else x", &["with gradients off"]),
    ] {
        project.softmax(body).check("", 1, phrases);
    }
}

#[test(slow)]
fn failing_inputs_are_replayed() {
    let Some(project) = Project::new() else { return };
    let failure = project.softmax("return x.exp() / x.exp().sum(-1, keepdim=True)").check("--set rows=2", 1, &[]);
    project.replay(&failure, 1, &["`output` is wrong"]);
    project.softmax("return x.softmax(-1)").replay(&failure, 0, &["mine.py: Ok (1 case"]);

    project.cell("nn.functional.elu(z)", "torch.where(z > 0, z, z.exp() - 1)");
    let failure = project.expect("check --module lltm.py --one-failure", 1, &["smallest failing inputs"]);
    project.replay(&failure, 1, &["is wrong"]);
}

#[test(slow)]
fn a_module_with_no_backward_says_so() {
    let Some(project) = Project::new() else { return };
    project.softmax("return x.detach().softmax(-1)");
    project.check("", 0, &["mine.py: Ok, forward only", "no gradient was checked"]);
    project.check("backward", 1, &["no backward"]);
    project.expect("py -r 2 --reference reference.py --module mine.py", 0, &["| no backward"]);
    project.expect("all -r 2 --reference reference.py --module mine.py", 0, &["no backward"]);
}

#[test]
fn a_refused_layout_is_said_and_is_no_failure() {
    let Some(project) = Project::new() else { return };
    project.softmax("assert x.is_contiguous(), 'dense only'; return x.softmax(-1)");
    project.check("", 0, &["mine.py: Ok", "It refuses non-contiguous inputs: mine.py:4: AssertionError: dense only"]);
}
