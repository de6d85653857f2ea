"""The one sweep: a schedule's stages, run upwards, downwards, or for the gradient.

1. `up` finds every node's value from those of its operands.
2. `down` finds every node's environment, the derivative of the answer by its value. A node passes
   an *edge* to each operand, and its own environment is the sum of the edges that lead to it.
3. `gradient` contracts each environment with the node's operands, and sums over the rows. It comes
   last, so that it can leave out the rows that the first two passes have flagged as lost.
   `change` is its counterpart in forward mode, which sums over the weights instead.

Nothing is scattered but the gradient, and nothing is kept but values, edges and environments.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler.evidence import take
from squnitary._compiler.lower.folds import Folded
from squnitary._compiler.lower.nodes import Shape, SumShape, Term
from squnitary._compiler.lower.schedule import (
    ENVIRONMENT,
    OUTSIDE,
    VALUE,
    Key,
    Read,
    Schedule,
    Stage,
)
from squnitary._compiler.numbers import NO_FLOOR, Scaled, Watch
from squnitary._compiler.portable.contractions import Addend, Scaling
from squnitary._jax import Tree, varying_like

Value = Tree  # of `Scaled` numbers, each with a first axis of nodes
Store = dict[Key, Value]


class Step(NamedTuple):
    """Some nodes of one shape. Each array has an entry for each."""

    shape: Shape
    side: int | None  # as in `Stage`
    nodes: Array
    variables: Array
    places: Array  # of their weights in the fold
    is_idle: Array
    weight: Tree
    watch: Watch | None  # of the weight


@dataclass(frozen=True)
class Arithmetic(ABC):
    """What a sweep computes. A subclass says what a node is the sum of, and the rest follows."""

    scaling: Scaling
    dtype: jnp.dtype  # of the values
    parameters: Tree  # what the values depend on, besides the weights

    degrees: ClassVar[tuple[int, ...]]  # of a value's arrays: 1 for a vector, and 2 for a matrix

    @classmethod
    def row_size(cls, folded: Folded) -> int:
        """Numbers in all nodes' values, for one row."""
        return sum(width**degree for width in folded.widths[1:] for degree in cls.degrees)

    @abstractmethod
    def one(self) -> Value:
        """The value of the constant, as a single node."""

    def addends(self, step: Step, operands: list[Value]) -> Sequence[Addend]:
        """What the nodes' values are the sums of. In turn they read all the operands."""
        raise NotImplementedError

    def value(self, step: Step, operands: list[Value]) -> Value:
        """The values of a step's nodes."""
        return self.total([addend.value() for addend in self.addends(step, operands)])

    def pull(
        self, step: Step, incoming: Value, value: Value, operands: list[Value]
    ) -> tuple[Value, list[Value]]:
        """From the sum of the edges that lead to the nodes: their environments, and their edges."""
        addends = self.addends(step, operands)
        environment = reduce(lambda number, addend: addend.checked(number), addends, incoming)
        return environment, [edge for addend in addends for edge in addend.edges(environment)]

    def gradient(self, step: Step, environment: Value, operands: list[Value]) -> tuple[Tree, Tree]:
        """By the step's weights, and by the floats among the parameters."""
        floats = eqx.filter(self.parameters, eqx.is_inexact_array)
        sources = partial(self._sources, step, operands)
        # JAX knows the short way from weights and parameters to the sources.
        _, pull_back, addends = jax.vjp(sources, step.weight, floats, has_aux=True)
        return pull_back([addend.derivatives(environment) for addend in addends])

    def change(
        self, step: Step, environment: Value, operands: list[Value], tangents: Tree
    ) -> Array:
        """(nodes, rows): what the tangents of the step's weights, and of any parameters, add."""
        floats = tangents[1] and eqx.filter(self.parameters, eqx.is_inexact_array)
        sources = partial(self._sources, step, operands)
        _, by_addend, addends = jax.jvp(sources, (step.weight, floats), tangents, has_aux=True)
        parts = [a.change(environment, t) for a, t in zip(addends, by_addend, strict=True)]
        return reduce(jnp.add, parts)

    def zero(self, shape: tuple[int, ...]) -> Scaled:
        """(nodes, rows, …). No product with it can underflow."""
        zero = self.scaling.constant(jnp.zeros(shape, self.dtype), 2)
        watch = zero.watch and zero.watch._replace(floor=zero.watch.floor + NO_FLOOR)
        return zero._replace(watch=watch)

    def total(self, parts: list[Scaled]) -> Scaled:
        """The normalised sum."""
        first, *others = map(self.scaling.normalised, parts)
        return self.scaling.normalised(reduce(Scaled.plus, others, first)) if others else first

    def _sources(
        self, step: Step, operands: list[Value], weight: Tree, floats: Tree
    ) -> tuple[Tree, Sequence[Addend]]:
        parameters = self.parameters if floats is None else eqx.combine(floats, self.parameters)
        addends = replace(self, parameters=parameters).addends(
            step._replace(weight=weight), operands
        )
        return [addend.sources() for addend in addends], addends


