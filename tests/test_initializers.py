import contextlib
import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import initlab
from initlab.core.errors import InputError
from initlab.initializers import evaluate_scale

FAN_IN, FAN_OUT = 300, 100


def make_uniform(bound):
    return stats.uniform(-bound, 2 * bound)


@pytest.mark.parametrize("shape", [(FAN_OUT, FAN_IN), (FAN_OUT // 4, FAN_IN // 4, 2, 2)])
@pytest.mark.parametrize(
    ("name", "distribution"),
    [
        ("he_", stats.norm(0, math.sqrt(2 / FAN_IN))),
        ("nox_", make_uniform(math.sqrt(6 / (FAN_IN + FAN_OUT)))),
        ("xavier_", make_uniform(FAN_IN**-0.5)),
        ("plutonian_", make_uniform(10 * FAN_IN**-0.85)),
        ("self_root_", stats.norm(0, math.expm1(4 * math.log(FAN_IN + 20) / (FAN_IN + 20)))),
        ("lecun_", stats.norm(0, FAN_IN**-0.5)),
        ("kumar_", stats.norm(0, math.sqrt(2 / FAN_IN))),
    ],
)
def test_weights_follow_published_distribution(name, distribution, shape):
    weight = torch.nn.Parameter(torch.empty(shape))
    assert getattr(initlab, name)(weight, generator=torch.Generator().manual_seed(0)) is weight
    values = weight.detach().flatten().numpy()
    assert stats.kstest(values, distribution.cdf).pvalue > 0.001
    assert values.std() == pytest.approx(distribution.std(), rel=0.03)


@pytest.mark.parametrize(
    ("initializer", "torch_initializer"),
    [
        (initlab.he_, torch.nn.init.kaiming_normal_),
        (initlab.he_uniform_, torch.nn.init.kaiming_uniform_),
        (initlab.nox_, torch.nn.init.xavier_uniform_),
        (initlab.glorot_normal_, torch.nn.init.xavier_normal_),
    ],
)
def test_samples_equal_torch_on_convolution_weight(initializer, torch_initializer):
    a, b = (
        f(torch.empty(8, 3, 5, 5), generator=torch.Generator().manual_seed(1))
        for f in (initializer, torch_initializer)
    )
    torch.testing.assert_close(a, b)


@pytest.mark.parametrize(("activation", "k"), [("tanh", 1), ("swish", 4), ("sigmoid", 12.8)])
def test_kumar_variance_depends_on_activation(activation, k):
    weight = initlab.kumar_(
        torch.empty(FAN_OUT, FAN_IN), activation, generator=torch.Generator().manual_seed(0)
    )
    assert float(weight.var()) == pytest.approx(k / FAN_IN, rel=0.03)


def test_trunc_normal_is_truncated_at_two_stds():
    weight = initlab.trunc_normal_(
        torch.empty(FAN_OUT, FAN_IN), generator=torch.Generator().manual_seed(0)
    )
    assert stats.kstest(weight.flatten(), stats.truncnorm(-2, 2, scale=0.02).cdf).pvalue > 0.001


def test_importing_the_initialisers_loads_no_framework():
    code = "import sys, initlab; sys.exit(bool({'torch', 'hydra', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_caret_is_exponentiation():
    assert evaluate_scale("2*n^2", 3, 1) == 18


@pytest.mark.parametrize(
    "formula",
    [
        "-1",
        "1/0",
        "k",
        "9**9**9",
        "n=2",
        "1;2",
        "",
        "(-n)**0.5",
        "1e999",
        "__import__('os')",
        "n.x",
    ],
)
def test_invalid_formula_raises_input_error(formula):
    with pytest.raises(InputError, match=r"formula\.scale"):
        evaluate_scale(formula, 4, 2)


@given(st.text("nm0123456789.+-*/^() ,'[]", max_size=12))
def test_any_formula_gives_scale_or_input_error(formula):
    with contextlib.suppress(InputError):
        assert 0 <= evaluate_scale(formula, 5, 3) < math.inf
