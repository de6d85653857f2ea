"""Right answers for weights that are called unitary, but have drifted from being so.

A unitary program takes Z to be 1, and the integral of a pruned layer to be I. An ordinary optimiser
breaks both, and would then raise the "likelihood" without bound by scaling the weights. So a query
first measures WW† − I, in one pass over the weights. Where that is more than rounding:

- A tree runs as a free program, which computes its integrals. The gradient then includes log Z.
- In a circuit with a *fork*, a sum with several inputs, the cross terms no longer vanish, and Z is
  intractable. Its answers are those of the nearest unitary weights. Under a trace, far drift gives
  NaN instead, since a loop that has gone so far astray optimises another model than its user holds.

Known weights take that decision in Python, so that only one program is compiled. For traced weights
it is a `cond`. That must not lie between the weights and their gradient: what a backward pass reads
would be a result of the `cond`, and XLA would copy the weights to make them one. So a tree's `cond`
is inside each operation of the back end, which gets a flag. That of a fork changes only the value,
and leaves the derivative as that of the weights themselves, which differs by about their drift.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from itertools import compress
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from squnitary._compiler.evidence import Given
from squnitary._compiler.lower.layout import layout_of
from squnitary._compiler.lower.sectors import within_sectors
from squnitary._compiler.primitive import Operation
from squnitary._compiler.queries.components import Components, Group
from squnitary._compiler.rows import by_rows, is_concrete
from squnitary._jax import Tree, standard_promotion
from squnitary._orthonormal import project
from squnitary.circuit.properties import witnesses

Query = TypeVar("Query", bound=Callable[..., Tree])

FAR = 0.01  # the size of WW† − I beyond which a projection would be another model
# In machine epsilons, what rounding alone may leave.
ROUNDING = 32  # in one matrix
_NORM_ROUNDING = 1000  # in log Z, beside 2 for each matrix, since their errors need not cancel


class Drift(NamedTuple):
    """How far a model is from unitary. The axis of length 1 lets it pass as a row's answer."""

    has_drifted: Array  # (1,): beyond rounding. Weights that are not finite have
    of_forks: Array  # (1,): the largest size of WW† − I in a circuit that has a fork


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
        if "has_drifted" not in Given._fields and components.has_drifted is not None:  # TEMPORARY
            return components.as_free()
        return components
    return _unless_drifted(_trees_as_free(components), components, lambda repaired: repaired)


def normalised(query: Query) -> Query:
    """Decorate `query(components, rows, **static)`, to finish `settled` with no copy."""

    @wraps(query)
    def guarded(components: Components, rows: Tree, **options: object) -> Tree:
        if "has_drifted" in Given._fields or components.has_drifted is None:  # TEMPORARY
            answer = query(components, rows, **options)
        else:
            free = lambda: query(components.as_free(), rows, **options)  # noqa: E731
            answer = jax.lax.cond(
                components.has_drifted[0], free, lambda: query(components, rows, **options)
            )
        if not components.may_drift:
            return answer
        constant = jax.lax.stop_gradient(rows)
        return _unless_drifted(answer, components, lambda c: query(c, constant, **options))

    return cast(Query, guarded)


def _drift(components: Components) -> Drift:
    # As a query of one row, the measurement finds its way on a mesh like any other.
    return by_rows(_measured, jax.lax.stop_gradient(components), np.zeros(1))


def _excess(stacks: Sequence[Array]) -> Array:
    """(matrices, 3): three numbers for each matrix of the stacks, which vanish if WW† = I.

    For a fixed vector r, rᵀWW†r̄ is the squared length of rᵀW, which takes one pass over W. With the
    upper half of the rows and the lower half apart, the same pass gives the three forms
    rᵀ(WW† − I)r̄ of the two diagonal blocks and of the block between them. The entries of r are
    random, so only a coincidence in all three could hide a drift. Each form is divided by |r|², so
    that the sum of the first two estimates the mean of the diagonal of WW† − I.
    """
    dtype = stacks[0].dtype
    counts, heights, _ = np.transpose([stack.shape for stack in stacks])
    # The moduli differ, or rows that grow and rows that shrink alike would cancel.
    moduli, turns = np.random.default_rng(0).random((heights.max(), 2)).T
    phases = np.exp(2j * np.pi * turns) if dtype.kind == "c" else np.sign(turns - 0.5)
    probe = ((1 + moduli) * phases).astype(dtype)
    squares = np.cumulative_sum(abs(probe.astype(complex)) ** 2, include_initial=True)
    upper, whole = squares[heights // 2], squares[heights]
    of_identity = np.stack([upper, whole - upper, 0 * whole], 1).repeat(counts, 0)
    [forms] = _Forms()(probe, *stacks)
    of_identity = of_identity.astype(forms.dtype)
    return (forms - of_identity) / of_identity.sum(1, keepdims=True)


@dataclass(frozen=True)
class _Forms(Operation):
    """|u|², |v|² and Re ⟨u, v⟩ for each matrix, where u + v = rᵀW is split between its halves."""

    is_vectorised = True

    def shapes(self, probe: Array, *stacks: Array) -> list[ShapeDtypeStruct]:
        matrices = sum(stack.shape[-3] for stack in stacks)
        return [ShapeDtypeStruct((matrices, 3), np.finfo(probe.dtype).dtype)]

    def portable(self, *arguments: Array) -> list[Array]:
        probe, *stacks = (a for a in arguments if not isinstance(a, tuple))  # TEMPORARY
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


@jax.jit
def _measured(components: Components, _: Array) -> Drift:
    epsilon = jnp.finfo(components.dtype).eps
    is_near = jnp.ones(1, bool)
    of_forks = jnp.zeros(1, components.real_dtype)
    for group, circuit in zip(components.groups, components.circuits, strict=True):
        is_unitary = [stack.is_unitary for stack in layout_of(circuit).stacks]
        excess = jax.vmap(_excess)(list(compress(group.stacked().stacks, is_unitary)))
        is_near &= (abs(excess) <= ROUNDING * epsilon).all()
        # Each matrix scales ψ by about its mean diagonal, so tiny drifts can add up in log Z.
        log_norms = excess[..., :2].sum((1, 2))
        is_near &= (abs(log_norms) <= (_NORM_ROUNDING + 2 * excess.shape[1]) * epsilon).all()
        of_forks = jnp.maximum(of_forks, abs(excess).max()) if witnesses(circuit) else of_forks
    return Drift(~is_near, of_forks)


def _trees_as_free(components: Components) -> Components:
    groups = [g if witnesses(g.program.circuit) else g.as_free() for g in components.groups]
    return Components(tuple(groups), components.log_shares)


def _repaired(components: Components, drift: Drift, limit: float) -> Components:
    """Trees as free programs, and circuits with forks projected. Past the limit it answers NaN."""
    components = _trees_as_free(components)
    if not any(map(witnesses, components.circuits)):
        return components
    groups = [_projected(g) if witnesses(g.program.circuit) else g for g in components.groups]
    is_near = drift.of_forks <= limit
    return Components(tuple(groups), jnp.where(is_near, components.log_shares, jnp.nan))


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
    constant, components = jax.lax.stop_gradient((answer, components))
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
