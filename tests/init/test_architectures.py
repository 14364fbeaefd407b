"""Every weight that multiplies an input is set with its true fans, and nothing else changes."""

import copy
import random

import example_models as models
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

import initlab
from initlab.graph.tracing import trace_layers


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


class FunctionModel(nn.Module):
    """Calls `function(self, x)`. A tuple among `members` is the shape of a parameter."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            is_shape = isinstance(member, tuple)
            setattr(self, name, nn.Parameter(torch.full(member, 0.01)) if is_shape else member)

    def forward(self, x):
        return self.function(self, x)


def initialize(model, *input_shape, initializer="he", **options):
    return initlab.initialize(model, initializer, batch=torch.randn(input_shape), **options)


def assert_std(tensor, expected):
    """Within five standard errors."""
    assert tensor.std().item() == pytest.approx(expected, rel=5 / (2 * tensor.numel()) ** 0.5)


def test_transposed_storage():
    model = initialize(models.build_transposed_mlp(), 4, 8)
    for layer, expected in zip(model[::2], (0.5, 0.1, 0.1), strict=True):
        assert_std(layer.weight, expected)


@pytest.mark.parametrize("batch", [None, torch.ones(2, 5, 32)])
def test_query_key_and_value_are_separate_layers(batch):
    model = initlab.initialize(models.build_transformer_encoder(), "he", batch)
    parts = [part for layer in model.layers for part in layer.self_attn.in_proj_weight.chunk(3)]
    assert len({part[0, 0].item() for part in parts}) == 9
    for part in parts:
        assert_std(part, 0.25)
    initlab.initialize(model, "glorot_normal", batch)
    assert_std(model.layers[0].self_attn.in_proj_weight, (2 / 64) ** 0.5)


def test_weight_norm():
    assert_std(initialize(models.build_weight_norm_conv(), 2, 16, 9)[0].weight, 0.177)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normalize", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_weight_norm_accepts_gain_and_zero(normalize):
    model = nn.Sequential(normalize(nn.Linear(50, 200)), nn.ReLU(), normalize(nn.Linear(200, 3)))
    initialize(model, 4, 50, initializer="fixup", gain=2)
    assert (model(torch.randn(4, 50)) == 0).all()
    assert_std(model[0].weight, 0.4)


def test_pruning_and_spectral_norm():
    model = models.build_reparametrized_mlp()
    mask = model[2].weight_mask.clone()
    initialize(model, 4, 50)
    assert_std(model[0].weight_orig, 0.2)
    assert_std(model[2].weight_orig, 0.1)
    assert torch.equal(model[2].weight_mask, mask)
    assert torch.equal(model[2].weight, model[2].weight_orig * mask)


def test_parametrized_spectral_norm_is_valid_in_evaluation_mode():
    layer = initialize(parametrizations.spectral_norm(nn.Linear(50, 200)).eval(), 4, 50)
    assert_std(layer.parametrizations.weight.original, 0.2)
    assert torch.linalg.matrix_norm(layer.weight, 2).item() == pytest.approx(1, abs=0.05)


def test_lstm_gates():
    model = initialize(models.build_lstm(), 2, 3, 50)
    assert_std(model.weight_ih_l0, 0.2)
    assert_std(model.weight_hh_l0, 0.1)
    assert not model.bias_ih_l0.any() and not model.bias_hh_l0.any()
    initlab.initialize(model, "orthogonal")
    for gate in model.weight_hh_l0.chunk(4):
        torch.testing.assert_close(gate @ gate.T, torch.eye(200), atol=1e-4, rtol=0)


def test_complex_weight():
    batch = torch.randn(2, 200, dtype=torch.complex64)
    weight = initlab.initialize(models.build_complex_linear(), "he", batch).weight
    assert_std(weight.real, 0.0707)
    assert_std(weight.imag, 0.0707)


def test_tied_weight_is_set_once_and_padding_row_stays_zero():
    model = initlab.initialize(models.build_tied_embedding(), "he", torch.arange(5), gain=2)
    assert not model[0].weight[0].any() and model[1].weight is model[0].weight
    assert_std(model[0].weight[1:], 2 * (2 / 16) ** 0.5)


def test_meta_model_is_rejected():
    with pytest.raises(initlab.InputError, match=r"to_empty.*reset_parameters"):
        initialize(models.build_meta_mlp(), 2, 8)


def test_protected_bias_is_unchanged():
    model = models.build_protected_bias_mlp()
    expected = model[0].bias.clone()
    assert torch.equal(initialize(model, 2, 8)[0].bias, expected) and not model[2].bias.any()


def test_experts():
    model = initialize(models.MixtureOfExperts(), 4, 50)
    assert_std(model.stacked, 0.2)
    for layer in model.routed:
        assert_std(layer.weight, 0.1)


def test_unreached_custom_expert_copies_the_layout_of_a_traced_expert():
    experts = nn.ModuleList(models.TransposedLinear(50, 200) for _ in range(2))
    initialize(FunctionModel(lambda m, x: m.experts[1](x), experts=experts), 4, 50)
    assert_std(experts[0].weight, 0.2)


PRODUCTS = {
    "linear": ((20, 50), lambda m, x: functional.linear(x, m.w)),
    "weight first": ((20, 50), lambda m, x: m.w @ x.T),
    "scaled and masked": (
        (50, 20),
        lambda m, x: x @ (0.5 * m.w * torch.ones(50, 20)).double().float(),
    ),
    "standardised": ((20, 50), lambda m, x: x @ ((m.w - m.w.mean(1, True)) / m.w.norm()).T),
    "einsum with a copy": (
        (5, 20, 10),
        lambda m, x: torch.einsum("bhd,hod->bo", x.view(4, 5, 10), m.w),
    ),
    "two output axes": ((4, 50, 5), lambda m, x: torch.einsum("bi,hid->bhd", x, m.w)),
    "batched experts": ((3, 50, 20), lambda m, x: x.expand(3, 4, 50) @ m.w),
    "one expert": ((3, 20, 50), lambda m, x: x @ m.w[1].T),
    "routed experts": ((3, 50, 20), lambda m, x: x[:, None] @ m.w[x[:, :3].argmax(1)]),
    "multiply and sum": ((50, 20), lambda m, x: (x[..., None] * m.w).sum(1)),
    "as a convolution": ((20, 50), lambda m, x: functional.conv1d(x[..., None], m.w[..., None])),
    "generated input": ((50, 20), lambda m, x: x.sum() + torch.randn(4, 50) @ m.w),
}


@pytest.mark.parametrize("product", PRODUCTS)
def test_fans_of_custom_products(product):
    shape, function = PRODUCTS[product]
    model = FunctionModel(function, w=shape)
    (layer,) = trace_layers(model, torch.randn(4, 50)).layers
    assert (layer.fan_in, layer.fan_out) == (50, 20)
    assert_std(initialize(model, 4, 50).w, 0.2)


@given(st.permutations("abcd"), st.integers(1, 3))
def test_fan_in_is_the_contracted_size_in_any_axis_order(axes, contracted_count):
    sizes = {"a": 2, "b": 3, "c": 5, "d": 7}
    contracted, free = "abcd"[:contracted_count], "abcd"[contracted_count:]
    equation = f"n{contracted},{''.join(axes)}->n{free}"
    model = FunctionModel(
        lambda m, x: torch.einsum(equation, x, m.w), w=tuple(map(sizes.get, axes))
    )
    batch = torch.ones(4, *map(sizes.get, contracted))
    # With each row of the standard layout set to its index, output i is i times the fan-in.
    initlab.initialize(model, lambda w: torch.arange(len(w))[:, None].expand_as(w).float(), batch)
    outputs = model(batch)[0].flatten().sort().values
    assert outputs.tolist() == (torch.arange(len(outputs)) * batch[0].numel()).tolist()


def test_factorized_weight_and_custom_bias():
    model = FunctionModel(lambda m, x: x @ (m.b @ m.a).T + m.c, a=(8, 50), b=(200, 8), c=(200,))
    initialize(model, 4, 50)
    assert_std(model.a, 0.2)
    assert_std(model.b, 0.5)
    assert not model.c.any()


def test_added_and_indexed_matrices_are_unchanged():
    def forward(m, x):
        return m.layer(x * m.scale + m.position + m.table[x.argmax(1)])

    model = FunctionModel(
        forward, layer=nn.Linear(8, 2), scale=(4, 8), position=(4, 8), table=(8, 8)
    )
    initialize(model, 4, 8)
    assert all((parameter == 0.01).all() for parameter in model.parameters(recurse=False))


def test_matrix_of_unknown_role_is_an_error_with_a_remedy():
    model = FunctionModel(
        lambda m, x: m.layer(torch.cdist(x, m.w)), w=(5, 8), layer=nn.Linear(5, 2)
    )
    with pytest.raises(initlab.InputError, match=r"fan-in of w\..*init.exclude=\['w'\]"):
        initialize(model, 4, 8)
    assert not initialize(model, 4, 8, exclude="w").layer.bias.any()
    with pytest.raises(initlab.InputError, match=r"0.weight, 2.weight. Pass batch="):
        initlab.initialize(models.build_transposed_mlp(), "he")


def test_function_sees_name_and_parameter_attributes():
    seen = {}

    def record_attribute(weight, name):
        seen[name] = getattr(weight, "width_multiplier", None)
        weight.zero_()

    initialize(models.TaggedParameterMlp(), 4, 8, initializer=record_attribute)
    assert seen == {"fc1.weight": None, "fc2.weight": 2.0}


def test_kumar_follows_execution_order():
    model = initialize(models.SharedActivation(), 4, 400, initializer="kumar")
    for layer, constant in ((model.fc1, 2), (model.fc2, 2), (model.fc3, 1)):
        assert_std(layer.weight, (constant / 400) ** 0.5)


@pytest.mark.parametrize(
    ("function", "name", "constant"),
    [
        (torch.tanh, "tanh", 1),
        (torch.relu_, "relu", 2),
        (torch.sigmoid, "sigmoid", 12.8),
        (lambda z: z * z.sigmoid(), "swish", 4),
        (lambda z: 0.5 * z * (1 + torch.tanh(0.7978846 * (z + 0.044715 * z**3))), "gelu", 4),
        (lambda z: torch.where(z > 0, z, 0), "relu", 2),
        (functional.elu, "elu", 1),
        (lambda z: functional.leaky_relu(z, 0.5), "leaky_relu", 1.6),
        (lambda z: torch.sin(30 * z), "sin", 1 / 900),
        (lambda z: functional.layer_norm(z, [400]).relu().mean(0), "relu", 2),
        (lambda z: z * z.pow(2).mean(1, True).rsqrt(), "linear", 1),
        (lambda z: z.softmax(1), "linear", 1),
        (lambda z: z.relu() ** 2, "custom", None),
        (functional.selu, "elu", None),
    ],
)
def test_kumar_derives_its_constant_or_raises_error(function, name, constant):
    model = FunctionModel(lambda m, x: function(m.layer(x)), layer=nn.Linear(400, 400))
    assert trace_layers(model, torch.randn(4, 400)).layers[0].activation == name
    if constant:
        assert_std(
            initialize(model, 4, 400, initializer="kumar").layer.weight, (constant / 400) ** 0.5
        )
    else:
        with pytest.raises(initlab.InputError, match="kumar has no variance"):
            initialize(model, 4, 400, initializer="kumar")


@pytest.mark.parametrize("batch", [None, torch.ones(4, 8)])
def test_fixup_takes_no_added_parameter_for_a_residual_connection(batch):
    model = initlab.initialize(models.PositionalOffset(), "fixup", batch)
    assert_std(model.fc1.weight, 0.5)
    assert_std(model.fc2.weight, 0.25)
    assert not model.fc3.weight.any()


def test_lsuv_calibrates_in_training_mode():
    model, batch = models.build_batch_norm_dropout_mlp(), torch.randn(500, 50)
    initlab.initialize(model, "lsuv", batch)
    assert not model[1].running_mean.any() and model[1].num_batches_tracked == 0
    assert model(batch).std().item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("pack", [tuple, lambda pair: {"features": pair[0], "mask": pair[1]}])
def test_lsuv_accepts_tuple_and_dict(pack):
    features, mask = torch.randn(100, 8), torch.rand(100, 8)
    model = initlab.initialize(models.TwoInputModel(), "lsuv", pack((features, mask)))
    assert model.hidden(features * mask).std().item() == pytest.approx(1, abs=1e-4)
    assert model(features, mask)["logits"].std().item() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("is_cross_attention", [False, True])
def test_lsuv_scales_each_attention_projection(is_cross_attention):
    queries = 3 * torch.randn(6, 10, 32)
    memory = 0.2 * torch.randn(7, 10, 32) if is_cross_attention else queries
    batch = queries, memory, memory
    model = initlab.initialize(nn.MultiheadAttention(32, 4), "lsuv", batch)
    outputs = [x @ weight.T for x, weight in zip(batch, model.in_proj_weight.chunk(3), strict=True)]
    stds = [output.std().item() for output in (*outputs, model(*batch)[0])]
    assert stds == pytest.approx([1] * 4, abs=1e-3)


def test_tracing_has_no_side_effects():
    def forward(m, x):
        m.call_count += 1
        m.total.add_(1)
        return m.mlp(x.mul_(random.random() * np.random.rand()) + torch.rand(1))

    model = FunctionModel(forward, mlp=models.build_reparametrized_mlp(), norm=nn.BatchNorm1d(2))
    model.call_count, model.total = 0, nn.Buffer(torch.zeros(1))
    model.norm.eval()
    batch = torch.randn(4, 50)
    model(batch).sum().backward()

    def capture_state():
        hooks = [(len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
        return copy.deepcopy(
            {
                "modes": [module.training for module in model.modules()],
                "hooks": hooks,
                "tensors": {**model.state_dict(), "batch": batch},
                "gradients": [p.grad for p in model.parameters()],
                "call_count": model.call_count,
                "generators": [
                    torch.get_rng_state(),
                    np.random.get_state()[1:3],
                    random.getstate(),
                ],
                "fast_path": torch.backends.mha.get_fastpath_enabled(),
            }
        )

    expected = capture_state()
    with torch.inference_mode():
        assert len(trace_layers(model, batch).layers) == 3
    torch.testing.assert_close(capture_state(), expected, rtol=0, atol=0)
