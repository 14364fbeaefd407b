"""Compare initialisers on a character-level GPT: python examples/gpt.py FILE.txt

The model is an ordinary LightningModule. The defaults are a shortened comparison. For nanoGPT's
laptop setting, add --layers 4 --width 128 --context 64 --steps 2000.
"""

import argparse
import math
from functools import partial
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import initlab


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.attention = nn.MultiheadAttention(width, num_heads=4, bias=False, batch_first=True)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width, bias=False),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        h = self.attention_norm(x)
        x = x + self.attention(h, h, h, attn_mask=mask, is_causal=True, need_weights=False)[0]
        return x + self.mlp(x)


class GPT(pl.LightningModule):
    def __init__(self, vocabulary_size, layers, width, context):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary_size, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, vocabulary_size, bias=False)
        self.tokens.weight = self.head.weight

    def compute_loss(self, windows):
        x = self.tokens(windows[:, :-1]) + self.positions.weight
        logits = self.head(self.norm(self.blocks(x)))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    def training_step(self, windows):
        return self.compute_loss(windows)

    def validation_step(self, windows):
        self.log("val_loss", self.compute_loss(windows))

    def configure_optimizers(self):
        groups = [
            {"params": [p for p in self.parameters() if p.ndim > 1], "weight_decay": 0.1},
            {"params": [p for p in self.parameters() if p.ndim == 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.99), fused=True)
        schedule = partial(compute_lr_factor, step_count=self.trainer.max_steps)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)


def compute_lr_factor(step, step_count):
    """A linear warm-up over 5% of the steps, then a cosine from 1 to 0.1."""
    warmup_steps = 0.05 * step_count
    progress = max(0, step - warmup_steps) / (step_count - warmup_steps)
    return min(1, (step + 1) / warmup_steps) * (0.55 + 0.45 * math.cos(math.pi * progress))


class TextData(pl.LightningDataModule):
    """Random windows of the first 90% train. Consecutive windows of the rest validate."""

    def __init__(self, text, context):
        super().__init__()
        codes = torch.tensor([ord(character) for character in text])
        self.characters, tokens = codes.unique(return_inverse=True)
        self.train_tokens, self.validation_tokens = tokens.tensor_split([len(tokens) * 9 // 10])
        self.window_size = context + 1

    def train_dataloader(self):
        return DataLoader(self.train_tokens.unfold(0, self.window_size, 1), 12, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.validation_tokens.unfold(0, self.window_size, self.window_size), 64)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    for name, default in {
        "layers": 2,
        "width": 64,
        "context": 32,
        "steps": 300,
        "trials": 4,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--init", nargs="+", default=["default", "he", "gpt2"])
    parser.add_argument("--lr", default="auto")
    options = parser.parse_args()

    data = TextData(options.file.read_text(encoding="utf-8"), options.context)
    model = partial(GPT, len(data.characters), options.layers, options.width, options.context)
    settings = {"trainer.max_steps": options.steps, "networks": options.trials}
    settings |= {"optimizer.lr": options.lr, "margin": 0.01}
    print(initlab.compare(options.init, data, model=model, settings=settings))
