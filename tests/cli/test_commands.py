import subprocess
import sys
from pathlib import Path

import pytest
from subprocesses import start_script, wait_for_exit
from support import (
    ROOT,
    SMALL_MNIST,
    read_csv,
    read_study,
)

TINY_MNIST = ("dataset.train_rows=[0,200]", "dataset.test_rows=[200,300]", "networks=2")


def test_train_and_analyze_commands_end_to_end(monkeypatch):
    """With no W&B account, and inside a SLURM allocation of four tasks."""
    monkeypatch.delenv("WANDB_MODE")
    for name, value in {
        "NTASKS": 4,
        "JOB_NAME": "x",
        "PROCID": 2,
        "LOCALID": 2,
        "JOB_ID": 7,
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    grid = ("init=he,nox,xavier,plutonian,self_root", "activation=relu,swish,tanh")
    out, err = wait_for_exit(
        start_script("-m", *grid, *SMALL_MNIST, "networks=4", new_interpreter=True)
    )
    lines = out.splitlines()
    assert err == "" and len(lines) == 4 + 15 + 3 and lines[3].startswith("Device: ")
    assert all("median AMSE" in line and "diverged" in line for line in lines[4:19])
    assert " sync results/" in lines[-3] and "analyze.py" in lines[-1]

    out, err = wait_for_exit(start_script(script="scripts/analyze.py", new_interpreter=True))
    assert err == "" and out.split("\n\n")[1].startswith("mnist, relu: ")
    assert [path.name for path in Path().iterdir()] == ["results"]
    (study,) = Path("results").iterdir()
    assert lines[-1].endswith(f" study={study.name}")
    assert len(read_csv(study / "report/networks.csv")) == 60
    assert len(read_csv(study / "report/comparisons.csv")) == 30
    assert len(list(study.glob("wandb/offline-run-*"))) == 15


def test_counts_of_one_are_singular(train, analyze):
    assert "training 1 network in 1 cell\n" in train(*SMALL_MNIST, "networks=1", "study=one").out
    assert "Study one: 1 network." in analyze().out
    assert "1 network." in Path("results/one/report/report.html").read_text()


@pytest.mark.parametrize(
    "arguments",
    [
        ["train.py", "--help"],
        ["train.py", "--cfg", "job"],
        ["train.py", "-m", "optimizer.rl=1,2"],
        [
            "scripts/analyze.py",
            "study=format_1",
            f"results_dir='{ROOT}/tests/fixtures'",
            "out=out",
            "report=false",
        ],
    ],
)
def test_only_training_imports_torch(arguments):
    command = [sys.executable, "-X", "importtime", ROOT / arguments[0], *arguments[1:]]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == ("-m" in arguments) and "Traceback" not in process.stderr
    imported = process.stderr.split()
    assert "hydra" in imported and "torch" not in imported


@pytest.mark.parametrize("multirun", [[], ["-m"]])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer.rl=1", "optimizer.rl"),
        ("+optimizer.rl=1", "optimizer.rl"),
        ("init.gian=2", "init.gian"),
        ("+init.gian=2", "gian"),
        ("init=hee", "plutonian"),
        ("networks=many", "networks"),
        ("networks=0", "networks"),
        ("networks=1000000000", "100,000"),
        ("model.hidden=[10000000]", "16,384"),
        ("model.hidden=[16000,16000]", "200,000,000"),
        ("model.hidden=40", "model.hidden"),
        ("optimizer.lr=nan", "optimizer.lr"),
        ("init.gain=-1", "init.gain"),
        ("trainer.precision=16", "trainer.precision"),
        ("activation.layers=[relu]", "activation.layers"),
        ("dataset.train_rows=[0,55000]", "overlaps"),
        ("dataset.test_rows=[50000,70000]", "60,000 rows"),
        ("dataset=table", "dataset.path"),
        ("dataset=census dataset.path=nowhere", "nowhere"),
        ("init=formula", "formula.scale"),
        ("init=formula formula.scale=n-100", "n=40"),
        ("init=formula formula.scale=1 formula.distribution=flat", "formula.distribution"),
        ("init=formula formula.scale=sqrt(2/n)", "quote"),
        ("init._target_=no.such", "no.such"),
        ("study=../up", "study"),
        ("study=..", "study"),
        ("wandb.project=a/b", "wandb.project"),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("epochs=2", "Did you mean trainer.max_epochs?"),
        ("batch_size=2", "Did you mean dataset.batch_size?"),
        ("init=kaiming", "Did you mean he?"),
        ("activation=silu", "Did you mean swish?"),
        ("init=xavier_uniform", "Did you mean nox?"),
        ("init=Glorot", "Did you mean nox?"),
        ("init=xavier_normal_", "Did you mean glorot_normal?"),
        ("formula.scale=1", "init=formula"),
        ("dataset.test_fraction=0.3", "dataset.test_fraction"),
        ("dataset.path=.", "dataset=mnist does not accept it"),
        ("dataset.target=y", "dataset=table"),
        ("paths.census=x", "dataset=census"),
        ("model=paper model.dropout=0.1", "model=paper does not accept it"),
        ("model=cnn model.output=tanh", "always linear"),
        ("activation=tanh activation.layers=[relu,relu]", "overrides it"),
        ("max_networks=40", "networks=auto"),
        ("metric=accuracy", "networks=auto"),
        ("trainer.max_epochs=2 trainer.max_steps=2", "both set"),
        ("hydra.run.dir=x", "no effect"),
        ("hydra.sweeper._target_=other.Sweeper", "no effect"),
        ("launcher=joblib hydra.launcher.verbose=3", "only n_jobs"),
    ],
)
def test_invalid_setting_is_rejected_before_any_file_is_written(
    train, multirun, overrides, message
):
    out, err = train(*multirun, *overrides.split(), fails=True)
    assert err.startswith("Error: ") and message in err and out == ""
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer.lr=1,2,3,4,5,6,7,-8", "optimizer.lr"),
        ("seed=range(1000000000)", "10,000"),
        ("study=a,b", "study"),
        ("seed=1,2 seed=3,4", "given twice"),
        ("+optimizer={lr:1},{lr:2} +optimizer={momentum:0.1},{momentum:0.2}", "given twice"),
    ],
)
def test_invalid_cell_stops_the_sweep_before_training(train, overrides, message):
    assert message in train("-m", *overrides.split(), fails=True).err
    assert not list(Path().iterdir())


