"""What the tracer needs to know about ATen operators."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from initlab.graph.layouts import Layout
from initlab.graph.provenance import Source

# Name -> the position of the left factor. The right factor follows it.
MATRIX_PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1, "addbmm": 1}
VECTOR_PRODUCTS = {"mv": 0, "dot": 0, "addmv": 1}
INDEX_OPERATORS = ("index", "index_select", "gather")
LOOKUP_OPERATORS = ("embedding", "_embedding_bag", "_embedding_bag_forward_only", *INDEX_OPERATORS)
COPY_OPERATORS = ("clone", "_to_copy")
# Elementwise operators, some of whose overloads lack torch's `pointwise` tag.
ACTIVATION_OPERATORS = (
    *("relu", "leaky_relu", "threshold", "hardtanh", "elu", "celu", "gelu", "silu", "mish"),
    *("softplus", "hardswish", "hardsigmoid", "hardshrink", "softshrink", "log_sigmoid_forward"),
    "_prelu_kernel",
)


@dataclass(frozen=True)
class ProductOperand:
    index: int  # In the operator's arguments.
    tensor: Tensor
    contracted_dimensions: list[int]
    free_dimensions: list[int]
    convolution_layout: Layout | None = None

    def infer_layout(self, source: Source) -> Layout | None:
        if self.convolution_layout and self.tensor.shape == source.shape:
            return self.convolution_layout
        return source.infer_layout(self.tensor, self.contracted_dimensions, self.free_dimensions)


@cache
def get_operator_name(function: Any) -> str:
    return str(function.overloadpacket.__name__).removesuffix("_")


@cache
def is_elementwise(function: Any) -> bool:
    name = get_operator_name(function)
    return torch.Tag.pointwise in function.tags or name in (*ACTIVATION_OPERATORS, *COPY_OPERATORS)


@cache
def reads_only_shapes(function: Any) -> bool:
    name = get_operator_name(function)
    is_factory = name.endswith("_like") or name.startswith("new_")
    return is_factory or torch.Tag.inplace_view in function.tags


def is_normalization(name: str) -> bool:
    return any(f"{kind}_norm" in name for kind in ("batch", "layer", "group", "rms", "instance"))


def list_product_operands(
    name: str, args: tuple[Any, ...], is_constant: bool
) -> list[ProductOperand]:
    """Return the operands that can be a weight, or [] if the operator is not a product."""
    if name == "convolution":
        weight, is_transposed, groups = args[1], args[6], args[8]
        input_dimension, output_dimension = (0, 1) if is_transposed else (1, 0)
        contracted_dimensions = [input_dimension, *range(2, weight.ndim)]
        layout = Layout.from_convolution(weight.ndim, groups, is_transposed)
        return [ProductOperand(1, weight, contracted_dimensions, [output_dimension], layout)]
    if name == "sum" and not is_constant and len(args) > 1 and args[1] and args[0].ndim:
        # The second half of a product that is written as (x * weight).sum(...).
        summed_dimensions = [dimension % args[0].ndim for dimension in args[1]]
        free_dimensions = [d for d in range(args[0].ndim) if d not in summed_dimensions]
        return [ProductOperand(0, args[0], summed_dimensions, free_dimensions)]

    # A constant vector product is no layer. It occurs in a power iteration.
    index = (MATRIX_PRODUCTS if is_constant else MATRIX_PRODUCTS | VECTOR_PRODUCTS).get(name)
    if index is None:
        return []
    left, right = args[index : index + 2]
    return [
        ProductOperand(index, left, [-1], [-2] if left.ndim > 1 else []),
        ProductOperand(index + 1, right, *(([-2], [-1]) if right.ndim > 1 else ([-1], []))),
    ]
