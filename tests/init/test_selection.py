"""An initialiser changes only the selected weights of a pretrained model."""

import example_models as models
import pytest
import torch
from support import RINGS, SHORT_TRAINING, make_cell, read_study
from torch import nn

import initlab
from initlab.backends.model_factory import ModelFactory
from initlab.report.snippet import format_snippet


def list_changed_names(model, *arguments, **options):
    previous_state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    initlab.initialize(model, *arguments, **options)
    return [n for n, tensor in model.state_dict().items() if not tensor.equal(previous_state[n])]


def test_zero_adapter_weight_stays_zero_unless_included():
    model, batch = models.LoraLinear(), torch.randn(4, 200)
    assert list_changed_names(model, "he", batch) == ["lora_A.weight"]
    assert list_changed_names(model, "he", batch, include="lora_B.*") == ["lora_B.weight"]


def test_frozen_copy_stays_a_copy():
    model, batch = models.StudentTeacher(), torch.randn(4, 50)
    assert len(list_changed_names(model, "he", batch, gain=2)) == 4 and not model(batch).any()


def test_gain_multiplies_only_what_a_model_function_set():
    def set_head(model):
        model.fc3.weight.fill_(0.5)

    model = models.SharedActivation()
    assert list_changed_names(model, set_head, gain=4) == ["fc3.weight"]
    assert (model.fc3.weight == 2).all()


def reset_module(module):
    if isinstance(module, nn.Linear):
        module.reset_parameters()


@pytest.mark.parametrize("initializer", ["he", "lsuv", "fixup", "gpt2", "default", reset_module])
def test_patterns_restrict_every_kind_of_initializer(initializer):
    options = {"include": ["*.weight"], "exclude": ["fc1.*"], "gain": 2}
    names = list_changed_names(
        models.SharedActivation(), initializer, torch.randn(9, 400), **options
    )
    assert names == ["fc2.weight", "fc3.weight"]


def test_pattern_without_a_match_lists_the_nearest_names():
    with pytest.raises(initlab.InputError, match=r"matches no parameter.*names are lora_A.weight"):
        initlab.initialize(models.LoraLinear(), "he", include=["*.lora_a.*"])
    with pytest.raises(initlab.InputError, match="matches only frozen parameters"):
        initlab.initialize(models.LoraLinear(), "he", include=["base.*"])


def test_fixup_zeroes_only_the_classifier_of_the_papers_model():
    cell = make_cell("init=fixup")
    model = ModelFactory(cell, cell.splits[0]).create_initialized_model(0, 0, None)
    assert [bool(layer[0].weight.any()) for layer in model.layers] == [True, True, False]
    assert cell.settings["init.revision"] == 2


def test_command_reports_coverage_and_stores_patterns(train, analyze):
    sweep = *RINGS, *SHORT_TRAINING, "networks=2", "model.hidden=[8]", "study=s"
    out = train(*sweep, "init.include=['3.*']").out
    # 18 of the 42 parameters.
    assert "sets 42.8% of the trainable parameters; not 1.weight, 1.bias" in out
    train(*sweep)
    assert len(read_study("s")) == 2 and "he (include=[3.*])" in analyze("report=false").out
    assert "nearest names" in train(*sweep, "init.exclude=head", fails=True).err


def test_custom_layers_train_and_are_measured():
    class Model(nn.Module):
        def __init__(self, outputs):
            super().__init__()
            self.stem, self.recurrent = (
                models.TransposedLinear(1, 8),
                nn.GRU(8, 8, batch_first=True),
            )
            self.head = nn.Linear(8, outputs)

        def forward(self, x):
            return self.head(self.recurrent(self.stem(x[..., None]).tanh())[0][:, -1])

    x = torch.randn(100, 3)
    settings = {"networks": 2, "optimizer.lr": 0.1, "trainer.max_steps": 5, "study": "s"}
    initlab.compare("he", (x, x[:, 0] > 0), model=Model, settings=settings)
    (cell,) = read_study("s").values()
    assert [layer.name for layer in cell.training.layers][:2] == [
        "stem",
        "recurrent.weight_ih_l0[reset]",
    ]
    gradients = cell.training.layer_statistics["gradient"]
    assert gradients.shape[-1] == 8 and (gradients > 0).all()
    assert cell.settings["model.source"] and 'model, "he", batch=x' in format_snippet(cell)
