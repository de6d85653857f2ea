"""`minimize` for an operator's lowest states: by sweeps, and orthogonally to given states."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from squnitary._compiler.devices import Devices
from squnitary._compiler.host.algebra import density_factors, truncate
from squnitary._compiler.host.sweeps import Problem, Sweeper, cooled
from squnitary._compiler.host.tree import Tree, aligned, binary
from squnitary._compiler.rows import is_concrete
from squnitary.circuit.charges import binary_tree
from squnitary.models import Model
from squnitary.models.observables import Observable
from squnitary.networks.algebra import network_of, to_model
from squnitary.networks.growth import grow_to
from squnitary.networks.measures import overlap, require_same_bases
from squnitary.operators import Operator
from squnitary.training.history import History, Position, Score

if TYPE_CHECKING:
    from squnitary.training.checkpoints import SweepCheckpoint

M = Any  # what `minimize` was given: any module, until `can_sweep` or `checked_states` has seen it
Loss = Callable[[M], jax.Array]

# A phase ends when a sweep gains less than this part of what the last cut to the widths cost.
_ENOUGH = 0.3
_ROUNDING = 1e-13  # of the energy
_LEAST_COOLING_WIDTH = 16
_SETTLED = 0.1  # the energy's standard deviation, as a part of that in a random state
# The variance of a wide model costs as much as a sweep, so only the result gets it. These limit the
# numbers that it keeps for one node.
_CHEAP_VARIANCE = 1 << 17
_LARGEST_VARIANCE = 1 << 27
_USED = 1e-7  # the least Schmidt value of a unit that counts as used
_ORTHOGONAL = 1e-8  # a fidelity at which the penalty is heavy enough
_NOT_ORTHOGONAL = 1e-3  # and one that is no answer
_PENALTY_ROUNDS = 4
_PENALTY_GROWTH = 30


def can_sweep(model: object) -> TypeGuard[Model]:
    """Whether it is one unitary tree of dense Kronecker sums."""
    if not (isinstance(model, Model) and model.unitary) or model.circuit.blocks:
        return False
    return binary_tree(model.circuit) is not None


def energy(model: object, operator: Operator) -> Loss:
    """The loss that an operator stands for."""
    if not hasattr(model, "expectation"):
        raise TypeError(
            f"An Operator is a loss only for a Model or a Mixture, not a {type(model).__name__}. "
            "Pass a function that takes the expectation."
        )
    _require_fitting_dtype(model, operator)
    # Every optimiser of `minimize` keeps unitary weights so, which spares their check.
    return lambda trial: trial.assume_unitary().expectation(operator).real


def _require_fitting_dtype(model: object, operator: Operator) -> None:
    """A real state sees only the real part of a Hamiltonian, whose lowest level is another."""
    is_real = not any(map(np.iscomplexobj, jax.tree.leaves(model)))
    if is_real and is_concrete(operator) and not (operator + operator.adjoint())._is_real():
        raise ValueError(
            "The operator has imaginary entries, so its lowest state is complex, but the model has "
            'real weights. Compile it with dtype="complex64" or "complex128". For the best real '
            "state, minimise the function lambda m: m.expectation(operator).real."
        )


def checked_states(model: object, states: Iterable[Model]) -> list[Model]:
    """`orthogonal_to`, as a list."""
    listed: list[Model] = [states] if isinstance(states, Model) else list(states)
    for state in [model, *listed] if listed else []:
        if not isinstance(state, Model):
            raise TypeError(f"orthogonal_to is for single Models, not a {type(state).__name__}.")
    return listed


class Report(NamedTuple):
    """What a step of `Sweeps` says of its model, and needs to take the next. Fit for JSON."""

    sweeps: int
    energy: float
    variance: float  # of the energy; zero for an eigenstate
    objective: float  # the energy without its constant, plus the penalty on overlaps
    expands: bool = True  # whether the next sweep tries spare units
    cost_of_cut: float = 0.0  # by how much the last cut to the widths raised the objective
    is_converged: bool = False


class Sweeps:
    """The loop's `Method` of sweeps of local eigenproblems. A step and an epoch are one sweep.

    A step is a function of a model and its `Report` alone, so a run resumes exactly from them. It
    never raises the objective, so the last model is the best. With charges the circuit changes from
    step to step.

    The first step also cools a state of its own, and goes on from that if it is the lower. Steps
    try spare units until that gains little, and then go on without them until that does too.

    Args:
        model: The start, for which `can_sweep` holds. Its widths are the caps.
        operator: Its Hermitian part is the energy.
        others: States on the same tree to stay orthogonal to.
        steps: The most sweeps.

    Raises:
        ValueError: The operator or one of the others does not fit the model.
    """

    devices = Devices()

    def __init__(
        self, model: Model, operator: Operator, others: Sequence[Model], steps: int
    ) -> None:
        hermitian = Observable.of((operator + operator.adjoint()) / 2, [model.circuit])
        terms, coefficients, matrices, constant = hermitian
        _require_fitting_dtype(model, operator)
        tree = network_of(model).canonical
        for other in others:
            require_same_bases(model.bases, other.bases)
        avoided = [aligned(binary(network_of(other).canonical), tree) for other in others]
        self._problem = Problem(
            tree, terms, np.asarray(coefficients), np.asarray(matrices), avoided
        )
        self.steps = steps
        self._others = others
        self._model = model
        self._widths = [rows for rows, _ in model.circuit.weight_shapes.values()]
        self._constant = float(np.real(constant or 0))
        self._rounding = max(_ROUNDING, float(np.finfo(model.dtype).eps) / 10) * self._problem.bound
        sweeper = self._sweeper(tree, np.random.default_rng(0))
        self._report = self._measured(sweeper, Report(0, 0, 0, 0))

    def begin(self) -> Position:
        return Position(History("given"))

    def advance(self, position: Position) -> bool:
        self._model, self._report = self._step(self._model, self._report)
        position.step += 1
        is_last = self._report.is_converged or position.step == self.steps
        if is_last and np.isnan(self._report.variance):
            variance = self._variance(self._as_tree(self._model))
            self._report = self._report._replace(variance=variance)
        return True

    def close_epoch(self, position: Position) -> None:
        score = Score(self._report.energy, rows=1, values=1, impossible=0, is_likelihood=False)
        position.record(score, variance=self._report.variance)

    def is_finished(self, history: History) -> bool:
        return self._report.is_converged

    def model(self, best: bool) -> Model:
        return self._model

    def checkpoint(self, path: Path) -> "SweepCheckpoint":
        from squnitary.training.checkpoints import SweepCheckpoint

        others = " and ".join(f"{_checksum(other):08x}" for other in self._others)
        identity = {"optimizer": "sweeps", "orthogonal_to": others or "empty"}
        return SweepCheckpoint(path, identity, self._model, self._report.energy, self.devices)

    def save(self, file: "SweepCheckpoint", position: Position) -> None:
        position.feed = {"report": self._report._asdict()}
        file.save(position, self._model)

    def resume(self, file: "SweepCheckpoint") -> Position:
        position, self._model = file.load()
        self._report = Report(**position.feed["report"])
        return position

    def _step(self, model: Model, last: Report) -> tuple[Model, Report]:
        """Take a step. Raises a ValueError if the run ends without an orthogonal state."""
        # Each start, and each level of a degenerate spectrum, gets random numbers of its own.
        rng = np.random.default_rng([_checksum(model), last.sweeps, len(self._others)])
        sweeper = self._sweeper(self._as_tree(model), rng)
        if not last.sweeps:
            sweeper = self._better_start(sweeper, rng)
        sweeper.sweep(last.expands)
        report = last._replace(sweeps=last.sweeps + 1)
        if last.expands:
            wide = sweeper.objective()
            sweeper.narrow()
            report = report._replace(cost_of_cut=sweeper.objective() - wide)
        gain = last.objective - sweeper.objective()
        if gain <= max(_ENOUGH * report.cost_of_cut, self._rounding):
            report = report._replace(expands=False, is_converged=not last.expands)
        if report.is_converged:
            _require_orthogonal(sweeper.fidelity())
        if gain <= 0:
            return model, report
        tree = sweeper.tree()
        model = to_model(tree, model.dtype)
        if list(map(len, tree.tensors)) != self._widths:  # some units were of no use
            widths = dict(zip(model.circuit.weight_shapes, self._widths, strict=True))
            model = grow_to(model, widths, rng)
        return model, self._measured(sweeper, report)

    def _better_start(self, given: Sweeper, rng: np.random.Generator) -> Sweeper:
        """The given state or a cooled one, whichever is lower.

        Nothing is cooled for a state that has settled and uses as many units as cooling has. That
        is the result of an earlier run, to be refined at a larger width.
        """
        width = max(_LEAST_COOLING_WIDTH, max(self._widths) // 2)
        factors = density_factors(given.tree()).values()
        is_wide = any((np.linalg.norm(factor, axis=0) > _USED).sum() >= width for factor in factors)
        if is_wide and given.fidelity() < _ORTHOGONAL:
            # Its leading units tell well enough whether it has settled, and cost far less.
            leading, _ = truncate(given.tree(), width, None, 0)
            if self._variance(leading) < (_SETTLED * self._problem.spread) ** 2:
                return given
        rival = self._sweeper(cooled(self._problem, width, rng), rng)
        return min(given, rival, key=Sweeper.objective)

    def _as_tree(self, model: Model) -> Tree:
        """The weights as they are, on the problem's nodes. This is far quicker than a `Network`."""
        tree = self._problem.tree
        weights = [weight for _, weight in sorted(model.layer_weights().items())]
        return tree.with_weights([weight.astype(tree.tensors[0].dtype) for weight in weights])

    def _sweeper(self, tree: Tree, rng: np.random.Generator) -> Sweeper:
        return Sweeper(self._problem, tree, self._widths, rng)

    def _measured(self, sweeper: Sweeper, report: Report) -> Report:
        energy = self._constant + sweeper.energy()
        variance = sweeper.variance(_CHEAP_VARIANCE)
        return report._replace(energy=energy, variance=variance, objective=sweeper.objective())

    def _variance(self, tree: Tree) -> float:
        return self._sweeper(tree, np.random.default_rng(0)).variance(_LARGEST_VARIANCE)


