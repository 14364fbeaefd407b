"""The initial weights of Fixup (Zhang, Dauphin and Ma, 2019), without its scalar parameters."""

from torch import Tensor

from initlab.graph.layers import LayerNode
from initlab.initializers import he_


def fixup_(weight: Tensor, node: LayerNode) -> Tensor:
    """Apply He initialisation, but zero the classifier and each residual branch's last layer.

    With L branches of k layers, a branch's other layers are scaled by L^(-1 / (2k - 2)).
    """
    he_(weight)
    role = node.residual
    is_classifier = node.is_output and not node.is_embedding  # A zero embedding cannot learn.
    if is_classifier or (role and role.is_last):
        return weight.zero_()
    if role and role.branch_depth > 1:
        weight.mul_(role.branch_count ** (-1 / (2 * role.branch_depth - 2)))
    return weight
