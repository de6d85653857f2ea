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

    Args:
        a, b: Structured models with the same bases and the same tree. Their widths, products and
            weights may differ.

    Raises:
        ValueError: The bases or the trees differ, or as in `canonicalize`.
    """
    return cmath.exp(log_overlap(a, b))


def log_overlap(a: Model, b: Model) -> complex:
    """The complex logarithm of `overlap`, which for large models can be too small for a float.

    The arguments and errors are those of `overlap`. Orthogonal models give −inf.
    """
    return tree_log_overlap(tree_of(a), tree_of(b))


def tree_log_overlap(a: Tree, b: Tree) -> complex:
    """`log_overlap` for two canonical trees."""
    a = binary(a)
    b = binary(b)
    grams: dict[int, np.ndarray] = {}  # ∫ conj(a's rows) (b's rows)ᵀ, by node of a
    log_scale = 0.0
    for index, (node, match) in enumerate(zip(a.nodes, _matching_nodes(a, b), strict=True)):
        tensor = b.nodes[match].tensor
        for axis, child in enumerate(node.children, 1):
            tensor = transform(grams.pop(child), tensor, axis)
        gram = unfold(node.tensor, 0).conj() @ unfold(tensor, 0).T
        scale = np.abs(gram).max()  # taken out at each node, so that nothing underflows
        if not scale:
            return complex(-math.inf)
        grams[index] = gram / scale
        log_scale += math.log(scale)
    return log_scale + cmath.log(grams[a.root].item())


def _matching_nodes(a: Tree, b: Tree) -> list[int]:
    """For each node of a, the node of b over the same variables."""
    if len(a.bases) != len(b.bases):
        raise ValueError(f"The models have {len(a.bases)} and {len(b.bases)} variables.")
    for variable, (basis_a, basis_b) in enumerate(zip(a.bases, b.bases, strict=True)):
        if basis_a != basis_b:
            raise ValueError(
                f"An overlap needs the same bases, but variable {variable} has {basis_a} in one "
                f"model and {basis_b} in the other."
            )
    nodes_of_b = {(node.first, node.children): index for index, node in enumerate(b.nodes)}
    matches: list[int] = []
    for index, node in enumerate(a.nodes):
        match = nodes_of_b.get((node.first, tuple(matches[child] for child in node.children)))
        if match is None:
            raise ValueError(
                f"An overlap needs one tree, but only the first model has a region over "
                f"{describe(_variables(a, index))}."
            )
        matches.append(match)
    return matches


def _variables(tree: Tree, index: int) -> list[int]:
    """The variables below a node, sorted."""
    below = [index]
    for i in below:  # the list grows as it is read
        below.extend(tree.nodes[i].children)
    return sorted({tree.nodes[i].first for i in below})
