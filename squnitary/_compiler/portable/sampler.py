"""The portable back end's `draw`: a marginal of the evidence, and then one walk over the tape.

`lower/tape.py` describes the walk. To draw from |vᵀℓ(x)|² at a sum, let U = Wᵀv be the matrix that
joins its operands, whose own matrices are A and B = LL†. With the right operand integrated out, the
left one is a mixture over the columns c of UL, with the masses cᵀ A c̄. So the walk picks a column,
draws the left operand with it, and then draws the right operand with Uᵀ ℓ(x).

An operation learns its node only at run time, so it pads that node to the largest shape. Only the
direction of a vector matters to a draw.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler.blocks import for_tiles, rows_of, with_rows
from squnitary._compiler.evidence import (
    Evidence,
    Given,
    as_matrices,
    features,
    fitted,
    nothing_given,
    take,
    transformed,
    with_roots,
)
from squnitary._compiler.lower.nodes import LEFT, ONE, RESULT, RIGHT, InputShape, is_one_hot
from squnitary._compiler.lower.schedule import ENVIRONMENT, VALUE
from squnitary._compiler.lower.tape import ACROSS, DOWN, DRAW, IDLE, UP, Instruction, record
from squnitary._compiler.numbers import Scaled, einsum, scaled, where
from squnitary._compiler.portable.contractions import Scaling
from squnitary._compiler.portable.matrices import Marginal, Marginals, Matrices
from squnitary._compiler.portable.operations import Run, root_of
from squnitary._compiler.portable.sweep import Step, Store, Sweep, by_term, lost_rows, multiplied
from squnitary._compiler.portable.vectors import Vectors
from squnitary._compiler.program import BackEnd, Drawn, Program
from squnitary._compiler.quadrature import grid, pick, quantile, scaled_quadrature
from squnitary._jax import Tree
from squnitary.bases import Basis, Categorical
from squnitary.circuit.properties import witnesses

_SHARE = 0.6  # of the memory for a block. Every block repeats all the launches of the walk
_COMPONENT_ROWS = 16, 256  # the fewest and the most that a component draws at once
_SHALLOW = 24  # a stack that costs less to copy than a launch does
_BASES_AT_ONCE = 4  # drawing from more than these costs more than waiting for the host to choose

Answer = tuple[Array, Array, Array]  # a `Drawn`, with the rows first


def draw(
    back_end: BackEnd,
    program: Program,
    given: Given,
    choices: Array,
    noise: Array,
    unconditional: bool,
) -> Drawn:
    """The stacks hold some components one after the other, and `choices` picks each row's.

    `unconditional` promises that every variable is missing and free.
    """
    count = program.components
    stacked = program.by_component(count)
    rows = len(choices)

    def of_component(number: Array | int, given: Given, noise: Array) -> Answer:
        run = Run(back_end, take(stacked, number), Marginals, share=_SHARE)
        return _draw(run._replace(kind=Vectors) if unconditional else run, given, noise)

    def draw_tile(answer: Answer, tile: Array) -> Answer:
        return with_rows(
            answer, tile, of_component(choices[tile[0]], *rows_of((given, noise), tile))
        )

    if count == 1 or not rows:
        values, value, exponent = of_component(0, given, noise)
        return Drawn(values.T, value, exponent)
    # Half a tile is wasted for each component, so tiles are well below their average share.
    size = min(int(np.clip(1 << (rows // (4 * count)).bit_length(), *_COMPONENT_ROWS)), rows)
    values = jnp.zeros((rows, program.circuit.num_variables), program.real_dtype)
    blank = values, values[:, 0], jnp.zeros(rows, jnp.int32)
    is_here = (choices >= 0) & (choices < count)
    values, value, exponent = for_tiles(is_here, size, draw_tile, blank, groups=choices)
    return Drawn(values.T, value, exponent)


def _draw(run: Run, given: Given, noise: Array) -> Answer:
    """Of one component. `run` is in `Vectors` if nothing is given."""
    program = run.program
    if run.kind is Vectors and given.has_drifted is not None:  # the two walks differ
        free = run._replace(program=replace(program, unitary=False))
        draws = [
            partial(_draw, way, given._replace(has_drifted=None), noise) for way in (free, run)
        ]
        return jax.lax.cond(given.has_drifted[0], *draws)

    def answer(part: tuple[Given, Array], scaling: Scaling) -> tuple[Answer, Array | None]:
        given, noise = part
        rows = noise.shape[1]
        walk = _Walk(run, scaling, given._replace(evidence=with_roots(given.evidence)), noise)
        root = jnp.ones(1, noise.dtype), jnp.zeros(1, jnp.int32)
        is_lost = None  # without evidence, unitary weights lose only what is never drawn
        if run.kind is Marginals or not program.unitary:
            sweep = run.sweep(given, scaling)
            if run.kind is Vectors:
                sweep = run._replace(kind=Matrices).sweep(nothing_given(program), scaling)
            store = sweep.up()
            root, is_lost = root_of(sweep, store)
            is_lost = jnp.broadcast_to(is_lost | walk.weigh_by(sweep, store), rows)
        value, exponent = (jnp.broadcast_to(array, rows) for array in root)
        return (walk.values().T, value, exponent), is_lost

    return run.by_rows(answer, (given, noise), passes=2)


class _Table:
    """Numbers of several shapes, padded to one. A key picks one, and any other key gives zero."""

    def __init__(self, scaling: Scaling, parts: list[tuple[Scaled, dict[int, int]]]) -> None:
        """Each part is a stack of numbers, with the index of each of its keys."""
        self._scaling = scaling
        self._stacks = [stack._replace(watch=None) for stack, _ in parts]
        self.shape = tuple(np.max([stack.mantissa.shape[1:] for stack, _ in parts], 0).tolist())
        self._places = np.full((max(max(keys) for _, keys in parts) + 3, 2), -1, np.int32)
        for number, (_, indices) in enumerate(parts):
            self._places[[key + 1 for key in indices]] = [(number, i) for i in indices.values()]

    def __getitem__(self, key: Array) -> Scaled:
        part, index = take(self._places, key + 1)
        found = [_padded(self._scaling, take(stack, index), self.shape) for stack in self._stacks]
        chosen = multiplied(found[0], part == 0)
        for number, other in enumerate(found[1:], 1):
            chosen = where(part == number, other, chosen)
        return chosen


class _Integrals(NamedTuple):
    """For each term, by its key: the matrix A, the factor L, and the diagonal of B."""

    lefts: _Table
    right_factors: _Table
    right_diagonals: _Table


class _State(NamedTuple):
    """Vectors are (rows, width), and the stacks have one for each depth."""

    current: Scaled
    entered: Scaled  # the stack of each sum's v
    chosen: Scaled  # the same, but zero in the rows that did not choose the present term
    lefts: Scaled  # the stack of the left operands' ℓ
    values: Array  # (variables, rows), as they were when the present run of steps began


class _Walk:
    """The walk for one block of rows. Term t of node n has the *key* n · `_terms` + t."""

    def __init__(self, run: Run, scaling: Scaling, given: Given, noise: Array) -> None:
        self._run = run._replace(kind=Vectors)
        self._scaling = scaling
        self._given = given
        self._noise = noise
        folded = self._folded = run.program.folded
        self._width = max(folded.widths)
        self._terms = max(len(node.terms) for node in folded.nodes)
        self._variables = np.array([node.variable or 0 for node in folded.nodes], np.int32)
        self._integrals: _Integrals | None = None
        inputs = []
        tensors: dict[str, list[tuple[Scaled, dict[int, int]]]] = {}  # by the ports of their kind
        for fold, weight in zip(folded.folds, run.program.fold_weights(), strict=True):
            places = {node: folded.places[node][1] for node in fold.nodes}
            if isinstance(fold.shape, InputShape):
                inputs.append((scaling.of(weight, 1), places))
                continue
            for number, (term, tensor) in enumerate(by_term(fold.shape, weight)):
                keys = {node * self._terms + number: place for node, place in places.items()}
                tensors.setdefault(term.kind.ports, []).append((scaling.of(tensor, 1), keys))
        self._inputs = _Table(scaling, inputs)
        self._tensors = {ports: _Table(scaling, parts) for ports, parts in tensors.items()}

    def weigh_by(self, sweep: Sweep, store: Store) -> Array:
        """Take the operands' matrices from a sweep, in place of I. Gives the rows that are lost."""
        flagged = []

        def table(side: int, function: Callable[[Scaled], Scaled]) -> _Table:
            def of_nodes(nodes: list[int]) -> Scaled:
                value = sweep.read(store, nodes)
                flagged.append(
                    (value.matrix if isinstance(value, Marginal) else value).normalised()
                )
                return function(flagged[-1])

            operands = {
                index * self._terms + number: operand
                for index, node in enumerate(self._folded.nodes)
                for number, operand in enumerate(node.operands[side::2])
            }
            return self._table_of(operands, of_nodes)

        if self._terms:
            lefts = table(0, lambda matrix: matrix)
            self._integrals = _Integrals(lefts, table(1, _factor), table(1, _diagonal))
        return lost_rows(flagged)

    def values(self) -> Array:
        """(variables, rows), with what was missing drawn."""
        tape = record(self._folded)
        operations = {DOWN: self._down, UP: self._up, ACROSS: self._across}

        def step(state: _State, instructions: Array) -> tuple[_State, Array]:
            drawn = []
            for operation, fields in zip(tape.pattern, instructions, strict=True):
                at = Instruction(*fields)
                if operation == DRAW:
                    new, value = self._draw(state, at)
                    drawn.append(value)
                else:
                    new = operations[operation](state, at)
                state = _unless_idle(at, state, new)
            return state, jnp.stack(drawn)

        def run(state: _State, part: Tree) -> tuple[_State, None]:
            state, drawn = jax.lax.scan(step, state, part[0])
            nodes = part[0][:, np.flatnonzero(np.equal(tape.pattern, DRAW)).astype(np.int32), 0]
            # Of the visits to a variable, at most one has drawn it. The others give −inf.
            new = jnp.full_like(state.values, -np.inf).at[take(self._variables, nodes)].max(drawn)
            state = state._replace(values=jnp.where(new > -np.inf, new, state.values))
            if self._terms > 1:
                at = Instruction(*part[1])
                state = _unless_idle(at, state, self._redraw(state, at))
            return state, None

        depths = 1 + Instruction(*tape.steps.T).depth.max()
        stack = self._unit().map(lambda array: jnp.broadcast_to(array, (depths, *array.shape)))
        start = _State(self._unit(), stack, stack, stack, self._given.evidence.values)
        return jax.lax.scan(run, start, (tape.steps, tape.redraws))[0].values

    def _down(self, state: _State, at: Instruction) -> _State:
        """Choose one column of one term. It is the left operand's v, and zero in other terms."""
        v = state.current
        if self._terms > 1:
            v = where(at.term > 0, take(state.entered, at.depth), v)
            state = state._replace(entered=_pushed(state.entered, at.depth, v))
        keys = at.node * self._terms + jnp.arange(self._terms, dtype=jnp.int32)
        columns, masses = jax.vmap(partial(self._columns, v))(keys)
        masses = jax.lax.collapse(masses.shared((0, 2)).mantissa.real.clip(min=0).mT, 0, 2)
        index, _ = pick(masses, self._noise[at.noise])
        term, column = jnp.divmod(index, self._width) if self._terms > 1 else (0, index)
        columns = take(columns, at.term if self._terms > 1 else 0)
        left = columns.map(lambda a: jnp.take_along_axis(a, column[:, None, None], 1, mode="clip"))
        left = left.map(lambda array: array[:, 0])
        if self._integrals is None:  # the mass is then the column's squared length
            mass = jnp.take_along_axis(masses, index[None], 0, mode="clip")[0]
            left = multiplied(left, jnp.where(mass > 0, jax.lax.rsqrt(mass), 0))
        else:
            key = at.node * self._terms + at.term
            left = _where_alive(left, self._fitted(_diagonal(self._integrals.lefts[key])))
        if self._terms > 1:
            left = multiplied(left, term == at.term)
            v = multiplied(v, term == at.term)
        left = self._direction(left, rescaled=self._integrals is not None)
        return state._replace(current=left, chosen=_pushed(state.chosen, at.depth, v))

    def _columns(self, v: Scaled, key: Array) -> tuple[Scaled, Scaled]:
        """For one term: the columns (rows, columns, width) of UL, and their masses."""
        shape = len(v.mantissa), self._width, self._width
        parts = []
        for ports, tensors in self._tensors.items():
            _, left, right = ports
            size = tensors.shape[-1]
            factor = self._scaling.constant(jnp.eye(size, dtype=v.mantissa.dtype)[None], 1)
            if self._integrals is not None:
                factor = _padded(
                    self._scaling, self._integrals.right_factors[key], (None, size, None)
                )
            operands = [tensors[key], self._fitted(v, tensors.shape[0]), factor]
            axes = "".join(dict.fromkeys(ports))
            if self._integrals is None and left != right:  # L = I, so the columns are those of U
                part = einsum(f"{axes},bk->b{right}{left}", *operands[:2])
            else:
                part = einsum(f"{axes},bk,b{right}c->bc{left}", *operands)
            parts.append(_padded(self._scaling, part, shape))
        columns = reduce(Scaled.plus, parts)
        if self._integrals is None:
            return columns, columns.times(columns.conj()).sum((2,))
        matrix = _padded(self._scaling, self._integrals.lefts[key], (None, *shape[1:]))
        return columns, einsum("bci,biI->bcI", columns, matrix).times(columns.conj()).sum((2,))

    def _across(self, state: _State, at: Instruction) -> _State:
        """The right operand's v, once the left one's ℓ is known."""
        key = at.node * self._terms + at.term
        v = self._contract(key, (LEFT, state.current), (RESULT, take(state.chosen, at.depth)))
        if self._integrals is not None:
            v = _where_alive(v, self._fitted(self._integrals.right_diagonals[key]))
        v = self._direction(v, rescaled=self._integrals is not None)
        return state._replace(current=v, lefts=_pushed(state.lefts, at.depth, state.current))

    def _up(self, state: _State, at: Instruction) -> _State:
        left = take(state.lefts, at.depth)
        value = self._contract(at.node * self._terms, (RIGHT, state.current), (LEFT, left))
        return state._replace(current=self._direction(value))

    def _contract(self, key: Array, *known: tuple[int, Scaled]) -> Scaled:
        """The vector at the third port of a term, from two ports with their vectors."""
        [third] = {RESULT, LEFT, RIGHT} - {port for port, _ in known}
        parts = []
        for ports, tensors in self._tensors.items():
            sizes = dict(zip(dict.fromkeys(ports), tensors.shape, strict=True))
            a, b = (ports[port] for port, _ in known)
            first, second = (self._fitted(v, sizes[ports[port]]) for port, v in known)
            part = einsum(
                f"b{a},{''.join(sizes)},b{b}->b{ports[third]}", first, tensors[key], second
            )
            parts.append(self._fitted(part))
        return reduce(Scaled.plus, parts)

    def _draw(self, state: _State, at: Instruction) -> tuple[_State, Array]:
        """Draw from |vᵀℓ(x)|², and go on with ℓ(x). Gives x too, or −inf where v is zero."""
        variable = take(self._variables, at.node)
        weight = self._inputs[at.node]
        v = self._fitted(state.current, self._inputs.shape[0])
        known = self._given.evidence._replace(values=state.values).of(variable)
        coefficients = einsum("bk,km->bm", v, weight)
        value, functions = self._value(variable, coefficients, known, self._noise[at.noise])
        is_lookup = known.roots is None and all(map(is_one_hot, self._folded.circuit.bases))
        if is_lookup:
            states = value.astype(jnp.int32)
            vector = weight.map(lambda array: take(array.T, states))
        else:
            vector = einsum("bm,km->bk", self._scaling.of(functions, 1), weight)
        vector = self._direction(vector, rescaled=not is_lookup)
        if any(ONE in node.operands for node in self._folded.nodes):
            vector = where(at.node == ONE, self._unit(), vector)
        is_drawn = at.node > ONE
        if self._terms > 1:
            is_drawn &= (v.mantissa != 0).any(1)
        return state._replace(current=vector), jnp.where(is_drawn, value, -np.inf)

    def _value(
        self, variable: Array, coefficients: Scaled, known: Evidence, level: Array
    ) -> tuple[Array, Array]:
        """x (rows,) and φ(x), for one variable, or for one in each row."""
        bases = self._folded.circuit.bases
        states = max((basis.size for basis in bases if is_one_hot(basis)), default=1)
        bases = [Categorical(states) if is_one_hot(basis) else basis for basis in bases]
        numbers = {basis: number for number, basis in enumerate(dict.fromkeys(bases))}
        number = take(np.array([numbers[basis] for basis in bases], np.int32), variable)
        draws = [partial(_quantile, self._scaling, b, coefficients, known, level) for b in numbers]
        if len(draws) > _BASES_AT_ONCE and not number.ndim:
            return jax.lax.switch(number, draws)
        value, functions = draws[0]()
        for other, draw_other in enumerate(draws[1:], 1):
            other_value, other_functions = draw_other()
            value = jnp.where(number == other, other_value, value)
            functions = jnp.where((number == other)[..., None], other_functions, functions)
        return value, functions

    def _redraw(self, state: _State, at: Instruction) -> _State:
        """Restore the interference between a sum's terms, by drawing one witness again.

        With a witness integrated out the terms do not interfere, so the walk picked one as in a
        mixture. That got every other variable right. Given those, vᵀℓ = cᵀφ(x) in the witness x,
        and a pass down from the sum finds c.
        """
        folded = self._folded
        by_layer = witnesses(folded.circuit)
        forks = [index for index, node in enumerate(folded.nodes) if node.layer in by_layer]
        masks = np.zeros((len(forks), folded.circuit.num_variables), bool)
        for mask, fork in zip(masks, forks, strict=True):
            mask[list(by_layer[folded.nodes[fork].layer or 0])] = True
        is_witness = ((np.array(forks, np.int32) == at.node)[:, None] & masks).any(0)
        candidates = jnp.broadcast_to(is_witness[:, None] & self._given.free, state.values.shape)
        witness = jax.lax.argmax(candidates, 0, jnp.int32)

        def sweep_at(values: Array) -> Sweep:
            evidence = self._given.evidence._replace(values=values)
            seed = at.node, take(state.entered, at.depth)
            arithmetic = _FromOneNode(self._scaling, self._run.program.dtype, evidence, seed=seed)
            planned = self._run.schedule(Scaling.ENTRYWISE)
            return Sweep(planned, arithmetic, self._run.program.fold_weights())

        sweep = sweep_at(state.values)
        store = sweep.down(sweep.up(), multiplied(sweep.arithmetic.one(), jnp.zeros(1, bool)))
        parts = []
        for fold, weight in zip(folded.folds, sweep.weights, strict=True):
            if isinstance(fold.shape, InputShape):
                is_read = (self._variables[fold.nodes][:, None] == witness) & candidates.any(0)
                slopes = multiplied(sweep.read(store, fold.nodes, ENVIRONMENT), is_read)
                weight = self._scaling.of(weight[: len(fold.nodes)], 1)
                part = einsum("nbk,nkm->bm", slopes._replace(watch=None), weight).normalised()
                parts.append(self._fitted(part, self._inputs.shape[1]))
        level = self._noise[at.noise]
        unknown = Evidence(jnp.full_like(level, jnp.nan))
        coefficients = reduce(Scaled.plus, parts)
        value, _ = self._value(witness, coefficients, unknown, level)
        is_changed = np.arange(len(state.values), dtype=np.int32)[:, None] == witness
        values = jnp.where(is_changed & (coefficients.mantissa != 0).any(1), value, state.values)
        sweep = sweep_at(values)
        store = sweep.up()
        vectors = self._table_of(
            {n: n for n in forks}, lambda nodes: sweep.read(store, nodes, VALUE)
        )
        return state._replace(current=self._direction(vectors[at.node]), values=values)

    def _table_of(self, nodes: dict[int, int], read: Callable[[list[int]], Scaled]) -> _Table:
        """For each key, what `read` gives for its node. That takes nodes of one width."""
        by_width: dict[int, list[int]] = {}
        for key, node in nodes.items():
            by_width.setdefault(self._folded.widths[node], []).append(key)
        parts = [
            (read([nodes[key] for key in keys]), {key: index for index, key in enumerate(keys)})
            for keys in by_width.values()
        ]
        return _Table(self._scaling, parts)

    def _unit(self) -> Scaled:
        """The vector (1, 0, …): the root's v, and the constant's ℓ."""
        ones = jnp.ones((self._noise.shape[1], 1), self._run.program.dtype)
        return self._direction(self._scaling.constant(ones, 1))

    def _fitted(self, vector: Scaled, width: int | None = None) -> Scaled:
        """(rows, width), by default at the full width."""
        return _padded(self._scaling, vector, (None, width or self._width))

    def _direction(self, vector: Scaled, rescaled: bool = True) -> Scaled:
        """At the full width, and without an exponent that all its units share.

        Rescaling takes a launch. It can be left to the next operation after a lookup, as in the
        sweep, and wherever unitary weights have no evidence: they draw nothing so unlikely that one
        operation would shrink a vector by much.
        """
        vector = self._fitted(vector)
        if self._scaling is Scaling.ENTRYWISE:
            return vector.normalised()
        mantissa = vector.normalised().mantissa if rescaled else vector.mantissa
        return Scaled(mantissa, jnp.zeros((len(mantissa), 1), jnp.int32))


