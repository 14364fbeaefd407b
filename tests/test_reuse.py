"""Rebuilding a study's networks, extending a study, and the printed code."""

import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import user_training as user
from sklearn.datasets import load_diabetes, load_digits
from support import CASES, read_study
from torch import nn
from torch.nn import functional

import initlab
from initlab.data.images import load_dataset
from initlab.report.snippet import format_snippet

pytestmark = pytest.mark.filterwarnings("error:this network")
RINGS = pd.read_csv(CASES / "tables/rings.csv")
SHORT = {"networks": 3, "trainer.max_steps": 30}


@pytest.fixture(autouse=True)
def one_process(monkeypatch):
    monkeypatch.setattr("initlab.core.resources.get_worker_count", lambda: 1)


def build_mlp(inputs, outputs, width=8):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


def zero_last(weight, layer, depth, scale=1.0):
    return weight.zero_() if layer == depth else initlab.he_(weight, gain=scale)


def get_score(result, name, trial):
    return result.networks.query(f"trial == {trial}")[name].item()


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("standard", {"init.gain": "auto"}),
        ("residual", {"model.hidden": [8], "model.norm": "batch"}),
        ("standard", {"model.dropout": 0.2, "optimizer": "adam"}),
        (build_mlp, {"trainer.precision": 64}),
    ],
)
def test_loaded_model_scores_the_stored_test_loss_on_raw_rows(model, settings):
    frame = RINGS.assign(x=RINGS.x * 100 + 7, soil=np.resize(["Clay", "sand", None], len(RINGS)))
    result = initlab.compare("he", frame, "ring", model, SHORT | settings | {"study": "s"})
    stored = initlab.analyze("results/s").load_model("he", 2, data=frame, model=model)
    for loaded in (result.load_model("he", trial=2), stored):
        rows = frame.iloc[loaded.test_indices]
        labels = torch.tensor([loaded.class_names.index(name) for name in rows.ring])
        loss = functional.cross_entropy(loaded(rows), labels).item()
        assert loss == pytest.approx(get_score(result, "test_loss", 2), rel=1e-4)


@pytest.mark.parametrize("model", ["paper", "cnn"])
def test_loaded_model_takes_raw_pixels(model):
    rows = {"dataset.train_rows": [0, 500], "dataset.test_rows": [500, 600], "optimizer.lr": 0.05}
    result = initlab.compare("he", "mnist", model=model, settings=rows | SHORT)
    dataset = load_dataset(next(iter(result.model_loader.cells_by_key.values())).config.dataset)
    images, labels = dataset.encode_inputs(None).numbers[500:600, 0], dataset.targets[500:600]
    outputs = result.load_model("he", trial=1)(images.copy())
    outputs = outputs if model == "paper" else outputs.softmax(1)
    amse = (outputs - torch.eye(10)[labels.astype(int)]).square().sum(1).mean().item()
    assert amse == pytest.approx(result.networks.amse[1], rel=1e-4)


def test_loaded_regression_model_predicts_in_the_targets_units():
    frame = load_diabetes(as_frame=True).frame
    result = initlab.compare(zero_last, frame, "target", settings=SHORT)
    model = result.load_model(zero_last)
    rows = torch.tensor(frame.to_numpy()[model.test_indices])
    rmse = (model(rows[:, :-1])[:, 0] - rows[:, -1]).square().mean().sqrt().item()
    assert rmse == pytest.approx(get_score(result, "rmse", 0), rel=1e-4)
    assert not result.load_model("zero_last", trained=False).network[-1].weight.any()


@pytest.mark.parametrize("backend", ["function", "lightning"])
def test_model_of_the_users_training_code_is_loaded(backend):
    code = {"model": user.build_mlp, "train_fn": user.train_mlp, "batch": user.X}
    settings = {"networks": 2, "study": "s"}
    if backend == "lightning":
        code = {"model": user.Classifier, "data": user.create_loaders()}
        settings["trainer.max_steps"] = 4
    result = initlab.compare("he", **code, settings=settings)
    for model in (result.load_model("he", 1), initlab.analyze().load_model("he", 1, **code)):
        loss = functional.cross_entropy(getattr(model, "mlp", model)(user.X[80:]), user.Y[80:])
        assert loss.item() == pytest.approx(get_score(result, "test_loss", 1), rel=1e-5)
    assert len(initlab.extend_study("s", "lecun", **code).networks) == 4