def test_overrides_are_stored_in_the_record(train):
    expected = {
        "model.hidden": [5, 6],
        "optimizer.lr": 0.02,
        "dataset.batch_size": 50,
        "trainer.max_epochs": 3,
        "seed": 4,
    }
    overrides = [f"{key}={value}" for key, value in expected.items()]
    train(*TINY_MNIST, *overrides, "trainer.accelerator=cpu", "results_dir=a b", "study=2027")
    (cell,) = read_study("2027", "a b").values()
    assert expected.items() <= cell.settings.items()
    assert cell.training.train_curve.steps[-1] == 12
    assert [layer.fan_out for layer in cell.training.layers] == [5, 6, 10]


@pytest.mark.parametrize(
    ("preset", "cells"),
    [("paper", 3), ("depth", 12), ("width", 12), ("mixed_activations", 6), ("optimizers", 9)],
)
def test_command_line_overrides_preset(train, preset, cells):
    train(f"experiment={preset}", "init=nox", *TINY_MNIST, "study=s")
    assert [cell.settings["init"] for cell in read_study("s").values()] == ["nox"] * cells


def test_formula_settings_do_not_affect_other_initializers(train):
    train(
        "-m",
        "init=he,formula",
        "formula.scale=0.1,0.2",
        "formula.name=../../x",
        *TINY_MNIST,
        "study=a",
    )
    train(*TINY_MNIST, "study=b")
    cells = read_study("a")
    assert sorted(cells) == [
        "mnist relu ../../x (scale=0.1)",
        "mnist relu ../../x (scale=0.2)",
        "mnist relu he",
    ]
    assert cells["mnist relu he"].scores["amse"] == pytest.approx(
        read_study("b")["mnist relu he"].scores["amse"], rel=1e-5
    )
    assert {path.parent.name for path in Path().rglob("*.json")} == {"cells", "sweeps"}


