"""Writes what torchvision's networks compute, for the Rust tests to match.

Usage: models_reference.py FOLDER NAME...

For each name, FOLDER gets NAME.weights.safetensors, NAME.expected.safetensors and NAME.json.
"""

import json
import sys
from pathlib import Path

import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

TRAIN_SEED = 7


def images(count):
    """Not square, of odd size, and each with a colour and contrast of its own, which pooling does not average out."""
    return torch.randn(count, 3, 67, 75) * (0.5 + torch.rand(count, 1, 1, 1)) + 0.5 * torch.randn(count, 3, 1, 1)


@torch.no_grad()
def make_every_tensor_matter(model):
    """Fresh networks hide mistakes: biases are zero, norms do nothing, and some ignore their input."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif name.endswith("layer_scale") or parameter.dim() == 1:
            parameter.uniform_(0.5, 1.5)
        elif parameter.dim() == 2:
            parameter.normal_(0, parameter.shape[1] ** -0.5)
    norms = {module: module.momentum for module in model.modules() if isinstance(module, nn.BatchNorm2d)}
    model.eval()
    for norm in norms:
        norm.train().momentum = 1.0
    model(images(8))
    for norm, momentum in norms.items():
        norm.momentum = momentum
        norm.running_var *= torch.empty_like(norm.running_var).uniform_(0.9, 1.1)


def kept_bytes_per_pixel(model):
    state = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
        model.train()(torch.randn(1, 3, 128, 128))
    return sum(storage.nbytes() for address, storage in kept.items() if address not in state) / 128**2


def write(folder, name):
    torch.manual_seed(0)
    model = torchvision.models.get_model(name)
    parameters = dict(model.named_parameters())
    facts = {"train_seed": TRAIN_SEED, "fresh": {}}
    for key, tensor in model.state_dict().items():
        values = tensor.float()
        facts["fresh"][key] = {
            "shape": list(tensor.shape),
            "trainable": key in parameters,
            "mean": values.mean().item(),
            "deviation": values.std(correction=0).item(),
            "largest": values.abs().max().item(),
        }

    make_every_tensor_matter(model)
    save_file(model.state_dict(), folder / f"{name}.weights.safetensors")
    keys = list(parameters)
    layers = {key.rpartition(".")[0] for key in (keys[0], keys[-1])}
    ends = [key for key in keys if key.rpartition(".")[0] in layers]
    expected = {"input": images(4), "grad_output": torch.randn(4, 1000)}
    for mode in ("eval", "train"):
        torch.manual_seed(TRAIN_SEED)
        logits = model.train(mode == "train")(expected["input"])
        gradients = torch.autograd.grad(logits, [parameters[key] for key in ends], expected["grad_output"])
        expected[f"{mode}/logits"] = logits.detach()
        expected |= {f"{mode}/gradient/{key}": value.contiguous() for key, value in zip(ends, gradients, strict=True)}
    expected |= {f"train/buffer/{key}": buffer for key, buffer in model.named_buffers()}
    save_file(expected, folder / f"{name}.expected.safetensors")

    facts["kept_bytes_per_pixel"] = kept_bytes_per_pixel(model)
    (folder / f"{name}.json").write_text(json.dumps(facts))


for model_name in sys.argv[2:]:
    write(Path(sys.argv[1]), model_name)
