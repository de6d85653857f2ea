"""From rows of states to a mixture: the search on validation rows, and the final fits."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed
from scipy.special import logsumexp, softmax
from threadpoolctl import threadpool_limits

from squnitary.bases import Categorical
from squnitary.circuit import build
from squnitary.models import Mixture
from squnitary.regions import chow_liu
from squnitary.tables.columns.column import Column, Values
from squnitary.tables.columns.numbers import Numbers
from squnitary.tables.fitting import start
from squnitary.tables.fitting.clusters import Sampler
from squnitary.tables.fitting.groups import group_margins, separate_groups
from squnitary.tables.fitting.scales import MOST_ORDERED, distinct_scales
from squnitary.tables.fitting.training import Weights, part_way, train
from squnitary.tables.model import inquiry
from squnitary.tables.model.fits import Fits
from squnitary.tables.notes import note, require_count
from squnitary.tables.rules.schema import Evidence, Schema

MAX_WIDTH = 16
MAX_COMPONENTS = 1024
MAX_EPOCHS = 10**6
_LEAST_ROWS = 10  # with fewer, the columns are taken to be independent
_LEAST_TRAINED_ROWS = 1000  # with fewer, training gains less than its compilation costs
_WIDTH = 8
_SEARCH_ROWS = 8000
_VALIDATION_ROWS = 1000
_CLUSTER_ROWS = 12  # the fewest, on average
_ROOT_CLUSTERS = 3  # the most, times the square root of the rows
_COMPARED_CLUSTERS = 16  # up to so many, every scale is tried
_CLOSE = 0.15  # nats behind the best, at which a second scale then gets more clusters too
_CHAINS = 4  # of all settings together. A single fit predicts with much noise
_WANTED_COMPONENTS = 128  # a small model gets more fits, up to so many components
_DRAWN_FITS = 8  # so many draws of the parameters average to a good prediction
_SLACK = 0.1  # of a variance
_CORE_ROWS = 5000
_CORE_SHARE = 0.7
_CORE_ROUNDS = 3


@dataclass(frozen=True)
class Options:
    """The arguments of `fit_table` that concern the circuits. A bad one raises a ValueError."""

    width: int | None
    components: int | None
    epochs: int | None
    seed: int
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        if self.width is not None:
            require_count("width", self.width, 1, MAX_WIDTH)
        if self.components is not None:
            require_count("components", self.components, 1, MAX_COMPONENTS)
        if self.epochs is not None:
            require_count("epochs", self.epochs, 0, MAX_EPOCHS)


class Setting(NamedTuple):
    scale: str
    clusters: int

    def __str__(self) -> str:
        return f"{self.clusters} on the scale '{self.scale}'"


def learn(
    schema: Schema, known: Values, held_out: Values | None, options: Options
) -> tuple[Mixture, Fits | None]:
    """Fit the `known` rows, choosing settings on `held_out` or else on some of them."""
    rng = np.random.default_rng(options.seed)
    columns = schema.variables
    states = schema.states(known)
    rows = rng.permutation(np.flatnonzero(~np.isnan(states).all(axis=1)))[: _most_rows(columns)]
    states = states[rows]
    count = 0 if held_out is not None else min(len(states) // 5, _VALIDATION_ROWS)
    learner = _Learner(schema, states, options, rng)
    if len(states) < _LEAST_ROWS or len(columns) == 1:
        if len(columns) > 1:
            note(f"With fewer than {_LEAST_ROWS} rows, the columns are taken to be independent.")
        return start.as_mixture([learner.independent], [1], learner.circuit), None
    if options.epochs == 0:
        return learner.blended(learner.fit(Setting("ranks", options.components or 1)), [1]), None
    # Validation rows count as they would be scored, so a target counts only through its rule.
    validation = schema.evidence(held_out or {n: v[rows[:count]] for n, v in known.items()}).states
    if np.isnan(validation).all():
        raise ValueError("The validation rows hold no value that the model could be scored on.")
    validation = learner.set_groups_apart(validation)
    with threadpool_limits(1, "blas"):  # the matrices are small, and the chains take the cores
        shares, trials = learner.search(learner.states[count:][:_SEARCH_ROWS], validation)
        skipped = (0, 0), (count, 0)  # the trials' rows are the later ones
        trials = [
            fit._replace(members=np.pad(fit.members, skipped, constant_values=-1)) for fit in trials
        ]
        return learner.finish(shares, trials, validation)


def learn_core(schema: Schema, known: Values, width: int | None, seed: int) -> Mixture:
    """One cluster of the likeliest rows, on which outliers have no hold.

    Each round fits the rows that the last found likeliest (Rousseeuw and Van Driessen, 1999).
    """
    rng = np.random.default_rng(seed)
    rows = Evidence(schema.states(known), schema.evidence(known).log_factor)
    rows = rows[rng.permutation(len(rows))[:_CORE_ROWS]]
    learner = _Learner(schema, rows.states, Options(width, 1, 0, seed, print), rng)
    if len(rows) < _LEAST_ROWS or len(schema.variables) == 1:
        return start.as_mixture([learner.independent], [1], learner.circuit)
    setting = Setting("values" if "values" in learner.scales else "ranks", 1)
    # A hole would make its row look likelier, so each cell counts from its column's average.
    is_known = ~np.isnan(rows.states)
    usual = is_known @ [masses @ np.log(masses) for masses in learner.masses]
    core = learner.blended(learner.fit(setting), [1])
    for _ in range(_CORE_ROUNDS):
        scores = inquiry.log_probabilities(core, rows) - usual
        learner.states = rows.states[scores >= np.quantile(scores, 1 - _CORE_SHARE)]
        core = learner.blended(learner.fit(setting), [1])
    return core


def _most_rows(columns: Sequence[Column]) -> int:
    """How many to learn from, for a sweep to take under a second."""
    ordered = min(sum(isinstance(column, Numbers) for column in columns), MOST_ORDERED)
    row_work = (ordered + 8) ** 2 + 4 * len(columns)
    return int(np.clip(40_000_000 // row_work, 5000, 65_536))


class _Learner:
    """What the candidates for one table have in common."""

    def __init__(
        self, schema: Schema, states: np.ndarray, options: Options, rng: np.random.Generator
    ) -> None:
        columns = self.columns = schema.variables
        targets = {name for rule in schema.rules if rule.is_arithmetic for name in rule.targets}
        self.slack = np.diag([_SLACK * (column.name in targets) for column in columns])
        self.states = states
        self.options = options
        self.rng = rng
        self.masses = [column.masses for column in columns]
        self.unordered = {v for v, column in enumerate(columns) if not isinstance(column, Numbers)}
        self.scales = distinct_scales(columns)
        self.independent = start.independent(self.masses)
        self.groups: list[start.Clusters] = []
        graph = chow_liu(states, categorical=self.unordered)
        width = options.width or _WIDTH
        self.circuit = build(graph, [Categorical(c.states) for c in columns], width=width)
        # Each component has its weights, and its start a matrix over all pairs of variables.
        size = max(self.circuit.num_parameters, 2 * len(columns) ** 2)
        self.room = options.components or int(np.clip(25_000_000 // size, 1, MAX_COMPONENTS))

    def set_groups_apart(self, held_out: np.ndarray) -> np.ndarray:
        """Take the separate groups out of the rows, and give the validation rows that remain."""
        for variable, state in separate_groups(self.columns, self.states):
            rows = self.states[:, variable] == state
            group = self.states[rows]
            margins = group_margins(self.columns, group, self.states[~rows])
            self.groups.append(start.independent(margins)._replace(sizes=rows.sum(keepdims=True)))
            self.states = self.states[~rows]
            if np.any(held_out[:, variable] != state):
                held_out = held_out[held_out[:, variable] != state]
            # The clusters must not expect what only the group has, or they would claim its rows.
            for place, masses in enumerate(self.masses):
                states = np.arange(len(masses))
                is_near = np.any(np.abs(group[:, place, None] - states) <= 1, axis=0)
                masses = (
                    np.where(is_near & ~np.isin(states, self.states[:, place]), 1e-3, 1) * masses
                )
                self.masses[place] = masses / masses.sum()
        self.independent = start.independent(self.masses)
        return held_out

    def search(
        self, train: np.ndarray, validation: np.ndarray
    ) -> tuple[dict[Setting, float], list[start.Clusters]]:
        """The share of each setting that is worth a fit to all rows, and its fit to `train`.

        All scales are compared with few clusters, and the best get more while that helps.
        """
        self.options.say("Clusters, and their log-likelihood for a validation row")
        growth = len(self.states) / len(train)
        # Several fits of coarser clusters predict better than one of very fine ones.
        of_all_rows = min(_ROOT_CLUSTERS * len(self.states) ** 0.5, self.room - 1)
        most = max(min(len(train) // _CLUSTER_ROWS, int(of_all_rows / growth)), 1)
        counts = [4**power for power in range(6) if 1.5 * 4**power < most] + [most]
        counts = [self.options.components] if self.options.components else counts
        chains = {s: Sampler(train, self.masses, cuts, self.rng) for s, cuts in self.scales.items()}
        scores: dict[Setting, np.ndarray] = {}
        fits = {}
        # Each scoring is compiled, so the counts that every scale gets are scored together.
        for stage in (counts[:3], *([count] for count in counts[3:])):
            tried = {}
            for count, (scale, chain) in itertools.product(stage, chains.items()):
                chain.grow(count)
                fit = self._next(chain, is_drawn=False)
                tried[Setting(scale, count)] = fit
            scores |= zip(tried, self._scores(list(tried.values()), validation), strict=True)
            fits |= tried
            means = {setting: logs.mean() for setting, logs in scores.items()}
            for setting in tried:
                self.options.say(f"  {setting!s:<32} {means[setting]:10.3f}")
            best, *others = sorted(means, key=lambda setting: -means[setting])
            if best.clusters < stage[-1]:
                break
            rivals = [s for s in others if s.clusters == best.clusters == _COMPARED_CLUSTERS]
            close = [s for s in rivals[:1] if means[s] > means[best] - _CLOSE]
            chains = {s.scale: chains[s.scale] for s in (best, *close)}
        shares = _useful_shares(_simplest(scores), self.room / growth)
        # All rows get clusters of the size that suited the searched ones.
        growth = 1 if self.options.components else growth
        grown = {
            s._replace(clusters=int(s.clusters * growth)) if s.clusters > 1 else s: share
            for s, share in shares.items()
        }
        return grown, [fits[setting] for setting in shares]

    def finish(
        self,
        shares: Mapping[Setting, float],
        trials: Sequence[start.Clusters],
        validation: np.ndarray,
    ) -> tuple[Mixture, Fits]:
        """Fit each setting to all rows, as often as its share allows, and train the whole."""
        is_trained = bool(self.options.epochs) or len(self.states) >= _LEAST_TRAINED_ROWS
        spare = self.room - sum(setting.clusters for setting in shares)
        counts = []
        weights = []
        jobs = []
        for setting, share in shares.items():
            self.options.say(f"Keeping {setting}: share {share:.3f}")
            chains = max(round(share * _CHAINS), 1)
            for_size = min(_WANTED_COMPONENTS / setting.clusters, 3 * _DRAWN_FITS)
            count = chains if is_trained else max(chains, int(share * for_size))
            count = min(count, 1 + max(spare, 0) // setting.clusters)
            spare -= (count - 1) * setting.clusters
            counts.append(count)
            weights += [share / count] * count
            for turns in np.array_split(range(count), min(count, chains)):
                [rng] = self.rng.spawn(1)
                jobs.append(delayed(self.fit)(setting, len(turns), count >= _DRAWN_FITS, rng))
        # NumPy lets other threads run only while it works on large arrays.
        by_chain = Parallel(n_jobs=-1 if is_trained else 1, require="sharedmem")(jobs)
        fits = [fit for own in by_chain for fit in own]  # pyright: ignore[reportOptionalIterable]
        trained = (
            self._trained(fits, trials, [*shares.values()], validation) if is_trained else None
        )
        mixture = self.blended(fits, weights, trained)
        fits += [*self.groups, self.independent]
        by_setting = np.split(
            [len(fit.sizes) for fit in fits], np.cumsum(counts + [1] * len(self.groups))
        )
        sizes = tuple(tuple(part.tolist()) for part in by_setting)
        support = np.concatenate([fit.support for fit in fits])
        return mixture, Fits(len(self.states), sizes, tuple(map(tuple, support.tolist())))

    def fit(
        self,
        setting: Setting,
        count: int = 1,
        is_drawn: bool = False,
        rng: np.random.Generator | None = None,
    ) -> list[start.Clusters]:
        """`count` fits of all rows, from one chain."""
        chain = Sampler(self.states, self.masses, self.scales[setting.scale], rng or self.rng)
        chain.grow(setting.clusters)
        return [self._next(chain, is_drawn) for _ in range(count)]

    def blended(
        self,
        fits: Sequence[start.Clusters],
        shares: Sequence[float],
        weights: Weights | None = None,
    ) -> Mixture:
        """The fits with these weights or their own, the groups, and one more component.

        That has independent columns, so that no row is all but impossible. More than one row's
        worth of it would weaken every relation in the draws.
        """
        others = [*self.groups, self.independent]
        shares = [*shares, *(fit.sizes[0] / len(self.states) for fit in others)]
        if weights is not None:
            more = start.weights_of(others, self.circuit)
            weights = {layer: np.concatenate([weights[layer], more[layer]]) for layer in more}
        return start.as_mixture([*fits, *others], shares, self.circuit, weights)

    def _next(self, chain: Sampler, is_drawn: bool) -> start.Clusters:
        """The chain's clusters, with some slack in the variable that stands in for each target.

        It follows almost exactly from its inputs. A circuit would spend all its width on that, and
        have none left for what those inputs say about other columns.
        """
        fit = start.next_clusters(chain, self.unordered, is_drawn)
        return fit._replace(covariances=fit.covariances * (1 + self.slack))

    def _trained(
        self,
        fits: Sequence[start.Clusters],
        trials: Sequence[start.Clusters],
        shares: Sequence[float],
        validation: np.ndarray,
    ) -> Weights:
        """The fits' weights, with as much of their training as the validation rows gain from.

        The fits have seen those rows. So `trials` that have not are trained beside them, and judged
        as a blend with these `shares`. A single one would overstate the noise of training, which
        a blend averages out.
        """
        both = [*trials, *fits]
        first = start.weights_of(both, self.circuit)
        last = train(self.circuit, first, both, self.states, self.options.epochs, self.rng)
        count = sum(len(trial.sizes) for trial in trials)
        of_trials, of_fits = (
            [{layer: weight[part] for layer, weight in end.items()} for end in (first, last)]
            for part in (slice(count), slice(count, None))
        )
        if last is first:
            return of_fits[0]
        if self.options.epochs:  # training that was asked for is kept whole
            return part_way(self.circuit, of_fits, 1, fits)

        def score(fraction: float) -> float:
            weights = part_way(self.circuit, of_trials, fraction, trials)
            mixture = self.blended(trials, shares, weights)
            rows = Evidence(validation, np.zeros(len(validation)))
            mean = inquiry.log_probabilities(mixture, rows).mean()
            self.options.say(f"  With {fraction:4.0%} of the training {mean:17.3f}")
            return mean

        # The most that gains at all is kept, and not the best: the fits have more rows than the
        # trials, and gain from more of the training.
        untrained = score(0)
        for fraction in (1, 0.75, 0.5):
            if score(fraction) > untrained:
                return part_way(self.circuit, of_fits, fraction, fits)
        return of_fits[0]

    def _scores(self, fits: Sequence[start.Clusters], validation: np.ndarray) -> list[np.ndarray]:
        """For each fit with the independent component, the log probability of each row."""
        mixture = self.blended(fits, [1] * len(fits))
        logs = inquiry.log_terms(mixture, Evidence(validation, np.zeros(len(validation))))
        *parts, rest = np.split(logs, np.cumsum([len(fit.sizes) for fit in fits]), axis=1)
        return [logsumexp(np.hstack([part, rest]), axis=1) + np.log(len(fits)) for part in parts]


def _simplest(scores: Mapping[Setting, np.ndarray]) -> Mapping[Setting, np.ndarray]:
    """The simplest settings that do as well as all together, within a standard error.

    Clusters that the rows do not call for add noise to every draw, and so weaken each relation.
    """

    def blend(some: Mapping[Setting, np.ndarray]) -> np.ndarray:
        shares = np.array(list(_shares(some).values()))
        return logsumexp(list(some.values()), axis=0, b=shares[:, None])  # pyright: ignore

    for scales in (["values"], ["values", "ranks"]):
        some = {s: logs for s, logs in scores.items() if s.clusters == 1 and s.scale in scales}
        gains = blend(scores) - blend(some) if some else np.inf
        if some and np.mean(gains) <= np.std(gains) / np.sqrt(np.size(gains)):
            return some
    return scores


def _useful_shares(scores: Mapping[Setting, np.ndarray], room: float) -> dict[Setting, float]:
    """The largest share first, for as many settings as are worth their time in every query."""
    shares = _shares(scores)
    kept: dict[Setting, np.ndarray] = {}
    for setting in sorted(shares, key=lambda setting: -shares[setting]):
        has_room = sum(other.clusters for other in (*kept, setting)) <= room
        # One single cluster always stays, for the rows that are unlike all training rows.
        is_broadest = setting.clusters == 1 and all(other.clusters > 1 for other in kept)
        is_useful = shares[setting] >= max(shares.values()) / 8
        if not kept or (has_room and (is_useful or is_broadest)):
            kept[setting] = scores[setting]
    return _shares(kept)


def _shares(scores: Mapping[Setting, np.ndarray]) -> dict[Setting, float]:
    """The blend that explains the validation rows best, by expectation maximisation."""
    logs = np.array(list(scores.values()))
    rows = np.ones(len(logs))
    for _ in range(50):
        # Each is taken to explain a tenth of a row more, so that a few rows decide little.
        rows = softmax(np.log(rows)[:, None] + logs, axis=0).sum(axis=1) + 0.1
    return dict(zip(scores, (rows / rows.sum()).tolist(), strict=True))
