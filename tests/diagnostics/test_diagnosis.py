import copy
import random
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import example_models as examples
import numpy as np
import pytest
import torch
import transformers
import user_training as user
from bench.diagnosis import CONFIRMATION_NAMES, TEST_NAMES, diagnose_named_model, read_labels
from bench.diagnosis_models import build_mlp, build_model, load_data
from bench.diagnosis_training import LEARNED_LOSS, measure_best_losses
from support import RINGS, create_command_runner
from torch import nn
from torch.nn import functional

import initlab
from initlab.cli.diagnose import run_diagnosis
from initlab.models.residual import ResidualMLP

X, Y = (values[:64] for values in load_data())


def list_kinds(model, batch=X, target=Y):
    return [finding.kind for finding in initlab.diagnose_model(model, batch, target).findings]


@pytest.mark.parametrize(
    "names", [TEST_NAMES, CONFIRMATION_NAMES], ids=["held out", "confirmation"]
)
def test_models_that_were_not_used_for_the_thresholds_are_classified(names):
    labels = read_labels()
    flags = defaultdict(list)
    for name in names:
        flags[labels[name]].append(bool(diagnose_named_model(name).findings))
    assert np.mean(flags["cannot learn"]) >= 0.95 and np.mean(flags["learns well"]) <= 0.05


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("mlp/relu 24, default", "vanishing"),
        ("mlp/relu 10, std 0.01", "vanishing"),
        ("mlp/relu 24, std 1", "exploding"),
        ("mlp/tanh 20, bias -5", "saturated"),
        ("convolutional/plain 14, bias -5", "dead"),
        ("mlp/relu 2, zeros", "symmetric"),
        ("mlp/tanh 3, constant", "symmetric"),
        ("mlp/relu 2, std 1", "overconfident"),
    ],
)
@pytest.mark.parametrize("target", [Y, None], ids=["labels", "no labels"])
def test_root_cause_is_first(name, kind, target):
    kinds = list_kinds(build_model(name), target=target)
    assert kinds[0] == kind and kinds.count(kind) == 1


def test_printed_remedy_runs_and_makes_the_model_learn():
    model = build_model("mlp/relu 10, std 0.01")
    diagnosis = initlab.diagnose_model(model, X, Y)
    assert "recommended_initializers" not in vars(diagnosis)
    assert diagnosis.findings[0].layer_name == "0" and "data:image/png" in diagnosis._repr_html_()
    (line,) = [line for line in str(diagnosis).splitlines() if "initlab.initialize" in line]
    exec(line.strip(), {"initlab": initlab, "model": model, "batch": X})
    assert (
        not list_kinds(model)
        and max(measure_best_losses(model, LEARNED_LOSS).values()) <= LEARNED_LOSS
    )


