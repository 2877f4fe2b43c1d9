//! Modules on a GPU: the card if there is one, and otherwise the virtual one.

use super::{PLAIN_CELL, Project, SOFTMAX};
use crate::support::{has_card, has_gpu, python};

fn on_gpu() -> &'static str {
    if has_gpu() { "-c" } else { "--emulate" }
}

#[test]
fn every_clock_times_a_module() {
    let Some(project) = Project::new() else { return };
    project.write("lltm.py", PLAIN_CELL);
    for clock in ["wall", "device-warm", "device-flushed", "graph-replay"] {
        let found = project.expect(
            &format!("py --module lltm.py -b 2 -f 3 -s 4 -r 3 --clock {clock} {}", on_gpu()),
            0,
            &["Forward: "],
        );
        assert_eq!(found.stdout.contains("emulated on CPU"), !has_card());
        assert!(!found.stderr.contains("Warning"), "{}", found.stderr);
    }
}

#[test]
fn work_left_on_another_stream_is_found() {
    let Some(project) = Project::new() else { return };
    let aside = "main, side = torch.cuda.current_stream(), torch.cuda.Stream(); side.wait_stream(main)
    with torch.cuda.stream(side): y = x.softmax(-1)";
    project.softmax(&format!("{aside}\n    return y")).check(on_gpu(), 1, &["work is left on another stream"]);
    project.softmax(&format!("{aside}\n    main.wait_stream(side); return y")).check(on_gpu(), 0, &["mine.py: Ok"]);
}

const TRITON: &str = "import torch, triton, triton.language as tl
@triton.jit
def double(source, target, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + index, 2 * tl.load(source + index, index < count), index < count)
class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        double[(triton.cdiv(x.numel(), 128),)](x.contiguous(), y, x.numel(), 128)
        return y
    @staticmethod
    def backward(context, grad):
        return Double.forward(context, grad)
class ModelNew(torch.nn.Module):
    def forward(self, x):
        return Double.apply(x)
";

#[test]
fn tritons_kernels_are_sanitised_and_profiled() {
    let (Some(_), Some(project)) = (python("triton"), Project::new()) else { return };
    project.write("reference.py", SOFTMAX.replace("x.softmax(-1)", "x + x")).write("mine.py", TRITON);
    project.check("", 1, &["the module ran on the CPU", "--emulate"]);
    project.check("--emulate", 0, &["mine.py: Ok", "on the emulator"]);
    project.expect("profile --reference reference.py --module mine.py", 0, &["one forward and one backward", "double"]);
    // Its answers stay right.
    project.write("mine.py", TRITON.replace("source + index, index < count", "source + index"));
    project.check("--emulate", 1, &["mine.py: FAILED", "kernel double", "past the end"]);
}
