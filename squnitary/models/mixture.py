"""Mixtures of unitary circuits."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from squnitary._compiler.queries.program import Program, log_mass
from squnitary.circuit.ir import Circuit
from squnitary.models.distribution import Distribution
from squnitary.models.model import Model, project_all


class Mixture(Distribution):
    """Σᵢ πᵢ pᵢ(x), over unitary models with the same bases and any region graphs.

    π is held as the unit row `amplitudes`, with πᵢ = |aᵢ|². That is one more semi-unitary matrix,
    so the Landing optimisers train it with the rest.
    """

    components: tuple[Model, ...]
    amplitudes: Array  # (1, components)

    def __init__(
        self, components: Sequence[Model], probabilities: ArrayLike | Sequence[float] | None = None
    ) -> None:
        self.components = tuple(components)
        _require_alike(self.components)
        count = len(self.components)
        shares = np.ones(count) if probabilities is None else np.asarray(probabilities, float)
        if shares.shape != (count,) or not (np.all(shares >= 0) and 0 < shares.sum() < np.inf):
            raise ValueError(
                f"Expected {count} probabilities, none negative and not all zero, not {shares}."
            )
        self.amplitudes = jnp.asarray(
            np.sqrt(shares / shares.sum())[None], self.components[0].dtype
        )

    @property
    def probabilities(self) -> Array:
        return jnp.square(self.amplitudes[0].real) + jnp.square(self.amplitudes[0].imag)

    @property
    def unitary(self) -> bool:
        return True

    @property
    def num_parameters(self) -> int:
        return sum(component.num_parameters + 1 for component in self.components)

    def project(self) -> Self:
        """The nearest exactly unitary mixture."""
        return project_all(self)

    @property
    def _circuits(self) -> list[Circuit]:
        return list(dict.fromkeys(component.circuit for component in self.components))

    def _each(self, query: Callable[[Program], Any]) -> list[tuple[Array, Any]]:
        groups = defaultdict(list)  # components of one circuit share a loop, and its compilation
        for number, component in enumerate(self.components):
            groups[component.circuit].append(number)
        logs, found = log_mass(self.probabilities), []
        for numbers in groups.values():
            if len(numbers) == 1:
                [(_, answers)] = self.components[numbers[0]]._each(query)
            else:
                programs = [self.components[number]._program for number in numbers]
                answers = jax.lax.map(query, jax.tree.map(lambda *w: jnp.stack(w), *programs))
            found.append((logs[np.array(numbers)], answers))
        return found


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