@dataclass(frozen=True)
class _FromOneNode(Vectors):
    """The pass down starts at a node that is known only at run time, with a given environment."""

    seed: Tree = None

    def pull(
        self, step: Step, incoming: Scaled, value: Scaled, operands: list[Scaled]
    ) -> tuple[Scaled, list[Scaled]]:
        node, v = self.seed
        v = _padded(self.scaling, v, (None, step.shape.width)).map(lambda array: array[None])
        incoming = where(step.nodes == node, self.scaling.converted(v, 2), incoming)
        return super().pull(step, incoming, value, operands)


def _unless_idle(at: Instruction, old: _State, new: _State) -> _State:
    """An idle operation changes nothing else, since it pushes only to depth 0."""
    return new._replace(current=where(at.node == IDLE, old.current, new.current))


def _quantile(
    scaling: Scaling, basis: Basis, coefficients: Scaled, known: Evidence, level: Array
) -> tuple[Array, Array]:
    """The quantile of |cᵀφ(x)|² within the bounds. x stays as it is if it is known."""
    amplitudes = _padded(scaling, coefficients, (None, basis.size))
    root = None if known.roots is None else as_matrices(known.roots, basis)
    if root is not None:  # the variable's operator O has been measured, which leaves √O c
        whole = transformed(jnp.eye(basis.size, dtype=root.dtype)[:, None], root.mT)
        amplitudes = einsum("bm,mbM->bM", amplitudes, scaling.of(whole, 0))
    points = grid(basis, known)
    weights = points.weights
    if not is_one_hot(basis):
        functions, weights, _ = scaled_quadrature(basis, points)
        amplitudes = einsum("bm,bgm->bg", amplitudes, scaling.of(functions, 1))
    masses = amplitudes.times(amplitudes.conj())
    if known.restricts or not is_one_hot(basis):  # the states that count may trail far behind
        exponents = known.allowed_exponents if points.edges is None else None
        exponents = 0 if exponents is None else fitted(exponents.mT, weights.shape[-1])
        amplitudes = scaled(amplitudes.mantissa, exponent=amplitudes.exponent)
        masses = amplitudes.times(amplitudes.conj()).times(scaled(weights, exponent=exponents))
    masses = masses.shared((1,)).mantissa.real
    value = jnp.where(jnp.isnan(known.values), quantile(points, masses.T, level), known.values)
    functions = features(basis, value)[0].astype(coefficients.mantissa.dtype)
    functions = functions if root is None else transformed(functions, root)
    return value, fitted(functions, coefficients.mantissa.shape[1])


