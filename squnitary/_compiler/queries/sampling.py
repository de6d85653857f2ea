"""Exact samples, with or without evidence, in one walk over the circuit.

A row's draw depends only on the key and the row's number, not on how the batch is divided.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary import _planar
from squnitary._compiler.emit import doubt, sweep
from squnitary._compiler.emit.arithmetic import Given
from squnitary._compiler.emit.choices import WithEvidence, WithoutEvidence
from squnitary._compiler.emit.evidence import Evidence, square_roots
from squnitary._compiler.emit.grams import Grams
from squnitary._compiler.emit.marginals import Marginals
from squnitary._compiler.emit.sampler import Walk, run_tape
from squnitary._compiler.emit.scaled import Scaled, log_sum
from squnitary._compiler.emit.tiles import Tile, for_tiles
from squnitary._compiler.emit.unit_scaled import as_matrix
from squnitary._compiler.emit.vectors import Vectors
from squnitary._compiler.lower.folds import with_own_weights
from squnitary._compiler.lower.nodes import InputShape
from squnitary._compiler.lower.plans import Loop, Plan, sweep_loops
from squnitary._compiler.lower.schedule import schedule
from squnitary._compiler.lower.tape import record
from squnitary._compiler.queries import norm, rescue
from squnitary._compiler.queries.blocks import by_blocks, rows_of
from squnitary._compiler.queries.marginal import log_marginal_of
from squnitary._compiler.queries.masked_work import MaskedWork
from squnitary._compiler.queries.program import Components, Program
from squnitary._compiler.queries.request import Request, to_given

_SORTED_ROWS = 8192  # of a mixture at a time: each tile searches them all for its own
_TILE_ROWS = 16, 256  # the fewest and the most that a component draws at once

Draw = Callable[[Program, Array, Array, Any], Array]


@jax.jit
def sample(source: tuple[Components, Array], numbers: Array) -> Array:
    """(rows, variables), for a model with a key, and the rows' numbers."""
    components, key = jax.lax.stop_gradient(source)
    if len(components.programs) == 1:
        return _sample(components.programs[0], key, numbers, None)
    logs = jnp.concatenate([components.log_probabilities(group) for group in components.groups])
    return _from_components(components, _sample, key, logs[:, None], numbers, None)


@jax.jit
def complete(source: tuple[Components, Array], rows: tuple[Request, Array]) -> tuple[Array, Array]:
    """(rows, variables) with what was missing drawn, and the log evidence."""
    components, key = jax.lax.stop_gradient(source)
    request, numbers = rows
    given, is_valid = to_given(components, jax.lax.stop_gradient(request))
    if len(components.programs) == 1:
        drawn, log_evidence = _complete(components.programs[0], key, numbers, given)
    else:
        logs = components.log_terms(lambda program: log_marginal_of(program, given))
        log_evidence = log_sum(logs)
        drawn = _from_components(
            components, lambda *arguments: _complete(*arguments)[0], key, logs, numbers, given
        )
    log_evidence = jnp.where(is_valid, request.with_factor(log_evidence), jnp.nan)
    drawn = jnp.where((log_evidence > -jnp.inf)[:, None], drawn, jnp.nan)
    drawn = jnp.where(jnp.isnan(given.evidence.values.T), drawn, request.x)  # x may be more precise
    return jnp.where(is_valid[:, None], drawn, jnp.nan), log_evidence


def plan_sample(program: Program, batch: int) -> Plan:
    vectors = program.schedule(Vectors(), batch, _tape_size(program))
    return program.plan("sample", batch, vectors, _tape_loops(program, batch))


def plan_complete(program: Program, batch: int, observed: np.ndarray | None = None) -> Plan:
    marginals = program.schedule(Marginals(), batch, _tape_size(program))
    work = MaskedWork(program, marginals, batch, observed)
    return work.plan("complete", work.forward_loops() + _tape_loops(program, batch))


def _sample(program: Program, key: Array, numbers: Array, _: None) -> Array:
    vectors = program.schedule(Vectors(), len(numbers), _tape_size(program))
    weights = program.fold_weights()
    gram_sweep = norm.gram_sweep(program)
    grams = norm.grams_of(program)[0]
    chooser = WithoutEvidence(gram_sweep, grams)
    shape = program.circuit.num_variables, vectors.rows
    given = Given(Evidence(jnp.full(shape, jnp.nan, program.real_dtype)), jnp.ones(shape, bool))

    def block(numbers: Array) -> Array:
        drawn = run_tape(Walk(vectors, weights, given, chooser), _row_keys(key, numbers)).T
        if grams is None or not program.watched:
            return drawn
        root = Grams().root(gram_sweep, given, grams)
        doubted = jnp.broadcast_to(doubt.is_doubted(root, Grams().log_mass(root)), numbers.shape)
        redo = partial(_complete_by_units, program, key)
        return rescue.redo_rows(drawn, doubted, lambda row: redo(row)[0], (given, numbers))

    return by_blocks(block, vectors.rows, numbers)


