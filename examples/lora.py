"""Which LoRA matrix should start at zero? python examples/lora.py FILE.txt

After Hayou, Ghosh and Yu (2024), on distilgpt2. Needs `transformers` and `peft`, and downloads the
model. The defaults are a shortened comparison.
"""

import argparse
from functools import partial
from pathlib import Path

import peft
import torch
import transformers

import initlab

MODEL_NAME = "distilbert/distilgpt2"
CONTEXT = 32
BATCH_SIZE = 2
EVALUATION_WINDOWS = 6


def build_model():
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL_NAME)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(model, config)


def sample_one_matrix(weight, name, random_matrix):
    """The product BA starts at zero either way, so training starts from the pretrained function."""
    return initlab.lecun_(weight) if random_matrix in name else weight.zero_()


def fine_tune(model, windows, step_count, lr=3e-3):
    """The generators are seeded for each trial, so each trial samples its own windows."""
    sizes = [EVALUATION_WINDOWS, EVALUATION_WINDOWS, step_count * BATCH_SIZE]
    validation, test, train = windows[torch.randperm(len(windows))[: sum(sizes)]].split(sizes)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr)
    for tokens in train.split(BATCH_SIZE):
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
    with torch.no_grad():
        return {
            "val_loss": model(input_ids=validation, labels=validation).loss,
            "test_loss": model(input_ids=test, labels=test).loss,
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--trials", type=int, default=3)
    options = parser.parse_args()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL_NAME)
    token_ids = tokenizer(options.file.read_text(encoding="utf-8")).input_ids
    windows = torch.tensor(token_ids).unfold(0, CONTEXT, CONTEXT)
    result = initlab.compare(
        {
            "random A": partial(sample_one_matrix, random_matrix="lora_A"),
            "random B": partial(sample_one_matrix, random_matrix="lora_B"),
        },
        model=build_model,
        train_fn=partial(fine_tune, windows=windows, step_count=options.steps),
        batch={"input_ids": windows[:1]},
        settings={"init.include": ["*.lora_?.*"], "networks": options.trials, "margin": 0.01},
    )
    print(result)
