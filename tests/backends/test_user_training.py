"""A LightningModule and a training function are trained by their own code."""

import gc
import json
import math
import signal
import weakref
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import user_training as user
from subprocesses import start_script, wait_for_exit, wait_until
from support import ROOT, read_csv, read_study, unwrap_text

import initlab
from initlab.core import resources

ONE_TRIAL = {"networks": 1, "optimizer.lr": None}
FUNCTION = {"model": user.build_mlp, "train_fn": user.train_mlp, "batch": user.X}


def compare_function(train_fn, initializers="he", **settings):
    arguments = FUNCTION | {"train_fn": train_fn}
    return initlab.compare(initializers, **arguments, settings={"networks": 2} | settings)


@pytest.mark.parametrize("has_cycle", [False, True])
def test_weights_are_freed_and_only_a_cycle_causes_a_collection(monkeypatch, has_cycle):
    monkeypatch.setattr(resources, "get_worker_count", lambda: 1)
    references, collections, collect = [], [], gc.collect
    monkeypatch.setattr(gc, "collect", lambda *arguments: collections.append(collect(*arguments)))

    def train_model(model):
        assert all(reference() is None for reference in references)
        references.append(weakref.ref(model[0].weight))
        holder = [model[0].weight]
        if has_cycle:
            holder.append(holder)
        return 1.0

    compare_function(train_model, networks=3)
    assert len(references) == 3 and len(collections) == 3 * has_cycle


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("module_class", [user.Classifier, user.ManualClassifier])
@pytest.mark.parametrize("lr", [None, 0.12])
def test_metrics_equal_those_of_a_plain_trainer(module_class, lr):
    settings = ONE_TRIAL | {
        "optimizer.lr": lr,
        "trainer.max_steps": 12,
        "trainer.limit_train_batches": 3,
    }
    data = user.ClassifierData() if lr else user.create_loaders()
    (row,) = initlab.compare("default", data, model=module_class, settings=settings).networks.iloc
    assert [path.name for path in Path().iterdir()] == ["results"]

    torch.manual_seed(0)
    model = module_class(lr or 0.03)
    trainer = pl.Trainer(max_steps=12, limit_train_batches=3, logger=False, accelerator="cpu")
    train_loader, validation_loader, test_loader = user.create_loaders()
    trainer.fit(model, train_loader, validation_loader)
    expected = {"val_loss": trainer.callback_metrics["val_loss"].item()}
    expected |= trainer.test(model, test_loader)[0]
    assert row[list(expected)].to_dict() == pytest.approx(expected, rel=1e-6)


def test_metrics_equal_those_of_calling_the_function():
    networks = compare_function(user.train_mlp, "default", **{"optimizer.lr": None}).networks
    for seed in (0, 1):
        torch.manual_seed(seed)
        expected = user.train_mlp(user.build_mlp(), seed=seed)
        assert networks.test_loss[seed] == pytest.approx(expected["test_loss"].item(), rel=1e-6)


def test_module_is_traced_through_its_training_step_and_trains_on_rows():
    settings = {"networks": 2, "trainer.max_steps": 4, "study": "s", "metric": "margin"}
    with pytest.raises(initlab.InputError, match="higher_is_better"):
        initlab.compare("he", (user.X, user.Y), model=user.ManualClassifier, settings=settings)
    settings |= {"higher_is_better": True, "optimizer.lr": 1e-9}
    result = initlab.compare(
        ["fixup", "lsuv"], (user.X, user.Y), model=user.ManualClassifier, settings=settings
    )
    losses = result.networks.groupby("init").test_loss.mean()
    assert losses.fixup == pytest.approx(math.log(2)) and losses.lsuv != pytest.approx(math.log(2))
    assert result.summary.init[0] == "lsuv" and "its own split" in " ".join(str(result).split())


def test_initialize_runs_the_training_step_of_a_module_without_forward():
    model = initlab.initialize(user.Classifier(), "fixup", batch=(user.X, user.Y))
    assert model.mlp[0].weight.all() and not model.mlp[3].weight.any()


def test_search_starts_at_the_default_and_a_selected_value_is_not_its_own_score():
    def train_model(model, lr=0.01, seed=0):
        return 1 + math.log(lr / 0.5) ** 2 + (seed >= 2**31) * 100

    result = compare_function(train_model)
    assert (result.networks.val_loss > 100).all()  # From the fit with new seeds.
    assert result.networks.lr.between(0.25, 1).all() and 0.25 <= result.summary.chosen_lr[0] <= 1
    with pytest.raises(initlab.InputError, match="val_loss is biased"):
        compare_function(user.train_mlp, metric="val_loss")


