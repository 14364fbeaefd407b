"""A plain torch loop, with the data ready in memory: on one thread or all, in either layout."""

from functools import partial
from typing import Any

import torch
from module_workload import LR, MODEL_NAME, load_arrays, print_fastest_result
from torch import nn

import initlab
from initlab.models.cnn import build_cnn
from initlab.models.residual import ResidualMLP

MODELS: dict[str, Any] = {
    "conv1d": partial(build_cnn, (1, 40), 10),
    "conv2d": partial(build_cnn, (1, 28, 28), 10, (8, 16)),
    "residual": partial(ResidualMLP, 40, 10, norm="layer"),
}
device = "cuda" if torch.cuda.is_available() else "cpu"
x, y, x_test, y_test = (torch.tensor(array, device=device) for array in load_arrays())
labels = y.argmax(-1)


def train_network(threads: int, layout: torch.memory_format) -> list[float]:
    torch.set_num_threads(threads)
    model = MODELS[MODEL_NAME]()
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d) and layer.bias is not None:
            initlab.he_(layer.weight)
            nn.init.zeros_(layer.bias)
    model.to(device, memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), LR, fused=True)
    for inputs, targets in zip(x, labels, strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    with torch.no_grad():
        outputs = torch.cat([model(inputs) for inputs in x_test.split(500)])
    return [(outputs.softmax(1) - y_test).square().sum(1).mean().item()]


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    layouts = [torch.preserve_format, *([torch.channels_last] if MODEL_NAME == "conv2d" else [])]
    print_fastest_result(
        [
            partial(train_network, thread_count, layout)
            for thread_count in {1, torch.get_num_threads()}
            for layout in layouts
        ]
    )