def _pushed(stack: Scaled, depth: Array, vector: Scaled) -> Scaled:
    depths = len(stack.mantissa)
    if depths <= _SHALLOW:  # XLA fuses a selection into whatever reads it, but never a write
        return where(
            np.arange(depths, dtype=np.int32) == depth, vector.map(lambda a: a[None]), stack
        )
    write = jax.lax.dynamic_update_index_in_dim
    return jax.tree.map(lambda old, new: write(old, new, depth, 0), stack, vector)


def _padded(scaling: Scaling, number: Scaled, shape: Sequence[int | None]) -> Scaled:
    """Cut or filled up with zeros to a shape. None keeps an axis as it is."""

    def resized(array: Array) -> Array:
        pairs = zip(shape, array.shape, strict=True)
        return jax.lax.pad(array, array.dtype.type(0), [(0, (n or m) - m, 0) for n, m in pairs])

    is_entrywise = scaling is Scaling.ENTRYWISE
    return Scaled(
        resized(number.mantissa), resized(number.exponent) if is_entrywise else number.exponent
    )


def _diagonal(matrix: Scaled) -> Scaled:
    return matrix.map(lambda array: jnp.diagonal(array, axis1=-2, axis2=-1))


def _where_alive(v: Scaled, diagonal: Scaled) -> Scaled:
    """Nothing bounds v at a unit that the evidence makes zero, so it could crowd out the others."""
    return multiplied(v, diagonal.mantissa.real > 0)


