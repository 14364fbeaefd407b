import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import (
    CASES,
    RINGS,
    unwrap_text,
)
from torch.utils.data import TensorDataset

import initlab

RINGS_FRAME = pd.read_csv(CASES / "tables/rings.csv")
X, Y = RINGS_FRAME[["x", "y"]].to_numpy(), (RINGS_FRAME.ring == "outer").to_numpy().astype(int)
SHORT_SETTINGS = {"optimizer.lr": 0.2, "trainer.max_steps": 30, "networks": 3}


def run_compare(initializers="he", data=RINGS_FRAME, model=None, **settings):
    target = "ring" if data is RINGS_FRAME else None
    return initlab.compare(initializers, data, target, model, SHORT_SETTINGS | settings)


def test_api_and_command_line_give_equal_results(train, analyze):
    Path("both.py").write_text("def fill_uniform(t): t.uniform_(-0.3, 0.3)")
    Path("mine/init").mkdir(parents=True)
    Path("mine/init/fill_uniform.yaml").write_text("_target_: both.fill_uniform")
    train(
        "-m",
        "init=he,lsuv,fill_uniform",
        *RINGS,
        "trainer.max_steps=30",
        "networks=3",
        "-cd",
        "mine",
    )
    analyze("out=out", "report=false")

    def fill_uniform(weight):
        return weight.uniform_(-0.3, 0.3)

    result = run_compare([initlab.he_, "lsuv", fill_uniform], **{"optimizer.lr": "auto"})
    for name in ("networks", "summary", "comparisons"):
        written = pd.read_csv(f"out/{name}.csv").drop(columns="dataset")
        pd.testing.assert_frame_equal(
            getattr(result, name).drop(columns="dataset"), written, check_dtype=False
        )
    again = initlab.analyze(result.analysis.source.study.directory)
    pd.testing.assert_frame_equal(again.networks, result.networks)
    assert "DataFrame, relu: " in str(result) and "data:image/png" in result._repr_html_()


def test_all_array_types_give_equal_results():
    x, y = torch.tensor(X), torch.tensor(Y)
    np.savez("a.npz", x=X, y=Y)
    expected = run_compare(data=(X, Y)).networks.amse.tolist()
    for data in ((x, y), TensorDataset(x, y), "a.npz", (X.tolist(), np.eye(2)[Y])):
        assert run_compare(data=data).networks.amse.tolist() == expected
    for features in (X, RINGS_FRAME[["x", "y"]]):
        result = run_compare(data=(features[:150], Y[:150], features[150:], Y[150:]))
        assert result.analysis.source.cells[0].baseline.row_count == 50


def test_edited_code_or_data_is_not_stored_under_old_identity():
    frame, std = RINGS_FRAME.copy(), 0.5

    def get_scores():
        initializers = {"mine": lambda t: t.normal_(0, std)}
        return initlab.compare(
            initializers, frame, "ring", settings=SHORT_SETTINGS | {"study": "s"}
        ).networks.amse

    first = get_scores()
    assert get_scores().equals(first) and len(list(Path("results/s/cells").iterdir())) == 1
    std = 0.0001
    assert (get_scores() > 1.2 * first.max()).all()
    std, frame["ring"] = 0.5, np.random.default_rng(0).permutation(frame.ring)
    assert (get_scores() > 1.2 * first.max()).all() and len(
        list(Path("results/s/cells").iterdir())
    ) == 3


def test_settings_accept_sweeps_and_keys_of_both_commands():
    initializers = {
        "Wide": initlab.Formula("normal", "2 / sqrt(n)"),
        "Torch": torch.nn.init.orthogonal_,
    }
    settings = {
        "activation": ["relu", "tanh"],
        "model.hidden": [8],
        "metric": "accuracy",
        "baseline": "Torch",
    }
    result = run_compare(initializers, **settings, out="out", names={"Wide": "W"})
    assert result.comparisons[["activation", "init_a"]].values.tolist() == [
        ["relu", "Wide"],
        ["tanh", "Wide"],
    ]
    assert "error rate" in unwrap_text(result) and "| W |" in Path("out/results.md").read_text()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run_compare("kaiming"), "Did you mean he"),
        (lambda: run_compare(lr=0.1), "Did you mean optimizer.lr"),
        (lambda: run_compare([3]), "a name, a Formula or a function"),
        (lambda: run_compare(model=torch.nn.Linear(2, 2)), "not the module itself"),
        (lambda: run_compare(data="mnsit"), "Did you mean mnist"),
        (lambda: initlab.compare("he", RINGS_FRAME), "target=COLUMN"),
        (lambda: run_compare(["he", lambda t: None]), "unset"),
        (lambda: run_compare(baseline="nox"), "baseline cannot be"),
        (lambda: run_compare(metric="f1"), "metric cannot be"),
        (
            lambda: run_compare([lambda t: t.normal_(), lambda t: t.uniform_()]),
            "two initialisers are named",
        ),
    ],
)
def test_invalid_argument_raises_input_error(call, message):
    with pytest.raises(initlab.InputError, match=message):
        call()


def test_model_function_must_return_new_instance():
    model = torch.nn.Linear(2, 2)
    with pytest.raises(initlab.InputError, match="new layers each time"):
        run_compare(model=lambda: model)


SCRIPT = """
import gc, json, os, random, signal, sys, threading, warnings
import numpy as np, torch, threadpoolctl, pandas, pytorch_lightning, sklearn.model_selection
from hydra import compose, initialize, version
from hydra.core.global_hydra import GlobalHydra
import initlab

def get_state():
    return repr([
        torch.get_num_threads(), [pool["num_threads"] for pool in threadpoolctl.threadpool_info()],
        threading.active_count(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(),
        random.getstate(), [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        gc.isenabled(), gc.get_freeze_count(), sorted(os.environ.items()), sys.path, sys.argv,
        id(GlobalHydra.instance().hydra), version.getbase(), compose(overrides=["+a=1"]),
        (torch.tensor(1e-40) * 1).item(), torch.is_grad_enabled(),
    ])

x = np.random.default_rng(0).normal(size=(60, 3))
with initialize(version_base="1.2"):
    before = get_state()
    result = initlab.compare(
        ["he", lambda t: np.random.normal(size=t.shape)], (x, x[:, 0] > 0),
        settings={"model.dropout": [0, 0.1], "trainer.max_steps": 5, "networks": 2},
    )
    print(json.dumps([get_state() == before, len(result.networks)]))
"""


@pytest.mark.parametrize("threads", ["1", "2"], ids=["in this process", "in workers"])
def test_compare_restores_global_state_in_script_without_main_guard(threads):
    Path("script.py").write_text(SCRIPT)
    environment = os.environ | {"OMP_NUM_THREADS": threads}
    process = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, env=environment
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == [True, 8] and process.stderr == ""
