"""Rosenblatt's transform of a tree to the uniform distribution, and its inverse.

One depth-first walk carries a density matrix ρ down. At a node with the weight W[k, a, b],

- the left operand gets Σ ρ[k, k′] W[k, a, b] W̄[k′, a′, b′] G[b, b′], in which the right operand's
  Gram matrix G integrates out the variables that come later;
- the right one gets Σ ρ[k, k′] M[k, b] M̄[k′, b′], where M is W applied to the left one's value.

At an input with the functions f, the variable's density given all earlier ones is Σ ρ[k, l] fₖ f̄ₗ,
up to a factor. Its CDF is the transform, and its quantile the inverse. The units of a matrix or a
vector share one exponent. If one may have underflowed, the walk is repeated with an exponent for
each entry.

The walk is one loop over a list of steps, with every weight padded to the largest width. It is a
JAX program on every device, so it has derivatives of every order.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._checks import require_room
from squnitary._compiler.blocks import by_blocks
from squnitary._compiler.evidence import features, is_state
from squnitary._compiler.lower.folds import fold
from squnitary._compiler.lower.nodes import ONE, InputShape, is_one_hot
from squnitary._compiler.lower.padding import padded
from squnitary._compiler.numbers import Scaled, einsum, scaled
from squnitary._compiler.program import Program
from squnitary._compiler.quadrature import Panels, pick
from squnitary._compiler.queries.posterior import packed_products
from squnitary._jax import Tree, varying_like
from squnitary._planar import matmul
from squnitary.bases import Basis, Continuous
from squnitary.bases.base import PANEL_NODES
from squnitary.circuit.ir import Circuit

_LEFT, _RIGHT, _UP, _INPUT = range(4)  # the kinds of step. Each distinct basis has its own _INPUT
_CONSTANT, _UNREAD, _FIRST = range(3)  # slots: of the vector 1, of what nothing reads, and others
_BLOCK_NUMBERS = 1 << 24

Scale = Callable[[Array], Scaled]  # gives exponents to the numbers along an array's first axis


class _Step(NamedTuple):
    """Its slots are places on two stacks, one of matrices and one of vectors."""

    kind: int
    node: int
    reads: int  # the slot of ρ
    writes: int = _UNREAD
    left: int = _CONSTANT  # the slots of the operands' values
    right: int = _CONSTANT
    value: int = _UNREAD  # the slot for its own


@lru_cache(maxsize=64)
def _walk(circuit: Circuit) -> _Step:
    """All steps, as an array for each field. Raises a ValueError unless the circuit is a tree."""
    folded = fold(padded(circuit))
    if any(len(node.terms) > 1 for node in folded.nodes) or max(map(len, folded.inputs)) > 1:
        raise ValueError(
            "The transform to uniform numbers needs a tree, and this circuit has a sum with "
            "several inputs. If it is structured, sq.canonicalize makes it a tree."
        )
    require_room(4 * len(folded.nodes) * max(folded.widths) ** 3, "The walk", "Lower the width.")
    bases = list(dict.fromkeys(circuit.bases))
    steps = []
    pending: list[_Step | tuple[int, int, int]] = [(folded.root, _FIRST, _FIRST)]
    while pending:
        if isinstance(task := pending.pop(), _Step):
            steps.append(task)
            continue
        index, matrix, vector = task  # a node, the slot of its ρ, and the slot for its value
        node = folded.nodes[index]
        if node.variable is not None:
            kind = _INPUT + bases.index(circuit.bases[node.variable])
            steps.append(_Step(kind, index, matrix, value=vector))
        elif index != ONE:
            left, right = node.operands
            of_right = _CONSTANT if right == ONE else vector + 1
            pending += [
                _Step(_UP, index, matrix, left=vector, right=of_right, value=vector),
                (right, matrix, vector + 1),
                _Step(_RIGHT, index, matrix, matrix, left=vector),
                (left, matrix + 1, vector),
                _Step(_LEFT, index, matrix, matrix + 1),
            ]
    return _Step(*np.array(steps, np.int32).T)


def most_rows(circuit: Circuit) -> int:
    """Of a block, as a power of two."""
    width = max(fold(padded(circuit)).widths)
    steps = _walk(circuit)
    numbers = width**2 * (width + int(np.max(steps.reads))) + np.size(steps.kind)
    return max(1 << (_BLOCK_NUMBERS // numbers).bit_length() >> 1, 8)


@jax.jit(static_argnames="is_inverse")
def transport(program: Program, rows: Array, is_inverse: bool) -> Array:
    """The levels of values (rows, variables), or the reverse. A bad or impossible row gives NaN."""
    # A unit of a unitary tree that trails far behind is as unlikely to decide a sample.
    is_watched = not (is_inverse and program.unitary)

    def shared(array: Array) -> Scaled:
        return scaled(array, tuple(range(1, array.ndim)), watched=is_watched)

    weights = _weights_by_node(program, shared)

    def exactly(given: Array) -> Array:
        return _walked(program, _weights_by_node(program, scaled), given, is_inverse, scaled)[0]

    def block(given: Array) -> Array:
        found, is_lost = _walked(program, weights, given, is_inverse, shared)
        return jax.lax.cond(is_lost, exactly, lambda _: found, given) if is_watched else found

    rows = rows.astype(program.real_dtype)
    return by_blocks(block, most_rows(program.circuit), rows, 0, interleaved=False)


class _State(NamedTuple):
    """What a step may read. It gives a matrix, a vector and a number for each row."""

    density: Scaled  # (rows, width, width)
    left: Scaled  # (rows, width)
    right: Scaled
    given: Array  # (rows,): the variable's values, or its levels
    weight: Scaled  # (width, width, width)
    gram: Scaled  # of the right operand
    functions: Array  # an input's E, (width, the largest basis size)


_Result = tuple[Scaled, Scaled, Array]
_Weights = tuple[Scaled, Scaled, Array]  # the last three fields of `_State`, for each node


def _walked(
    program: Program, weights: _Weights, given: Array, is_inverse: bool, scale: Scale
) -> tuple[Array, Array]:
    """The transform of a block of rows, and whether an underflow may have changed it."""
    steps = _walk(program.circuit)
    nodes = program.folded.nodes
    variables = np.array([node.variable or 0 for node in nodes])[steps.node]
    at_inputs = np.flatnonzero(steps.kind >= _INPUT)
    bases = dict.fromkeys(program.circuit.bases)
    of_inputs = [partial(_at_input, basis, is_inverse, scale) for basis in bases]

    # Without this the gradient would keep, at each step, room for the values of every branch.
    @partial(jax.checkpoint, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
    def branch(kind: Array, state: _State) -> _Result:
        return jax.lax.switch(kind, [_to_left, _to_right, _up, *of_inputs], state)

    def take(stacks: tuple[Scaled, Scaled], arguments: Tree) -> Tree:
        matrices, vectors = stacks
        step, of_node, column = arguments
        # A gather's transpose adds in place, where that of a slice would make a whole new stack.
        density = _at(_at(matrices, step.reads[None]), 0)
        operands = _at(vectors, jnp.stack([step.left, step.right]))
        state = _State(density, _at(operands, 0), _at(operands, 1), column, *of_node)
        density, value, found = branch(step.kind, state)
        is_lost = [number.watch.is_lost.any() for number in (density, value) if number.watch]
        stacks = _with(matrices, step.writes, density), _with(vectors, step.value, value)
        return stacks, (found, jnp.array(is_lost, bool))

    def stack_of_ones(slots: int, rank: int) -> Scaled:
        """In each slot the number 1, padded with zeros to a vector or a matrix."""
        shape = (1,) + (max(program.folded.widths),) * rank
        one = scale(jnp.zeros(shape, program.dtype).at[:, *[0] * rank].set(1))
        return one.map(lambda array: jnp.broadcast_to(array, (slots, len(given), *array.shape[1:])))

    stacks = stack_of_ones(np.max(steps.reads) + 1, 2), stack_of_ones(np.max(steps.value) + 1, 1)
    arguments = steps, _at(weights, steps.node), given.T[variables]
    _, (found, is_lost) = jax.lax.scan(take, varying_like(stacks, given), arguments)
    found = found[at_inputs[np.argsort(variables[at_inputs])]].T
    return jnp.where(jnp.isnan(found).any(1, keepdims=True), jnp.nan, found), is_lost.any()


def _at(stack: Tree, index: Array | np.ndarray | int) -> Tree:
    return jax.tree.map(lambda array: array[index], stack)


def _with(stack: Scaled, index: Array | int, number: Scaled) -> Scaled:
    return jax.tree.map(lambda array, entry: array.at[index].set(entry), stack, number)


def _to_left(at: _State) -> _Result:
    half = einsum("kab,bc,rkl->ralc", at.weight, at.gram, at.density)
    return einsum("ralc,lbc->rab", half, at.weight.conj()).normalised(), at.left, at.given


def _to_right(at: _State) -> _Result:
    applied = einsum("ra,kab->rkb", at.left, at.weight).normalised()
    density = einsum("rka,rkl,rlb->rab", applied, at.density, applied.conj())
    return density.normalised(), at.left, at.given


def _up(at: _State) -> _Result:
    value = einsum("ra,kab,rb->rk", at.left, at.weight, at.right)
    return at.density, value.normalised(), at.given


def _at_input(basis: Basis, is_inverse: bool, scale: Scale, at: _State) -> _Result:
    # With the scale of each function moved into ρ, what trails in ρ does not count in the CDF.
    weight, scales, _ = scaled(at.functions[:, : basis.size], (1,))
    weighted = scaled(at.density.mantissa, exponent=at.density.exponent + scales + scales.T)
    density = weighted.shared((1, 2)).mantissa
    nodes, node_weights = basis.quadrature()
    table = weight  # (width, points): the functions at the nodes, times the roots of their weights
    if not is_one_hot(basis):
        functions = basis.functions(nodes).T * np.sqrt(node_weights)
        table = matmul(weight, jnp.asarray(functions, weight.dtype))
    # Σ ρ f f̄ is real, and equals Σ (Re − Im)(ρ) · (Re + Im)(f f̄) by the symmetry of both.
    packed = jax.lax.collapse(density.real - density.imag, 1)
    products = packed_products(table[None])
    is_continuous = isinstance(basis, Continuous)
    by_part = products.reshape(len(products), -1, len(PANEL_NODES) if is_continuous else 1)
    masses = matmul(packed, by_part.sum(2)).T  # of each panel or each state
    masses = jnp.where(masses > 0, masses, 0)
    total = masses.sum(0)
    if isinstance(basis, Continuous):

        def within(index: Array) -> Array:
            values = table.T.reshape(len(masses), -1, len(table))[index]
            return (matmul(values, density) * values.conj()).real.sum(2)

        panels = Panels(jnp.asarray(basis.edges()[None], total.dtype), masses, within)
        found = panels.quantile(at.given) if is_inverse else panels.cumulative(at.given) / total
    elif is_inverse:
        found = pick(masses, at.given)[0].astype(total.dtype)
    else:
        below = (jnp.sign(at.given - nodes[:, None].astype(total.dtype)) + 1) / 2  # ½ for its own
        found = jnp.where(is_state(basis, at.given), (masses * below).sum(0) / total, jnp.nan)
    functions = features(basis, found if is_inverse else at.given)[0].astype(weight.dtype)
    unscaled = _at(scale(at.functions[None, :, : basis.size]), 0)
    value = einsum("rm,km->rk", scale(functions), unscaled).normalised()
    is_possible = einsum("rk,rkl,rl->r", value, at.density, value.conj()).mantissa.real != 0
    if value.watch:  # a zero may be an underflow, too
        is_lost = value.watch.is_lost | ~is_possible[:, None]
        value = value._replace(watch=value.watch._replace(is_lost=is_lost))
    if is_inverse:  # a level of 0 or 1 may lie where the density has a zero
        is_valid = (at.given >= 0) & (at.given <= 1) & (total > 0)
        return at.density, value, jnp.where(is_valid, found, jnp.nan)
    found = jnp.where(found < 0, 0, jnp.where(found > 1, 1, found))
    return at.density, value, jnp.where(is_possible, found, jnp.nan)


def _weights_by_node(program: Program, scale: Scale) -> _Weights:
    tensors, inputs = _padded_weights(program)
    sums = scale(tensors)
    rights = np.array([node.operands[1] if node.terms else ONE for node in program.folded.nodes])
    return sums, _at(_grams(program, sums, scale(inputs)), rights), inputs


def _padded_weights(program: Program) -> tuple[Array, Array]:
    """For each node a sum's tensor (width, width, width) and an input's E. One of them is zero."""
    folded = program.folded
    width = max(folded.widths)
    size = max(basis.size for basis in program.circuit.bases)
    sums = jnp.zeros((len(folded.nodes), width, width, width), program.dtype)
    inputs = jnp.zeros((len(folded.nodes), width, size), program.dtype).at[ONE, 0, 0].set(1)
    for of_shape, weights in zip(folded.folds, program.fold_weights(), strict=True):
        shape = of_shape.shape
        nodes = np.array(of_shape.nodes)
        own = weights[np.array([folded.places[node][1] for node in nodes])]
        if isinstance(shape, InputShape):
            inputs = inputs.at[nodes, : shape.width, : shape.columns].set(own)
        else:
            [term] = shape.terms
            left, right = term.kind.units([term.left, term.right])
            tensors = jnp.zeros_like(sums, shape=(len(nodes), width, width, width))
            sums = sums.at[nodes].set(tensors.at[:, : shape.width, left, right].set(own))
    return sums, inputs


def _grams(program: Program, sums: Scaled, inputs: Scaled) -> Scaled:
    """∫ ℓℓ† of each node. They are computed even for weights called unitary."""
    nodes = program.folded.nodes
    rows = [(number, *node.operands) for number, node in enumerate(nodes) if node.terms]
    order = np.array(rows, np.int32).reshape(-1, 3)

    def add(grams: Scaled, step: Tree) -> tuple[Scaled, None]:
        places, weight = step
        operands = _at(grams, places[1:])
        gram = einsum(
            "kab,ac,bd,lcd->kl", weight, _at(operands, 0), _at(operands, 1), weight.conj()
        )
        return _with(grams, places[0], gram.normalised()), None

    of_inputs = einsum("nkm,nlm->nkl", inputs, inputs.conj()).normalised()
    return jax.lax.scan(add, of_inputs, (order, _at(sums, order[:, 0])))[0]
