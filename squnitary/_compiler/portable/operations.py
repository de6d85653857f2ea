"""The portable back end's operations, but for `draw`. `backend.py` says what each gives.

Each runs a block of rows with exponents that a node's units share. The few rows in which that may
have lost a unit run again, a tile at a time, with an exponent for each entry. With `plain` an
operation does only the latter, in loops that JAX can differentiate to any order.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler.blocks import (
    by_blocks,
    count_rows,
    for_tiles,
    rows_of,
    sum_by_blocks,
    with_rows,
)
from squnitary._compiler.evidence import Evidence, Given, nothing_given
from squnitary._compiler.lower.layout import layout_of
from squnitary._compiler.lower.nodes import InputShape
from squnitary._compiler.lower.schedule import ENVIRONMENT, Schedule, lane_size, schedule
from squnitary._compiler.lower.status import MIXED, PRUNED, PURE, status_of
from squnitary._compiler.numbers import Scaled, log_mass, times_power_of_two
from squnitary._compiler.portable.contractions import Scaling
from squnitary._compiler.portable.matrices import Marginal, Marginals, Matrices
from squnitary._compiler.portable.sweep import Arithmetic, Store, Sweep, Value, lost_rows
from squnitary._compiler.portable.vectors import Vectors, log_size
from squnitary._compiler.program import BackEnd, Environments, Program, Roots, Slopes
from squnitary._jax import Tree

_MOST_BLOCK_ROWS = 1 << 14  # a longer block would gain nothing
_MOST_TILE_ROWS = 64

Totals = tuple[list[Tree], Evidence | None]  # a gradient by the folds' weights and by the evidence


class Run(NamedTuple):
    """How one program's sweeps run on one back end."""

    back_end: BackEnd
    program: Program
    kind: type[Arithmetic]
    plain: bool = False
    share: float = 1 / 8  # of the device's memory, for a block of rows

    @classmethod
    def of(cls, back_end: BackEnd, program: Program, given: Given, plain: bool = False) -> "Run":
        """For complete rows if `given.free` is None, and otherwise for marginals."""
        if plain and given.has_drifted is not None:  # which is right for any weights, with no loop
            program = replace(program, unitary=False)
        return cls(back_end, program, Vectors if given.free is None else Marginals, plain)

    def schedule(self, scaling: Scaling = Scaling.SHARED) -> Schedule:
        is_shared = scaling is Scaling.SHARED
        # A path is one step, for which each device would need all of a divided stack.
        paths = is_shared and self.kind is Vectors and not self.back_end.is_divided
        return schedule(self.program.folded, by_levels=is_shared, paths=paths)

    def sweep(self, given: Given, scaling: Scaling, **options: Tree) -> Sweep:
        """`options` are further fields of the arithmetic."""
        program = self.program
        if self.kind is Marginals:
            status = status_of(program.folded.scopes, jnp.isnan(given.evidence.values), given.free)
            is_free = self.is_free(given)
            status = jnp.where((status == PRUNED) & is_free, MIXED, status)
            options |= {"status": status, "is_unitary": is_free is False}
        arithmetic = self.kind(scaling, program.dtype, given.evidence, **options)
        return Sweep(self.schedule(scaling), arithmetic, program.factored_weights())

    def is_free(self, given: Given) -> bool | Array:
        """Whether Z and the matrices of pruned nodes must be computed."""
        if given.has_drifted is None or not self.program.unitary:
            return not self.program.unitary
        return given.has_drifted

    def with_norm(self, given: Given, function: Callable[["Run", Tree], Tree], start: Tree) -> Tree:
        """`function(the run for Z, start)` if the weights are free, and otherwise `start`."""
        is_free = self.is_free(given)
        norm_run = self._replace(kind=Matrices)
        if isinstance(is_free, bool):
            return function(norm_run, start) if is_free else start
        # A loop of at most one trip, which unlike a `cond` is sure to leave `start` where it is.
        return for_tiles(is_free, 1, lambda carry, _: function(norm_run, carry), start)

    def block_rows(self, rows: int, restricts: bool, passes: int) -> int:
        """Of equal blocks that fit in their share of the memory, with `passes` values a node."""
        folds = self.program.folded.folds
        scratch = 0
        for stage in self.schedule().stages:
            shape = folds[stage.fold].shape
            size = lane_size(shape) if stage.side is None else 4 * shape.width**2
            if isinstance(shape, InputShape) and restricts:
                size = len(shape.basis.quadrature()[0]) * shape.width
            scratch = max(scratch, stage.nodes.shape[1] * size)
        numbers = passes * self.kind.row_size(self.program.folded) + 3 * scratch
        most = int(self.share * self.back_end.memory) // (numbers * self.program.dtype.itemsize)
        blocks = math.ceil(rows / min(max(most, 1), _MOST_BLOCK_ROWS))
        return math.ceil(rows / blocks) if rows else 1

    def tile_rows(self, rows: int) -> int:
        """Of an entrywise sweep: so few that a step's terms would fit if XLA did not fuse them."""
        terms = 1
        for stage in self.schedule(Scaling.ENTRYWISE).stages:
            shape = self.program.folded.folds[stage.fold].shape
            size = shape.width * shape.columns * (1 if self.kind is Vectors else shape.width)
            terms = max(terms, stage.nodes.shape[1] * size)
        most = self.back_end.memory // (16 * terms * self.program.dtype.itemsize)
        return max(min(most, _MOST_TILE_ROWS, rows), 1)

    def by_rows(
        self,
        answer: Callable[[Tree, Scaling], tuple[Tree, Array | None]],
        arguments: Tree,
        passes: int,
    ) -> Tree:
        """All rows' answers. `answer` gives those of some rows, and which of them are lost.

        The `arguments` start with a `Given`, and have their rows last. Answers have them first.
        """

        def exactly(part: Tree) -> Tree:
            return answer(part, Scaling.ENTRYWISE)[0]

        def block(part: Tree) -> Tree:
            def repeat(answers: Tree, tile: Array) -> Tree:
                return with_rows(answers, tile, exactly(rows_of(part, tile)))

            answers, is_lost = answer(part, Scaling.SHARED)
            if is_lost is None:
                return answers
            return for_tiles(is_lost, self.tile_rows(len(is_lost)), repeat, answers)

        if self.plain:  # a derivative then holds the values of one tile at a time
            recomputed = jax.checkpoint(exactly)  # pyright: ignore[reportPrivateImportUsage]
            return by_blocks(recomputed, self.tile_rows(count_rows(arguments)), arguments)
        size = self.block_rows(count_rows(arguments), arguments[0].evidence.restricts, passes)
        return by_blocks(block, size, arguments, interleaved=False)


