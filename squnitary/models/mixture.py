"""Mixtures of unitary circuits."""

from collections import Counter
from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from squnitary._compiler.queries.program import Components
from squnitary.circuit.ir import Circuit
from squnitary.models.distribution import Distribution
from squnitary.models.model import Model, first_few, project_all


class Mixture(Distribution):
    """Σᵢ πᵢ pᵢ(x), over unitary models with the same bases and any region graphs.

    π is held as the unit row `amplitudes`, with πᵢ = |aᵢ|². That is one more semi-unitary matrix,
    so the Landing optimisers train it with the rest.

    Args:
        components: the models pᵢ.
        probabilities: π up to a factor, (components,); by default equal.

    Raises:
        ValueError: if a component is not unitary, or the bases or dtypes differ.
    """

    components: tuple[Model, ...]
    amplitudes: Array  # (1, components)

    def __init__(
        self, components: Sequence[Model], probabilities: ArrayLike | Sequence[float] | None = None
    ) -> None:
        self.components = tuple(components)
        _require_alike(self.components)
        count = len(self.components)
        masses = np.ones(count) if probabilities is None else np.asarray(probabilities, float)
        if masses.shape != (count,) or not (np.all(masses >= 0) and 0 < masses.sum() < np.inf):
            raise ValueError(
                f"Expected {count} probabilities, none negative and not all zero, not {masses}."
            )
        amplitudes = np.sqrt(masses / masses.sum())[None]
        self.amplitudes = jnp.asarray(amplitudes, self.components[0].dtype)

    @property
    def probabilities(self) -> Array:
        """π, (components,)."""
        return jnp.square(self.amplitudes[0].real) + jnp.square(self.amplitudes[0].imag)

    @property
    def unitary(self) -> bool:
        """Always true."""
        return True

    @property
    def num_parameters(self) -> int:
        """Entries in all weights and amplitudes. A complex entry counts once."""
        return sum(component.num_parameters + 1 for component in self.components)

    def project(self) -> Self:
        """The nearest exactly unitary mixture."""
        return project_all(self)

    def __repr__(self) -> str:
        counts = Counter(component.circuit for component in self.components)
        circuits = [f"{count:,} × {circuit!r}" for circuit, count in counts.items()]
        return f"Mixture({first_few(circuits)})"

    def _conditioned(self, values: np.ndarray) -> "Mixture":
        logs = np.array([model.log_marginal(values) for model in self.components], float)
        with np.errstate(divide="ignore"):
            logs += 2 * np.log(np.abs(np.asarray(self.amplitudes, complex)[0]))
        kept = np.flatnonzero(logs > -np.inf)
        components = [self.components[number]._conditioned(values) for number in kept]
        return Mixture(components, np.exp(logs[kept] - logs.max()))

    @property
    def _components(self) -> Components:
        return Components(tuple(model._program for model in self.components), self.amplitudes)

    @property
    def _circuits(self) -> list[Circuit]:
        return list(dict.fromkeys(component.circuit for component in self.components))


def _require_alike(components: tuple[Model, ...]) -> None:
    if not components:
        raise ValueError("A mixture needs at least one component.")
    for number, component in enumerate(components):
        if not isinstance(component, Model) or not component.unitary:
            raise ValueError(
                f"Component {number} is not a unitary Model. sq.canonicalize makes a model with "
                "free weights unitary."
            )
        if component.bases != components[0].bases or component.dtype != components[0].dtype:
            raise ValueError(f"Components 0 and {number} differ in their bases or their dtype.")
