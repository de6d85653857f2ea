"""Mixtures of unitary circuits."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Self, overload

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from squnitary._compiler.lower.layout import layout_of, within_sectors
from squnitary._compiler.numbers import Scaled, log_square, log_sum, namespace, scaled
from squnitary._compiler.program import Program
from squnitary._compiler.queries import drift, likelihood
from squnitary._compiler.queries.components import Components, Group
from squnitary._compiler.rows import on_host
from squnitary._jax import Tree, standard_promotion
from squnitary.circuit.ir import Circuit
from squnitary.constraints import Constraint
from squnitary.models import start
from squnitary.models.arguments import ArrayLike, finish, query, require_precision
from squnitary.models.distribution import Distribution
from squnitary.models.evidence import Likelihoods, Sets
from squnitary.models.model import LayerWeights, Model, as_layer_arrays, first_few, projected
from squnitary.models.protocol import CircuitWeights, as_vector, by_layer

Stacks = tuple[Array, ...]
Probabilities = ArrayLike | None

_LEAST_EXPONENT = -(2**29)  # sums of two exponents stay within int32


class StackedModels(eqx.Module, Sequence[Model]):
    """A sequence of unitary models, whose number of arrays does not grow with their number.

    The models that have one circuit are a group. An entry is cut out when it is asked for.

    Attributes:
        weights: for each group the stacks of its circuit, model after model, so that they are
            (models × matrices, rows, columns).
        circuits: of the groups, in the order of their first models.
        numbers: for each group, the places of its models in the sequence.
    """

    weights: tuple[Stacks, ...]
    circuits: tuple[Circuit, ...] = eqx.field(static=True)
    numbers: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    @classmethod
    def of(cls, models: Iterable[Model]) -> Self:
        """Raises a ValueError unless they are unitary models with the same bases and dtype."""
        models = tuple(models)
        if not models:
            raise ValueError("A mixture needs at least one component.")
        for number, model in enumerate(models):
            if not isinstance(model, Model) or not model.unitary:
                raise ValueError(
                    f"Component {number} is not a unitary Model. sq.canonicalize makes a model "
                    "with free weights unitary."
                )
            if model.bases != models[0].bases or model.dtype != models[0].dtype:
                raise ValueError(f"Components 0 and {number} differ in their bases or their dtype.")
        groups = numbers_by_circuit(model.circuit for model in models)
        by_group = [[models[n].weights for n in numbers] for numbers in groups.values()]
        weights = [jax.tree.map(_concatenated, *group) for group in by_group]
        return cls.of_groups(groups, weights)

    @classmethod
    def of_groups(cls, numbers: Mapping[Circuit, Sequence[int]], weights: Iterable[Tree]) -> Self:
        """From each circuit's places and stacks, in NumPy or in JAX. Nothing is checked."""
        on_device = jax.device_put(tuple(map(tuple, weights)))
        return cls(on_device, tuple(numbers), tuple(map(tuple, numbers.values())))

    def __len__(self) -> int:
        return sum(map(len, self.numbers))

    @overload
    def __getitem__(self, index: int) -> Model: ...

    @overload
    def __getitem__(self, index: slice) -> tuple[Model, ...]: ...

    def __getitem__(self, index: int | slice) -> Model | tuple[Model, ...]:
        if isinstance(index, slice):
            return tuple(self[number] for number in range(len(self))[index])
        number = range(len(self))[index]
        [group] = [group for group, numbers in enumerate(self.numbers) if number in numbers]
        place = self.numbers[group].index(number)
        stacks = tuple(jax.device_put(stack[place].copy()) for stack in self.by_model(group))
        return Model(stacks, self.circuits[group], True)

    def by_model(self, group: int) -> Stacks:
        """A group's stacks as (models, matrices, rows, columns), without a mesh's spare matrices.

        On a CPU they are NumPy views, since JAX would compile each slice of them.
        """
        program = Program(on_host(self.weights[group]), self.circuits[group], True)
        return program.by_component(len(self.numbers[group])).stacks

    def by_layer(self, group: int) -> dict[int, Array]:
        """A group's weights as (models, rows, columns) for each layer, likewise."""
        stacks = within_sectors(self.circuits[group], self.by_model(group))
        return layout_of(self.circuits[group]).unpack(stacks)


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
        ValueError: if a component is not unitary, the bases or dtypes differ, or a probability is
            negative.

    Example:
        >>> mixture = sq.Mixture([model, other], [0.7, 0.3])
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
        dtype = self.components.weights[0][0].dtype
        self.amplitudes, self.exponents = _held(_square_roots(logs), dtype)
        self.checks_drift = True

    @classmethod
    def from_stacked(cls, stacked: Model, probabilities: Probabilities = None) -> Self:
        """A mixture of one circuit, with no work for each component.

        Args:
            stacked: a unitary model whose arrays have a leading axis of components, as `jax.vmap`
                makes it and `Mixture.stacked` gives it.
            probabilities: as in `Mixture`.

        Raises:
            ValueError: if the model is not unitary, or its arrays lack that axis.

        Example:
            >>> keys = jax.random.split(jax.random.key(0), 100)
            >>> stacked = jax.vmap(lambda key: sq.compile(circuit, key=key))(keys)
            >>> mixture = sq.Mixture.from_stacked(stacked)
        """
        arrays = on_host(jax.tree.leaves(stacked))
        count = _count_components(arrays, 4, "(components, matrices, rows, columns)")
        first = jax.tree.structure(stacked).unflatten([array[0] for array in arrays])
        StackedModels.of([first])  # which checks it
        layout_of(stacked.circuit).require_shapes(first.weights)
        stacks = [array.reshape(-1, *array.shape[2:]) for array in arrays]
        return cls(StackedModels.of_groups({first.circuit: range(count)}, [stacks]), probabilities)

    @classmethod
    def from_layer_weights(
        cls,
        circuit: Circuit,
        weights: LayerWeights,
        probabilities: Probabilities = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """A mixture of one circuit, with no work for each component.

        Args:
            circuit, dtype: as in `Model.from_layer_weights`, whose errors this raises too.
            weights: for each input and sum layer, (components, width, columns).
            probabilities: as in `Mixture`.

        Example:
            >>> equal = sq.Mixture.from_layer_weights(circuit, mixture.layer_weights())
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
        stacks = [stack.copy() for stack in self.components.by_model(0)]
        return self.components[0]._replaced(weights=jax.device_put(tuple(stacks)))

    def layer_weights(self) -> dict[int, Tree]:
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
        # The exponents go as an array, so that nothing compiles again for other ones.
        exponents = np.array(self.exponents or 0, np.int32)
        return _log_shares(self.amplitudes, exponents, self.checks_drift or bool(self.exponents))

    @property
    def unitary(self) -> bool:
        """Always true."""
        return True

    @property
    def num_parameters(self) -> int:
        """Entries in all weights and amplitudes. A complex entry counts once."""
        return sum(len(numbers) * (c.num_parameters + 1) for c, numbers in self._groups())

    def project(self) -> Self:
        """The nearest exactly unitary mixture."""
        require_precision(self.dtype)
        return projected(self)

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
        """log πᵢ pᵢ(evidence), with the arguments and errors of `log_marginal`.

        Returns:
            (batch, components). Their `logsumexp` is `log_marginal`.

        Example:
            >>> responsibilities = jax.nn.softmax(mixture.log_terms(holes))
        """
        request = self._request(x, observed, lower, upper, sets, likelihoods)
        logs = self._ask(partial(likelihood.log_marginal, by_component=True), request)
        return finish(logs, x, observed, lower, upper, *(likelihoods or {}).values())

    def __repr__(self) -> str:
        groups = [f"{len(numbers):,} × {circuit!r}" for circuit, numbers in self._groups()]
        return f"Mixture({first_few(groups)})"

    def _conditioned(self, values: np.ndarray) -> Self:
        logs = np.asarray(self.log_terms(values), float)
        components = [
            component._conditioned(values) if log > -np.inf else None
            for component, log in zip(self.components, logs, strict=True)
        ]
        return self._of_conditionals(components, logs)

    def _constrained(self, constraint: Constraint) -> tuple[Self | None, float]:
        components, logs = zip(*(c._constrained(constraint) for c in self.components), strict=True)
        shares = np.asarray(self.log_probabilities, float)
        logs = np.add(logs, shares - np.logaddexp.reduce(shares))
        total = float(np.logaddexp.reduce(logs))
        return self._of_conditionals(components, logs) if total > -np.inf else None, total

    def _of_conditionals(self, components: Sequence[Model | None], logs: np.ndarray) -> Self:
        """The mixture of the components given an event, with the odds exp(logs)."""
        kept = [c for c, log in zip(components, logs, strict=True) if c and log > -np.inf]
        if not all(component.unitary for component in kept):
            raise ValueError(
                "Given this, unitary weights would lose a component's rare rows, and a mixture has "
                "no others. Go through mixture.components one by one, or pass the values to each "
                "query."
            )
        return type(self)(kept)._with_amplitudes(_square_roots(logs[logs > -np.inf]))

    def _with_amplitudes(self, amplitudes: Scaled) -> Self:
        row, exponents = _held(amplitudes, self.dtype)
        return self._replaced(amplitudes=row, exponents=exponents)

    def _within_sectors(self) -> Self:
        weights = tuple(map(within_sectors, self.components.circuits, self.components.weights))
        return eqx.tree_at(lambda mixture: mixture.components.weights, self, weights)

    def _require_one_circuit(self, name: str) -> None:
        if len(self._circuits) > 1:
            raise ValueError(
                f"{name} needs components of one circuit, and this mixture has "
                f"{len(self._circuits)} circuits. Go through mixture.components instead."
            )

    def start_from(self, rows: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Self:
        """Each component starts from one cluster of the rows. `sq.initialize` calls this."""
        clusters = start.cluster_weights(rows, weights, len(self.components), rng)
        pairs = zip(self.components, clusters, strict=True)
        components = [component.start_from(rows, cluster, rng) for component, cluster in pairs]
        mixture = type(self)(components, clusters.sum(1) + 1)
        return mixture._replaced(checks_drift=self.checks_drift)

    def record(self) -> CircuitWeights:
        """What `sq.save` stores."""
        by_number = {}
        for group, (circuit, numbers) in enumerate(self._groups()):
            vectors = as_vector(jax.device_get(self.components.by_layer(group)), len(numbers))
            by_number |= {n: (circuit, vector) for n, vector in zip(numbers, vectors, strict=True)}
        circuits, vectors = zip(*(by_number[n] for n in sorted(by_number)), strict=True)
        amplitudes = np.asarray(self.amplitudes)[0]
        return CircuitWeights(circuits, vectors, True, amplitudes, self.exponents)

    @classmethod
    def from_record(cls, record: CircuitWeights) -> Self:
        """Undo `record`."""
        groups = numbers_by_circuit(record.circuits)
        firsts, weights = [], []
        for circuit, numbers in groups.items():
            vectors = np.stack([record.vectors[number] for number in numbers])
            firsts.append(
                Model.from_record(CircuitWeights([circuit], [vectors[0]], record.unitary))
            )
            weights.append(stacks_of_layers(circuit, by_layer(circuit, vectors), vectors.dtype))
        StackedModels.of(firsts)  # which checks that they fit together
        amplitudes = scaled(record.amplitudes, exponent=np.array(record.exponents or 0))
        return cls(StackedModels.of_groups(groups, weights))._with_amplitudes(amplitudes)

    def _groups(self) -> list[tuple[Circuit, Sequence[int]]]:
        return list(zip(self.components.circuits, self.components.numbers, strict=True))

    def _split(self) -> tuple[Self, Self]:
        """No step changes the exponents, so training raises tiny shares to what floats hold."""
        return super(Mixture, self._replaced(exponents=None))._split()

    def unitary_leaves(self) -> list[bool]:
        """For each array, whether its matrices have orthonormal rows."""
        stacks = (stack for circuit in self._circuits for stack in layout_of(circuit).stacks)
        return [*(stack.is_unitary for stack in stacks), True]

    @property
    def _components(self) -> Components:
        require_precision(self.dtype)
        groups = []
        for stacks, (circuit, numbers) in zip(self.components.weights, self._groups(), strict=True):
            program = Program(within_sectors(circuit, stacks), circuit, True)
            groups.append(Group(program, tuple(numbers)))
        return Components(tuple(groups), self.log_probabilities, self.checks_drift)

    @property
    def _circuits(self) -> list[Circuit]:
        return list(self.components.circuits)


def numbers_by_circuit(circuits: Iterable[Circuit]) -> dict[Circuit, list[int]]:
    """The places at which each distinct circuit comes."""
    numbers = defaultdict(list)
    for number, circuit in enumerate(circuits):
        numbers[circuit].append(number)
    return numbers


def stacks_of_layers(circuit: Circuit, weights: LayerWeights, dtype: np.dtype) -> Stacks:
    """A group's stacks, from what `StackedModels.by_layer` gives."""
    layout = layout_of(circuit)
    stacks = []
    for stack in layout.stacks:
        by_component = _concatenated(*layout.pieces(stack, weights), axis=1)
        stacks.append(by_component.reshape(-1, *stack.shape[1:]).astype(dtype))
    return tuple(stacks)


def _concatenated(*arrays: Array, axis: int = 0) -> Array:
    """By NumPy where it can, since JAX would compile a concatenation for each count."""
    arrays = on_host(arrays)
    return namespace(*arrays).concatenate(arrays, axis)


def _square_roots(logs: np.ndarray) -> Scaled:
    """The amplitudes for the probabilities exp(logs), which need not sum to 1."""
    bits = (logs - np.logaddexp.reduce(logs)) / np.log(4)
    exponents = np.where(bits > -np.inf, np.ceil(np.maximum(bits, _LEAST_EXPONENT)), 0).astype(int)
    return scaled(np.exp2(bits - exponents), exponent=exponents)


def _held(amplitudes: Scaled, dtype: np.dtype) -> tuple[Array, tuple[int, ...] | None]:
    """The fields `amplitudes` and `exponents` for this normalised number, (components,).

    An amplitude whose square would underflow is held just above that, where it is still too small
    to matter to the length of the row. Only the rest of its exponent goes into `exponents`.
    """
    mantissas, exponents, _ = amplitudes
    least = np.finfo(dtype).minexp // 2 + 2
    rest = np.where(mantissas == 0, 0, np.minimum(exponents - least, 0))
    row = Scaled(mantissas, exponents - rest).plain()[None].astype(dtype)
    return jnp.asarray(row), tuple(rest.tolist()) if rest.any() else None


@partial(jax.jit, static_argnums=2)
@standard_promotion
def _log_shares(amplitudes: Array, exponents: Array, normalise: bool) -> Array:
    """log π. A row whose length has drifted beyond rounding is divided by it, as ψ is by √Z."""
    mantissas, exponents, _ = scaled(amplitudes[0], exponent=exponents)
    logs = log_square(mantissas, exponents)
    total = log_sum(logs) if normalise else jnp.zeros((), logs.dtype)
    return logs - jnp.where(abs(total) <= drift.ROUNDING * jnp.finfo(logs.dtype).eps, 0, total)


def _count_components(arrays: list[Array], rank: int, axes: str) -> int:
    """The length of the leading axis that all these arrays must have."""
    shapes = [np.shape(array) for array in arrays]
    counts = {shape[0] if len(shape) == rank else 0 for shape in shapes}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(
            f"Every array must be {axes}, with one number of components and at least one. "
            f"These have the shapes {first_few(list(map(str, shapes)))}."
        )
    return counts.pop()
