"""A circuit with weights."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from squnitary._compiler.lower.folds import fold
from squnitary._compiler.lower.plans import QUERIES, Plan, Query
from squnitary._compiler.queries.program import Program, plan
from squnitary.circuit.ir import Circuit
from squnitary.circuit.properties import require, witnesses
from squnitary.models import answers
from squnitary.models.distribution import Distribution
from squnitary.models.request import mask, rank, request
from squnitary.optim.stiefel import project

_DTYPES = ("complex64", "complex128", "float32", "float64")


class Model(Distribution):
    """p(x) = |ψ(x)|² / Z for the amplitude ψ of a circuit. Make one with `sq.compile`.

    Its array leaves are exactly its weights: stacks of matrices, grouped by shape. If the model is
    `unitary`, every matrix has orthonormal rows, so Z is 1 and no query computes it.
    """

    weights: tuple[Array, ...]
    circuit: Circuit = eqx.field(static=True)
    unitary: bool = eqx.field(static=True)

    @classmethod
    def from_layer_weights(
        cls,
        circuit: Circuit,
        weights: Mapping[int, ArrayLike],
        *,
        unitary: bool = True,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """A model with the given weight for each input and sum layer.

        The weights are taken as they are: `sq.check(model)` measures how unitary they are.
        """
        require_compilable(circuit, unitary)
        matrices = {layer: np.asarray(weight) for layer, weight in weights.items()}
        for layer in matrices.keys() | circuit.weight_shapes.keys():
            found = matrices[layer].shape if layer in matrices else None
            if found != circuit.weight_shapes.get(layer):
                raise ValueError(
                    f"The weight of layer {layer} should have shape "
                    f"{circuit.weight_shapes.get(layer)}, not {found}."
                )
        natural = np.result_type(np.float32, *{matrix.dtype for matrix in matrices.values()})
        dtype = weight_dtype(circuit, dtype or jax.dtypes.canonicalize_dtype(natural))
        if natural.kind == "c" and dtype.kind != "c":
            raise ValueError(f"Complex weights do not fit the real dtype {dtype}.")
        folded, stacks = fold(circuit), []
        for stack in folded.stacks:
            bands = [matrices[folded.nodes[n].layer] for member in stack.members for n in member]  # type: ignore
            stacks.append(jnp.asarray(np.concatenate(bands, dtype=dtype).reshape(stack.shape)))
        return cls(tuple(stacks), circuit, unitary)

    def layer_weights(self) -> dict[int, np.ndarray]:
        """The weight of each input and sum layer, by its index in the circuit."""
        folded, found = fold(self.circuit), {}
        for stack, array in zip(folded.stacks, self.weights, strict=True):
            ends = np.cumsum([shape.width for shape in stack.shapes])
            for member, matrix in zip(stack.members, np.array(array), strict=False):
                for node, shape, end in zip(member, stack.shapes, ends, strict=True):
                    found[folded.nodes[node].layer] = matrix[end - shape.width : end]
        return dict(sorted(found.items()))

    @property
    def num_parameters(self) -> int:
        """Entries in all weights. A complex entry counts once."""
        return self.circuit.num_parameters

    @property
    def plan(self) -> Plan:
        """The lowered program of `log_prob`, for 256 rows."""
        return self.explain("log_prob")

    def explain(self, query: Query, observed: ArrayLike | None = None, *, batch: int = 256) -> Plan:
        """The plan of a query. A marginal takes its shared mask, or none for one per row."""
        if query not in QUERIES:
            raise ValueError(f"There is no query {query!r}. Choose from {', '.join(QUERIES)}.")
        if operator.index(batch) < 1:
            raise ValueError(f"A plan needs a batch of at least one row, not {batch}.")
        if observed is not None and query != "log_marginal":
            raise ValueError(
                f"Only the plan of log_marginal depends on a mask, not that of {query}."
            )
        known = None
        if query == "log_marginal" and rank(observed) == 1:
            known = tuple(mask("observed", observed, self.num_variables)[0].tolist())
        return plan(self._program, query, 1 if query == "log_norm" else batch, known)

    def log_amplitude(self, x: ArrayLike) -> Array:
        """log ψ(x), complex. With free weights ψ is not normalised: see `log_norm`."""
        parts = self._checked(request(self.circuit, x, True))
        logs = jnp.concatenate([answers.log_amplitude(self, part) for _, part in parts])
        return logs if rank(x) == 2 else logs[0]

    def project(self) -> Self:
        """The nearest exactly unitary model. One with free weights is normalised as it is."""
        return project_all(self) if self.unitary else self

    @property
    def _program(self) -> Program:
        return Program(self.weights, self.circuit, self.unitary)

    @property
    def _circuits(self) -> list[Circuit]:
        return [self.circuit]

    def _each(self, query: Callable[[Program], Any]) -> list[tuple[Array, Any]]:
        answer = jax.tree.map(lambda array: array[None], query(self._program))
        return [(jnp.zeros(1, jnp.finfo(self.dtype).dtype), answer)]


@jax.jit
def project_all(model: Any) -> Any:
    return jax.tree.map(project, model)


def require_compilable(circuit: Circuit, unitary: bool) -> None:
    require(circuit, unitary)
    several = list(witnesses(circuit))
    if several and not unitary:
        raise ValueError(
            f"Sum layer {several[0]} has several inputs, whose cross terms do not vanish with free "
            "weights. Merge its inputs into one wider layer, or keep unitary=True."
        )


def weight_dtype(circuit: Circuit, dtype: DTypeLike) -> np.dtype:
    dtype = np.dtype(dtype)
    if dtype.name not in _DTYPES:
        raise ValueError(f"Weights cannot be {dtype}. Choose from {', '.join(_DTYPES)}.")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"{dtype} needs JAX's 64-bit mode: set JAX_ENABLE_X64=1, or call "
            'jax.config.update("jax_enable_x64", True) first.'
        )
    for basis in set(circuit.bases):
        if dtype.kind != "c" and np.iscomplexobj(basis.functions(basis.quadrature()[0][:1])):
            raise ValueError(f"{basis} has complex functions, so it needs a complex dtype.")
    return dtype
