"""Fitting one mixture of circuits by expectation maximisation, a component at a time.

Each component trains only on the rows that it is responsible for. So a step costs the same however
many components there are, and all of them share one compiled program.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from squnitary._compiler.lower.padding import uniform
from squnitary.bases import Categorical
from squnitary.circuit import Circuit, Input, build
from squnitary.models import Model, compile
from squnitary.regions import RegionGraph
from squnitary.tables.fitting import padding
from squnitary.tables.fitting.components import ComponentSteps
from squnitary.tables.fitting.rows import Rows
from squnitary.tables.model.inquiry import Padded, on_all_cores
from squnitary.training import initialize

ROUNDS = 4
# The noise on ordered cells, and the learning rate: short steps stay near the smooth start.
SMOOTHING = {"light": (0.1, 0.05), "medium": (0.3, 0.025), "heavy": (0.6, 0.015)}
_START_ROWS = 1000
_START_NOISE = 0.6
_NEGLIGIBLE = 1e-5  # a component is not asked again about a row for which it is less responsible
_MOST_STEPS = 256  # whose rows are drawn at once


class Setting(NamedTuple):
    width: int
    components: int
    smoothing: str

    def __str__(self) -> str:
        return f"{self.components} of width {self.width}, {self.smoothing} smoothing"


@dataclass(frozen=True)
class Trainer:
    """What the candidates for one table have in common."""

    graph: RegionGraph
    states: tuple[int, ...]
    width: int  # the largest
    steps: ComponentSteps
    rng: np.random.Generator

    def circuit(self, width: int) -> Circuit:
        return build(self.graph, [Categorical(count) for count in self.states], width=width)

    def independent(self, rows: Rows, dtype: str) -> Padded:
        """The product of the columns' own distributions, which is nowhere near zero."""
        circuit = self.circuit(1)
        weights = {index: np.ones((1, 1)) for index in circuit.weight_shapes}
        for index, layer in enumerate(circuit.layers):
            if isinstance(layer, Input):
                weights[index] = np.sqrt(rows.columns[layer.variable].masses)[None]
        model = Model.from_layer_weights(circuit, weights, dtype=dtype)
        return Padded([padding.pad(model, self._outer)], np.ones(1))

    def fit(self, rows: Rows, setting: Setting, steps: int) -> Padded:
        """Start each component from a cluster of the rows, and give it `steps` steps."""
        members = rows.clusters(setting.components, self.rng)
        members = members[members.any(axis=1)]
        blank = compile(self.circuit(setting.width))
        components = []
        for weights in members:
            sample = rows.draw(weights, _START_ROWS, _START_NOISE, self.rng)
            key = jax.random.key(self.rng.integers(2**31))
            components.append(padding.pad(initialize(blank, sample, key=key), self._outer))
        noise, rate = SMOOTHING[setting.smoothing]
        candidate = Padded(components, members.mean(axis=1))
        rounds = np.array_split(np.linspace(rate, 0, steps, endpoint=False), ROUNDS)
        for number, rates in enumerate(rounds[:steps]):
            if number:
                members = self._responsibilities(candidate, rows, members if number > 1 else None)
            candidate = self._improve(candidate, rows, members, noise, rates)
        return candidate

    def refine(
        self, candidate: Padded, rows: Rows, noise: float, rate: float, steps: int
    ) -> Padded:
        """One round, for a mixture that is already close."""
        rates = np.linspace(rate, 0, steps, endpoint=False)
        members = self._responsibilities(candidate, rows, None)
        return self._improve(candidate, rows, members, noise, rates)

    @cached_property
    def _outer(self) -> Circuit:
        return uniform(self.circuit(self.width))

    def _responsibilities(
        self, candidate: Padded, rows: Rows, before: np.ndarray | None
    ) -> np.ndarray:
        logs = np.full((len(candidate.probabilities), len(rows)), -np.inf, np.float32)
        if len(logs) == 1:
            return np.ones_like(logs)

        def log_joint(number: int) -> None:
            asked = slice(None) if before is None else before[number] > _NEGLIGIBLE
            own = self.steps.score(candidate.components[number], rows.states[asked])
            logs[number, asked] = np.log(candidate.probabilities[number]) + own

        on_all_cores(log_joint, range(len(logs)))
        return softmax(np.maximum(logs, -1e30), axis=0) + 1e-12

    def _improve(
        self, candidate: Padded, rows: Rows, members: np.ndarray, noise: float, rates: np.ndarray
    ) -> Padded:
        rates = rates * np.minimum(1, np.arange(1, len(rates) + 1) / 4)  # the moments start afresh
        # Each component has a stream of its own, so that the order of the threads does not matter.
        streams = self.rng.spawn(len(members))

        def improve(number: int) -> Model:
            component = candidate.components[number]
            rng = streams[number]
            for start in range(0, len(rates), _MOST_STEPS):
                part = rates[start : start + _MOST_STEPS]
                drawn = rows.draw(
                    members[number].astype(float), len(part) * self.steps.batch, noise, rng
                )
                component = self.steps.descend(component, self.steps.batches(drawn, rng), part)
            return component

        components = on_all_cores(improve, range(len(members)))
        return Padded(components, members.sum(axis=1, dtype=float) / members.sum(dtype=float))
