"""The accuracy and the speed of `diagnose_model`."""

import csv
import time
from collections import Counter
from dataclasses import fields, replace
from pathlib import Path

import torch
from bench.diagnosis_models import MODEL_NAMES, build_model, load_data
from bench.diagnosis_training import (
    LEARNED_LOSS,
    WELL_LEARNED_LOSS,
    classify_losses,
    measure_best_losses,
)
from bench.timing import print_measurement, time_functions
from torch import nn

import initlab
from initlab.diagnostics.findings import THRESHOLDS, Thresholds, list_findings
from initlab.diagnostics.measurement import ModelMeasurement

# The result of `measure_best_losses` for each model. The part `diagnosis_labels` writes it.
LOSSES_PATH = Path(__file__).with_name("diagnosis_losses.csv")
FIT_NAMES, TEST_NAMES, CONFIRMATION_NAMES = (
    MODEL_NAMES[:140],
    MODEL_NAMES[140:280],
    MODEL_NAMES[280:],
)
CANDIDATE_THRESHOLDS = {
    "min_activation_std": (1e-6, 1e-5, 1e-4, 1e-3, 1e-2),
    "max_activation_std": (1e2, 1e3, 1e4, 1e5),
    "min_gradient_ratio": (1e-5, 1e-4, 1e-3, 1e-2),
    "max_gradient_ratio": (1e2, 1e3, 1e4, 1e5),
    "max_dead_fraction": (0.8, 0.9, 0.95, 0.99),
    "max_saturated_fraction": (0.7, 0.8, 0.85, 0.9, 0.95),
    "min_distinct_fraction": (0.1, 0.25, 0.5),
    "max_loss_ratio": (3, 5, 10, 30, 100),
}


def read_labels() -> dict[str, str]:
    with LOSSES_PATH.open(newline="") as file:
        _, *rows = csv.reader(file)
    return {name: classify_losses(list(map(float, losses))) for name, *losses in rows}


def diagnose_named_model(name: str) -> initlab.Diagnosis:
    x, y = load_data()
    return initlab.diagnose_model(build_model(name), x[:64], y[:64])


def benchmark_diagnosis_labels(_: int) -> None:
    torch.set_num_threads(1)
    with LOSSES_PATH.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["model", "sgd", "adam"])
        for name in MODEL_NAMES:
            writer.writerow(
                [name, *measure_best_losses(build_model(name), WELL_LEARNED_LOSS).values()]
            )


def benchmark_diagnosis(_: int) -> None:
    torch.set_num_threads(1)
    labels = read_labels()
    diagnoses = {name: diagnose_named_model(name) for name in MODEL_NAMES}
    fitted = _fit_thresholds({name: diagnoses[name].measurement for name in FIT_NAMES}, labels)
    print(f"Fitted on {len(FIT_NAMES)} models: {fitted}")
    print(f"  The built-in thresholds {'equal' if fitted == THRESHOLDS else 'differ from'} these.")
    subsets = {"fitted": FIT_NAMES, "held out": TEST_NAMES, "confirmation": CONFIRMATION_NAMES}
    for title, names in subsets.items():
        totals = Counter(labels[name] for name in names)
        flagged = Counter(labels[name] for name in names if diagnoses[name].findings)
        print(f"  {title}:", "; ".join(f"{x} {flagged[x]} of {totals[x]}" for x in sorted(totals)))
        for name in names:
            if _is_wrong(bool(diagnoses[name].findings), labels[name]):
                print(f"    wrong: {name}, which {labels[name]}")

    outcomes: Counter[str] = Counter()
    for name, diagnosis in diagnoses.items():
        if diagnosis.findings and diagnosis.recommended_initializers:
            remedy = diagnosis.recommended_initializers[0]
            model = initlab.initialize(build_model(name), remedy, load_data()[0][:64])
            losses = measure_best_losses(model, LEARNED_LOSS)
            outcomes["learns" if max(losses.values()) <= LEARNED_LOSS else "does not learn"] += 1
            if max(losses.values()) > LEARNED_LOSS:
                print(f"    {name}, after {remedy}: {losses}", flush=True)
        elif diagnosis.findings:
            outcomes["no recommendation"] += 1
    print(f"  After the first recommendation: {dict(outcomes)}")


def benchmark_diagnosis_speed(repeats: int) -> None:
    from transformers import GPT2Config, GPT2LMHeadModel

    print("diagnose_model")
    layers = [module for _ in range(16) for module in (nn.Linear(256, 256), nn.ReLU())]
    mlp, inputs = nn.Sequential(*layers), torch.randn(100, 256)
    start_time = time.perf_counter()
    diagnosis = initlab.diagnose_model(mlp, inputs)
    print_measurement("a million parameters, first call", [time.perf_counter() - start_time], "s")
    str(diagnosis)
    print_measurement("  with its recommendations", [time.perf_counter() - start_time], "s")

    model, tokens = GPT2LMHeadModel(GPT2Config()), torch.randint(50_000, (4, 128))
    batch = {"input_ids": tokens, "labels": tokens}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def run_step() -> None:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()

    run_step()
    functions = {"diagnosis": lambda: initlab.diagnose_model(model, batch), "step": run_step}
    seconds = time_functions(functions, repeats)
    print_measurement("GPT-2, 4 sequences of 128 tokens", seconds["diagnosis"], "s")
    print_measurement("  one training step", seconds["step"], "s", seconds["diagnosis"])


def _is_wrong(is_flagged: bool, label: str) -> bool:
    return label == ("learns well" if is_flagged else "cannot learn")


def _fit_thresholds(
    measurements: dict[str, ModelMeasurement], labels: dict[str, str]
) -> Thresholds:
    """Change one threshold at a time, and only if that reduces the number of errors."""

    def count_errors(thresholds: Thresholds) -> int:
        return sum(
            _is_wrong(bool(list_findings(measurement, thresholds)), labels[name])
            for name, measurement in measurements.items()
        )

    best = THRESHOLDS
    for field in fields(Thresholds) * 2:
        candidates = [replace(best, **{field.name: x}) for x in CANDIDATE_THRESHOLDS[field.name]]
        best = min([best, *candidates], key=count_errors)
    return best
