"""Published architectures, against independent tables of their fan-ins and residual branches."""

import re

import peft
import pytest
import torch
import transformers
from torch import nn

import initlab
from initlab.graph.tracing import trace_layers

WIDTH, INNER_WIDTH, VOCABULARY_SIZE = 64, 160, 120
TOKENS = {"input_ids": torch.arange(1, 25).view(2, 12)}
IMAGES = {"pixel_values": torch.ones(2, 3, 32, 32).cumsum(-1)}
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER_WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def build_gpt2():
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY_SIZE, n_embd=WIDTH, n_inner=INNER_WIDTH, n_layer=2, n_head=4
    )
    return transformers.GPT2LMHeadModel(config), TOKENS


def build_llama():
    config = transformers.LlamaConfig(vocab_size=VOCABULARY_SIZE, num_key_value_heads=2, **SIZES)
    return transformers.LlamaForCausalLM(config), TOKENS


def build_bert():
    config = transformers.BertConfig(vocab_size=VOCABULARY_SIZE, **SIZES)
    batch = TOKENS | {"attention_mask": TOKENS["input_ids"] < 20}
    return transformers.BertForSequenceClassification(config), batch


def build_t5():
    config = transformers.T5Config(
        vocab_size=VOCABULARY_SIZE,
        d_model=WIDTH,
        d_kv=8,
        d_ff=INNER_WIDTH,
        num_layers=2,
        num_heads=4,
    )
    batch = TOKENS | {"decoder_input_ids": TOKENS["input_ids"][:, :5]}
    return transformers.T5ForConditionalGeneration(config), batch


def build_vit():
    config = transformers.ViTConfig(image_size=32, patch_size=8, **SIZES)
    return transformers.ViTForImageClassification(config), IMAGES


def build_resnet18():
    config = transformers.ResNetConfig(
        hidden_sizes=[64, 128, 256, 512], depths=[2, 2, 2, 2], layer_type="basic"
    )
    return transformers.ResNetForImageClassification(config), IMAGES


RESNET_FAN_INS = {
    r"embedder": 3 * 49,
    r"stages.0": 64 * 9,
    **{rf"stages.{i}.layers.0.shortcut": 32 * 2**i for i in (1, 2, 3)},
    **{rf"stages.{i}.layers.0.layer.0": 32 * 2**i * 9 for i in (1, 2, 3)},
    **{rf"stages.{i}": 64 * 2**i * 9 for i in (1, 2, 3)},
    r"classifier": 512,
}
# For each model: the fan-in by the first matching pattern, or None for a matrix that must not
# change; the pattern of the last layer of a residual branch; and the number of branches.
EXPECTED = {
    build_gpt2: ({"wpe": None, "mlp.c_proj": INNER_WIDTH, "": WIDTH}, "c_proj", 4),
    build_llama: ({"embed": None, "down_proj": INNER_WIDTH, "": WIDTH}, "o_proj|down_proj", 4),
    build_bert: ({"embed": None, r"\d.output": INNER_WIDTH, "": WIDTH}, "output.dense", 4),
    build_t5: ({"_bias": None, r"\.wo": INNER_WIDTH, r"\.o\.": 32, "": WIDTH}, r"\.w?o\.", 10),
    build_vit: (
        {"projection": 3 * 64, "embed": None, r"\d.output|fc2": INNER_WIDTH, "": WIDTH},
        "output.dense|o_proj|fc2",
        4,
    ),
    build_resnet18: (RESNET_FAN_INS, r"layer.1.convolution", 8),
}


def list_matrices(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.ndim > 1}


def assert_std(name, matrix, expected):
    matrix = matrix[matrix != 0]  # Without a padding row.
    assert matrix.std().item() == pytest.approx(expected, rel=5 / (2 * len(matrix)) ** 0.5), name


@pytest.mark.parametrize("build_model", EXPECTED)
def test_he_and_gpt2_match_the_table(build_model):
    torch.manual_seed(0)
    fan_ins, last_pattern, branch_count = EXPECTED[build_model]
    model, batch = build_model()
    previous_matrices = list_matrices(model)
    for name, matrix in list_matrices(initlab.initialize(model, "he", batch)).items():
        fan_in = next(value for pattern, value in fan_ins.items() if re.search(pattern, name))
        assert matrix.equal(previous_matrices[name]) == (fan_in is None), name
        if fan_in:
            assert_std(name, matrix, (2 / fan_in) ** 0.5)

    for name, matrix in list_matrices(initlab.initialize(model, "gpt2", batch, std=0.5)).items():
        if name.endswith(".weight"):
            assert_std(
                name, matrix, 0.5 / branch_count**0.5 if re.search(last_pattern, name) else 0.5
            )


def test_packed_projection_is_three_layers_and_gelu_is_recognized():
    layers = trace_layers(*build_gpt2()).layers
    assert [(x.name.rpartition(".")[2], x.fan_out, x.activation) for x in layers[:6]] == [
        *((f"c_attn[{part}]", WIDTH, "linear") for part in ("query", "key", "value")),
        ("c_proj", WIDTH, "linear"),
        ("c_fc", INNER_WIDTH, "gelu"),
        ("c_proj", WIDTH, "linear"),
    ]


def test_lora_output_is_unchanged_and_each_matrix_can_be_set_alone():
    model, batch = build_llama()
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"])).eval()
    expected = model(**batch).logits
    assert initlab.initialize(model, "he", batch, gain=3)(**batch).logits.equal(expected)
    for matrix_name in ("lora_A", "lora_B"):
        previous_matrices = list_matrices(model)
        initlab.initialize(model, "he", batch, include=[f"*.{matrix_name}.*"])
        for name, matrix in list_matrices(model).items():
            assert matrix.equal(previous_matrices[name]) == (matrix_name not in name), name


def set_classifier(model):
    nn.init.normal_(model.classifier.weight)


@pytest.mark.parametrize(
    ("initializer", "include"),
    [("he", ["*classifier.*"]), ("lsuv", ["*classifier.*"]), (set_classifier, [])],
)
def test_backbone_is_bit_identical_after_initializing_the_head(initializer, include):
    config = transformers.DistilBertConfig(
        vocab_size=VOCABULARY_SIZE, dim=WIDTH, hidden_dim=INNER_WIDTH, n_layers=2, n_heads=4
    )
    model = transformers.DistilBertForSequenceClassification(config)
    backbone = {name: tensor.clone() for name, tensor in model.distilbert.state_dict().items()}
    head = model.classifier.weight.clone()
    initlab.initialize(model, initializer, TOKENS, gain=4, include=include)
    torch.testing.assert_close(model.distilbert.state_dict(), backbone, rtol=0, atol=0)
    assert not model.classifier.weight.equal(head)
