"""How long a fair verdict takes."""

import json

from bench.timing import (
    PAPER_INITIALIZERS,
    RELEASE_COMMIT,
    ROOT,
    extract_release,
    print_measurement,
    print_runs,
    run_peer,
    run_python,
    run_sweep,
)
from sklearn.datasets import load_digits

import initlab

WANDB_DISABLED = {"wandb.mode": "disabled"}  # As in Python by default, when nobody is logged in.
API_SCRIPT = "import initlab; print(initlab.compare({}, 'digits.csv', 'target', settings={}))"
TIMED_SCRIPT = """
import json, time, initlab
for seed in range({call_count}):
    start_time = time.perf_counter()
    settings = {{"seed": seed, "wandb.mode": "disabled"}}
    result = initlab.compare({initializers}, "digits.csv", "target", settings=settings)
    str(result)
print(json.dumps([time.perf_counter() - start_time, len(result.networks)]))
"""
LARGE_GAP = '{"he": "he", "unit_normal": initlab.Formula("normal", "1")}'


def benchmark_verdicts(repeats: int, includes_second_call: bool = True) -> None:
    print(f"From the call to a default verdict on digits, beside release {RELEASE_COMMIT}")
    load_digits(as_frame=True).frame.to_csv("digits.csv", index=False)
    release_root = extract_release()
    workloads = {"two with a large gap": (LARGE_GAP, 1), "five": (str(PAPER_INITIALIZERS), 1)}
    if includes_second_call:
        workloads["two, second call"] = (LARGE_GAP, 2)
    for label, (initializers, call_count) in workloads.items():
        script = TIMED_SCRIPT.format(initializers=initializers, call_count=call_count)
        rounds = [
            [
                json.loads(run_python("-c", script, source_directory=root / "src").output)
                for root in (ROOT, release_root)
            ]
            for _ in range(repeats)
        ]
        seconds = [current[0] for current, _ in rounds]
        print_measurement(f"{label}: {rounds[0][0][1]} trials", seconds, "s")
        release_seconds = [release[0] for _, release in rounds]
        print_measurement(
            f"  the release: {rounds[0][1][1]} networks", release_seconds, "s", seconds
        )


def benchmark_optuna(repeats: int) -> None:
    print("Ten trials of five initialisers on digits, beside Optuna")
    load_digits(as_frame=True).frame.to_csv("digits.csv", index=False)
    script = API_SCRIPT.format(PAPER_INITIALIZERS, WANDB_DISABLED | {"networks": 10})
    api_seconds = [run_python("-c", script).seconds for _ in range(repeats)]
    print_measurement("10 trials by initlab.compare, in a new process", api_seconds, "s")
    peer_run = run_peer("with_optuna", None)
    print_measurement(
        "10 trials by Optuna and plain torch, once", [peer_run.seconds] * repeats, "s", api_seconds
    )
    for row in initlab.analyze().summary.itertuples():
        print(f"  {row.init}: test loss {row.median:.4f}; Optuna's {peer_run.output[row.init]:.4f}")


def benchmark_convolution_preset(_: int) -> None:
    print("The convolution preset, once")
    print_runs("experiment=convolution", [run_sweep("experiment=convolution")])