def _checksum(model: Model) -> int:
    return zlib.crc32(b"".join(np.asarray(stack).tobytes() for stack in model.weights))


def with_penalty(
    minimize: Callable[[M, Loss, bool], tuple[M, History]],
    model: M,
    loss: Loss,
    others: Sequence[Model],
) -> tuple[M, History]:
    """Add a multiple of the fidelities to any loss, and raise it until they are gone.

    `minimize` takes a start, a loss, and whether the run is the first.
    """

    def fidelity(trial: Model) -> jax.Array:
        overlaps = jnp.stack([overlap(other, trial) for other in others])
        return (overlaps * overlaps.conj()).real.sum()

    # The weight must exceed the gap, which is usually far less than the fall from a random start.
    start = float(loss(model))
    weight = 2 * max(abs(start - float(loss(other))) for other in others) or abs(start) or 1.0
    wanted = max(_ORTHOGONAL, 10 * float(np.finfo(model.dtype).eps))
    rounds = 0
    while True:
        found, history = minimize(model, lambda m, w=weight: loss(m) + w * fidelity(m), not rounds)
        left = float(jax.jit(fidelity)(found))
        rounds += 1
        if left <= wanted or rounds == _PENALTY_ROUNDS:
            _require_orthogonal(left)
            return found, history
        weight *= _PENALTY_GROWTH
        model = model if left > 0.5 else found  # at one of the others there is no gradient


def _require_orthogonal(fidelity: float) -> None:
    if fidelity > _NOT_ORTHOGONAL:
        raise ValueError(
            f"No state orthogonal to the given ones was found: a fidelity of {fidelity:.2g} is "
            "left. Use a wider model or more steps, and check that so many states exist."
        )
