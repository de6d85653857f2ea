"""A circuit with weights."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from squnitary._checks import require_room
from squnitary._compiler.factors import Factors
from squnitary._compiler.host.algebra import conditioned
from squnitary._compiler.host.canonical import Network, require_tree_network
from squnitary._compiler.host.restriction import constrained
from squnitary._compiler.host.tree import to_circuit
from squnitary._compiler.lower.layout import layout_of, within_sectors
from squnitary._compiler.lower.plans import Plan
from squnitary._compiler.numbers import namespace
from squnitary._compiler.program import Program
from squnitary._compiler.queries import likelihood, plans, transport
from squnitary._compiler.queries.components import Components, Group
from squnitary._compiler.rows import by_rows, is_concrete, is_on_host
from squnitary._jax import Tree
from squnitary._orthonormal import project
from squnitary.circuit.ir import Circuit
from squnitary.constraints import Constraint
from squnitary.models import start
from squnitary.models.arguments import (
    ArrayLike,
    as_mask,
    as_rows,
    finish,
    finish_rows,
    query,
    require_precision,
    require_resolution,
)
from squnitary.models.distribution import Distribution
from squnitary.models.protocol import CircuitWeights, as_vector, by_layer
from squnitary.models.soundness import require_sound, weight_dtype

# For each input and sum layer a matrix, or for a sum with a kind a tuple of arrays.
LayerWeights = Mapping[int, Tree]

_LISTED = 3  # bases or stacks in a repr


class Model(Distribution):
    """p(x) = |ψ(x)|² / Z for the amplitude ψ of a circuit.

    Make one with `sq.compile` or `Model.from_layer_weights`.

    Attributes:
        weights: its only array leaves: stacks (matrices, rows, columns), grouped by shape.
        circuit: the layers and the bases.
        unitary: whether every matrix has orthonormal rows. Then Z is 1, and a query computes it
            only if it finds that the weights have drifted.

    Raises:
        ValueError: if `weights` are not the stacks of `circuit`.
    """

    weights: tuple[Array, ...]
    circuit: Circuit = eqx.field(static=True)
    unitary: bool = eqx.field(static=True)

    def __check_init__(self) -> None:
        layout_of(self.circuit).require_shapes(self.weights)

    @classmethod
    def from_layer_weights(
        cls,
        circuit: Circuit,
        weights: LayerWeights,
        *,
        unitary: bool = True,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """A model with the given weights. This works under `jit`, `vmap` and `grad`.

        Args:
            circuit: as `sq.circuit.build` gives it, or written by hand.
            weights: for each input and sum layer, a matrix shaped `circuit.weight_shapes[layer]`,
                or for a sum with a kind a tuple of arrays. They are taken as they are:
                `sq.check(model)` measures how unitary they are.
            unitary: False makes every query compute Z.
            dtype: of the model; by default that of the weights.

        Raises:
            CircuitError: if the circuit lacks a property that it needs.
            ValueError: for a missing layer, a wrong shape, or a dtype that cannot hold the weights.

        Example:
            >>> same = sq.Model.from_layer_weights(model.circuit, model.layer_weights())
        """
        matrices = as_layer_arrays(circuit, weights)
        xp = namespace(*jax.tree.leaves(matrices))
        stacks = within_sectors(circuit, layout_of(circuit).pack(matrices, xp))
        natural = np.result_type(np.float32, *{stack.dtype for stack in stacks})
        dtype = weight_dtype(circuit, dtype or jax.dtypes.canonicalize_dtype(natural))
        require_sound(circuit, unitary, dtype)
        if natural.kind == "c" and dtype.kind != "c":
            raise ValueError(f"Complex weights do not fit the real dtype {dtype}.")
        return cls(jax.device_put(tuple(stack.astype(dtype) for stack in stacks)), circuit, unitary)

    def layer_weights(self) -> dict[int, Tree]:
        """The weight of each input and sum layer, (width, columns), by its index in the circuit.

        They are NumPy copies, or JAX arrays under `jit`, `vmap` and `grad`. A sum with a kind has a
        tuple of arrays instead, and `to_dense` gives its matrix.
        """
        convert = np.array if is_concrete(self.weights) else jnp.asarray
        stacks = within_sectors(self.circuit, [convert(stack) for stack in self.weights])
        return layout_of(self.circuit).unpack(stacks)

    def to_dense(self) -> "Model":
        """The same model, with a dense matrix in every sum that has a kind.

        Raises:
            ValueError: if the matrices would hold more than 2²⁹ numbers.
        """
        if not self.circuit.blocks:
            return self
        circuit = self.circuit.to_dense()
        require_room(circuit.num_parameters, "The dense sums that this needs", "Lower the width.")
        weights = self.layer_weights()
        folded = self._program.folded
        convert = np.asarray if is_concrete(self.weights) else jnp.unstack
        for fold, array in zip(folded.folds, _expanded(self._program), strict=True):
            if array is not None:
                layers = [folded.nodes[node].layer for node in fold.nodes]
                weights.update(zip(layers, convert(array), strict=True))  # pyright: ignore
        return Model.from_layer_weights(circuit, weights, unitary=self.unitary, dtype=self.dtype)

    @property
    def num_parameters(self) -> int:
        """Entries in all weights. A complex entry counts once."""
        return self.circuit.num_parameters

    @property
    def plan(self) -> Plan:
        """The lowered program of `log_prob`, for 256 rows."""
        return self.explain("log_prob")

    def explain(self, query: str, observed: ArrayLike | None = None, *, batch: int = 256) -> Plan:
        """The plan of a query: its loops, and the work that they need.

        Args:
            query: "log_prob", "log_norm", "leave_one_out", "sample", "log_marginal", "posterior"
                or "complete".
            observed: for the last three, a mask (variables,) or one for each row (rows, variables).
                With none, the plan is the worst case.
            batch: the number of rows, unless the masks give it.

        Raises:
            ValueError: for another query, a mask that it does not take, or an empty batch.

        Example:
            >>> print(model.explain("log_marginal", ~np.isnan(holes)))
        """
        names = [*plans.QUERIES, *plans.MASKED_QUERIES]
        if query not in names:
            raise ValueError(f"There is no query {query!r}. Choose from {', '.join(names)}.")
        masks = None
        if observed is not None:
            masks = np.asarray(as_mask("observed", observed, self.num_variables))
            batch = len(masks) if np.ndim(observed) == 2 else batch
        if batch < 1:
            raise ValueError(f"A plan needs a batch of at least one row, not {batch}.")
        if masks is not None and query not in plans.MASKED_QUERIES:
            masked = ", ".join(plans.MASKED_QUERIES)
            raise ValueError(f"Only the plans of {masked} depend on a mask, not {query}'s.")
        return plans.plan(self._program, query, batch, masks)

    @query
    def log_amplitude(self, x: ArrayLike) -> Array:
        """log ψ(x). With free weights ψ is not normalised: see `log_norm`.

        Args:
            x: complete rows, (batch, variables).

        Returns:
            (batch,), complex. That holds for a real model too, whose ψ has a sign.

        Raises:
            ValueError: as `log_prob` does.

        Example:
            >>> phases = model.log_amplitude(x).imag
        """
        logs = partial(likelihood.amplitude, as_log=True, over_norm=self.unitary)
        return finish(self._ask(logs, self._request(x, True)), x)

    @query
    def amplitude(self, x: ArrayLike) -> Array:
        """ψ(x) / √Z, with the arguments, shapes and errors of `log_amplitude`.

        Its gradient is right where ψ = 0 too. It underflows for many variables, where
        `log_amplitude` does not.

        Example:
            >>> probabilities = abs(model.amplitude(x)) ** 2
        """
        values = partial(likelihood.amplitude, as_log=False, over_norm=True)
        return finish(self._ask(values, self._request(x, True)), x)

    @query
    def to_uniform(self, x: ArrayLike) -> Array:
        """The Rosenblatt transform: each variable's CDF given those before it in the tree.

        Rows from the model become independent and uniform on [0, 1]. The order is depth-first,
        which is 0, 1, 2, … for `chain` and `balanced_tree`. A discrete value gets the middle of its
        step. This is differentiable, and takes time linear in the number of variables.

        Args:
            x: complete rows, (batch, variables).

        Returns:
            An array shaped like x.

        Raises:
            ValueError: unless the circuit is a tree; for a bad value; or for an impossible row.

        Example:
            >>> u = model.to_uniform(x)
        """
        return finish_rows(self._transport(self._request(x, True).x, False), x)

    @query
    def from_uniform(self, u: ArrayLike) -> Array:
        """The inverse of `to_uniform`, which makes exact samples of uniform numbers.

        Continuous values are smooth functions of u and the weights. So this gives samples with
        gradients, and from a Sobol sequence quasi-random samples.

        Args:
            u: (batch, variables), from 0 to 1.

        Returns:
            Floats shaped like u.

        Raises:
            ValueError: unless the circuit is a tree, and u lies between 0 and 1.

        Example:
            >>> rows = model.from_uniform(jax.random.uniform(jax.random.key(0), (100, 3)))
        """
        levels = as_rows("u", u, self.num_variables)
        for row, column in (
            np.argwhere(~((levels >= 0) & (levels <= 1)))[:1] if is_concrete(levels) else ()
        ):
            raise ValueError(f"u must lie from 0 to 1, but has {levels[row, column]} in row {row}.")
        return finish_rows(self._transport(levels, True), u)

    def _transport(self, rows: Array, is_inverse: bool) -> Array:
        require_resolution(self.circuit, self.dtype)
        walk = partial(transport.transport, is_inverse=is_inverse)
        result = by_rows(walk, self._program, rows, transport.most_rows(self.circuit))
        for row in np.flatnonzero(np.isnan(result[:, 0]))[:1] if is_concrete(result) else ():
            raise ValueError(f"Row {row} has probability zero, so it has no conditional CDFs.")
        return result

    def project(self) -> Self:
        """The nearest exactly unitary model. One with free weights is normalised as it is."""
        require_precision(self.dtype)
        return projected(self) if self.unitary else self

    def __repr__(self) -> str:
        counts = Counter(self.bases)
        bases = [f"{count:,} × {basis!r}" for basis, count in counts.items()]
        # A gradient or an optimiser's state is a Model too, and may hold anything.
        stacks = [eqx.tree_pformat(stack) for stack in self.weights]
        return (
            f"Model(\n  {'unitary' if self.unitary else 'free'} {self.circuit!r},\n"
            f"  bases: {first_few(bases)},\n  weights: {first_few(stacks)}\n)"
        )

    def _conditioned(self, values: np.ndarray) -> Self:
        dense = self.to_dense()
        weights = dense.layer_weights()
        circuit, weights, unitary = conditioned(dense.circuit, weights, values, self.dtype)
        return self.from_layer_weights(circuit, weights, unitary=unitary, dtype=self.dtype)

    def _constrained(self, constraint: Constraint) -> tuple[Self | None, float]:
        tree, log_probability = constrained(self._network(), constraint, self.dtype)
        if tree is None:
            return None, log_probability
        circuit, weights = to_circuit(tree)
        model = self.from_layer_weights(
            circuit, weights, unitary=tree.is_canonical, dtype=self.dtype
        )
        return model, log_probability

    def _network(self) -> Network:
        """The state on the host. Raises a CircuitError unless the circuit is structured."""
        require_tree_network(self.circuit)
        dense = self.to_dense()
        return Network(dense.circuit, dense.layer_weights())

    def _within_sectors(self) -> Self:
        return self._replaced(weights=within_sectors(self.circuit, self.weights))

    def start_from(self, rows: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Self:
        """The same circuit, with the spectral fit to the rows. `sq.initialize` calls this."""
        stacks = start.spectral_stacks(self.circuit, self.unitary, self.weights, rows, weights, rng)
        return self._replaced(weights=jax.device_put(tuple(stacks)))

    def record(self) -> CircuitWeights:
        """What `sq.save` stores."""
        return CircuitWeights([self.circuit], [as_vector(self.layer_weights())], self.unitary)

    @classmethod
    def from_record(cls, record: CircuitWeights) -> Self:
        """Undo `record`."""
        [circuit] = record.circuits
        [vector] = record.vectors
        weights = by_layer(circuit, vector)
        return cls.from_layer_weights(circuit, weights, unitary=record.unitary, dtype=vector.dtype)

    def _groups(self) -> list[tuple[Circuit, Sequence[int]]]:
        return [(self.circuit, [0])]

    def unitary_leaves(self) -> list[bool]:
        """For each array, whether its matrices have orthonormal rows."""
        return [self.unitary and stack.is_unitary for stack in layout_of(self.circuit).stacks]

    @property
    def _program(self) -> Program:
        require_precision(self.dtype)
        return Program(within_sectors(self.circuit, self.weights), self.circuit, self.unitary)

    @property
    def _components(self) -> Components:
        program = self._program
        log_share = np.zeros(1, program.real_dtype)
        return Components((Group(program),), log_share, self.unitary and self.checks_drift)

    @property
    def _circuits(self) -> list[Circuit]:
        return [self.circuit]


@jax.jit
def projected(model: Tree) -> Tree:
    """`project` of a model or a mixture. No rounding may land outside the charges' sectors."""
    leaves, structure = jax.tree.flatten(model._within_sectors())
    pairs = zip(leaves, model.unitary_leaves(), strict=True)
    leaves = [project(leaf) if unitary else leaf for leaf, unitary in pairs]
    return structure.unflatten(leaves)._within_sectors()


@jax.jit
def _expanded(program: Program) -> list[Array | None]:
    """The matrices of each fold that has a kind."""
    weights = program.factored_weights()
    return [weight.dense() if isinstance(weight, Factors) else None for weight in weights]


def as_layer_arrays(circuit: Circuit, weights: LayerWeights) -> dict[int, Tree]:
    """Each weight as an array, or as a tuple of them where a sum has a kind.

    They are NumPy's, which compiles nothing, unless one is traced or lies on an accelerator.
    """
    xp = np if all(map(is_on_host, jax.tree.leaves(dict(weights)))) else jnp
    arrays = {}
    for layer, weight in weights.items():
        is_several = layer in circuit.blocks and isinstance(weight, tuple | list)
        arrays[layer] = tuple(map(xp.asarray, weight)) if is_several else xp.asarray(weight)
    return arrays


def first_few(texts: list[str]) -> str:
    """The first of the texts, and their number if there are more."""
    more = [f"… {len(texts):,} in all"] if len(texts) > _LISTED else []
    return ", ".join(texts[:_LISTED] + more)
