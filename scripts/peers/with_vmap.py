"""`torch.func.vmap` over a chunk of networks."""

import time
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from workload import LR, Workload, print_result

ACTIVATIONS: dict[str, Any] = {
    "relu": torch.relu,
    "swish": torch.nn.functional.silu,
    "tanh": torch.tanh,
}


def compute_loss(
    activation: str, paper: bool, parameters: list[Tensor], x: Tensor, y: Tensor
) -> Tensor:
    """Return one network's loss. `parameters` lists its weights, then its biases."""
    activation_function, layers = ACTIVATIONS[activation], len(parameters) // 2
    for w, b in zip(parameters[:layers], parameters[layers:], strict=True):
        x = (
            activation_function(x @ w + (b - b.detach())) + b.detach()
            if paper
            else activation_function(x @ w + b)
        )
    return (x - y).square().sum(-1).mean()


def main() -> None:
    torch.set_flush_denormal(True)
    workload = Workload.from_environment()
    arrays = workload.load_arrays()
    to_tensor = partial(torch.tensor, device="cuda" if torch.cuda.is_available() else "cpu")
    x, y, *test = map(to_tensor, arrays)
    amse, running = defaultdict(list), 0.0
    for activation_index, activation in enumerate(workload.activations):
        network_loss = partial(compute_loss, activation, workload.model == "paper")
        gradients = torch.func.vmap(torch.func.grad(network_loss), in_dims=(0, None, None))
        for chunk_index, inits in enumerate(workload.list_chunks()):
            weights = workload.sample_weights(
                inits, arrays, seed=activation_index * 10**6 + chunk_index
            )
            parameters = list(map(to_tensor, weights + workload.create_biases(weights)))
            gradients(parameters, x[0], y[0])  # The first call triggers slow imports.
            start = time.perf_counter()
            for batch in zip(x, y, strict=True):
                for p, g in zip(parameters, gradients(parameters, *batch), strict=True):
                    p.sub_(g, alpha=LR)
            scores = torch.func.vmap(network_loss, in_dims=(0, None, None))(
                parameters, *test
            ).tolist()
            running += time.perf_counter() - start
            for init, score in zip(inits, scores, strict=True):
                amse[f"{activation} {init}"].append(score)
    print_result(amse, running=running)


if __name__ == "__main__":
    main()
