"""Right answers for weights that are called unitary, but have drifted from being so.

A unitary program takes Z to be 1, and the integral of a pruned layer to be I. An ordinary optimiser
breaks both, and would then raise the "likelihood" without bound by scaling the weights. So a query
first measures WW† − I, in one pass over the weights. Where that is more than rounding:

- A tree runs as a free program, which computes its integrals. The gradient then includes log Z.
- In a circuit with a *fork*, a sum with several inputs, the cross terms no longer vanish, and Z is
  intractable. Its answers are those of the nearest unitary weights. Under a trace, far drift gives
  NaN instead, since a loop that has gone so far astray optimises another model than its user holds.

Known weights take that decision in Python, so that only one program is compiled. Traced weights
take it in the program. A `cond` must not lie between the weights and their gradient: what a
backward pass reads would be a result of the `cond`, and XLA would copy the weights to make them
one. So for a tree the back end gets a flag, and decides inside each operation. A fork's `cond`
changes only the value. The derivative stays that of the weights themselves, which differs by about
their drift.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, wraps
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.lax import stop_gradient

from squnitary._compiler.lower.layout import layout_of, within_sectors
from squnitary._compiler.numbers import Array, namespace
from squnitary._compiler.primitive import Operation
from squnitary._compiler.program import BackEnd, Program
from squnitary._compiler.queries.components import Components, Group
from squnitary._compiler.rows import by_rows, is_concrete
from squnitary._jax import Tree, standard_promotion
from squnitary._orthonormal import project
from squnitary.circuit.ir import Circuit
from squnitary.circuit.properties import witnesses

Query = TypeVar("Query", bound=Callable[..., Tree])

FAR = 0.01  # the size of WW† − I beyond which a projection would be another model
# In machine epsilons, what rounding alone may leave.
ROUNDING = 32  # in one matrix
_NORM_ROUNDING = 1000  # in log Z, beside 2 for each matrix, since their errors need not cancel


class Drift(NamedTuple):
    """How far a model is from unitary, in NumPy if its weights are known."""

    has_drifted: Array  # (1,): beyond rounding. Weights that are not finite have
    of_forks: Array  # the largest size of WW† − I in a circuit that has a fork


def settled(components: Components) -> Components:
    """The components checked, and repaired or flagged if need be.

    Only traced circuits with forks are left, for `normalised` or `with_forks_projected`.
    """
    if not components.may_drift:
        return components
    drift = _drift(components)
    if is_concrete(drift):  # as it is under `grad` without `jit`, too
        checked = replace(components, may_drift=False)
        return _repaired(checked, drift, np.inf) if drift.has_drifted[0] else checked
    flag = None if all(map(witnesses, components.circuits)) else drift.has_drifted
    return replace(components, may_drift=any(map(witnesses, components.circuits)), has_drifted=flag)


def with_forks_projected(components: Components) -> Components:
    """Finish `settled`, at the price of a copy of the weights of traced circuits with forks."""
    if not components.may_drift:
        return components
    return _unless_drifted(_trees_as_free(components), components, lambda repaired: repaired)


def normalised(query: Query) -> Query:
    """Decorate `query(components, rows, **static)`, to finish `settled` with no copy."""

    @wraps(query)
    def guarded(components: Components, rows: Tree, **options: object) -> Tree:
        answer = query(components, rows, **options)
        if not components.may_drift:
            return answer
        constant = stop_gradient(rows)
        return _unless_drifted(answer, components, lambda c: query(c, constant, **options))

    return cast(Query, guarded)


@np.errstate(invalid="ignore", over="ignore")
def _drift(components: Components) -> Drift:
    """The measurement. It reads each weight once, and only 3 numbers a matrix leave the device.

    For a fixed vector r, rᵀWW†r̄ is the squared length of rᵀW, which takes one pass over W. With the
    upper half of the rows and the lower half apart, the same pass gives the three forms
    rᵀ(WW† − I)r̄ of the two diagonal blocks and of the block between them. The entries of r are
    random, so only a coincidence in all three could hide a drift. Divided by |r|², the first two
    add up to about the mean of the diagonal of WW† − I.
    """
    groups = components.groups if is_concrete(components) else stop_gradient(components.groups)
    # As the query of a single row, it finds its way on a mesh like any other.
    by_group = by_rows(_forms, groups, np.zeros(1))
    by_group = jax.device_get(by_group) if is_concrete(by_group) else by_group
    xp = namespace(*by_group)
    epsilon = np.finfo(components.dtype).eps
    is_near = True
    of_forks = 0
    for forms, circuit in zip(by_group, components.circuits, strict=True):
        of_identity = _forms_of_identity(circuit, components.dtype)
        excess = (forms - of_identity) / of_identity.sum(1, keepdims=True)
        largest = abs(excess).max((1, 2, 3))
        # Each matrix scales ψ by about its mean diagonal, so tiny drifts can add up in log Z.
        log_norm = abs(excess[..., :2].sum((2, 3))).max(1)
        is_near &= largest <= ROUNDING * epsilon
        is_near &= log_norm <= (_NORM_ROUNDING + 2 * len(of_identity)) * epsilon
        of_forks = xp.maximum(of_forks, largest) if witnesses(circuit) else of_forks
    return Drift(~is_near, of_forks)


@jax.jit
def _forms(groups: tuple[Group, ...], _: Array) -> list[Array]:
    """For each group, (1, components, unitary matrices, 3)."""

    def of_program(program: Program) -> Array:
        pairs = zip(program.stacks, layout_of(program.circuit).stacks, strict=True)
        stacks = [array[: stack.shape[0]] for array, stack in pairs if stack.is_unitary]
        return _Forms()(_probe(max(stack.shape[1] for stack in stacks), program.dtype), *stacks)[0]

    return [group.map(of_program)[None] for group in groups]


def _probe(length: int, dtype: np.dtype) -> np.ndarray:
    """The start of r. Its moduli differ, or rows that grow and rows that shrink could cancel."""
    moduli, turns = np.random.default_rng(0).random((length, 2)).T
    phases = np.exp(2j * np.pi * turns) if dtype.kind == "c" else np.sign(turns - 0.5)
    return ((1 + moduli) * phases).astype(dtype)


@lru_cache(maxsize=64)
def _forms_of_identity(circuit: Circuit, dtype: np.dtype) -> np.ndarray:
    """(unitary matrices, 3): the squared lengths of the halves of r, and 0."""
    counts, rows, _ = np.transpose([s.shape for s in layout_of(circuit).stacks if s.is_unitary])
    sums = np.cumsum([0, *abs(_probe(rows.max(), dtype).astype(complex)) ** 2])
    forms = np.stack([sums[rows // 2], sums[rows] - sums[rows // 2], 0 * rows], 1)
    return forms.repeat(counts, 0).astype(np.finfo(dtype).dtype)


@dataclass(frozen=True)
class _Forms(Operation):
    """|u|², |v|² and Re ⟨u, v⟩ for each matrix, where u + v = rᵀW is split between its halves."""

    is_vectorised = True

    def shapes(self, probe: Array, *stacks: Array) -> list[ShapeDtypeStruct]:
        matrices = sum(stack.shape[-3] for stack in stacks)
        return [ShapeDtypeStruct((matrices, 3), np.finfo(probe.dtype).dtype)]

    def portable(self, back_end: BackEnd, probe: Array, *stacks: Array) -> list[Array]:
        forms = []
        for stack in stacks:
            count, rows, columns = stack.shape
            even = jnp.pad(stack * probe[:rows, None], ((0, 0), (rows % 2, 0), (0, 0)))
            u, v = jnp.unstack(even.reshape(count, 2, -1, columns).sum(2), axis=1)
            forms.append(jnp.stack([u * u.conj(), v * v.conj(), u * v.conj()], 1).real.sum(2))
        return [jnp.concatenate(forms)]

    def can_be_native(self, *_: Array) -> bool:
        return True

    def native(self, instances: int, *arrays: Array) -> list[Array]:
        [one] = self.shapes(*arrays)
        result = ShapeDtypeStruct((instances, *one.shape), one.dtype)
        return [jax.ffi.ffi_call("squnitary_probe", result)(*arrays)]


def _trees_as_free(components: Components) -> Components:
    groups = [g if witnesses(g.program.circuit) else g.as_free() for g in components.groups]
    return Components(tuple(groups), components.log_shares)


def _repaired(components: Components, drift: Drift, limit: float) -> Components:
    """Trees as free programs, and circuits with forks projected. Past the limit it answers NaN."""
    components = _trees_as_free(components)
    if not any(map(witnesses, components.circuits)):
        return components
    groups = [_projected(g) if witnesses(g.program.circuit) else g for g in components.groups]
    xp = namespace(drift.of_forks, components.log_shares)
    return Components(
        tuple(groups), xp.where(drift.of_forks <= limit, components.log_shares, np.nan)
    )


@jax.jit
@standard_promotion
def _projected(group: Group) -> Group:
    circuit = group.program.circuit
    pairs = zip(group.program.stacks, layout_of(circuit).stacks, strict=True)
    stacks = [project(array) if stack.is_unitary else array for array, stack in pairs]
    return replace(group, program=replace(group.program, stacks=within_sectors(circuit, stacks)))


def _unless_drifted(answer: Tree, components: Components, of: Callable[[Components], Tree]) -> Tree:
    """`answer`, or else `of` the repaired components. Either has the derivative of `answer`."""
    drift = _drift(components)
    constant, components = stop_gradient((answer, components))
    has_drifted = _anywhere(drift.has_drifted)
    value = jax.lax.cond(
        has_drifted, lambda: of(_repaired(components, drift, FAR)), lambda: constant
    )
    return _with_slope_of(value, answer)


@jax.custom_jvp
def _with_slope_of(value: Tree, _: Tree) -> Tree:
    return value


_with_slope_of.defjvp(lambda primals, tangents: (_with_slope_of(*primals), tangents[1]))


@jax.custom_batching.custom_vmap
def _anywhere(flags: Array) -> Array:
    """`flags.any()`, also over the axes of a `vmap`.

    A `cond` on a mapped flag would always run both branches. The repair is right for weights that
    have not drifted too, so all mapped models can take one branch together.
    """
    return flags.any()


_anywhere.def_vmap(lambda _size, _is_mapped, flags: (_anywhere(flags), False))