@dataclass(frozen=True)
class Sweep:
    """A circuit's passes in one arithmetic. `weights` has a pytree of arrays for each fold."""

    schedule: Schedule
    arithmetic: Arithmetic
    weights: list[Tree]

    def up(self) -> Store:
        """Every node's value."""

        def evaluate(step: Step, operands: list[Value], _: None) -> tuple[dict[int, Value], None]:
            return {VALUE: self.arithmetic.value(step, operands)}, None

        store = {(OUTSIDE, VALUE): self.arithmetic.one()}
        for number, stage in enumerate(self.schedule.stages):
            store |= self._run(number, store, self.schedule.of_operands(stage), evaluate)[0]
        return store

    def down(self, values: Store, to_root: Value) -> Store:
        """The values, and every node's environment. `to_root` is that of the root."""

        def pull(step: Step, read: list[Value], _: None) -> tuple[dict[int, Value], None]:
            edges, value, *operands = read
            incoming = map_numbers(self._sum_of_edges, edges)
            environment, edges = self.arithmetic.pull(step, incoming, value, operands)
            return {ENVIRONMENT: environment, **dict(enumerate(edges))}, None

        store = values | {(OUTSIDE, 0): to_root}
        for number, stage in reversed(list(enumerate(self.schedule.stages))):
            reads = [self.schedule.of_readers(stage), self.schedule.of_nodes(stage.nodes, VALUE)]
            reads += self.schedule.of_operands(stage)
            store |= self._run(number, store, reads, pull, reverse=True)[0]
        return store

    def gradient(self, store: Store, is_counted: Array, totals: tuple[list[Tree], Tree]) -> Tree:
        """`totals` by weights and by parameters, plus the gradient of the rows that count.

        A total that is None is not wanted.
        """
        by_weights = list(totals[0])
        by_parameters = totals[1]
        folded = self.schedule.folded
        # Nodes that have no weight share one identity, and only they repeat a place.
        is_unique = len(set(folded.places.values())) == len(folded.places)

        def add(step: Step, read: list[Value], totals: Tree) -> tuple[dict[int, Tree], Tree]:
            factors = is_counted & ~step.is_idle[:, None]
            environment = map_numbers(lambda number: multiplied(number, factors), read[0])
            to_weight, to_parameters = self.arithmetic.gradient(step, environment, read[1:])
            by_parameters = _map_wanted(jnp.add, totals[1], to_parameters)
            if totals[0] is None:
                return {VALUE: to_weight}, (None, by_parameters)
            places = jnp.where(step.is_idle, -1, step.places)
            return {}, (_scattered(totals[0], places, to_weight, is_unique), by_parameters)

        # A loop adds to its fold's total as it goes. Single steps are small, and share one scatter.
        waiting = defaultdict(list)
        for number, stage in enumerate(self.schedule.stages):
            is_loop = len(stage.nodes) > 1
            carry = by_weights[stage.fold] if is_loop else None, by_parameters
            results, (total, by_parameters) = self._run(
                number, store, self._around(stage), add, carry
            )
            if is_loop:
                by_weights[stage.fold] = total
            else:
                waiting[stage.fold].append((stage, results[number, VALUE]))
        for fold, pairs in waiting.items():
            stages, parts = zip(*pairs, strict=True)
            places = np.array([folded.places[n][1] for s in stages for n in s.nodes[0]], np.int32)
            by_weights[fold] = _scattered(
                by_weights[fold], places, concatenated(list(parts)), is_unique
            )
        return by_weights, by_parameters

    def change(
        self, store: Store, by_weights: list[Tree], by_parameters: Tree, zero: Array
    ) -> Array:
        """Each row's tangent, added to `zero` (rows,), for these of the weights and parameters."""

        def add(by_fold: Tree, step: Step, read: list[Value], total: Array) -> tuple[dict, Array]:
            tangents = _gather(by_fold, step.places), by_parameters
            parts = self.arithmetic.change(step, read[0], read[1:], tangents)
            return {}, total + jnp.where(step.is_idle[:, None], 0, parts).sum(0)

        total = zero
        for number, stage in enumerate(self.schedule.stages):
            body = partial(add, by_weights[stage.fold])
            total = self._run(number, store, self._around(stage), body, total)[1]
        return total

    def read(self, store: Store, nodes: Sequence[int], role: int = VALUE) -> Value:
        """The values or the environments of some nodes of one width."""
        read = self.schedule.of_nodes(nodes, role)
        return _gather(self._pool(store, read), read.positions)

    def root(self, store: Store) -> Value:
        """The root's value, as a single node."""
        return self.read(store, [self.schedule.folded.root])

    @cached_property
    def _watches(self) -> list[Watch | None]:
        return list(map(self.arithmetic.scaling.watch, self.weights))

    def _around(self, stage: Stage) -> list[Read]:
        """The environments of a stage's nodes, and their operands."""
        return [self.schedule.of_nodes(stage.nodes, ENVIRONMENT), *self.schedule.of_operands(stage)]

    def _sum_of_edges(self, edges: Scaled) -> Scaled:
        """Edges are normalised here, where those to a step's nodes take one launch together."""
        readers = range(edges.mantissa.shape[1])
        return self.arithmetic.total([edges.map(lambda a, n=n: a[:, n]) for n in readers])

    def _pool(self, store: Store, read: Read) -> Value:
        """The arrays of a read, end to end. Zeros stand for those that are yet to be filled."""
        known = next(store[key] for key in read.keys if key in store)

        def blank(key: Key) -> Value:
            size = self.schedule.size(key[0])
            return jax.tree.map(lambda a: jnp.zeros((size, *a.shape[1:]), a.dtype), known)

        return concatenated([store[key] if key in store else blank(key) for key in read.keys])

    def _run(
        self,
        number: int,
        store: Store,
        reads: list[Read],
        body: Callable[[Step, list[Value], Tree], tuple[dict[int, Value], Tree]],
        carry: Tree = None,
        reverse: bool = False,
    ) -> tuple[Store, Tree]:
        """One stage: `results, carry = body(step, what it reads, carry)` for each of its steps."""
        stage = self.schedule.stages[number]
        folded = self.schedule.folded
        steps, lanes = stage.nodes.shape
        described = [(folded.nodes[n].variable or 0, folded.places[n][1]) for n in stage.nodes.flat]
        variables, places = np.array(described, np.int32).T.reshape(2, steps, lanes)
        weights = self.weights[stage.fold], self._watches[stage.fold]
        indices = [read.positions for read in reads]
        rows = np.arange(steps, dtype=np.int32), stage.nodes, variables, places, stage.is_idle

        def run_step(state: tuple[list[Value], Tree], row: tuple) -> tuple[Tree, dict[int, Value]]:
            pools, carry = state
            (position, nodes, variables, places, is_idle), indices = row
            shape = folded.folds[stage.fold].shape
            step = Step(
                shape, stage.side, nodes, variables, places, is_idle, *_gather(weights, places)
            )
            arguments = list(map(_gather_or_zero, pools, reads, indices))
            # Where JAX differentiates a sweep, it then keeps no product, and no term of a sum.
            results, carry = jax.checkpoint(lambda *read: body(step, *read))(arguments, carry)  # pyright: ignore[reportPrivateImportUsage]
            if steps > 1:
                pools = [
                    fed_back(*pair, results, position) for pair in zip(pools, reads, strict=True)
                ]
            return (pools, carry), results

        def fed_back(pool: Value, read: Read, results: dict[int, Value], position: Array) -> Value:
            """A later step of a loop may read what this one has computed."""
            start = position * lanes
            for key in read.keys:
                if key not in store:
                    pool = jax.tree.map(_writer(start), pool, results[key[1]])
                start += self.schedule.size(key[0])
            return pool

        state = [self._pool(store, read) for read in reads], carry
        if steps == 1:
            (_, carry), results = run_step(state, jax.tree.map(lambda a: a[0], (rows, indices)))
        else:
            state = varying_like(state, (self.weights, self.arithmetic.parameters))
            (_, carry), results = jax.lax.scan(run_step, state, (rows, indices), reverse=reverse)
            results = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), results)
        return {(number, role): result for role, result in results.items()}, carry