def test_divergence_report_and_exported_results():
    def train_model(model, seed):
        scale = model[0].weight.std().item()
        return math.nan if seed == 1 and scale > 0.1 else {"test_loss": scale, "lr": 3, "acc": 1}

    result = compare_function(train_model, ["he", "trunc_normal"], networks=6)
    assert result.networks.diverged.sum() == 1 and "logged_lr" in result.networks
    assert "trunc_normal is best" in str(result) and "each with its own seed" in unwrap_text(result)
    report_directory = result.report().parent
    assert "trained by a custom function" in (report_directory / "methods.md").read_text()
    exported = initlab.analyze(report_directory / "networks.csv", {"metric": "test_loss"})
    assert exported.comparisons.verdict[0] == "worse" and "improvement" in exported.comparisons


def raise_error(model):
    return 1 / 0


@pytest.mark.parametrize(
    ("train_fn", "settings", "message"),
    [
        (raise_error, {}, r"(?s)in raise_error\n.*1 / 0.*ZeroDivisionError"),
        (lambda model: None, {}, 'gave no score, but None.*"val_loss"'),
        (lambda model, lr=0.1: {"psnr": 3}, {"metric": "psnr"}, "tuning needs val_loss"),
        (lambda model: {"psnr": 3}, {}, "set metric= to one of psnr"),
        (lambda model: 1.0, {"optimizer.lr": 0.1}, "needs a train_fn with a parameter lr"),
        (lambda model: 1.0, {"optimizer": "adam"}, "optimizer: it has no effect"),
    ],
)
def test_invalid_function_names_the_cause(train_fn, settings, message):
    with pytest.raises(initlab.InputError, match=message):
        compare_function(train_fn, **settings)


def test_invalid_lightning_settings_name_the_cause():
    for model, settings, message in (
        (user.Classifier, {}, "needs trainer.max_steps"),
        (user.Classifier, {"trainer.max_steps": 1, "trainer.max_tim": 1}, "max_time"),
        (user.build_mlp, {"trainer.max_steps": 1}, "need a model that is a LightningModule"),
    ):
        with pytest.raises(initlab.InputError, match=message):
            initlab.compare("he", user.create_loaders(), model=model, settings=settings)


def test_stored_trials_are_reused_only_for_the_same_code_and_data():
    def create_function(offset):
        return lambda model: offset.sum()

    for offset, cell_count in ((1.0, 1), (1.0, 1), (2.0, 2)):
        result = compare_function(create_function(torch.full([3], offset)), study="s")
        assert len(read_study("s")) == cell_count and result.summary["median"][0] == 3 * offset


def test_interrupt_prints_the_verdict_so_far_and_resume_repeats_no_trial(monkeypatch, capsys):
    monkeypatch.setattr(resources, "get_worker_count", lambda: 1)
    monkeypatch.setenv("FIT_LOG", "fits.log")

    def train_model(model, seed):
        if seed == 3 and not Path("resumed").exists():
            raise KeyboardInterrupt
        user.record_fit(seed)
        return model[0].weight.std()

    arguments = train_model, ["he", "trunc_normal"]
    with pytest.raises(KeyboardInterrupt):
        compare_function(*arguments, networks=4, study="s")
    assert "trunc_normal is best" in capsys.readouterr().out
    Path("resumed").touch()
    compare_function(*arguments, networks=4, study="s")
    assert Path("fits.log").read_text().split() == list("00112233")
    assert [cell.looks for cell in read_study("s").values()] == [[None], [None]]


def test_function_runs_under_joblib():
    offset = torch.ones(2)

    def train_model(model):
        return model[0].weight.sum() + offset.sum()

    launcher = {"launcher": "joblib", "hydra.launcher.n_jobs": 1}
    expected = compare_function(train_model).networks
    assert compare_function(train_model, **launcher).networks.equals(expected)


def test_killed_lightning_command_resumes_under_joblib(train, analyze, monkeypatch):
    for group, content in (
        ("model", "_target_: user_training.Classifier\nlr: 0.02"),
        ("dataset", "_target_: user_training.ClassifierData\nbatch_size: 32"),
    ):
        Path(f"conf/{group}").mkdir(parents=True)
        Path(f"conf/{group}/mine.yaml").write_text(content)
    Path("user_training.py").write_text((ROOT / "tests/user_training.py").read_text())
    monkeypatch.setenv("FIT_LOG", str(Path.cwd() / "fits.log"))
    sweep = "model=mine", "dataset=mine", "trainer.max_epochs=1", "optimizer.lr=null", "networks=3"
    sweep += "study=s", "-cd", "conf"

    Path("pause").touch()
    process = start_script(*sweep)
    wait_until(lambda: len(list(Path().glob("results/s/cells/*.json"))) == 2)
    process.send_signal(signal.SIGKILL)
    wait_for_exit(process, status=-signal.SIGKILL)
    Path("pause").unlink()
    assert "skipping 2" in train(*sweep, "launcher=joblib", "hydra.launcher.n_jobs=1").out
    seeds = Path("fits.log").read_text().split()
    assert seeds.count("0") == seeds.count("1") == 1

    analyze("report=false")
    assert len(read_csv("results/s/report/networks.csv")) == 3
    record = json.loads(next(Path().glob("results/s/cells/*.json")).read_text())
    assert record["settings"]["dataset.arguments.batch_size"] == 32