def roots(back_end: BackEnd, program: Program, given: Given, plain: bool = False) -> Roots:
    run = Run.of(back_end, program, given, plain)
    return Roots(*_roots(run, given), _log_norm(run, given))


def slopes(back_end: BackEnd, program: Program, given: Given, plain: bool = False) -> Slopes:
    return Slopes(*_at_inputs(Run.of(back_end, program, given, plain), given))


def environments(
    back_end: BackEnd, program: Program, given: Given, to_observed: bool, plain: bool = False
) -> Environments:
    descends = (MIXED, PRUNED, PURE) if to_observed else (MIXED, PRUNED)
    run = Run.of(back_end, program, given, plain)
    value, exponent, matrices, exponents = _at_inputs(run, given, descends=descends)
    return Environments(value, exponent, _log_norm(run, given), matrices, exponents)


def gradient(
    run: Run,
    given: Given,
    exponent: Array,
    cotangents: Sequence[Array],
    clip: float | None,
    by_evidence: bool,
) -> tuple[tuple[Array, ...], Evidence | None]:
    """The cotangents of the stacks, and of the evidence's floats, from those of `roots`.

    The sweeps up are written again here. XLA merges them with those of `roots` in one program.
    """
    program = run.program
    to_value, to_log_norm = cotangents
    weights, to_stacks = jax.vjp(_weights_of(program), program.stacks)
    floats = eqx.filter(given.evidence, eqx.is_inexact_array) if by_evidence else None
    totals = jax.tree.map(jnp.zeros_like, (weights, floats))
    by_weights, by_floats = _add_gradient(run, given, exponent, to_value, clip, totals)

    def add_norm(norm_run: Run, by_weights: list[Tree]) -> list[Tree]:
        inverse, exponent = _inverse_norm(norm_run)
        arguments = nothing_given(program), exponent, to_log_norm * inverse
        return _add_gradient(norm_run, *arguments, None, (by_weights, None))[0]

    return to_stacks(run.with_norm(given, add_norm, by_weights))[0], by_floats


