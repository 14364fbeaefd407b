"""The fastest peer: `jit(vmap(scan))`, with no config, logging or diagnostics."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
from workload import LR, VALIDATION_ROWS, Workload, print_result

ACTIVATIONS = {"relu": jax.nn.relu, "swish": jax.nn.silu, "tanh": jax.nn.tanh}


def build_program(activation: Callable[..., Any], workload: Workload) -> Any:
    def compute_outputs(parameters: Any, x: jax.Array) -> jax.Array:
        for depth, (w, b) in enumerate(parameters, 1):
            if workload.model == "paper":
                value = jax.lax.stop_gradient(b)
                x = activation(x @ w + (b - value)) + value
            else:
                x = x @ w + b
                x = x if workload.validates and depth == len(parameters) else activation(x)
        return x

    def compute_loss(parameters: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        z = compute_outputs(parameters, x)
        return (-y * jax.nn.log_softmax(z) if workload.validates else (z - y) ** 2).sum(-1).mean()

    def update_parameters(parameters: Any, batch: Any) -> Any:
        gradients = jax.grad(compute_loss)(parameters, *batch)
        return jax.tree.map(lambda p, g: p - LR * g, parameters, gradients), None

    def train_network(parameters: Any, data: Any) -> jax.Array:
        return compute_loss(jax.lax.scan(update_parameters, parameters, data[:2])[0], *data[2:])

    def train_with_validation(parameters: Any, data: Any) -> jax.Array:
        def train_segment(state: Any, batches: Any) -> Any:
            current, best, best_loss = state
            current = jax.lax.scan(update_parameters, current, batches)[0]
            score = compute_loss(current, *data[4:])
            best = jax.tree.map(
                lambda left, right: jax.numpy.where(score < best_loss, left, right), current, best
            )
            return (current, best, jax.numpy.minimum(score, best_loss)), None

        segments = [array.reshape(10, -1, *array.shape[1:]) for array in data[:2]]
        best = jax.lax.scan(train_segment, (parameters, parameters, jax.numpy.inf), segments)[0][1]
        return ((jax.nn.softmax(compute_outputs(best, data[2])) - data[3]) ** 2).sum(-1).mean()

    return jax.jit(
        jax.vmap(train_with_validation if workload.validates else train_network, in_axes=(0, None))
    )


def main() -> None:
    workload = Workload.from_environment()
    arrays = workload.load_arrays()
    data = jax.device_put(
        arrays + (workload.load_arrays(VALIDATION_ROWS)[2:] if workload.validates else [])
    )
    amse, compiling, running = defaultdict(list), 0.0, 0.0
    for activation_index, activation in enumerate(workload.activations):
        compiled = None
        for chunk_index, inits in enumerate(workload.list_chunks()):
            weights = workload.sample_weights(
                inits, arrays, seed=activation_index * 10**6 + chunk_index
            )
            parameters = list(zip(weights, workload.create_biases(weights), strict=True))
            start = time.perf_counter()
            if compiled is None:
                traced = build_program(ACTIVATIONS[activation], workload)
                compiled = traced.lower(parameters, data).compile()
            ready = time.perf_counter()
            scores = compiled(parameters, data).tolist()
            compiling, running = compiling + ready - start, running + time.perf_counter() - ready
            for init, score in zip(inits, scores, strict=True):
                amse[f"{activation} {init}"].append(score)
    print_result(amse, compiling=compiling, running=running)


if __name__ == "__main__":
    with jax.default_matmul_precision("float32"):  # a GPU would otherwise round to TF32
        main()
