"""How a checkpoint lays out the state of gradient steps, in the present format and in the first.

Format 2 has vectors of bytes that do not depend on how weights are stacked. Whatever has an entry
for each weight, such as the model or its momentum, is stored matrix by matrix, in the order of the
matrices' first layers. Other arrays are stored as they are.

Format 1 has the leaves of the state, in the order of `layout_of`'s stacks. Should that order ever
change, this file must keep the old one; tests/training holds files to check it.
"""

import dataclasses
import hashlib
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax

from squnitary import _planar, optim
from squnitary._compiler.lower.layout import Layout, layout_of
from squnitary._planar import as_wide
from squnitary.models.protocol import PyTree, is_model
from squnitary.optim.adam import AdamState
from squnitary.optim.matrixwise import MatrixwiseState


class Matrix(NamedTuple):
    """Where one of a model's matrices lies."""

    leaf: int
    member: int
    members: int  # in its leaf


def entries(state: PyTree, model: PyTree) -> Iterator[list[np.ndarray]]:
    """For each stored vector, its pieces: views of the state's contiguous NumPy arrays."""
    structure = jax.tree.structure(model)

    def by_leaf(node: PyTree) -> list[PyTree] | None:
        """What the node holds for each leaf of the model, if it is such a node."""
        if isinstance(node, MatrixwiseState) and len(node.by_leaf) == structure.num_leaves:
            return node.by_leaf
        is_alike = isinstance(node, type(model)) and jax.tree.structure(node) == structure
        return jax.tree.leaves(node) if is_alike else None

    matrices = matrices_of(model)
    for node in jax.tree.leaves(state, is_leaf=lambda node: by_leaf(node) is not None):
        held = by_leaf(node)
        if held is None:
            yield [_bytes(node)]
            continue
        arrays = [jax.tree.leaves(of_leaf) for of_leaf in held]
        pieces = [_piece(array, matrix) for matrix in matrices for array in arrays[matrix.leaf]]
        if pieces:
            yield pieces


def matrices_of(tree: PyTree) -> list[Matrix]:
    """By component and first layer. Any other array, such as a mixture's amplitudes, is one."""
    matrices = []
    leaf = 0
    for part in jax.tree.leaves(tree, is_leaf=lambda n: is_model(n) and bool(n._groups())):
        stop = leaf + len(jax.tree.leaves(part))
        by_component = {}
        for circuit, numbers in part._groups() if is_model(part) else []:
            layout = layout_of(circuit)
            for place, number in enumerate(numbers):
                by_component[number] = _matrices_of_one(layout, leaf, place, len(numbers))
            leaf += len(layout.stacks)
        for number in sorted(by_component):
            matrices += by_component[number]
        matrices += [Matrix(other, 0, 1) for other in range(leaf, stop)]
        leaf = stop
    return matrices


def _matrices_of_one(layout: Layout, first_leaf: int, model: int, models: int) -> Iterator[Matrix]:
    """Of one of the models that share these stacks."""
    for layer, place in layout.places.items():
        if place.start > 0:  # a later band of a variable's matrix
            continue
        numbers = [blocks.number for blocks in layout.circuit.blocks.get(layer, ())] or [1]
        for stack, number in enumerate(numbers, place.stack):
            length = layout.stacks[stack].shape[0]
            first = model * length + place.member * number
            for member in range(first, first + number):
                yield Matrix(first_leaf + stack, member, models * length)


def _piece(array: np.ndarray, matrix: Matrix) -> np.ndarray:
    """The matrix's entry. What a whole stack shares, such as a count, is stored for each."""
    is_by_matrix = array.shape[:1] == (matrix.members,)
    return _bytes(array[matrix.member : matrix.member + 1] if is_by_matrix else array)


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def is_format_1(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as file:
        return "header.npy" in file.namelist()


class _Unstacked(NamedTuple):
    """A mixture as format 1 knew it: each component has arrays of its own."""

    components: tuple
    amplitudes: jax.Array


def unstacked(model: PyTree) -> PyTree:
    """The model as format 1 knew it."""
    is_mixture = hasattr(model, "components")
    return _Unstacked(tuple(model.components), model.amplitudes) if is_mixture else model


class Format1:
    """A file of format 1, for a state of these `shapes`: ((model, moments), best), `unstacked`."""

    def __init__(self, path: Path, shapes: PyTree, optimizer: str) -> None:
        self._path = path
        self._has_optax_adam = optimizer == "adam"  # whose state it holds under that name
        (model, moments), best = shapes
        if self._has_optax_adam:
            adam = optax.chain(optim.conjugate(), optax.adam(lambda _: 0.0))
            moments = jax.eval_shape(adam.init, model)
        self._leaves, self._structure = jax.tree.flatten(((model, moments), best))

    def identity(self, model: PyTree) -> dict[str, str]:
        """The texts that differ from those of format 2."""
        texts = []
        for part in getattr(model, "components", [model]):
            bases = [_hash([type(b).__name__, dataclasses.astuple(b)]) for b in part.bases]
            digest = _hash([part.circuit.layers, bases, part.unitary])
            texts.append(f"{part.num_parameters} parameters in {part.dtype} with hash {digest}")
        layout = _hash([(leaf.shape, str(leaf.dtype)) for leaf in self._leaves])
        return {"model": " + ".join(texts), "layout of the optimiser's state": layout}

    def fingerprint(self, model: PyTree) -> list[float]:
        flat = [np.ravel(np.asarray(weight)) for weight in jax.tree.leaves(model)]
        return [float(value) for row in flat for value in np.real(row[:: len(row) // 16 + 1])]

    def state(self) -> PyTree:
        """In contiguous NumPy arrays, with the state that our own optimisers have."""
        # NumPy stores types that it does not know, such as bfloat16, as plain bytes.
        leaves = enumerate(self._leaves)
        arrays = [_read(self._path, f"state_{n}").view(like.dtype) for n, like in leaves]
        (model, moments), best = self._structure.unflatten(arrays)
        if self._has_optax_adam:
            _, (adam, _) = moments
            means = [as_wide(_planar.split(mean)) for mean in jax.tree.leaves(adam.mu)]
            squares = [as_wide(_planar.split(nu.real)) for nu in jax.tree.leaves(adam.nu)]
            pairs = zip(means, squares, strict=True)
            moments = MatrixwiseState([AdamState(adam.count, *pair) for pair in pairs])
        return jax.tree.map(lambda array: np.asarray(array, order="C"), ((model, moments), best))


def format_1_header(path: Path) -> dict:
    return json.loads(_read(path, "header").tobytes())


def _read(path: Path, name: str) -> np.ndarray:
    with zipfile.ZipFile(path) as file, file.open(f"{name}.npy") as entry:
        return np.lib.format.read_array(entry, allow_pickle=False)


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
