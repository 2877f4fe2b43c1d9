"""Writes inputs for `eval` as users do, and verifies its outputs against PyTorch."""

import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

INPUTS = ["input", "weights", "bias", "old_h", "old_cell"]


def tensors(dtype, steps=()):
    random = np.random.default_rng(0)
    shapes = [(*steps, 3, 4), (15, 9), (15,), (3, 5), (3, 5), (*steps, 3, 5), (3, 5)]
    return {
        name: random.normal(size=shape).astype(dtype) for name, shape in zip([*INPUTS, "grad_h", "grad_cell"], shapes)
    }


def write(folder):
    plain = tensors("f4")
    np.savez(folder / "plain.npz", **plain, note="text", settings={"a": 1}, epoch=3)
    np.savez_compressed(folder / "compressed.npz", **tensors("f8"))
    np.savez(folder / "fortran.npz", **{name: np.asfortranarray(value) for name, value in tensors("f4", [2]).items()})
    np.savez(folder / "big-endian.npz", **tensors(">f8"))
    save_file({**tensors("f8", [4]), "mask": np.ones(2, bool)}, folder / "sequence.safetensors", {"by": "a test"})
    save_file({name: plain[name] for name in INPUTS}, folder / "forward.safetensors")
    np.savez(folder / "missing-key.npz", **{name: plain[name] for name in INPUTS[:4]})
    np.savez(folder / "wrong-shape.npz", **{**plain, "weights": plain["weights"].T})
    np.savez(folder / "wrong-gradient.npz", **{**plain, "grad_h": plain["grad_h"].T})
    np.savez(folder / "integers.npz", **{**plain, "input": plain["input"].astype("i8")})
    np.savez(
        folder / "mixed.npz", **{**plain, "input": plain["input"].astype("f8"), "bias": plain["bias"].astype("f2")}
    )
    np.savez(folder / "prefixed.npz", **{f"module.{name}": value for name, value in plain.items()})
    np.savez(folder / "positional.npz", *plain.values())
    np.savez(folder / "misspelt.npz", **{name.replace("grad_h", "grad_new_h"): value for name, value in plain.items()})


def verify(folder, name):
    import torch

    load = np.load if name.endswith(".npz") else load_file
    given, found = load(folder / name), load(folder / f"out-{name}")
    leaves = [torch.tensor(given[key].astype("f8"), requires_grad=True) for key in INPUTS]
    x, weights, bias, h, cell = leaves
    outputs = []
    for step in x.reshape(-1, 3, 4):
        i, o, z = (torch.cat([h, step], 1) @ weights.T + bias).chunk(3, 1)
        cell = cell + torch.nn.functional.elu(z) * i.sigmoid()
        h = cell.tanh() * o.sigmoid()
        outputs.append(h)
    expected = {"new_h": torch.stack(outputs) if x.dim() == 3 else h, "new_cell": cell}
    if "grad_h" in given:
        incoming = [torch.tensor(given[key].astype("f8")) for key in ("grad_h", "grad_cell")]
        gradients = torch.autograd.grad(list(expected.values()), leaves, incoming)
        expected |= {f"d_{key}": gradient for key, gradient in zip(INPUTS, gradients)}
    assert sorted(found) == sorted(expected), name
    width = given["input"].dtype.itemsize
    for key, value in expected.items():
        assert (found[key].shape, found[key].dtype.itemsize) == (value.shape, width), (name, key)
        np.testing.assert_allclose(found[key], value.detach(), rtol=0, atol=1e-4 if width == 4 else 1e-12, err_msg=name)


if sys.argv[1] == "write":
    write(Path(sys.argv[2]))
else:
    for name in sys.argv[3:]:
        verify(Path(sys.argv[2]), name)