def change(
    run: Run, given: Given, exponent: Array, stacks: tuple[Array, ...], evidence: Evidence | None
) -> tuple[Array, Array]:
    """The tangents of the value and of log Z, for these tangents of the stacks and the evidence."""
    program = run.program
    _, tangents = jax.jvp(_weights_of(program), [program.stacks], [stacks])

    def of_run(run: Run, given: Given, exponent: Array, evidence: Evidence | None) -> Array:
        def answer(part: Tree, scaling: Scaling) -> tuple[Array, Array]:
            given, exponent, evidence = part
            ones = jnp.ones(count_rows(given), program.dtype)
            sweep = run.sweep(given, scaling)
            store, is_lost = _up_and_down(sweep, exponent, ones, None)
            found = sweep.change(store, tangents, evidence, jnp.zeros_like(ones))
            return found if run.kind is Vectors else found.real, is_lost

        return run.by_rows(answer, (given, exponent, evidence), passes=3)

    def of_norm(norm_run: Run, _: Array) -> Array:
        inverse, exponent = _inverse_norm(norm_run)
        return (of_run(norm_run, nothing_given(program), exponent, None) * inverse)[0]

    to_log_norm = run.with_norm(given, of_norm, jnp.zeros((), program.real_dtype))
    return of_run(run, given, exponent, evidence), to_log_norm


def root_of(sweep: Sweep, store: Store) -> tuple[tuple[Array, Array], Array]:
    """The value and the exponent as in `Roots`, and which rows are lost."""
    root = sweep.root(store)
    root = (root.matrix if isinstance(root, Marginal) else root).normalised()
    value = root.mantissa.ravel()
    exponent = root.exponent.ravel()
    if root.mantissa.ndim == 4:  # a mass stands beside a power of four
        return (times_power_of_two(value.real, exponent & 1), exponent >> 1), lost_rows(root)
    return (value, exponent), lost_rows(root)


def _roots(run: Run, given: Given) -> tuple[Array, Array]:
    def answer(part: tuple[Given], scaling: Scaling) -> tuple[Tree, Array]:
        sweep = run.sweep(*part, scaling)
        return root_of(sweep, sweep.up())

    # In the gradient's blocks, so that XLA finds the same sweep in both.
    return run.by_rows(answer, (given,), passes=3)


def _log_norm(run: Run, given: Given) -> Array:
    def compute(norm_run: Run, _: Array) -> Array:
        return log_mass(*_roots(norm_run, nothing_given(run.program)))[0]

    return run.with_norm(given, compute, jnp.zeros((), run.program.real_dtype))


def _inverse_norm(norm_run: Run) -> tuple[Array, Array]:
    """The derivative of log Z by Z's value, which is taken as zero at zero, and Z's exponent."""
    norm, exponent = _roots(norm_run, nothing_given(norm_run.program))
    return jnp.where(norm > 0, 1 / jnp.where(norm > 0, norm, 1), 0), exponent


def _up_and_down(
    sweep: Sweep, exponent: Array | None, to_value: Array, clip: float | None
) -> tuple[Store, Array]:
    """Both passes, from the cotangent of the value that stands beside `exponent`, and what is lost.

    With no exponent it is the sweep's own value. Environments are then on the scale of 1 / ψ.
    """
    store = sweep.up()
    (_, own_exponent), is_lost = root_of(sweep, store)
    exponent = own_exponent if exponent is None else exponent
    arithmetic = sweep.arithmetic
    to_value = to_value.astype(arithmetic.dtype)[None, :, None]

    def number(array: Array, degree: int) -> Scaled:
        found = arithmetic.scaling.of(array, 2)
        return found._replace(exponent=found.exponent - degree * exponent.reshape(array.shape))

    to_root: Value = number(to_value[..., None], 2)
    if isinstance(arithmetic, Marginals):
        to_root = Marginal(number(jnp.zeros_like(to_value), 1), to_root)
    elif isinstance(arithmetic, Vectors):
        to_root = number(to_value, 1)
        if clip is not None:
            limit = log_size(to_root, sweep.root(store)) + math.log2(clip)
            sweep = replace(sweep, arithmetic=replace(arithmetic, limit=limit))
    store = sweep.down(store, to_root)
    # A flag travels down with the edges, so the inputs have them all.
    stages = enumerate(sweep.schedule.stages)
    inputs = [n for n, stage in stages if not sweep.schedule.folded.nodes[stage.nodes[0, 0]].terms]
    return store, is_lost | lost_rows([store[number, ENVIRONMENT] for number in inputs])


