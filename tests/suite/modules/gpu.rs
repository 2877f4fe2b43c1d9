//! Modules on a GPU: the card if there is one, and otherwise the virtual one.

use super::{PLAIN_CELL, Project, SOFTMAX};
use crate::support::{has_card, has_gpu, python};

fn on_gpu() -> &'static str {
    if has_gpu() { "-c" } else { "--emulate" }
}

/// With no sanitiser, which would find a wrong stream before the checks that a card has.
fn as_on_a_card() -> &'static str {
    if has_gpu() { "-c" } else { "--emulate --unchecked" }
}

#[test(slow)]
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

/// The graph holds each leaf's `AccumulateGrad` node, which belongs to the stream of the call that made it.
#[test]
fn a_module_that_keeps_an_earlier_calls_autograd_graph_is_captured() {
    let Some(project) = Project::new() else { return };
    let keeps = "self.kept = self.weights.sum() + self.bias.sum() + input.sum(); old_h, old_cell = state";
    project.cell("old_h, old_cell = state", keeps);
    for mode in ["", "--direct"] {
        let arguments = format!("py --module lltm.py -b 2 -f 3 -s 4 -r 3 --clock graph-replay {mode} {}", on_gpu());
        let found = project.expect(&arguments, 0, &["Forward: "]);
        assert!(!found.stderr.contains("Warning"), "{}", found.stderr);
    }
}

/// `clocks::device` holds Rust's side to the same rule.
#[test]
fn each_captured_pass_of_a_module_runs_once() {
    let Some(project) = Project::new() else { return };
    project.softmax(
        "if not hasattr(self, 'ran'): self.ran, self.called, self.captured = torch.zeros(1, device=x.device), 0, 0
    if torch.cuda.is_current_stream_capturing(): self.captured += 1
    elif self.captured: print('ran', 'once' if self.ran.item() == self.called else 'otherwise', self.captured >= 3)
    self.called += 1; self.ran.add_(1)
    return x.softmax(-1)",
    );
    let arguments = format!("py --reference reference.py --module mine.py -r 3 --clock graph-replay {}", on_gpu());
    let found = project.expect(&arguments, 0, &["ran once True"]);
    assert!(!found.stderr.contains("otherwise"), "{}", found.stderr);
}

/// As a card may, it makes the current stream wait whenever another stream in its hardware queue does.
const EIGHT_QUEUES: &str = "import torch
wait_event = torch.cuda.Stream.wait_event
streams = [torch.cuda.Stream() for _ in range(32)]
queue = lambda stream: streams.index(stream) % 8 if stream in streams else 0
def wait_with_its_queue(stream, event):
    wait_event(stream, event)
    if queue(stream) == queue(torch.cuda.current_stream()):
        wait_event(torch.cuda.current_stream(), event)
torch.cuda.Stream.wait_event = wait_with_its_queue
class ModelNew(torch.nn.Module):
    def forward(self, x):
        main, side = torch.cuda.current_stream(), streams[8]
        wait_event(side, main.record_event())
        with torch.cuda.stream(side), torch.no_grad():
            y = x.softmax(-1)
        JOIN
        return y
";

#[test(slow)]
fn work_left_on_a_stream_in_the_current_ones_queue_is_found() {
    let Some(project) = Project::new() else { return };
    project.write("reference.py", SOFTMAX).write("mine.py", EIGHT_QUEUES.replace("JOIN", ""));
    project.check(&format!("--one-failure {}", as_on_a_card()), 1, &["work is left on another stream"]);
    project.write("mine.py", EIGHT_QUEUES.replace("JOIN", "wait_event(main, side.record_event())"));
    project.check(on_gpu(), 0, &["mine.py: Ok"]);
}

#[test(slow)]
fn work_left_on_another_stream_is_found() {
    let Some(project) = Project::new() else { return };
    let aside = "main, side = torch.cuda.current_stream(), torch.cuda.Stream(); side.wait_stream(main)
    with torch.cuda.stream(side): y = x.softmax(-1)";
    project.softmax(&format!("{aside}\n    return y")).check(as_on_a_card(), 1, &["work is left on another stream"]);
    project.check("--emulate", 1, &["the default stream must wait for stream 1"]);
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

#[test(slow)]
fn tritons_kernels_are_sanitised_and_profiled() {
    let (Some(_), Some(project)) = (python("triton"), Project::new()) else { return };
    project.write("reference.py", SOFTMAX.replace("x.softmax(-1)", "x + x")).write("mine.py", TRITON);
    project.check("", 1, &["the module ran on the CPU", "--emulate"]);
    project.check("--emulate", 0, &["mine.py: Ok", "on the emulator"]);
    project.expect("profile --reference reference.py --module mine.py", 0, &["one forward and one backward", "double"]);
    let estimated =
        project.expect("profile --reference reference.py --module mine.py --inference --card a100", 0, &["double"]);
    assert!(!estimated.stdout.contains("aten::"), "{}", estimated.stdout);
    project.write("forward.py", TRITON.replace("Double.apply(x)", "Double.apply(x).detach()"));
    let sampled = project.expect("profile --reference reference.py --module forward.py --sample", 0, &["one forward"]);
    assert!(!sampled.stdout.contains("one backward"), "{}", sampled.stdout);
    // Its answers stay right.
    project.write("mine.py", TRITON.replace("source + index, index < count", "source + index"));
    project.check("--emulate", 1, &["mine.py: FAILED", "kernel double", "past the end"]);
}

#[test(slow)]
fn kernels_must_run_on_the_current_stream_and_are_named() {
    let Some(project) = Project::new() else { return };
    let run = |command: &str, class: &str, code, phrases: &[&str]| {
        let mut command = project.command(&format!("{command} --reference op.py --module op.py:{class} {}", on_gpu()));
        crate::support::expect(command.env("TORCH_EXTENSIONS_DIR", project.0.path()), code, phrases)
    };
    project.case("launches");
    let right = run("check", "OnCurrent", 0, &["Ok"]);
    run("check --one-failure", "OnDefault", 1, &["a current stream that is not the default one"]);
    run("py -r 2", "OnDefault", 0, &["Forward: "]);
    run("py -r 2", "OnPrivate", 1, &["stream"]);
    run("check", "TooWide", 1, &["launch", "refused"]);
    let mut sampled = project.command("profile --sample --reference op.py --module op.py:TooWide");
    crate::support::expect(sampled.env("TORCH_EXTENSIONS_DIR", project.0.path()), 1, &["launch", "refused"]);
    if !has_gpu() {
        assert!(right.stdout.contains("Kernels of its own that ran: twice"), "{}", right.stdout);
        assert!(
            !run("check", "FallsBack", 0, &["Kernels of its own that ran: none"]).stdout.contains("on the emulator")
        );
    }
}

#[test(slow)]
fn products_in_tf32_fail_with_a_hint_unless_they_were_asked_for() {
    let Some(project) = Project::new() else { return };
    project.softmax("torch.backends.cuda.matmul.allow_tf32 = True; return x @ x.T");
    let wide = SOFTMAX.replace("rows = 4", "rows = 64").replace("columns = 7", "columns = 64");
    project.write("reference.py", wide.replace("x.softmax(-1)", "x @ x.T"));
    project.check(&format!("{} --one-failure", on_gpu()), 1, &["is wrong", "add --tf32"]);
    project.check(&format!("{} --tf32", on_gpu()), 0, &["Ok"]);
}
