"""JAX as a peer of `cargo bench --bench peers`: both passes are one XLA program, and a sequence is a `lax.scan`."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# XLA sizes its thread pool when it is loaded.
os.environ["PJRT_NPROC"] = str(torch.get_num_threads())

import jax
import jax.numpy as jnp
from jax import Array

jax.config.update("jax_enable_x64", True)  # type: ignore[no-untyped-call]
# Every call is waited for, so handing it to another thread would only add time.
jax.config.update("jax_cpu_enable_async_dispatch", False)  # type: ignore[no-untyped-call]
takes_sequences = True


def lltm(input: Array, weights: Array, bias: Array, old_h: Array, old_cell: Array) -> tuple[Array, Array]:
    stored, wide, state = input.dtype, jnp.promote_types(input.dtype, jnp.float32), old_h.shape[-1]

    def linear(rows: Array, weights: Array) -> Array:
        return jnp.einsum("...k,gk->...g", rows, weights, preferred_element_type=wide)

    def update(gates: Array, cell: Array) -> tuple[Array, Array]:
        input_gate, output_gate, candidate = jnp.split(gates, 3, axis=-1)
        cell += jax.nn.elu(candidate) * jax.nn.sigmoid(input_gate)
        return (jnp.tanh(cell) * jax.nn.sigmoid(output_gate)).astype(stored), cell

    if input.ndim == 2:
        new_h, new_cell = update(linear(jnp.concatenate([old_h, input], 1), weights) + bias, old_cell.astype(wide))
        return new_h, new_cell.astype(stored)

    recurrent = weights[:, :state]

    def step(carried: tuple[Array, Array], projected: Array) -> tuple[tuple[Array, Array], Array]:
        h, cell = update(linear(carried[0], recurrent) + projected, carried[1])
        return (h, cell), h

    # The input's part of the gates is one large product, outside the loop.
    projected = linear(input, weights[:, state:]) + bias
    (_, new_cell), new_h = jax.lax.scan(step, (old_h, old_cell.astype(wide)), projected)
    return new_h, new_cell.astype(stored)


def loss(inputs: list[Array], grad_h: Array | int = 1, grad_cell: Array | int = 1) -> tuple[Array, tuple[Array, Array]]:
    new_h, new_cell = lltm(*inputs)
    return (new_h * grad_h).sum() + (new_cell * grad_cell).sum(), (new_h, new_cell)


forward = jax.jit(lltm)
both_passes = jax.jit(jax.value_and_grad(loss, has_aux=True))


def arrays(*tensors: Tensor) -> list[Array]:
    return [jnp.from_dlpack(tensor.detach().clone(memory_format=torch.contiguous_format)) for tensor in tensors]


def tensors(arrays: Any) -> tuple[Tensor, ...]:
    return tuple(torch.from_dlpack(array).clone() for array in arrays)  # type: ignore[attr-defined]


class Cell(torch.autograd.Function):
    """This is how the checker reaches it. The conversions are never timed."""

    @staticmethod
    def forward(context: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        context.inputs = arrays(*inputs)
        return tensors(forward(*context.inputs))

    @staticmethod
    def backward(context: Any, *incoming: Tensor) -> tuple[Tensor, ...]:
        return tensors(both_passes(context.inputs, *arrays(*incoming))[1])

    @staticmethod
    def as_one_program(**inputs: Tensor) -> Callable[[], Any]:
        """What is timed. It is traced with constants for incoming gradients, so it is held to the checked trace."""
        resident = arrays(*(inputs[name] for name in ("input", "weights", "bias", "old_h", "old_cell")))
        (_, outputs), gradients = both_passes(resident)
        (_, checked_outputs), checked = both_passes(resident, *map(jnp.ones_like, outputs))
        for found, expected in zip(tensors([*outputs, *gradients]), tensors([*checked_outputs, *checked]), strict=True):
            tolerance = torch.finfo(expected.dtype).eps ** 0.5 * expected.abs().max().item()
            torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
        return lambda: both_passes(resident)[1][1].block_until_ready()
