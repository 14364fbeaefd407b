"""The same three models in JAX: a compiled update in a loop or a scan, alone or vmapped."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from module_workload import LR, MODEL_NAME, load_arrays, print_fastest_result

SHAPES: Any = {  # of the weights, with the outputs last
    "conv1d": [(5, 1, 25), (3, 25, 25), (3, 25, 25), (125, 10)],
    "conv2d": [(5, 5, 1, 8), (3, 3, 8, 16), (784, 10)],
    "residual": [(40, 64), *[(64, 64)] * 8, (64, 10)],
}[MODEL_NAME]
arrays = load_arrays()
x, x_test = jnp.moveaxis(arrays[0], 2, -1), jnp.moveaxis(arrays[2], 1, -1)
y, y_test = jnp.asarray(arrays[1]), jnp.asarray(arrays[3])
batches = list(zip(x, y, strict=True))
rng = np.random.default_rng(0)


def sample_parameters(*networks: int) -> Any:
    def sample_he(shape: tuple[int, ...]) -> Any:
        weight = rng.standard_normal((*networks, *shape), np.float32)
        return weight * float(2 / np.prod(shape[:-1])) ** 0.5, jnp.zeros((*networks, shape[-1]))

    norms = [(jnp.ones((*networks, 64)), jnp.zeros((*networks, 64)))] * 4
    return [sample_he(shape) for shape in SHAPES], norms if MODEL_NAME == "residual" else []


def compute_outputs(parameters: Any, h: jax.Array) -> jax.Array:
    (*layers, (w_out, b_out)), norms = parameters
    if MODEL_NAME == "residual":
        h = h[..., 0] @ layers[0][0] + layers[0][1]
        for (scale, shift), (w1, b1), (w2, b2) in zip(
            norms, layers[1::2], layers[2::2], strict=True
        ):
            h += jax.nn.relu((jax.nn.standardize(h) * scale + shift) @ w1 + b1) @ w2 + b2
    else:
        axes = ("NWC", "WIO", "NWC") if MODEL_NAME == "conv1d" else ("NHWC", "HWIO", "NHWC")
        for w, b in layers:
            strides, padding = [2] * (h.ndim - 2), [(1, 1)] * (h.ndim - 2)
            h = jax.lax.conv_general_dilated(h, w, strides, padding, dimension_numbers=axes)
            h = jax.nn.relu(h + b)
    return h.reshape(len(h), -1) @ w_out + b_out


def update_parameters(parameters: Any, batch: Any) -> Any:
    def compute_loss(parameters: Any) -> jax.Array:
        return (
            -(jax.nn.log_softmax(compute_outputs(parameters, batch[0])) * batch[1]).sum(-1).mean()
        )

    return jax.tree.map(lambda p, g: p - LR * g, parameters, jax.grad(compute_loss)(parameters))


def compute_amse(parameters: Any, test: Any) -> jax.Array:
    return ((jax.nn.softmax(compute_outputs(parameters, test[0])) - test[1]) ** 2).sum(-1).mean()


def create_variant(networks: tuple[int, ...], uses_scan: bool) -> Callable[[], list[float]]:
    def scan_batches(parameters: Any, data: Any) -> Any:
        return jax.lax.scan(
            lambda state, batch: (update_parameters(state, batch), None), parameters, data
        )[0]

    functions = (scan_batches if uses_scan else update_parameters, compute_amse)
    step, score = (jax.jit(jax.vmap(f, (0, None)) if networks else f) for f in functions)

    def run_variant() -> list[float]:
        parameters = sample_parameters(*networks)
        for batch in [(x, y)] if uses_scan else batches:
            parameters = step(parameters, batch)
        return score(parameters, (x_test, y_test)).ravel().tolist()

    return run_variant


if __name__ == "__main__":
    # On a CPU, XLA's convolutions are many times slower inside a scan or under vmap.
    extra_variants = [((), True), ((8,), True), ((8,), False)] if MODEL_NAME == "residual" else []
    with jax.default_matmul_precision("float32"):
        print_fastest_result(
            create_variant(*arguments) for arguments in [((), False), *extra_variants]
        )