def test_sweep_requires_multirun_flag(train):
    assert "add -m" in train("init=he,nox", fails=True).err


def test_overrides_and_config_dir_can_be_intermixed(train):
    Path("mine/init").mkdir(parents=True)
    Path("mine/init/narrow.yaml").write_text("distribution: normal\nscale: 0.1 * layer / depth\n")
    train("study=s", "--config-dir", "mine", "init=narrow", *TINY_MNIST)
    assert list(read_study("s")) == ["mnist relu narrow"]
    assert "0.1 * layer" in train("-cd", "mine", "init=narrow", "--cfg", "job").out


def test_glob_trains_every_initializer_with_separate_settings(train):
    train("-m", "init=glob(*)", *TINY_MNIST, "study=s")
    names = {path.stem for path in (ROOT / "conf/init").iterdir()} - {"formula"}
    cells = {cell.settings["init"]: cell.settings for cell in read_study("s").values()}
    assert cells.keys() == names
    assert [name for name in cells if "init.std" in cells[name]] == ["gpt2", "trunc_normal"]
    assert [name for name in cells if "init.unit_variance" in cells[name]] == ["lsuv"]


def test_float_range_is_exact(train):
    train("-m", "optimizer.lr=range(0.1,0.4,0.1)", *TINY_MNIST, "study=s")
    assert sorted(cell.settings["optimizer.lr"] for cell in read_study("s").values()) == [
        0.1,
        0.2,
        0.3,
    ]


def test_seed_sweep_of_single_networks_suggests_networks_key(train):
    assert "networks=N" in train("-m", *TINY_MNIST, "networks=1", "seed=0,1").out
    assert "networks=N" not in train("-m", *TINY_MNIST, "seed=0,1").out


def test_env_set_applies_to_training(train, monkeypatch):
    monkeypatch.setenv("SPREAD", "unset")
    Path("from_env.py").write_text("import os\ndef f(t): t.normal_(0, float(os.environ['SPREAD']))")
    train(
        "-m", "init._target_=from_env.f", "+hydra.job.env_set.SPREAD=0.25", *TINY_MNIST, "study=s"
    )
    assert read_study("s")["mnist relu f"].training.layers[0].histogram.std == pytest.approx(
        0.25, rel=0.02
    )


def test_unsupported_sweeper_is_rejected(train):
    Path("mine/hydra/sweeper").mkdir(parents=True)
    Path("mine/hydra/sweeper/clever.yaml").write_text("_target_: some.CleverSweeper\n")
    assert "does not support" in train("-m", "hydra/sweeper=clever", "-cd", "mine", fails=True).err


def test_optimizer_file_requires_supported_target(train):
    Path("mine/optimizer").mkdir(parents=True)
    file = Path("mine/optimizer/rmsprop.yaml")
    file.write_text("name: rmsprop\nlr: 0.001\n")
    assert "_target_" in train("optimizer=rmsprop", "-cd", "mine", fails=True).err
    file.write_text("name: rmsprop\nlr: 0.001\n_target_: torch.optim.LBFGS\n")
    assert "RMSprop" in train("optimizer=rmsprop", "-cd", "mine", fails=True).err
    file.write_text("name: rmsprop\nlr: 0.001\n_target_: torch.optim.RMSprop\nalpha: 0.9\n")
    train(
        "-m", "optimizer=rmsprop,sgd", "optimizer.lr=0.001", *TINY_MNIST, "study=s", "-cd", "mine"
    )
    rmsprop, sgd = (
        read_study("s")[f"mnist relu he optimizer={name}"] for name in ("rmsprop", "sgd")
    )
    assert rmsprop.settings["optimizer.alpha"] == 0.9
    assert rmsprop.compute_median("amse") != pytest.approx(sgd.compute_median("amse"), rel=0.01)