class Detached(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.unused_head = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        hidden = self.body(x)
        return self.head(hidden.detach()), self.unused_head(hidden)


def test_detached_layer_is_named_but_an_unused_head_is_not():
    diagnosis = initlab.diagnose_model(Detached(), X, Y)
    assert [(x.kind, x.layer_name) for x in diagnosis.findings] == [("no_gradient", "body")]
    assert diagnosis.recommended_initializers == []


class BasicBlock(nn.Module):
    def __init__(self, fan_in, fan_out, zero_gamma):
        super().__init__()
        stride = 1 + (fan_in != fan_out)
        self.branch = nn.Sequential(
            *create_convolution(fan_in, fan_out, 3, stride),
            nn.ReLU(inplace=True),
            *create_convolution(fan_out, fan_out, 3, 1),
        )
        nn.init.constant_(self.branch[-1].weight, not zero_gamma)
        shortcut = create_convolution(fan_in, fan_out, 1, stride) if stride > 1 else []
        self.shortcut = nn.Sequential(*shortcut)

    def forward(self, x):
        return (self.branch(x) + self.shortcut(x)).relu()


def create_convolution(fan_in, fan_out, size, stride):
    convolution = nn.Conv2d(fan_in, fan_out, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
    return [convolution, nn.BatchNorm2d(fan_out)]


@pytest.mark.parametrize("zero_gamma", [False, True])
def test_resnet_18_is_healthy(zero_gamma):
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    model = nn.Sequential(
        *(*create_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(BasicBlock(widths[i], widths[i + 1], zero_gamma) for i in range(8)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)),
    )
    assert not list_kinds(model, torch.randn(4, 3, 64, 64), Y[:4])


@pytest.mark.parametrize(
    "class_name", ["GPT2LMHeadModel", "LlamaForCausalLM", "BertForMaskedLM", "BertModel"]
)
def test_transformers_are_healthy_as_built(class_name):
    model_class = getattr(transformers, class_name)
    sizes = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = model_class.config_class(vocab_size=500, intermediate_size=128, **sizes)
    model, tokens = model_class(config), torch.randint(100, (4, 16))
    assert not list_kinds(model, tokens, None)
    if class_name != "BertModel":
        assert not list_kinds(model, {"input_ids": tokens, "labels": tokens}, None)
        assert not list_kinds(model, tokens, tokens)


def test_intentional_zeros_and_frozen_layers_are_healthy():
    fixup = initlab.initialize(ResidualMLP(64, 100, [64] * 8), "fixup", X)
    zero_head, frozen = build_mlp(2), build_mlp(2)
    nn.init.zeros_(zero_head[-1].weight)
    frozen[0].requires_grad_(False)
    for model in (fixup, zero_head, frozen, build_mlp(2).bfloat16()):
        assert not list_kinds(model, X.to(next(model.parameters()).dtype))
    for model_class in (examples.LoraLinear, examples.StudentTeacher):
        model = model_class()
        first_weight = next(p for p in model.parameters() if p.ndim == 2)
        kinds = list_kinds(model, torch.randn(32, first_weight.shape[1]), None)
        assert not kinds, model_class


def test_layer_statistics_match_autograd():
    model = build_mlp(2, nn.Tanh)
    stats = initlab.diagnose_model(model, X, Y).layer_stats
    functional.cross_entropy(model(X), Y).backward()
    for row, index in zip(stats.itertuples(), (0, 3, 6), strict=True):
        weight, outputs = model[index].weight, model[: index + 3](X).detach()
        expected = weight.detach().std(correction=0), outputs.std(correction=0), weight.grad.norm()
        assert (row.weight_std, row.activation_std, row.gradient_norm) == pytest.approx(
            list(map(float, expected)), rel=1e-4
        )


def test_model_and_generators_are_unchanged():
    def get_state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
        modes = [module.training for module in model.modules()]
        return copy.deepcopy([generators, random.getstate(), [t.tolist() for t in tensors], modes])

    model = nn.Sequential(build_mlp(1, norm=nn.BatchNorm1d), nn.Dropout(), nn.Linear(10, 10))
    nn.init.normal_(model[-1].weight, std=1000)
    model(X).sum().backward()
    model[1].eval()
    expected = get_state()
    with torch.no_grad():
        assert "Recommended initialisers" in str(initlab.diagnose_model(model, X, Y))
    assert get_state() == expected


def test_lightning_module_and_custom_loss():
    batch = next(iter(user.create_loaders()[0]))
    assert not initlab.diagnose_model(user.Classifier(), batch).findings
    model = nn.Sequential(build_mlp(1), nn.LogSoftmax(1))
    measurement = initlab.diagnose_model(model, X, Y, functional.nll_loss).measurement
    assert measurement.baseline_loss == pytest.approx(np.log(10))


@pytest.mark.parametrize(
    ("batch", "target", "message"),
    [
        (X[:, :5], None, "fails on the batch"),
        (X * torch.nan, None, "batch contains NaN"),
        (X, Y[:5], "loss fails"),
        (X, Y.float(), "must be integers"),
    ],
)
def test_invalid_batch_is_named(batch, target, message):
    with pytest.raises(initlab.InputError, match=message):
        initlab.diagnose_model(build_mlp(1), batch, target)


def test_diagnosis_imports_neither_hydra_nor_lightning():
    script = (
        "import sys, torch, initlab; model = torch.nn.Linear(4, 4); model.weight.data *= 1e4;"
        "assert 'Recommended' in str(initlab.diagnose_model(model, torch.randn(8, 4)));"
        "assert not {'hydra', 'pytorch_lightning'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_command_prints_findings_and_keeps_other_files(monkeypatch, capfd):
    diagnose = create_command_runner(run_diagnosis, "initlab-diagnose", monkeypatch, capfd)
    model = "model=standard", f"model.hidden={[40] * 20}"
    for _ in range(2):
        out = diagnose("-m", "init=he,xavier", *model, "figure=scales.png").out
    assert out.index("No fault") < out.index("vanishing") < out.index("-m init=xavier,")
    assert sorted(path.name for path in Path().iterdir()) == ["scales_1.png", "scales_2.png"]
    Path("mine.png").write_text("mine")
    assert "would be overwritten" in diagnose("figure=mine.png", fails=True).err


def test_study_in_which_nothing_learned_includes_the_diagnosis(train, analyze):
    train(*RINGS, "init=xavier", f"model.hidden={[8] * 25}", "trainer.max_steps=5", "networks=2")
    out = " ".join(analyze("report=false").out.split())
    assert "Nothing learned" in out and "Activation std shrinks" in out
