"""The fair protocol on digits in conventional code: Optuna, scikit-learn and a plain torch loop.

The same work as initlab's with `networks=10`: in each trial, five learning rates for each
initialiser; 500 updates, and the best of ten validations.
"""

import copy
import json
from functools import partial

import numpy as np
import optuna
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import RepeatedStratifiedKFold, train_test_split
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import initlab

INITIALIZERS = ["he", "nox", "xavier", "plutonian", "self_root"]
Examples = tuple[Tensor, Tensor]


def fit_model(init: str, splits: list[Examples], candidate: optuna.Trial) -> float:
    """Return the validation loss, and store the test loss in `candidate`."""
    train, validation, test = splits
    model = nn.Sequential(
        nn.Linear(64, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 10)
    )
    for name, parameter in model.named_parameters():
        (getattr(initlab, f"{init}_") if "weight" in name else nn.init.zeros_)(parameter)
    lr = candidate.suggest_float("lr", 0.04, 3, log=True)
    optimizer = torch.optim.SGD(model.parameters(), lr, fused=True)
    batches = [rows for _ in range(42) for rows in torch.randperm(len(train[0])).tensor_split(12)]
    best_state, best_loss = model.state_dict(), np.inf
    for update, rows in enumerate(batches[:500], 1):
        optimizer.zero_grad()
        cross_entropy(model(train[0][rows]), train[1][rows]).backward()
        optimizer.step()
        if update % 50 == 0:
            with torch.no_grad():
                loss = cross_entropy(model(validation[0]), validation[1]).item()
            if loss < best_loss:
                best_state, best_loss = copy.deepcopy(model.state_dict()), loss
    model.load_state_dict(best_state)
    candidate.set_user_attr("test_loss", cross_entropy(model(test[0]), test[1]).item())
    return best_loss


def main() -> None:
    optuna.logging.disable_default_handler()
    torch.set_num_threads(1)  # More are slower at this size.
    x, y = load_digits(return_X_y=True)
    test_losses: dict[str, list[float]] = {init: [] for init in INITIALIZERS}
    folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=2, random_state=0)
    for train_indices, test_indices in folds.split(x, y):
        parts = train_test_split(
            train_indices, test_size=0.2, stratify=y[train_indices], random_state=0
        )
        scaled = torch.tensor(StandardScaler().fit(x[parts[0]]).transform(x).clip(-5, 5)).float()
        splits = [(scaled[index], torch.tensor(y[index])) for index in (*parts, test_indices)]
        for init in INITIALIZERS:
            study = optuna.create_study()
            study.optimize(partial(fit_model, init, splits), n_trials=5)
            test_losses[init].append(study.best_trial.user_attrs["test_loss"])
    print(json.dumps({init: float(np.median(losses)) for init, losses in test_losses.items()}))


if __name__ == "__main__":
    main()
