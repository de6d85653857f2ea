"""Every missing variable's environment, from one sweep up and one down."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler.emit import doubt, sweep
from squnitary._compiler.emit.arithmetic import Given
from squnitary._compiler.emit.environments import Environments
from squnitary._compiler.emit.operands import MarginalSlots, read_operand
from squnitary._compiler.emit.scaled import log_sum, power_of_two
from squnitary._compiler.emit.steps import Address, Tables
from squnitary._compiler.emit.tiles import Tile
from squnitary._compiler.emit.unit_scaled import matrix_part
from squnitary._compiler.lower.folds import Fold
from squnitary._compiler.lower.nodes import InputShape
from squnitary._compiler.lower.plans import Plan
from squnitary._compiler.lower.schedule import Sweep
from squnitary._compiler.queries import norm, rescue
from squnitary._compiler.queries.blocks import by_blocks
from squnitary._compiler.queries.masked_work import MaskedWork
from squnitary._compiler.queries.program import Components, Program
from squnitary._compiler.queries.request import Request, to_given


class GroupPosterior(NamedTuple):
    """What the components of one circuit say.

    A component's density of a missing variable at t is Σ G · pack(f f†), where f = E φ(t), summed
    over the variable's input nodes.
    """

    responsibilities: Array  # (rows, components): their probabilities given the row
    environments: dict[int, Array]  # G by input fold: (rows, components, nodes, width, width)


class PosteriorRows(NamedTuple):
    log_evidence: Array  # (rows,)
    values: Array  # (rows, variables): NaN where missing, and throughout an impossible row
    groups: list[GroupPosterior]


@jax.jit
def posterior(components: Components, request: Request) -> PosteriorRows:
    given, is_valid = to_given(components, request)
    log_joints = []
    environments = []
    for group in components.groups:
        logs, by_fold = group.map(lambda program: _environments(program, given))
        log_joints.append(components.log_probabilities(group)[:, None] + logs)
        environments.append(jax.tree.map(lambda array: array.swapaxes(0, 1), by_fold))
    log_evidence = jnp.where(is_valid, log_sum(jnp.concatenate(log_joints)), jnp.nan)
    groups = [
        GroupPosterior(jnp.exp(log_joint - log_evidence).T, by_fold)
        for log_joint, by_fold in zip(log_joints, environments, strict=True)
    ]
    log_evidence = request.with_factor(log_evidence)
    values = jnp.where(log_evidence > -jnp.inf, given.evidence.values, jnp.nan).T
    return PosteriorRows(log_evidence, values, groups)


def plan(program: Program, batch: int, observed: np.ndarray | None = None) -> Plan:
    work = MaskedWork(program, program.schedule(Environments(), batch), batch, observed)
    return work.plan("posterior", work.forward_loops() + work.backward_loops())


def _environments(program: Program, given: Given) -> tuple[Array, dict[int, Array]]:
    """The log evidence, and each input node's gradient of it."""
    arithmetic = Environments(given.evidence.restricts)
    schedule = program.schedule(arithmetic, given.evidence.values.shape[1])
    weights = program.fold_weights()
    grams, log_norm = norm.grams_of(program)

    def block(part: Given) -> tuple[Array, dict[int, Array]]:
        part = part._replace(grams=grams)
        slots = sweep.forward(schedule, weights, part)
        root = arithmetic.root(schedule, part, slots)
        to_root = jax.grad(lambda root: arithmetic.log_mass(root).sum(), allow_int=True)(root)
        state = arithmetic.seed(schedule, part, slots, to_root, None)
        cotangents = sweep.cotangents(schedule, weights, part, state).matrices
        by_fold = {
            number: _by_true_matrices(schedule, fold, part, slots, cotangents)
            for number, fold in enumerate(schedule.folded.folds)
            if isinstance(fold.shape, InputShape)
        }
        answer = arithmetic.log_mass(root), by_fold
        if not program.watched:
            return answer
        doubted = doubt.is_doubted(root, answer[0])
        # The environment of a unit that the evidence rules out has no bound.
        for environments in by_fold.values():
            doubted |= ~jnp.isfinite(environments.reshape(schedule.rows, -1).sum(1))
        row = Given(part.evidence)
        return rescue.redo_without_gradient(answer, doubted, _by_units, program, row)

    logs, by_fold = by_blocks(block, schedule.rows, given, interleaved=False)
    return logs - log_norm, by_fold


def _by_units(program: Program, row: Given) -> tuple[Array, dict[int, Array]]:
    """The same for one row in doubt."""
    schedule = rescue.sweep_by_units(program, True)
    arithmetic = schedule.arithmetic
    weights = program.fold_weights()
    slots = sweep.forward(schedule, weights, row)
    root = arithmetic.root(schedule, row, slots)
    to_root = jax.grad(lambda root: arithmetic.log_mass(root).sum(), allow_int=True)(root)
    state = arithmetic.seed(schedule, row, slots, to_root, None)
    cotangents = sweep.cotangents(schedule, weights, row, state)
    by_fold = {}
    for number, fold in enumerate(schedule.folded.folds):
        if isinstance(fold.shape, InputShape):
            own = np.array([schedule.slots.of_node[node] for node in fold.nodes], np.int32)
            gradient = matrix_part(cotangents[fold.shape.width].value[own])
            factor = power_of_two(-slots[fold.shape.width].exponent[own], gradient.dtype)
            by_fold[number] = (gradient * factor[:, :, None] * factor[:, None])[None]
    return arithmetic.log_mass(root), by_fold


def _by_true_matrices(
    schedule: Sweep, fold: Fold, given: Given, slots: MarginalSlots, cotangents: Tables
) -> Array:
    """(rows, nodes, width, width). The cotangents are by the matrices without their exponents."""
    nodes = np.array(fold.nodes, np.int32)
    address = Address(nodes, np.array([schedule.slots.of_node[n] for n in fold.nodes], np.int32))
    whole = Tile(jnp.ones((len(nodes), schedule.rows), bool))
    exponent = read_operand(schedule, whole, fold.shape.width, address, given, slots).exponent
    gradient = whole.take(cotangents[fold.shape.width].value, address.slot)
    return (gradient * power_of_two(-2 * exponent, gradient.dtype)[..., None, None]).swapaxes(0, 1)
