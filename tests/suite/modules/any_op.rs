//! The forms that a reference may take.

use super::{Project, SOFTMAX};

const MIXED: &str = "import torch
from torch import nn
rows = 5
width = rows + 1
class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
    def forward(self, x, index, mask, scale):
        y = self.norm(x)[index] * scale
        return y.masked_fill(mask, 0), y.argmax(-1), y.square().sum()
class ModelNew(Model):
    def forward(self, x, index, mask, scale):
        y = (nn.functional.layer_norm(x, x.shape[-1:]) * self.norm.weight + self.norm.bias)[index] * scale
        return y * ~mask, y.argmax(1), (y * y).sum()
def get_inputs():
    return [torch.randn(rows, width), torch.randint(rows, (3,)), torch.rand(3, width) > 0.5, 1.5]
def get_init_inputs():
    return [width]
";

#[test(slow)]
fn integers_booleans_scalars_and_several_outputs_are_judged() {
    let Some(project) = Project::new() else { return };
    project.write("reference.py", MIXED).write("mine.py", MIXED);
    project.check(
        "-v --set rows=8",
        0,
        &["mine.py: Ok", "rows=8,width=9 f32", "only output_2 used", "d_norm.bias", "d_x"],
    );
    project.write("mine.py", MIXED.replace("argmax(1)", "argmin(1)")).check("", 1, &["`output_1` is wrong"]);
    // The reference's weight starts as ones.
    let ignores_weight = MIXED.replace("* self.norm.weight", "* (1 + self.norm.weight - self.norm.weight.detach())");
    project.write("mine.py", ignores_weight).check("", 1, &["`output_0` is wrong"]);
}

#[test(slow)]
fn inputs_that_are_all_positive_do_not_hide_a_missing_relu() {
    let Some(project) = Project::new() else { return };
    project.softmax("return x.clone()");
    project.write("reference.py", SOFTMAX.replace("softmax(-1)", "relu()").replace("randn", "rand"));
    project.check("", 1, &["mixed signs"]);
}

#[test(slow)]
fn what_cannot_be_judged_is_neither_passed_nor_timed() {
    let Some(project) = Project::new() else { return };
    for (body, reason) in [("x * torch.rand_like(x)", "the reference is random"), ("x * 0", "zeros would pass")] {
        project.softmax(&format!("return {body}")).write("reference.py", SOFTMAX.replace("x.softmax(-1)", body));
        assert!(!project.check("", 2, &["not judged", reason]).stdout.contains("Ok"));
        assert_eq!(project.expect("py --reference reference.py --module mine.py", 2, &[reason]).stdout, "");
    }
}

#[test(slow)]
fn sixteen_bit_references_pass_when_right_and_fail_with_a_small_error() {
    let Some(project) = Project::new() else { return };
    for (dtype, factor) in [("bfloat16", 1.05), ("float16", 1.01)] {
        let reference = SOFTMAX.replace("columns)]", &format!("columns).to(torch.{dtype})]"));
        project.softmax("return x.float().softmax(-1).to(x.dtype)").write("reference.py", &reference).check(
            "",
            0,
            &["Ok"],
        );
        project.softmax(&format!("return x.softmax(-1) * {factor}")).write("reference.py", &reference);
        project.check("", 1, &["is wrong"]);
    }
}

#[test(slow)]
fn an_lltm_may_be_a_function_or_an_autograd_function() {
    let Some(project) = Project::new() else { return };
    project.write(
        "forms.py",
        "import torch
def cell(input, weights, bias, old_h, old_cell):
    i, o, z = (torch.cat([old_h, input], 1) @ weights.T + bias).chunk(3, 1)
    new_cell = old_cell + torch.nn.functional.elu(z) * i.sigmoid()
    return new_cell.tanh() * o.sigmoid(), new_cell
class Cell(torch.autograd.Function):
    @staticmethod
    def forward(context, *inputs):
        return cell(*inputs)
",
    );
    project.expect("check --module forms.py:cell -b 3 --steps 4", 0, &["forms.py:cell: Ok (1 case"]);
    project.expect("grad-check py --module forms.py:cell", 0, &["Ok"]);
    project.expect("check --module forms.py:Cell -b 3", 0, &["Ok, forward only", "defines none"]);
}

#[test(slow)]
fn slopes_that_are_rounded_as_on_a_card_pass_in_16_bits() {
    let Some(project) = Project::new() else { return };
    project.write("card.py", include_str!("../../fixtures/modules/card_slopes.py"));
    for dtype in ["bf16", "f16"] {
        project.expect(&format!("check --module card.py:cell --dtype {dtype}"), 0, &["card.py:cell: Ok"]);
    }
    let too_steep = "check --module card.py:cell --dtype bf16 --one-failure --set gradient_scale=1.05";
    project.expect(too_steep, 1, &["is wrong"]);
}