def _factor(matrix: Scaled) -> Scaled:
    """L with LL† = R, by Cholesky with pivoting, since R has rank 1 where nothing is missing."""
    # R = DCD with a diagonal D of powers of two. Then L is D times the factor of C.
    halves = ((_diagonal(matrix).exponent + 1) >> 1)[..., None]
    hermitian = matrix.at(halves + halves.mT).mantissa

    def diagonal(rest: Array) -> Array:
        return jnp.diagonal(rest, axis1=-2, axis2=-1).real

    # Relative to each unit's own size: one that trails here may lead in the other operand.
    negligible = 4 * jnp.finfo(hermitian.dtype).eps * jnp.abs(diagonal(hermitian))

    def eliminate(rest: Array, _: None) -> tuple[Array, Array]:
        left_over = jnp.where(diagonal(rest) > negligible, diagonal(rest), 0)
        pivot = left_over.max(-1, keepdims=True)
        column = jnp.take_along_axis(rest, left_over.argmax(-1)[..., None, None], -1)[..., 0]
        column *= jnp.where(pivot > 0, jax.lax.rsqrt(pivot), 0)
        # A pivot that is only rounding would give the other units more than they have left.
        column = jnp.where(jnp.square(jnp.abs(column)) > 2 * (left_over + negligible), 0, column)
        return rest - column[..., None] * column[..., None, :].conj(), column

    _, columns = jax.lax.scan(eliminate, hermitian, length=hermitian.shape[-1])
    exponent = jnp.broadcast_to(halves, matrix.exponent.shape)
    return Scaled(jnp.moveaxis(columns, 0, -1), exponent).normalised()
