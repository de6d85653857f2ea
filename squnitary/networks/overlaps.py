"""The inner product of two models on one tree."""

import cmath
import math

import numpy as np

from squnitary.models import Model
from squnitary.networks.canonical import tree_of
from squnitary.networks.tree import Tree, binary, transform, unfold
from squnitary.regions.scopes import describe


def overlap(a: Model, b: Model) -> complex:
    """⟨a|b⟩ = ∫ conj(ψₐ) ψ_b / √(Zₐ Z_b). Its squared modulus is the fidelity.

    The models need the same bases and the same tree. Widths, products and weights may differ.
    """
    return cmath.exp(log_overlap(a, b))


def log_overlap(a: Model, b: Model) -> complex:
    """The logarithm of `overlap`, which for large models can be too small for a float."""
    return tree_log_overlap(tree_of(a), tree_of(b))


def tree_log_overlap(a: Tree, b: Tree) -> complex:
    a, b = binary(a), binary(b)
    grams: dict[int, np.ndarray] = {}  # ∫ conj(a's rows) (b's rows)ᵀ, by node of a
    log_scale = 0.0
    for index, (node, twin) in enumerate(zip(a.nodes, _twins(a, b), strict=True)):
        tensor = b.nodes[twin].tensor
        for axis, child in enumerate(node.children, 1):
            tensor = transform(grams.pop(child), tensor, axis)
        gram = unfold(node.tensor, 0).conj() @ unfold(tensor, 0).T
        if not (scale := np.abs(gram).max()):
            return complex(-math.inf)
        grams[index] = gram / scale
        log_scale += math.log(scale)
    return log_scale + cmath.log(grams[a.root].item())


def _twins(a: Tree, b: Tree) -> list[int]:
    """For each node of a, the node of b over the same variables."""
    if len(a.bases) != len(b.bases):
        raise ValueError(f"The models have {len(a.bases)} and {len(b.bases)} variables.")
    for variable, (ours, theirs) in enumerate(zip(a.bases, b.bases, strict=True)):
        if ours != theirs:
            raise ValueError(
                f"An overlap needs the same bases, but variable {variable} has {ours} in one model "
                f"and {theirs} in the other."
            )
    known = {(node.first, node.children): index for index, node in enumerate(b.nodes)}
    twins: list[int] = []
    for index, node in enumerate(a.nodes):
        twin = known.get((node.first, tuple(twins[child] for child in node.children)))
        if twin is None:
            raise ValueError(
                f"An overlap needs one tree, but only the first model has a region over "
                f"{describe(_variables(a, index))}."
            )
        twins.append(twin)
    return twins


def _variables(tree: Tree, index: int) -> list[int]:
    below = [index]
    for i in below:
        below.extend(tree.nodes[i].children)
    return sorted({tree.nodes[i].first for i in below})
