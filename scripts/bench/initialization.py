"""The time and memory of `initialize` on GPT-2, with 124 million parameters."""

import resource
from collections.abc import Callable

import torch
from bench.timing import print_measurement, time_functions

import initlab


def benchmark_initialize(repeats: int) -> None:
    """Run this part alone for the memory figure, which is the growth of this process's peak."""
    from transformers import GPT2Config, GPT2LMHeadModel

    print("initialize on GPT-2, with a batch of 2 x 64 tokens")
    model = GPT2LMHeadModel(GPT2Config()).eval()
    batch = {"input_ids": torch.arange(128).view(2, 64)}
    model_megabytes = sum(parameter.nbytes for parameter in model.parameters()) / 1e6
    initial_peak = _get_peak_megabytes()

    @torch.no_grad()
    def run_baseline() -> None:
        model(**batch)
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, 0.02)

    functions: dict[str, Callable[[], object]] = {
        "a forward pass and normal_": run_baseline,
        "he": lambda: initlab.initialize(model, "he", batch),
        "gpt2": lambda: initlab.initialize(model, "gpt2", batch),
    }
    for name, values in time_functions(functions, repeats).items():
        print_measurement(name, values, "s")
    extra_megabytes = _get_peak_megabytes() - initial_peak
    print(f"  the model takes {model_megabytes:.0f} MB; the peak grew by {extra_megabytes:.0f} MB")


def _get_peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
