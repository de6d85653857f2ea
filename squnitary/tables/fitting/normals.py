"""Mixtures with a circuit for each cluster of rows, and the search for their scale and number."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from squnitary._compiler.lower.padding import uniform
from squnitary.circuit import Circuit, Input
from squnitary.tables.columns.kinds import Numbers
from squnitary.tables.fitting import padding
from squnitary.tables.fitting.clusters import Clusters, Sampler
from squnitary.tables.fitting.margins import fit_own_margins
from squnitary.tables.fitting.mixtures import Trainer
from squnitary.tables.fitting.oscillators import normal_weights
from squnitary.tables.fitting.rows import Rows
from squnitary.tables.fitting.scales import cuts_on, distinct_scales
from squnitary.tables.fitting.trials import Trials
from squnitary.tables.model.inquiry import Padded

WIDTH = 8
MAX_COMPONENTS = 1024
_MOST_ORDERED = 64  # a sweep takes their square for each row and cluster
_MANY_STATES = 16
_SWEEP_WORK = 40_000_000
_MOST_ROWS = 65_536
_MOST_WEIGHTS = 25_000_000
_LEAST_MASS = 1e-10  # of a state in a cluster, so that single precision holds a product of two

_CLUSTER_ROWS = 12  # the fewest, on average
_GROWTH = 4
_COMPARED_CLUSTERS = 16  # up to so many, every scale is tried
_CLOSE = 0.15  # nats behind the best, at which a second scale still gets more clusters
_SWEEPS = 20  # after each split
_DIVISIONS = 3  # among those sweeps
_SPARE = 8  # divisions may add one cluster to so many
_AVERAGED_SWEEPS = 10
_MOST_CHAINS = 4
_WANTED_FITS = (
    3  # of all settings together. A single fit of small clusters predicts with much noise
)
_MOST_FITS = 32
_DRAWN_FITS = 8  # so many draws of the parameters average to a good prediction

# Training is worth compiling only for so many rows, and takes too long if many have holes.
_LEAST_TRAINED_ROWS = 2000
_MOST_INCOMPLETE = 0.25
_STEPS = 32
_NOISE = 0.3
_GENTLE_RATE = 0.0025
_FULL_RATE = 0.01


class Setting(NamedTuple):
    scale: str
    components: int

    def __str__(self) -> str:
        return f"{self.components} on the scale '{self.scale}'"


def suits(rows: Rows) -> bool:
    """Whether many clusters model these columns better than a few long-trained circuits do."""
    ordered = sum(isinstance(column, Numbers) for column in rows.columns)
    has_many_states = any(column.states > _MANY_STATES for column in rows.columns)
    return ordered <= _MOST_ORDERED and (4 * ordered >= len(rows.columns) or has_many_states)


def most_rows(rows: Rows) -> int:
    """How many to learn from, for a sweep to take about a second at most."""
    return int(np.clip(_SWEEP_WORK // (len(rows.columns) + 8) ** 2, 5000, _MOST_ROWS))


class ClusterSearch:
    """Compares the scales with few clusters, and gives the best ones more while that helps.

    Attributes:
        most_components: In one fit of each setting that is kept. Each costs time in every query.
    """

    def __init__(
        self, trainer: Trainer, trials: Trials[Setting], components: int | None, epochs: int | None
    ) -> None:
        self.trainer = trainer
        self.trials = trials
        self._components = components
        self._epochs = epochs
        self._circuit = trainer.circuit(trainer.width)
        self._cuts = distinct_scales(trials.train.columns)
        self._rate = 0.0
        for_memory = _MOST_WEIGHTS // uniform(self._circuit).num_parameters
        self._room = components or int(np.clip(for_memory, 1, MAX_COMPONENTS))
        self.most_components = components or min(max(len(trials.train) // 24, 128), self._room)

    def run(self) -> None:
        train = self.trials.train
        most = self._components or min(len(train) // _CLUSTER_ROWS, self.most_components)
        chains = {s: Sampler(train, cuts, self.trainer.rng) for s, cuts in self._cuts.items()}
        for count in _counts(most):
            for chain in chains.values():
                _grow(chain, count)
            if self._components in (None, count):
                self._try(chains, count)
            if self._components is None and count >= _COMPARED_CLUSTERS:
                chains = {scale: chains[scale] for scale in self._promising(chains, count)}
        is_complete = np.isnan(train.states).any(axis=1).mean() <= _MOST_INCOMPLETE
        if self._epochs or (len(train) >= _LEAST_TRAINED_ROWS and is_complete):
            self._choose_rate()

    def fits(self, setting: Setting, share: float, rows: Rows) -> list[Padded]:
        """Separate fits of `rows`, as many as this share of the components allows."""
        wanted = max(
            share * self.most_components // setting.components, round(share * _WANTED_FITS)
        )
        count = int(np.clip(min(wanted, share * self._room // setting.components), 1, _MOST_FITS))
        is_drawn = count >= _DRAWN_FITS
        clusterings = [
            clusters
            for own in np.array_split(np.arange(count), min(count, _MOST_CHAINS))
            for clusters in self._chain(setting, rows, len(own), is_drawn)
        ]
        fits = as_circuits(clusterings, self._cuts[setting.scale], self._circuit)
        if not self._rate or (is_drawn and not self._epochs):  # training would undo the draws
            return fits
        return [self._trained(fit, rows, self._rate) for fit in fits]

    def width(self, settings: Iterable[Setting]) -> int:
        """Of a circuit that holds the mixtures of all these settings."""
        return self.trainer.width

    def _try(self, chains: Mapping[str, Sampler], count: int) -> None:
        for scale, chain in chains.items():
            clusters = chain.clusters(_AVERAGED_SWEEPS, is_drawn=False)
            [mixture] = as_circuits([clusters], chain.cuts, self._circuit)
            self.trials.add(Setting(scale, count), mixture)

    def _promising(self, scales: Iterable[str], count: int) -> list[str]:
        """The two best scales, if more clusters may still help."""
        best = self.trials.best
        if best.components < count:
            return []
        scores = {scale: self.trials.scores[Setting(scale, count)].mean() for scale in scales}
        leading = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
        return [scale for scale in leading if scores[scale] > scores[best.scale] - _CLOSE]

    def _choose_rate(self) -> None:
        """The full rate if it validates better than no training, and otherwise a gentle one.

        That may cost a few hundredths of a nat. It restores the relations between labels that the
        clusters' priors wash out, which is what gives drawn rows away.
        """
        best = self.trials.best
        trained = self._trained(self.trials.mixtures[best], self.trials.train, _FULL_RATE)
        score = self.trials.score(trained).mean()
        self.trials.say(f"  {'the best, trained':<32} {score:10.3f}")
        self._rate = _FULL_RATE if score > self.trials.scores[best].mean() else _GENTLE_RATE

    def _trained(self, mixture: Padded, rows: Rows, rate: float) -> Padded:
        steps = _STEPS
        if self._epochs:
            rows_of_a_step = len(mixture.components) * self.trainer.steps.batch
            steps = math.ceil(self._epochs * len(rows) / rows_of_a_step)
        # Noise on a column of few values would blur what they say of the labels.
        exact = set(range(len(rows.columns))) - set(cuts_on("mixed", rows.columns))
        noisy = Rows(rows.columns, rows.states, exact)
        return self.trainer.refine(mixture, noisy, _NOISE, rate, steps)

    def _chain(self, setting: Setting, rows: Rows, fits: int, is_drawn: bool) -> Iterator[Clusters]:
        chain = Sampler(rows, self._cuts[setting.scale], self.trainer.rng)
        for count in _counts(setting.components):
            _grow(chain, count)
        for _ in range(fits):
            yield chain.clusters(_AVERAGED_SWEEPS, is_drawn)


def as_circuits(
    clusterings: Sequence[Clusters], cuts: Mapping[int, np.ndarray], circuit: Circuit
) -> list[Padded]:
    """For each cluster, the circuit of its normal distribution, reweighted to its own margins.

    Several clusterings take hardly longer than one, since each layer handles all clusters at once.
    """
    sizes, means, covariances, margins = zip(*clusterings, strict=True)
    margins = [np.concatenate(own) + _LEAST_MASS for own in zip(*margins, strict=True)]
    weights = normal_weights(circuit, cuts, np.concatenate(means), np.concatenate(covariances))
    count = len(margins[0])
    for index, layer in enumerate(circuit.layers):
        if isinstance(layer, Input) and layer.variable in cuts:
            weights[index][:, 0] = np.hypot(weights[index][:, 0], _LEAST_MASS**0.5)
        elif isinstance(layer, Input):
            weights[index] = np.zeros((count, *circuit.weight_shapes[index]))
            weights[index][:, 0] = np.sqrt(margins[layer.variable])
    fit_own_margins(circuit, weights, margins)
    outer = uniform(circuit)
    components = (
        padding.pad_weights(circuit, {index: each[n] for index, each in weights.items()}, outer)
        for n in range(count)
    )
    return [Padded([next(components) for _ in own], own / own.sum()) for own in sizes]


def _counts(most: int) -> list[int]:
    """1, 4, 16, … and lastly `most`."""
    counts = [1]
    while 1.5 * _GROWTH * counts[-1] < most:
        counts.append(_GROWTH * counts[-1])
    return counts if most <= 1 else [*counts, most]


def _grow(chain: Sampler, count: int) -> None:
    if count > 1:
        chain.split(count)
    for _ in range(_DIVISIONS):
        chain.sweep(_SWEEPS // (_DIVISIONS + 1))
        chain.divide(count + count // _SPARE)
    chain.sweep(_SWEEPS // (_DIVISIONS + 1))
