from pathlib import Path

import numpy as np
import pytest
from support import (
    make_cell,
    make_config,
)

from initlab.core.errors import InputError
from initlab.data import arrays
from initlab.data.encoding import encode_split

NPZ = ("dataset=arrays", "dataset.path=a.npz")
X, Y = np.random.default_rng(0).integers(0, 256, (60, 3, 8, 8), np.uint8), np.arange(60) % 3


def test_images_keep_shape_and_test_set():
    np.savez("a.npz", x=X[:50], y=Y[:50], x_test=X[50:], y_test=Y[50:])
    cell = make_cell(*NPZ, "model=cnn", "dataset.standardize=true")
    (split,) = cell.splits
    inputs = encode_split(cell.dataset, split).inputs
    assert inputs.shape == (3, 8, 8) and split.test.tolist() == list(range(50, 60))
    values = (inputs.numbers / inputs.divisor)[split.train]
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=1e-5)
    unscaled_dataset = make_cell(*NPZ).dataset
    np.testing.assert_array_equal(unscaled_dataset.encode_inputs(split).numbers, X)


def test_changed_arrays_change_identity():
    keys = set()
    for x, y in ((X, Y), (X[::-1], Y), (X, Y[::-1]), (X.reshape(60, 3, 4, 16), Y), (X, Y)):
        np.savez("a.npz", x=x, y=y)
        keys.add(make_cell(*NPZ).key)
    assert len(keys) == 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": np.array([{}] * 60), "y": Y}, "no pickles"),
        ({"data": X, "y": Y}, "needs x and y.*it has data, y"),
        ({"x": X, "y": Y, "x_test": X}, "both x_test and y_test"),
        ({"x": X, "y": Y[1:]}, r"\(60, 3, 8, 8\), but y has 59"),
        ({"x": X * np.nan, "y": Y}, "not finite"),
        ({"x": X, "y": np.full((60, 2), "a")}, "one class for each row"),
    ],
)
def test_invalid_arrays_raise_input_error(content, message):
    np.savez("a.npz", **content)
    with pytest.raises(InputError, match=message):
        arrays.load_dataset(make_config(*NPZ).dataset)


def test_non_npz_file_is_rejected():
    Path("a.npz").write_text("x,y")
    with pytest.raises(InputError, match=r"not an \.npz"):
        arrays.load_dataset(make_config(*NPZ).dataset)
