"""Mixtures of unitary circuits."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from squnitary._compiler.lower.layout import layout_of
from squnitary._compiler.lower.sectors import within_sectors
from squnitary._compiler.parallel.rows import is_concrete
from squnitary._compiler.program import Program
from squnitary._compiler.queries import marginal
from squnitary._compiler.queries.program import Components, Group, log_shares
from squnitary._compiler.queries.request import Request
from squnitary.circuit.ir import Circuit
from squnitary.models import start
from squnitary.models.arguments import require_precision
from squnitary.models.distribution import Distribution, finish
from squnitary.models.likelihoods import Likelihoods, Sets
from squnitary.models.methods import query
from squnitary.models.model import Model, as_layer_arrays, first_few, project_sectors
from squnitary.models.protocol import CircuitWeights, Trainable, as_vector, by_layer
from squnitary.models.stacked import StackedModels, numbers_by_circuit, stacks_of_layers

Probabilities = ArrayLike | Sequence[float] | None

LEAST_EXPONENT = -(2**29)  # sums of two exponents stay within int32


class Mixture(Distribution):
    """Σᵢ πᵢ pᵢ(x), over unitary models with the same bases and any region graphs.

    π is held as the unit row `amplitudes`, with πᵢ = |aᵢ|². That is one more semi-unitary matrix,
    so the Landing optimisers train it with the rest. Components that have one circuit share their
    arrays and their compilation, so there may be thousands of them.

    Args:
        components: the models pᵢ.
        probabilities: π up to a factor, (components,); by default equal.

    Attributes:
        components: a sequence of those models. Each is cut from the shared arrays when it is read.
        amplitudes: (1, components).
        exponents: None, unless some πᵢ is too small for the dtype. Then πᵢ is |aᵢ|² · 4^exponentsᵢ.

    Raises:
        ValueError: if a component is not unitary, or the bases or dtypes differ.
    """

    components: StackedModels
    amplitudes: Array
    exponents: tuple[int, ...] | None = eqx.field(static=True)

    def __init__(self, components: Sequence[Model], probabilities: Probabilities = None) -> None:
        is_stacked = isinstance(components, StackedModels)
        self.components = components if is_stacked else StackedModels.of(components)
        count = len(self.components)
        masses = np.ones(count) if probabilities is None else np.asarray(probabilities, float)
        if masses.shape != (count,) or not (np.all(masses >= 0) and 0 < masses.sum() < np.inf):
            raise ValueError(
                f"Expected {count} probabilities, none negative and not all zero, not {masses}."
            )
        with np.errstate(divide="ignore"):
            logs = np.log(masses)
        self.amplitudes, self.exponents = _amplitudes(logs, self.components.weights[0][0].dtype)

    @classmethod
    def from_stacked(cls, stacked: Model, probabilities: Probabilities = None) -> Self:
        """A mixture of one circuit, with no work for each component.

        Args:
            stacked: a unitary model whose arrays have a leading axis of components, as `jax.vmap`
                makes it and `Mixture.stacked` gives it.
            probabilities: as in `Mixture`.

        Raises:
            ValueError: if the model is not unitary, or its arrays lack that axis.
        """
        arrays = jax.tree.leaves(stacked)
        count = _count_components(arrays, 4, "(components, matrices, rows, columns)")
        xp = np if is_concrete(arrays) else jnp
        first = jax.tree.map(lambda array: xp.asarray(array)[0], stacked)
        StackedModels.of([first])  # which checks it
        layout_of(stacked.circuit).require_shapes(first.weights)
        stacks = [xp.asarray(array).reshape(-1, *array.shape[2:]) for array in arrays]
        return cls(
            StackedModels.of_groups({stacked.circuit: range(count)}, [stacks]), probabilities
        )

    @classmethod
    def from_layer_weights(
        cls,
        circuit: Circuit,
        weights: Mapping[int, ArrayLike],
        probabilities: Probabilities = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """A mixture of one circuit, with no work for each component.

        Args:
            circuit, dtype: as in `Model.from_layer_weights`, whose errors this raises too.
            weights: for each input and sum layer, (components, width, columns).
            probabilities: as in `Mixture`.
        """
        arrays = as_layer_arrays(circuit, weights)
        matrices = [array for layer, array in arrays.items() if layer not in circuit.blocks]
        count = _count_components(matrices, 3, "(components, width, columns)")
        if len(matrices) < len(arrays):
            blocks = jax.tree.leaves([arrays.get(layer) for layer in circuit.blocks])
            _count_components([matrices[0][:, None], *blocks], 4, "(components, *blocks.shape)")
        first = jax.tree.map(lambda array: array[0], arrays)
        dtype = Model.from_layer_weights(circuit, first, dtype=dtype).dtype
        stacks = stacks_of_layers(circuit, arrays, dtype)
        return cls(StackedModels.of_groups({circuit: range(count)}, [stacks]), probabilities)

    @property
    def stacked(self) -> Model:
        """The components as one model for `jax.vmap`: its arrays have a leading axis of them.

        Raises:
            ValueError: unless all components have one circuit.
        """
        self._require_one_circuit("stacked")
        stacks = [jax.device_put(stack.copy()) for stack in self.components.by_model(0)]
        return jax.tree.structure(self.components[0]).unflatten(stacks)

    def layer_weights(self) -> dict[int, Any]:
        """As `Model.layer_weights`, with a leading axis of components.

        Raises:
            ValueError: unless all components have one circuit.
        """
        self._require_one_circuit("layer_weights")
        return jax.tree.map(lambda weight: weight.copy(), self.components.by_layer(0))

    @property
    def probabilities(self) -> Array:
        """π, (components,)."""
        return jnp.exp(self.log_probabilities)

    @property
    def log_probabilities(self) -> Array:
        """log π, (components,), also where π underflows."""
        return _log_shares(self.amplitudes, self._exponents)

    @property
    def unitary(self) -> bool:
        """Always true."""
        return True

    @property
    def num_parameters(self) -> int:
        """Entries in all weights and amplitudes. A complex entry counts once."""
        return self.components.num_parameters + len(self.components)

    def project(self) -> Self:
        """The nearest exactly unitary mixture."""
        require_precision(self.dtype)
        return project_sectors(self)

    @query
    def log_terms(
        self,
        x: ArrayLike,
        observed: ArrayLike | None = None,
        *,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
        sets: Sets | None = None,
        likelihoods: Likelihoods | None = None,
    ) -> Array:
        """log πᵢ pᵢ(evidence), (batch, components), with the arguments of `log_marginal`.

        Their `logsumexp` is `log_marginal`, and their `softmax` each component's responsibility.
        """
        request = self._request(x, observed, lower, upper, sets, likelihoods)
        logs = self._ask(_log_terms, request)
        return finish(logs, x, observed, lower, upper, *(likelihoods or {}).values())

    def __repr__(self) -> str:
        groups = zip(self.components.numbers, self.components.circuits, strict=True)
        return f"Mixture({first_few([f'{len(own):,} × {circuit!r}' for own, circuit in groups])})"

    def _conditioned(self, values: np.ndarray) -> "Mixture":
        logs = np.asarray(self.log_terms(values), float)
        kept = np.flatnonzero(logs > -np.inf).tolist()
        components = [self.components[number]._conditioned(values) for number in kept]
        if not all(component.unitary for component in components):
            raise ValueError(
                "Given these values, unitary weights would lose a component's rare rows, and a "
                "mixture has no others. Condition mixture.components one by one, or pass the "
                "values to each query."
            )
        stacked = StackedModels.of(components)
        return assemble(stacked, *_amplitudes(logs[kept], stacked.weights[0][0].dtype))

    def _within_sectors(self) -> Self:
        weights = tuple(map(within_sectors, self.components.circuits, self.components.weights))
        return eqx.tree_at(lambda mixture: mixture.components.weights, self, weights)

    def _require_one_circuit(self, name: str) -> None:
        if len(self._circuits) > 1:
            raise ValueError(
                f"{name} needs components of one circuit, and this mixture has "
                f"{len(self._circuits)} circuits. Go through mixture.components instead."
            )

    def start_from(
        self, rows: np.ndarray, weights: np.ndarray, rng: np.random.Generator
    ) -> "Mixture":
        """Each component starts from one cluster of the rows. `sq.initialize` calls this."""
        clusters = start.cluster_weights(rows, weights, len(self.components), rng)
        pairs = zip(self.components, clusters, strict=True)
        components = [component.start_from(rows, cluster, rng) for component, cluster in pairs]
        return Mixture(components, clusters.sum(1) + 1)

    def record(self) -> CircuitWeights:
        """What `sq.save` stores."""
        by_number = {}
        for group, (circuit, numbers) in enumerate(self._groups()):
            vectors = as_vector(self.components.by_layer(group), len(numbers))
            by_number |= {
                number: (circuit, vector) for number, vector in zip(numbers, vectors, strict=True)
            }
        circuits, vectors = zip(*(by_number[number] for number in sorted(by_number)), strict=True)
        return CircuitWeights(
            circuits, vectors, True, np.asarray(self.amplitudes)[0], self.exponents
        )

    @classmethod
    def from_record(cls, record: CircuitWeights) -> "Mixture":
        """Undo `record`."""
        assert record.amplitudes is not None
        dtype = record.vectors[0].dtype
        groups = numbers_by_circuit(record.circuits)
        # One model of each circuit is built, which checks the circuit, its bases and the dtype.
        StackedModels.of(
            Model.from_record(
                CircuitWeights([circuit], [record.vectors[numbers[0]]], record.unitary)
            )
            for circuit, numbers in groups.items()
        )
        weights = []
        for circuit, numbers in groups.items():
            vectors = np.stack([record.vectors[number] for number in numbers])
            weights.append(stacks_of_layers(circuit, by_layer(circuit, vectors), dtype))
        exponents = np.array(record.exponents or [0] * len(record.circuits))
        components = StackedModels.of_groups(groups, weights)
        return assemble(components, *split_amplitudes(record.amplitudes, exponents, dtype))

    def _groups(self) -> list[tuple[Circuit, Sequence[int]]]:
        return list(zip(self.components.circuits, self.components.numbers, strict=True))

    def _split(self) -> tuple[Any, Any]:
        """No step changes the exponents, so training raises tiny shares to what floats hold."""
        return Trainable._split(assemble(self.components, self.amplitudes, None))

    def unitary_leaves(self) -> list[bool]:
        """For each array, whether its matrices have orthonormal rows."""
        stacks = (stack for own in self._circuits for stack in layout_of(own).stacks)
        return [*(stack.is_unitary for stack in stacks), True]

    @property
    def _components(self) -> Components:
        require_precision(self.dtype)
        parts = self.components
        groups = [
            Group(Program(within_sectors(circuit, stacks), circuit, True), tuple(numbers))
            for stacks, circuit, numbers in zip(
                parts.weights, parts.circuits, parts.numbers, strict=True
            )
        ]
        return Components(tuple(groups), self.amplitudes, self._exponents)

    @property
    def _exponents(self) -> Any:
        """As an array, so that queries do not compile again for other ones."""
        return None if self.exponents is None else np.array(self.exponents, np.int32)

    @property
    def _circuits(self) -> list[Circuit]:
        return list(self.components.circuits)


def assemble(
    components: StackedModels, amplitudes: Array, exponents: tuple[int, ...] | None
) -> Mixture:
    """The mixture with exactly these fields."""
    mixture = Mixture(components)
    # A static field is part of the tree's structure, where `eqx.tree_at` does not reach.
    object.__setattr__(mixture, "amplitudes", amplitudes)
    object.__setattr__(mixture, "exponents", exponents)
    return mixture


def split_amplitudes(
    values: np.ndarray, exponents: np.ndarray, dtype: np.dtype
) -> tuple[Array, tuple[int, ...] | None]:
    """`amplitudes` and `exponents` for the amplitudes values · 2^exponents, both (components,).

    An amplitude whose square would underflow is held just above that, where it is still too small
    to matter to the length of the row.
    """
    least = np.finfo(dtype).minexp // 2 + 2
    _, own = np.frexp(np.abs(values))
    kept = np.where(values == 0, 0, np.minimum(own + exponents - least, 0))
    shifts = exponents - kept
    scaled = values * np.exp2(shifts // 2) * np.exp2(shifts - shifts // 2)  # one could overflow
    return jnp.asarray(scaled[None].astype(dtype)), tuple(kept.tolist()) if kept.any() else None


def _amplitudes(logs: np.ndarray, dtype: np.dtype) -> tuple[Array, tuple[int, ...] | None]:
    """Likewise, for the probabilities exp(logs) up to a factor."""
    bits = (logs - np.logaddexp.reduce(logs)) / np.log(4)
    exponents = np.where(bits > -np.inf, np.ceil(np.maximum(bits, LEAST_EXPONENT)), 0).astype(int)
    return split_amplitudes(np.exp2(bits - exponents), exponents, dtype)


_log_shares = jax.jit(log_shares)


@jax.jit
def _log_terms(components: Components, request: Request) -> Array:
    if request.operators is not None and request.operators.shape[2] == 2:
        components = components.as_complex()
    logs = components.log_terms(
        lambda own: marginal.log_marginal(Components((Group(own),)), request)
    )
    return logs[np.argsort(np.concatenate([group.numbers for group in components.groups]))].T


def _count_components(arrays: list[Array], rank: int, axes: str) -> int:
    shapes = [np.shape(array) for array in arrays]
    counts = {shape[0] if len(shape) == rank else 0 for shape in shapes}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(
            f"Every array must be {axes}, with one number of components and at least one. "
            f"These have the shapes {first_few(list(map(str, shapes)))}."
        )
    return counts.pop()
