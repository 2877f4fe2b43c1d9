"""Carries out the orders of the harness's worker/python/orders.rs."""

from __future__ import annotations

import contextlib
import functools
import importlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import clocks, sample, sizes
from .call import Call, Results, copies, first_difference
from .devices import NarrowResults, Redirection, Tf32Products, allows_tf32
from .errors import Fault, Refused, Unavailable
from .exchange import Exchange, Place
from .files import UserFile
from .model import Model
from .reference import Reference, on_cpu, seed_everything
from .streams import require_launches
from .subject import Subject, Tensors
from .timed import TimedRuns

# A check that would take longer is shrunk, to about the second figure. The virtual GPU gets longer, to fill more tiles.
MOST_CHECK_SECONDS = 60.0
SHRUNK_CHECK_SECONDS = 1.0
SHRUNK_CHECK_SECONDS_WHEN_EMULATED = 10.0
FIRST_CARD_WITH_TF32 = (8, 0)
LEAST_HOLD_SECONDS = 0.05
MOST_HOLD_SECONDS = 5.0


def device_of(gpu: int | None) -> torch.device:
    if gpu is None:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise Unavailable(f"this Python's PyTorch ({torch.__version__}) sees no GPU; choose another with --python")
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


class Session:
    def __init__(self, order: dict[str, Any], files: dict[str, UserFile], note_progress: Callable[[], None]) -> None:
        self.order, self.files, self.note_progress = order, files, note_progress
        self.exchange = Exchange(order["exchange"])
        self.device = torch.device("cpu")
        self.last_call_seconds = 0.0
        # The sizes that differ from those that the files were loaded with. None after a change of them has failed.
        self.resized: dict[str, str] | None = {}
        self.last_results: Tensors = {}
        self.redirection = Redirection("cpu")
        torch.set_num_threads(order["threads"])
        products = torch.backends.cuda.matmul
        torch.backends.cudnn.allow_tf32 = products.allow_tf32 = order["tf32"]
        products.allow_fp16_reduced_precision_reduction = products.allow_bf16_reduced_precision_reduction = False
        seed_everything(order["seed"])

    def load(self) -> dict[str, Any]:
        """Runs the files, and allocates none of the op's tensors."""
        for role, file in self.files.items():
            runs_on_gpu = role == "module" and self.order["has_gpu"]
            with self.naming_cuda(is_on_cpu=not runs_on_gpu):
                file.run()
        self.look_up_names()
        return {"sizes": self.named_sizes(), "names": {role: file.names for role, file in self.files.items()}}

    def look_up_names(self) -> None:
        order = self.order
        if "reference" in self.files:
            self.reference = Reference(self.files["reference"], order["reference"]["name"], order["is_inference"])
            self.target = self.reference.model_class
        if "module" in self.files:
            self.target = self.files["module"].get(order["module"]["name"], ". Choose one with --module FILE.py:NAME")

    def named_sizes(self) -> list[tuple[str, list[int]]]:
        return list(self.files["reference"].sizes().items()) if "reference" in self.files else []

    def naming_cuda(self, is_on_cpu: bool = True) -> contextlib.AbstractContextManager[Any]:
        """Where the reference names a GPU, code that runs on the CPU may do so too."""
        return on_cpu(self.files["reference"]) if is_on_cpu and "reference" in self.files else contextlib.nullcontext()

    def search(self, pinned: set[str]) -> sizes.Search:
        self.resized = None
        return sizes.Search(self.files["reference"], self.order["reference"]["name"], pinned, self.note_progress)

    def fit(self, may_shrink: bool, most_elements: float, is_emulated: bool) -> dict[str, Any]:
        cost = sizes.cost_of(self.reference)
        shrunk: dict[str, str] = {}
        if may_shrink and (cost.elements > most_elements or cost.seconds(is_emulated) > MOST_CHECK_SECONDS):
            file = self.files["reference"]
            seconds = SHRUNK_CHECK_SECONDS_WHEN_EMULATED if is_emulated else SHRUNK_CHECK_SECONDS

            def excess(cost: sizes.Cost) -> float:
                return max(cost.elements / most_elements, cost.seconds(is_emulated) / seconds)

            with self.naming_cuda():
                shrunk, cost = sizes.shrink(self.search(pinned=set(file.values)), cost, excess)
                file.resize(shrunk)
            file.values |= shrunk
            self.resized = {}
            self.look_up_names()
        return {"shrunk": list(shrunk.items()), "sizes": self.named_sizes(), "elements": cost.elements}

    def ragged(self) -> list[list[tuple[str, str]]]:
        torch.set_default_dtype(torch.float32)
        with self.naming_cuda():
            return [list(choice.items()) for choice in sizes.ragged(self.search(pinned=set()))]

    def construct(self) -> None:
        file = list(self.files.values())[-1]
        self.subject: Subject
        if "reference" in self.files:
            torch.set_default_dtype(torch.float32)
            device = "cuda" if self.order["has_gpu"] and "module" in self.files else "cpu"
            self.subject = Model(self.target, file.path, self.reference, self.order["seed"], device)
        else:
            self.subject = importlib.import_module("..adapter", __package__).Adapter(self.target, file)

    def resize(self, values: list[tuple[str, str]]) -> None:
        """Builds the module again, if these are not its sizes already."""
        loaded = next(iter(self.files.values())).values
        changed = {name: value for name, value in values if loaded.get(name) != value}
        if changed == self.resized:
            return
        self.resized = None
        torch.set_default_dtype(torch.float32)
        for role, file in self.files.items():
            with self.naming_cuda(is_on_cpu=role == "reference" or not self.order["has_gpu"]):
                file.resize(changed)
        self.look_up_names()
        try:
            self.construct()
        except Refused as refusal:
            # It was built at the usual sizes, so it is these that it refuses.
            raise Fault({"Exception": {"origin": ""}}, str(refusal)) from refusal
        self.resized = changed

    def reference_model(self) -> Model:
        if not isinstance(self.subject, Model):
            raise Refused("only a reference has inputs of its own")
        return self.subject

    def describe(self, seed: int) -> dict[str, Any]:
        with self.naming_cuda():
            return sample.describe(self.reference_model(), seed)

    def draw(self, seed: int, conditions: dict[str, Any]) -> dict[str, Any]:
        self.resize(conditions["values"])
        with self.naming_cuda():
            return sample.draw(self.reference_model(), self.exchange, seed, conditions["is_eval"]) | {
                "sizes": self.named_sizes()
            }

    def receive(self, places: list[Place]) -> Tensors:
        return {place["name"]: self.exchange.receive(place, self.device).requires_grad_(False) for place in places}

    def bind(self, tensors: dict[str, Any]) -> Call:
        self.device = device_of(tensors["gpu"])
        self.resize(tensors["conditions"]["values"])
        self.inputs = self.receive(tensors["inputs"])
        is_eval = self.order["is_inference"] or tensors["conditions"]["is_eval"]
        bound = self.subject.bind(self.inputs, self.device, is_eval)
        return Call(self.subject, bound, self.receive(tensors["incoming"]), tensors["wanted"])

    @contextlib.contextmanager
    def as_on_a_card(self, rounding: str | None) -> Iterator[None]:
        with contextlib.ExitStack() as modes:
            if self.device.type == "cpu" and isinstance(self.naming_cuda(), Redirection):
                modes.enter_context(self.redirection)
            if rounding:
                modes.enter_context(NarrowResults(getattr(torch, rounding)))
            is_emulated = self.order["emulates_tf32"] and self.device.type == "cuda"
            if is_emulated and allows_tf32() and torch.cuda.get_device_capability() >= FIRST_CARD_WITH_TF32:
                modes.enter_context(Tf32Products())  # type: ignore[no-untyped-call]
            yield

    def call(
        self, tensors: dict[str, Any], streams: str | None, is_interleaved: bool, rounding: str | None, hands_back: bool
    ) -> Any:
        call, places = self.bind(tensors), tensors["inputs"] + tensors["incoming"]
        call.is_interleaved = is_interleaved
        seed_everything(self.order["seed"])
        # Only now, since a result may be a view of an input, which has just been given new values.
        earlier = copies(self.last_results)
        began = time.monotonic()
        with self.as_on_a_card(rounding):
            results = self.results_of(call, streams, places)
        self.finish_launches()
        self.last_call_seconds = time.monotonic() - began
        if name := first_difference(earlier, self.last_results):
            self.last_results = {}
            raise Fault("Ownership", f"a call has overwritten the `{name}` that the one before it returned")
        results.require_finished("work goes on after the call")
        self.last_results = results.tensors if hands_back and not self.order["is_peer"] else {}
        for place in places if hands_back else []:
            self.exchange.hand_back(place)
        return {"results": self.send(results.at_return | results.buffers), "no_backward": results.no_backward}

    def finish_launches(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
            require_launches()

    def results_of(self, call: Call, streams: str | None, places: list[Place]) -> Results:
        hold_seconds = min(LEAST_HOLD_SECONDS + 2 * self.last_call_seconds, MOST_HOLD_SECONDS)
        if streams is None:
            return call.once()
        if streams == "OthersHeld":
            return call.with_others_held(hold_seconds)
        # A wrong index could crash where a wrong number only shows.
        memories = [self.exchange.memory_of(place) for place in places if "float" in place["dtype"]]
        return call.with_inputs_late(memories, hold_seconds, on_side_stream=streams == "SideStream")

    def send(self, results: Tensors) -> list[Place]:
        # A module may keep a parameter in another shape than the op's, such as a row for a vector.
        shapes = {f"d_{name}": tensor.shape for name, tensor in self.inputs.items()}
        return [self.exchange.send(name, one.reshape(shapes.get(name, one.shape))) for name, one in results.items()]

    def place(self, tensors: dict[str, Any]) -> None:
        self.placed, self.last_results = self.bind(tensors), {}

    def count(self) -> str | None:
        no_backward = self.placed.unjudged()
        self.finish_launches()
        return no_backward

    def prepare(self, tensors: dict[str, Any], sets: list[list[Place]], scaled: list[str], is_direct: bool) -> None:
        call, self.last_results = self.bind(tensors), {}
        passes = clocks.Passes(call.subject, call.bound, call.incoming, call.wanted, is_direct)
        values = [{place["name"]: self.exchange.receive_copy(place, self.device) for place in one} for one in sets]
        self.timed_runs = TimedRuns(passes, self.inputs, values, scaled, self.device)
        # The peer benchmark's JAX has no separate passes, and keeps its inputs in arrays of its own.
        if self.order["is_peer"] and (as_one_program := getattr(self.target, "as_one_program", None)):
            self.timed_runs.readers["wall", 1] = functools.partial(clocks.as_one_phase, as_one_program(**self.inputs))

    def run(self, clock: str, passes: int, feeds: list[dict[str, Any]]) -> dict[str, Any]:
        runs, kept = [], []

        def keep(number: int, results: Tensors) -> None:
            kept.append((number, self.send(results)))

        # It slows every operation, so it is there only for code that has needed it.
        redirects = self.redirection.was_needed and self.device.type == "cpu"
        with (
            self.redirection if redirects else contextlib.nullcontext(),
            torch.set_grad_enabled(self.timed_runs.passes.has_backward),
        ):
            for feed in feeds:
                runs.append(self.timed_runs.run(clock, passes, feed, keep))
                self.note_progress()
        return {"runs": runs, "kept": kept}

    def device_fault(self) -> bool:
        """After a kernel's fault, every call in the context fails."""
        try:
            if self.device.type == "cuda":
                torch.cuda.synchronize()
        except RuntimeError:
            return True
        return False