def _add_gradient(
    run: Run, given: Given, exponent: Array, to_value: Array, clip: float | None, totals: Totals
) -> Totals:
    rows = count_rows(given)

    def add(totals: Totals, tile: Array | None, scaling: Scaling) -> tuple[Totals, Array]:
        """A tile's rows, or all, but for those that are lost."""

        def select(tree: Tree) -> Tree:
            return tree if tile is None else rows_of(tree, tile)

        sweep = run.sweep(select(given), scaling)
        store, is_lost = _up_and_down(sweep, select(exponent), select(to_value), clip)
        is_row = True if tile is None else tile < rows
        # The tile's evidence is a linear function of the whole, whose transpose adds it back.
        zeros, to_whole = jax.vjp(select, jax.tree.map(jnp.zeros_like, totals[1]))
        by_weights, by_part = sweep.gradient(store, is_row & ~is_lost, (totals[0], zeros))
        return (by_weights, jax.tree.map(jnp.add, totals[1], to_whole(by_part)[0])), is_lost

    def add_exactly(totals: Totals, tile: Array) -> Totals:
        return add(totals, tile, Scaling.ENTRYWISE)[0]

    def add_block(state: tuple[Totals, Array], tile: Array) -> tuple[Totals, Array]:
        totals, is_lost = add(state[0], tile, Scaling.SHARED)
        return totals, with_rows(state[1], tile, is_lost)

    if not rows:
        return totals
    if run.plain:
        recomputed = jax.checkpoint(add_exactly)  # pyright: ignore[reportPrivateImportUsage]
        return sum_by_blocks(recomputed, run.tile_rows(rows), rows, totals)
    size = run.block_rows(rows, given.evidence.restricts, passes=3)
    if size < rows:
        totals, is_lost = sum_by_blocks(add_block, size, rows, (totals, jnp.zeros(rows, bool)))
    else:
        totals, is_lost = add(totals, None, Scaling.SHARED)
    return for_tiles(is_lost, run.tile_rows(rows), add_exactly, totals)


def _at_inputs(run: Run, given: Given, **options: Tree) -> tuple[Array, Array, Array, Array]:
    """The root, and the inputs' environments with their units' exponents, in input order."""
    circuit = run.program.circuit
    folded = run.program.folded
    node_of = {node.layer: number for number, node in enumerate(folded.nodes)}
    layers = layout_of(circuit).input_layers
    by_widths: dict[tuple[int, int], list[int]] = {}  # a padded node is wider than its layer
    for layer in layers:
        by_widths.setdefault((circuit.widths[layer], folded.widths[node_of[layer]]), []).append(
            layer
        )

    def in_order(parts: list[Array]) -> Array:
        """From (layers, rows, …) for each group of layers, to (rows, their entries in order)."""
        place = {layer: number for number, layer in enumerate(layers)}
        groups = zip(by_widths.values(), parts, strict=True)
        owners = [np.repeat([place[n] for n in group], part[0, 0].size) for group, part in groups]
        order = np.argsort(np.concatenate(owners), kind="stable").astype(np.int32)
        joined = jnp.concatenate([jax.lax.collapse(part.swapaxes(0, 1), 1) for part in parts], 1)
        return joined if (np.diff(order) == 1).all() else joined[:, order]

    def answer(part: tuple[Given], scaling: Scaling) -> tuple[Tree, Array]:
        sweep = run.sweep(*part, scaling, **options)
        store, is_lost = _up_and_down(sweep, None, jnp.ones(count_rows(part), bool), None)
        (value, exponent), _ = root_of(sweep, store)
        by_group = []
        for (width, _), group in by_widths.items():
            found = sweep.read(store, [node_of[layer] for layer in group], ENVIRONMENT)
            mantissa, exponents = _by_unit(found, width)
            by_group.append((mantissa, exponents + exponent[:, None]))
        return (value, exponent, *map(in_order, map(list, zip(*by_group, strict=True)))), is_lost

    return run.by_rows(answer, (given,), passes=4)


def _by_unit(environment: Value, width: int) -> tuple[Array, Array]:
    """The first `width` units as `Slopes` or `Environments` hold them, with an exponent each."""
    if not isinstance(environment, Marginal):
        mantissa, exponent, _ = environment.map(lambda array: array[..., :width])
        return mantissa, jnp.broadcast_to(exponent, mantissa.shape)
    matrix = environment.matrix.map(lambda array: array[..., :width, :width])
    # A positive matrix has |Hₖₗ|² ≤ Hₖₖ Hₗₗ, so half the diagonal's exponents serve all entries.
    halves = (jnp.diagonal(matrix.exponent, axis1=2, axis2=3) + 1) >> 1
    mantissa = matrix.at(halves[..., None] + halves[..., None, :]).mantissa
    return mantissa.real - mantissa.imag, jnp.broadcast_to(halves, mantissa.shape[:3])


def _weights_of(program: Program) -> Callable[[tuple[Array, ...]], list[Tree]]:
    """The folds' weights, as a function of the stacks."""
    return lambda stacks: replace(program, stacks=stacks).factored_weights()