def by_term(shape: SumShape, weight: Array) -> list[tuple[Term, Array]]:
    """Each term of a sum, with its part Wᵢ of W = [W₁ … Wₙ] as a tensor (nodes, width, …)."""
    parts = jnp.split(weight, np.cumsum([term.columns for term in shape.terms[:-1]], dtype=int), 2)
    return [
        (term, part.reshape(*part.shape[:2], *term.column_shape))
        for term, part in zip(shape.terms, parts, strict=True)
    ]


def map_numbers(function: Callable[..., Tree], *values: Value) -> Tree:
    """`jax.tree.map`, with whole `Scaled` numbers for leaves."""
    return jax.tree.map(function, *values, is_leaf=lambda node: isinstance(node, Scaled))


def multiplied(number: Scaled, factors: Array) -> Scaled:
    """Times plain factors on the leading axes, each of which is zero or near 1."""
    factors = factors.reshape(*factors.shape, *[1] * (number.mantissa.ndim - factors.ndim))
    return number._replace(mantissa=number.mantissa * factors)


def concatenated(values: list[Value]) -> Value:
    """Along the axis of nodes."""
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *values)


def lost_rows(values: Tree) -> Array:
    """(rows,): where any node of any of these numbers is flagged."""
    numbers = jax.tree.leaves(values, is_leaf=lambda node: isinstance(node, Scaled))
    flags = [
        number.watch.is_lost.reshape(number.exponent.shape[:2])
        for number in numbers
        if number.watch
    ]
    return reduce(jnp.logical_or, [by_node.any(0) for by_node in flags], jnp.zeros(1, bool))


