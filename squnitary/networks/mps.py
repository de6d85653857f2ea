"""Matrix product states, as arrays shaped (left, physical, right)."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from squnitary.models import Model
from squnitary.networks.canonical import tree_of
from squnitary.networks.tree import Tree, binary, require_room, transform
from squnitary.networks.ttn import Inputs, as_tensor, from_ttn, refuse_quimb


def from_mps(tensors: Sequence[Any], inputs: Inputs = None, *, dtype: Any = None) -> Model:
    """The unitary model, on `sq.regions.chain`, of an MPS in any gauge and of any norm.

    The tensors are shaped (left, physical, right), with outer bonds of size 1, and site i becomes
    variable i. `inputs` and `dtype` are those of `from_ttn`.
    """
    refuse_quimb(tensors)
    arrays = [as_tensor(tensor, site) for site, tensor in enumerate(tensors)]
    if not arrays:
        raise ValueError("An MPS needs at least one tensor.")
    bond = 1
    for site, array in enumerate(arrays):
        if array.ndim != 3:
            raise ValueError(
                f"Tensor {site} has shape {array.shape}, not (left, physical, right). "
                "The first and the last need an outer bond of size 1."
            )
        if len(array) != bond:
            raise ValueError(
                f"Tensor {site} has shape {array.shape}, but its left bond must have size {bond}. "
                "The axes are (left, physical, right), and the chain has open ends."
            )
        bond = array.shape[2]
    if bond != 1:
        raise ValueError(f"The last tensor has shape {arrays[-1].shape}; its right bond must be 1.")
    labels = [(f"b{site}", site, f"b{site + 1}") for site in range(len(arrays))]
    return from_ttn(arrays, labels, inputs, dtype=dtype)


def to_mps(model: Model) -> list[np.ndarray]:
    """The normalised state of a model as an MPS, with variable i at site i.

    A model on `sq.regions.chain` gives the left-canonical form. Any other tree whose regions are
    runs of consecutive variables converts exactly too, with the product of the widths that cross
    a gap for its bond.
    """
    return tree_to_mps(binary(tree_of(model)))


def is_chain(tree: Tree) -> bool:
    """Whether a binary tree is an MPS as it stands, with its root anywhere along it."""
    nodes = tree.nodes
    forks = (all(nodes[i].children for i in node.children) for node in nodes[:-1] if node.children)
    return _gap(tree) is None and not any(forks)


def tree_to_mps(tree: Tree) -> list[np.ndarray]:
    if (variable := _gap(tree)) is not None:
        raise ValueError(
            f"An MPS needs regions of consecutive variables, but the model has a region that skips "
            f"variable {variable}. Use to_ttn."
        )
    cores = [core for _, core in sorted(_cores(tree), key=lambda found: found[0])]
    require_room(
        sum(carried**2 * core.size for carried, core, _ in cores),
        "The MPS",
        "Compress the model first, or use to_ttn.",
    )
    sites: list[np.ndarray] = []
    waiting = None  # matrices that belong to the next site
    for carried, core, is_site in cores:
        left, size, right = core.shape
        core = np.einsum("cd,lpr->clpdr", np.eye(carried), core)
        core = core.reshape(carried * left, size, carried * right)
        if waiting is not None:
            core, waiting = transform(waiting, core), None
        if is_site:
            sites.append(core)
        elif core.shape[2] <= len(core) == sites[-1].shape[2]:
            sites[-1] = sites[-1] @ core[:, 0]
        else:
            waiting = core[:, 0]
    return sites


def _gap(tree: Tree) -> int | None:
    """A variable that some region of a binary tree skips."""
    sizes = tree.sizes()
    for node in tree.nodes:
        if node.children:
            left, right = node.children
            if tree.nodes[right].first != node.first + sizes[left]:
                return node.first + sizes[left]
    return None


def _cores(tree: Tree) -> Iterator[tuple[float, tuple[int, np.ndarray, bool]]]:
    """Lay the tree along a line, each node between its children, so that no two bonds cross.

    Yields each tensor's position, the size of the bonds that pass over it, the tensor as (left,
    physical or 1, right), and whether it has a site. A leaf joins its parent if it lies between
    that and the grandparent.
    """
    nodes = tree.nodes
    opens_right = [bool(nodes[child].children) for child in nodes[-1].children] != [False, True]
    pending = [(tree.root, opens_right, 1)]  # a node, the side of its parent, the bonds over it
    while pending:
        index, parent_on_right, carried = pending.pop()
        tensor, children, first = nodes[index]
        if not children:
            yield first, (carried, tensor.T[None] if parent_on_right else tensor[..., None], True)
            continue
        width, (left, right) = len(tensor), children
        inner, outer = (right, left) if parent_on_right else (left, right)
        pending.append((outer, parent_on_right, carried))
        if not nodes[inner].children:
            core = transform(nodes[inner].tensor.T, tensor, 2 if parent_on_right else 1)
            core = core.transpose(1, 2, 0) if parent_on_right else core
            yield nodes[inner].first, (carried, core, True)
            continue
        pending.append((inner, not parent_on_right, carried * width))
        rows = tensor.shape[1] if parent_on_right else math.prod(tensor.shape[:2])
        core = (tensor.swapaxes(0, 1) if parent_on_right else tensor).reshape(rows, 1, -1)
        yield nodes[right].first - 0.5, (carried, core, False)
