"""From what a user passes as an optimiser to one that descends on the model, or a refusal.

A named optimiser for unitary weights leaves all other arrays to Adam. With any other, two things
could go wrong in silence. For complex weights `jax.grad` gives the conjugate of the direction of
ascent, which our optimisers expect and optax's do not. And an optimiser that knows nothing of the
manifold would leave it, while the step takes Z to be 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from squnitary import optim
from squnitary._orthonormal import project
from squnitary._planar import matmul
from squnitary.models.protocol import PyTree, unitary_leaves
from squnitary.optim.matrixwise import MatrixwiseState
from squnitary.optim.parts import LandState
from squnitary.training.natural import natural
from squnitary.training.settings import LEARNING_RATES
from squnitary.training.tracing import compiled

Factory = Callable[[optax.Schedule], optax.GradientTransformation]
Optimizer = str | Factory | optax.GradientTransformation | optax.MultiSteps

OPTIMIZERS: dict[str, Factory] = {
    "landing_pc": optim.landing_pc,
    "landing": optim.landing,
    "retraction": optim.retraction,
    "landing_pc_plain": partial(optim.landing_pc, pull="before"),
    "landing_plain": partial(optim.landing, pull="before"),
    "adam": optim.adam,
    "natural": natural,
}

_TRIAL_RATE = 0.01
_MOST_IDLE_STEPS = 4096  # that an optimiser may take to gather gradients before it moves
_MOVING_STEPS = 3  # a warm-up's first step has the rate 0, while other arrays may move already


def at_rate(optimizer: Optimizer, rate: float | Array) -> optax.GradientTransformationExtraArgs:
    """The transformation at one learning rate, unless it has its own.

    Raises:
        ValueError: for an unknown name.
    """
    if isinstance(optimizer, str):
        if optimizer not in OPTIMIZERS:
            names = ", ".join(OPTIMIZERS)
            raise ValueError(f"There is no optimiser named {optimizer!r}. Choose from {names}.")
        optimizer = OPTIMIZERS[optimizer]
    if callable(optimizer):
        optimizer = optimizer(lambda _: rate)
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optimizer.gradient_transformation()
    return optax.with_extra_args_support(optimizer)


def descending(optimizer: Optimizer, model: PyTree) -> Optimizer:
    """The optimiser, corrected where it needs to be for these arrays. Its state stays the same.

    Raises:
        ValueError: if it ascends, or accumulates complex gradients in real arrays.
    """
    unitary = unitary_leaves(model)
    # The package's own optimisers need no trial, also when they are passed as functions.
    optimizer = next((name for name, ours in OPTIMIZERS.items() if ours is optimizer), optimizer)
    if optimizer == "adam" and not any(unitary):
        return _ByLeaf("adam")
    if isinstance(optimizer, str) and optimizer != "adam":
        at_rate(optimizer, 0.0)  # which checks the name
        return _ByLeaf(optimizer) if any(unitary) and not all(unitary) else optimizer
    state = jax.eval_shape(partial(_init, optimizer), model)
    _require_complex_accumulators(state, model)
    lands = len(_nodes(state, LandState)) >= sum(unitary)
    projected = tuple(is_unitary and not lands for is_unitary in unitary)
    conjugated = _needs_conjugates(optimizer, model)
    return (
        _Corrected(optimizer, conjugated, projected) if any(conjugated + projected) else optimizer
    )


@dataclass(frozen=True)
class _ByLeaf:
    """A factory of the optimiser `name` for unitary leaves, and of Adam for all other arrays.

    The two rates keep the ratio of their defaults.
    """

    name: str

    def __call__(self, schedule: optax.Schedule) -> optax.GradientTransformation:
        ratio = LEARNING_RATES["adam"] / LEARNING_RATES[self.name]
        rules: dict[bool, Any] = {
            True: OPTIMIZERS[self.name](schedule),
            False: optim.adam(lambda step: ratio * schedule(step)),
        }

        def shaped(leaf: Array, is_unitary: bool) -> Array:
            """Adam treats each entry alone, so any array that is no stack can be one row."""
            return leaf if is_unitary or leaf.ndim == 3 else leaf.reshape(1, -1)

        def init(params: PyTree) -> MatrixwiseState:
            pairs = zip(jax.tree.leaves(params), unitary_leaves(params), strict=True)
            states = [rules[flag].init(shaped(leaf, flag)) for leaf, flag in pairs]
            return MatrixwiseState([state.by_leaf[0] for state in states])

        def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, Any]:
            gradients, structure = jax.tree.flatten(updates)
            leaves = gradients, state.by_leaf, jax.tree.leaves(params), unitary_leaves(params)
            steps = []
            states = []
            for gradient, moments, leaf, flag in zip(*leaves, strict=True):
                arguments = shaped(gradient, flag), MatrixwiseState([moments]), shaped(leaf, flag)
                step, following = rules[flag].update(*arguments)
                steps.append(step.reshape(leaf.shape))
                states += following.by_leaf
            return structure.unflatten(steps), MatrixwiseState(states)

        return optax.GradientTransformation(init, update)


@dataclass(frozen=True)
class _Corrected:
    """A factory of the optimiser with its corrections, whose flags are by leaf.

    A `conjugated` leaf gets the conjugate of its gradient. A `projected` leaf gets the tangent part
    of its gradient, and is projected after each step.
    """

    optimizer: Optimizer
    conjugated: tuple[bool, ...]
    projected: tuple[bool, ...]

    def __call__(self, schedule: optax.Schedule) -> optax.GradientTransformationExtraArgs:
        inner = at_rate(self.optimizer, schedule(0))  # pyright: ignore[reportArgumentType]
        return optax.GradientTransformationExtraArgs(inner.init, partial(self._update, inner))

    def _update(
        self, inner: Any, updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, Any]:
        structure = jax.tree.structure(params)
        conjugated = structure.unflatten(self.conjugated)
        projected = structure.unflatten(self.projected)

        def corrected(gradient: Array, weight: Array, conjugates: bool, projects: bool) -> Array:
            gradient = _tangent(gradient, weight.conj()) if projects else gradient
            return gradient.conj() if conjugates else gradient

        def on_manifold(moved: PyTree) -> PyTree:
            return jax.tree.map(lambda w, projects: project(w) if projects else w, moved, projected)

        def retracted(step: Array, weight: Array, projects: bool) -> Array:
            return project(weight + step) - weight if projects else step

        grads = jax.tree.map(corrected, updates, params, conjugated, projected)
        search = {"grad": grads, "value_fn": lambda moved: extra["value_fn"](on_manifold(moved))}
        steps, state = inner.update(grads, state, params, **extra | search)
        return jax.tree.map(retracted, steps, params, projected), state


def _tangent(gradient: Array, weight: Array) -> Array:
    """The part of a gradient G that leaves WW† as it is, to first order.

    That is G − sym(GW†) W: for this D, DW† + WD† = 0 wherever WW† = I.
    """
    gradients = jnp.atleast_2d(gradient)
    weights = jnp.atleast_2d(weight)
    if weights.shape[-2] > weights.shape[-1]:  # a tall matrix has orthonormal columns
        return _tangent(gradient.mT, weight.mT).mT
    overlap = matmul(gradients, weights.conj().mT)
    return gradient - matmul((overlap + overlap.conj().mT) / 2, weights).reshape(gradient.shape)


def _needs_conjugates(optimizer: Optimizer, model: PyTree) -> tuple[bool, ...]:
    """By leaf: whether it climbs an imaginary gradient as it descends a real one.

    An optimiser is an opaque function, which may treat each leaf differently, so it is tried out.
    """
    leaves, structure = jax.tree.flatten(model)
    rng = np.random.default_rng(0)
    real = [rng.standard_normal(leaf.shape, np.float32).astype(leaf.dtype) for leaf in leaves]
    on_real = _responses(optimizer, model, structure.unflatten(real), _MOST_IDLE_STEPS)
    totals = on_real.sum(1)
    if (totals > 0).any() and not (totals < 0).any():
        raise ValueError(
            "This optimizer moves up the gradient. End its chain with "
            "optax.scale_by_learning_rate, which turns the direction round."
        )
    is_complex = np.array([jnp.iscomplexobj(leaf) for leaf in leaves])
    if not is_complex.any():
        return (False,) * len(leaves)
    imaginary = [array * 1j if np.iscomplexobj(array) else array for array in real]
    on_imaginary = _responses(optimizer, model, structure.unflatten(imaginary), len(on_real))
    steps = min(len(on_real), len(on_imaginary))
    agreement = (np.sign(on_real[:steps]) * np.sign(on_imaginary[:steps])).sum(0) * is_complex
    # A leaf that has not answered may be frozen for a while. It is taken to be like the others.
    is_undecided = is_complex & (agreement == 0)
    return tuple(((agreement < 0) | (is_undecided & ~(agreement > 0).any())).tolist())


def _responses(
    optimizer: Optimizer, model: PyTree, gradient: PyTree, most_steps: int
) -> np.ndarray:
    """(steps, leaves): how a linear loss with this gradient has changed after each step.

    A second run with the opposite gradient cancels whatever does not depend on it: weight decay,
    noise, and the pull towards the manifold.
    """
    step = compiled(_trial_step, optimizer)
    gradient = jax.device_put(gradient)
    forth = back = model, compiled(_init, optimizer)(model)
    responses = []
    moving = 0
    while len(responses) < most_steps and moving < _MOVING_STEPS:
        forth, forth_changes = step(forth, model, gradient, 1.0)
        back, back_changes = step(back, model, gradient, -1.0)
        responses.append(np.nan_to_num(np.asarray(forth_changes) - np.asarray(back_changes)))
        moving += bool(moving or responses[-1].any())
    return np.array(responses)


def _init(optimizer: Optimizer, model: PyTree) -> optax.OptState:
    return at_rate(optimizer, _TRIAL_RATE).init(model)


def _trial_step(
    optimizer: Optimizer, state: tuple, start: PyTree, gradient: PyTree, sign: Array
) -> tuple[tuple, Array]:
    def changes(moved: PyTree) -> Array:
        by_leaf = jax.tree.map(lambda g, a, b: (g * (a - b)).real.sum(), gradient, moved, start)
        return jnp.stack(jax.tree.leaves(by_leaf))

    def loss(moved: PyTree) -> Array:
        """With a minimum, for an optimiser that searches along a line."""
        distance = optax.tree.norm(optax.tree.sub(moved, start), squared=True)
        return 1 + sign * changes(moved).sum() + distance / 2

    model, moments = state
    value, grads = jax.value_and_grad(loss)(model)
    search = {"value": value, "grad": grads, "value_fn": loss}
    updates, moments = at_rate(optimizer, _TRIAL_RATE).update(grads, moments, model, **search)
    model = optax.apply_updates(model, updates)
    return (model, moments), changes(model)


def _require_complex_accumulators(state: optax.OptState, model: PyTree) -> None:
    weights = dict(jax.tree.leaves_with_path(model))
    for node in _nodes(state, optax.MultiStepsState):
        for path, accumulator in jax.tree.leaves_with_path(node.acc_grads):
            weight = weights.get(path, accumulator)
            if weight.dtype.kind == "c" and accumulator.dtype.kind != "c":
                raise ValueError(
                    f"optax.MultiSteps would gather the {weight.dtype} gradients in "
                    f"{accumulator.dtype}, and drop their imaginary parts. Give it "
                    f'accumulator_dtype="{weight.dtype}".'
                )


def _nodes(state: optax.OptState, kind: type) -> list:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]