def _complete(program: Program, key: Array, numbers: Array, given: Given) -> tuple[Array, Array]:
    """The log evidence is that of an unnormalised model."""
    arithmetic = Marginals(given.evidence.restricts)
    marginals = program.schedule(arithmetic, len(numbers), _tape_size(program))
    vectors = schedule(program.folded, Vectors(), marginals.rows, program.target)
    weights = program.fold_weights()
    grams, _ = norm.grams_of(program)

    def block(arguments: tuple[Given, Array]) -> tuple[Array, Array]:
        part, numbers = arguments
        part = part._replace(grams=grams)
        slots = sweep.forward(marginals, weights, part)
        walk = Walk(vectors, weights, _with_roots(part), WithEvidence(marginals, part, slots))
        root = arithmetic.root(marginals, part, slots)
        answer = run_tape(walk, _row_keys(key, numbers)).T, arithmetic.log_mass(root)
        if not program.watched:
            return answer
        redo = partial(_complete_by_units, program, key)
        return rescue.redo_rows(answer, doubt.is_doubted(root, answer[1]), redo, arguments)

    return by_blocks(block, marginals.rows, (given, numbers))


def _complete_by_units(
    program: Program, key: Array, row: tuple[Given, Array]
) -> tuple[Array, Array]:
    """`_complete` for one row in doubt: the same walk, over weights rescaled for that row."""
    given, number = row
    by_units = rescue.sweep_by_units(program, True)
    arithmetic = by_units.arithmetic
    weights = program.fold_weights()
    slots = sweep.forward(by_units, weights, given)
    integrals = {
        width: Scaled(as_matrix(table.value), jnp.zeros_like(table.exponent[:, :1]))
        for width, table in slots.items()
    }
    vectors = schedule(with_own_weights(program.folded), Vectors(), 1, program.target)
    row_weights = arithmetic.row_weights(by_units, weights, given, slots)
    walk = Walk(vectors, row_weights, _with_roots(given), WithoutEvidence(by_units, integrals))
    log_evidence = arithmetic.log_mass(arithmetic.root(by_units, given, slots))
    return run_tape(walk, _row_keys(key, number)).T, log_evidence


def _from_components(
    components: Components, draw: Draw, key: Array, logs: Array, numbers: Array, given: Any
) -> Array:
    """Draw each row from one component, chosen with odds exp(logs), (components, rows or 1)."""
    choice_key, draw_key = jax.random.split(key)
    variables = components.circuits[0].num_variables
    groups = [(len(group.numbers), group.stacked()) for group in components.groups]

    def block(arguments: tuple[Array, Array, Any]) -> Array:
        logs, numbers, given = arguments
        logs = jnp.broadcast_to(logs, (len(logs), len(numbers)))
        choices = jax.vmap(jax.random.categorical, (0, 1))(_row_keys(choice_key, numbers), logs)
        # Half a tile is wasted for each component, so tiles are well below their average share.
        wanted = 1 << (len(numbers) // (4 * len(logs))).bit_length()
        tile_rows = min(int(np.clip(wanted, *_TILE_ROWS)), len(numbers))

        def draw_tile(stacked: Program, drawn: Array, tile: Tile) -> Array:
            assert tile.lanes is not None and tile.rows is not None
            program = jax.tree.map(lambda stack: stack[0], tile.of_lanes(stacked))
            own_numbers, own_given = rows_of((numbers, given), tile.rows[0])
            values = draw(program, draw_key, own_numbers, own_given)
            return drawn.at[tile.rows[0]].set(values, mode="drop")

        drawn = jnp.zeros((len(numbers), variables), components.real_dtype)
        first = 0
        for count, stacked in groups:
            selected = choices == first + jnp.arange(count)[:, None]
            drawn = for_tiles(selected, (1, tile_rows), partial(draw_tile, stacked), drawn)
            first += count
        return drawn

    return by_blocks(block, _SORTED_ROWS, (logs, numbers, given))


def _with_roots(given: Given) -> Given:
    """The evidence as the walk reads it."""
    if given.evidence.operators is None:
        return given
    operators = _planar.join(jnp.moveaxis(given.evidence.operators, -1, 0))
    roots = jnp.moveaxis(_planar.split(square_roots(operators)), 0, -1)
    return given._replace(evidence=given.evidence._replace(roots=roots))


def _row_keys(key: Array, numbers: Array) -> Array:
    return jax.vmap(partial(jax.random.fold_in, key))(numbers)


def _tape_size(program: Program) -> int:
    """Numbers in the registers and the noise of one row."""
    tape = record(program.folded)
    return tape.registers * max(program.folded.widths) + tape.noises


def _tape_loops(program: Program, batch: int) -> list[Loop]:
    folded = program.folded
    instructions = record(folded).instructions
    counts = Counter((each.operation, folded.places[each.node][0]) for each in instructions)
    loops = []
    for (operation, fold), count in counts.items():
        shape = folded.folds[fold].shape
        if operation == "redraw":  # two sweeps up and one down
            vectors = program.schedule(Vectors(), batch)
            flops = sum(loop.flops for loop in sweep_loops("", vectors, 3 * batch))
        elif isinstance(shape, InputShape):
            flops = 8 * batch * shape.width * len(shape.basis.quadrature()[0])
        else:
            flops = 8 * batch * shape.width * shape.columns
        loops.append(Loop(f"tape: {operation}", shape, count, count, 1, count * flops))
    return loops