@pytest.mark.parametrize(
    "arguments",
    [
        {"settings": {"activation": ["relu", "tanh"], "trainer.max_steps": 5, "networks": 2}},
        {
            "data": CASES / "tables/rings.csv",
            "target": "ring",
            "settings": SHORT
            | {"init.gain": "auto", "optimizer": "adamw", "optimizer.schedule": "cosine", "seed": 3}
            | {"activation.layers": ["relu", "tanh"], "dataset.batch_size": 16, "dataset.folds": 2},
        },
        {
            "data": {"a": RINGS, "b": RINGS[:100]},
            "target": "ring",
            "model": build_mlp,
            "settings": SHORT | {"model.width": [4, 6], "optimizer.lr": 0.1},
        },
    ],
    ids=["paper", "table", "own model"],
)
def test_extended_copy_equals_training_all_arms_at_once(arguments):
    def compare(initializers, study):
        settings = arguments["settings"] | {"study": study}
        return initlab.compare(initializers, **arguments | {"settings": settings})

    expected = compare(["he", zero_last, "lsuv"], "all").networks
    compare(["he", zero_last], "s")
    shutil.move("results/s", "elsewhere")
    shutil.copy(CASES / "tables/rings.csv", ".")
    old_files = set(Path("elsewhere/cells").iterdir())
    parts = {key: arguments[key] for key in ("data", "model") if "model" in arguments}
    actual = initlab.extend_study("elsewhere", "lsuv", **parts).networks
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-4)
    assert all("lsuv" in path.name for path in set(Path("elsewhere/cells").iterdir()) - old_files)


def test_extension_decides_a_sequential_study():
    settings = {"trainer.max_steps": 30, "max_networks": 10, "study": "s", "metric": "amse"}
    initlab.compare(["he", "trunc_normal"], RINGS, "ring", settings=settings)
    result = initlab.extend_study("s", "he_uniform", data=RINGS)
    assert result.analysis.metric.name == "amse" and len(result.summary) == 3
    assert len(read_study("s")["DataFrame relu he_uniform"]) in (5, 10)


def test_extension_asks_for_what_is_not_stored_and_checks_it():
    initlab.compare("he", RINGS, "ring", build_mlp, SHORT | {"study": "s"})
    for parts, message in (
        ({"model": build_mlp}, "pass it as data="),
        ({"data": RINGS}, "pass it as model="),
        ({"data": RINGS[1:], "model": build_mlp}, "differs in the data"),
        ({"data": RINGS, "model": partial(build_mlp, width=9)}, "differs in .*the model"),
    ):
        with pytest.raises(initlab.InputError, match=message):
            initlab.extend_study("s", "lecun", **parts)
    assert len(read_study("s")) == 1


def test_file_that_the_training_code_opens_cannot_change_unnoticed():
    def train_model(model):
        Path("output.txt").write_text("written, and then read")
        return float(Path("loss.txt").read_text()) + 0 * len(Path("output.txt").read_text())

    def compare(count):
        code = {"model": user.build_mlp, "train_fn": train_model, "batch": user.X}
        return initlab.compare("he", **code, settings={"study": "s", "networks": count})

    Path("loss.txt").write_text("1")
    os.utime("loss.txt", (0, 0))
    assert compare(1).summary["median"][0] == 1 and len(compare(2).networks) == 2
    Path("loss.txt").write_text("2")
    with pytest.raises(initlab.InputError, match=r"loss\.txt has changed"):
        compare(3)


def test_printed_code_reaches_the_accuracy_of_the_study():
    frame = load_digits(as_frame=True).frame
    frame.iloc[:, :-1] = frame.iloc[:, :-1] * 50 + 300  # Unscaled, these inputs do not train.
    settings = {"networks": 5, "optimizer.schedule": "cosine", "optimizer": "momentum"}
    initializers = {"my idea": partial(zero_last, scale=0.5), "tiny": "trunc_normal"}
    result = initlab.compare(initializers, frame, "target", settings=settings)
    cell = next(cell for cell in result.analysis.source.cells if cell.settings["init"] == "my idea")

    torch.manual_seed(0)
    rows = torch.tensor(frame.to_numpy())[torch.randperm(len(frame))].float()
    layers = nn.Linear(64, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 10)
    model, y = nn.Sequential(*layers), rows[:, -1].long()
    names = {"initlab": initlab, "torch": torch, "zero_last": zero_last}
    exec(format_snippet(cell), names := names | {"model": model, "x": rows[:, :-1]})
    for batch in torch.randint(1_150, (500, 100)):
        names["optimizer"].zero_grad()
        functional.cross_entropy(model(names["x"][batch]), y[batch]).backward()
        names["optimizer"].step()
        names["scheduler"].step()
    accuracy = (model(names["x"][1_150:]).argmax(1) == y[1_150:]).float().mean()
    assert accuracy == pytest.approx(cell.compute_median("accuracy"), abs=0.02)