def _gather(tree: Tree, index: np.ndarray | Array) -> Tree:
    """`take`, as a slice where that is enough, which XLA fuses into whatever reads it."""
    if isinstance(index, np.ndarray) and index.min() >= 0:
        flat = index.ravel().tolist()
        stride = max(flat[min(1, len(flat) - 1)] - flat[0], 1)
        if flat == list(range(flat[0], flat[-1] + 1, stride)):

            def sliced(array: Array) -> Array:
                part = jax.lax.slice_in_dim(array, flat[0], flat[-1] + 1, stride)
                return part.reshape(*index.shape, *array.shape[1:])

            return jax.tree.map(sliced, tree)
    return take(tree, index)


def _scattered(totals: Tree, places: np.ndarray | Array, parts: Tree, is_unique: bool) -> Tree:
    """The totals, with the parts added at their places. −1 stands for none."""

    def add(total: Array, part: Array) -> Array:
        if isinstance(places, np.ndarray) and np.array_equal(places, np.arange(len(total))):
            return total + part
        beyond = len(total) + np.arange(len(part), dtype=np.int32)
        at = total.at[jnp.where(places < 0, beyond, places)]
        return at.add(part, mode="drop", unique_indices=is_unique)

    return jax.tree.map(add, totals, parts)


def _gather_or_zero(pool: Value, read: Read, index: np.ndarray | Array) -> Value:
    gathered = _gather(pool, index)
    if read.positions.min() >= 0:
        return gathered
    return map_numbers(lambda number: multiplied(number, jnp.asarray(index >= 0)), gathered)


def _writer(start: Array) -> Callable[[Array, Array], Array]:
    return lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, start, 0)


def _map_wanted(function: Callable[[Array, Array], Array], totals: Tree, parts: Tree) -> Tree:
    def add(total: Array | None, part: Array) -> Array | None:
        return None if total is None else function(total, part)

    return jax.tree.map(add, totals, parts, is_leaf=lambda node: node is None)
