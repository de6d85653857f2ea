"""The training state of a divided tree, to and from the whole model and optimiser's state.

NumPy moves the matrices, since compiling that would take as long as compiling a pass.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from squnitary._compiler.emit.slots import Slots, start
from squnitary._compiler.lower.division import Division
from squnitary.models import Model
from squnitary.optim.matrixwise import Matrixwise
from squnitary.training.steps import Stepper, optimizer_at

Part = tuple[Array, Any, Slots]  # a share's weights and moments of one fold, and its slots


class Share(NamedTuple):
    """What a forest owns. Every array of `weights` and `moments` has a leading axis of matrices."""

    weights: list[Array]  # by fold, planar
    moments: list[Any]  # by fold; each matrix has its own copy of a scalar, such as a step count
    slots: Slots

    def part(self, fold: int) -> Part:
        return self.weights[fold], self.moments[fold], self.slots

    def with_part(self, fold: int, part: Part) -> "Share":
        weights, moments = list(self.weights), list(self.moments)
        weights[fold], moments[fold], slots = part
        return Share(weights, moments, slots)


def rule_of(stepper: Stepper, rate: Any = 0.0) -> optax.GradientTransformation | None:
    """The optimiser's rule for single matrices, if `optim.matrixwise` made it."""
    optimizer = optimizer_at(stepper.optimizer, rate)
    return optimizer.rule if isinstance(optimizer, Matrixwise) else None


def divides(stepper: Stepper) -> bool:
    """Whether the optimiser has a rule whose state is numbers: scalars, or some for each matrix."""
    if (rule := rule_of(stepper)) is None:
        return False
    stack = jax.ShapeDtypeStruct((7, 1, 2, 3), np.float32)
    return all(
        leaf.shape[:1] in ((), stack.shape[:1]) and jnp.issubdtype(leaf.dtype, np.number)
        for leaf in jax.tree.leaves(jax.eval_shape(rule.init, stack))
    )


def share_out(division: Division, stepper: Stepper, model: Model, moments: Any) -> list[Share]:
    """With `moments` None, the optimiser starts afresh."""
    sizes = [max(map(len, folds)) for folds in zip(*division.members, strict=True)]
    tables = jax.eval_shape(lambda: start(division.top, model.weights[0].dtype))
    blank = jax.tree.map(lambda table: np.zeros(table.shape, table.dtype), tables)
    shares = []
    for members in division.members:
        # Spare matrices give all shares one shape. They are never written.
        indices = [
            np.array(own + (0,) * (n - len(own))) for own, n in zip(members, sizes, strict=True)
        ]
        weights = [_put(_planar(stack, i)) for stack, i in zip(model.weights, indices, strict=True)]
        if moments is None:
            own = _fresh(stepper, weights)
        else:
            own = [_put(_select(*pair)) for pair in zip(moments, indices, strict=True)]
        shares.append(Share(weights, own, _put(blank)))
    return shares


def model_of(division: Division, shares: list[Share]) -> Model:
    stacks = []
    for number, members in enumerate(zip(*division.members, strict=True)):
        stack = _collect(members, *(share.weights[number] for share in shares))
        stacks.append(_put(stack[:, 0] + 1j * stack[:, 1] if stack.shape[1] == 2 else stack[:, 0]))
    return Model(tuple(stacks), division.top.folded.circuit, True)


def moments_of(division: Division, stepper: Stepper, shares: list[Share]) -> list[Any]:
    rule, moments = rule_of(stepper), []
    assert rule is not None
    for number, members in enumerate(zip(*division.members, strict=True)):
        state = jax.tree.map(partial(_collect, members), *(s.moments[number] for s in shares))
        shapes = jax.eval_shape(rule.init, shares[0].weights[number])
        moments.append(jax.tree.map(lambda m, like: _put(m if like.ndim else m[0]), state, shapes))
    return moments


def border_of(division: Division, shares: list[Share]) -> Slots:
    """The slots of the border, each from the forest that owns it."""

    def gather(width: int, tables: list[dict[int, Array]]) -> Any:
        owners = enumerate(division.border[width])
        return np.stack([np.asarray(tables[owner][width])[slot] for slot, owner in owners])

    kinds = zip(*(share.slots for share in shares), strict=True)
    return Slots(*({w: gather(w, list(tables)) for w in division.border} for tables in kinds))


@partial(jax.jit, static_argnums=0)
def _fresh(stepper: Stepper, weights: list[Array]) -> list[Any]:
    rule = rule_of(stepper)
    assert rule is not None
    return [jax.vmap(rule.init)(stack) for stack in weights]


def _planar(stack: Array, index: np.ndarray) -> np.ndarray:
    own = np.asarray(stack)[index]
    return np.stack([np.real(own), np.imag(own)], 1) if np.iscomplexobj(own) else own[:, None]


def _select(state: Any, index: np.ndarray) -> Any:
    return jax.tree.map(lambda m: np.asarray(m)[index] if m.ndim else np.full(len(index), m), state)


def _collect(members: tuple[tuple[int, ...], ...], *parts: Array) -> np.ndarray:
    whole = np.empty((sum(map(len, members)), *parts[0].shape[1:]), parts[0].dtype)
    for own, part in zip(members, parts, strict=True):
        whole[list(own)] = np.asarray(part)[: len(own)]
    return whole


def _put(tree: Any) -> Any:
    """Into memory of XLA's own, which a pass may overwrite."""
    return jax.block_until_ready(jax.device_put(tree, may_alias=False))
