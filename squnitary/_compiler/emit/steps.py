"""The steps of a loop as tables of indices, and the gathers and scatters that use them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from squnitary._compiler.emit.scaled import Scaled
from squnitary._compiler.lower.nodes import ONE
from squnitary._compiler.lower.schedule import Stage, Sweep
from squnitary._compiler.lower.slots import IDLE

Tables = dict[int, Scaled]  # by width, with a leading axis of slots

_IN_BOUNDS = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Address(NamedTuple):
    """A node in each lane, and its slot. An idle lane has the constant's node, and slot 0."""

    node: Any
    slot: Any


class Lanes(NamedTuple):
    """What each lane of a step reads and writes."""

    weight: Any
    variable: Any
    result: Address
    operands: list[Address]  # left and right in turn


class Step(NamedTuple):
    """One step of one loop."""

    sweep: Sweep
    stage: Stage
    lanes: Lanes

    @property
    def on_cpu(self) -> bool:
        return self.sweep.target.is_cpu

    @property
    def operands(self) -> list[tuple[int, Address]]:
        """The width and the address of each."""
        return list(zip(self.stage.shape.operand_widths, self.lanes.operands, strict=True))


class Route(NamedTuple):
    """The steps that a loop takes: all of `lanes`, or the first `length`."""

    lanes: Lanes  # each array is (steps, lanes)
    length: Any = None


def lanes_of(sweep: Sweep, steps: Sequence[Sequence[int]], operands: int) -> Lanes:
    """The (steps, lanes) indices of nodes that each have this many operands."""
    folded = sweep.folded
    slot_of = sweep.slots.of_node

    def indices(node: int) -> list[int]:
        if node == IDLE:
            return [0, 0] + [ONE, 0] * (1 + operands)
        addressed = [node, *folded.nodes[node].operands]
        addresses = [index for each in addressed for index in (each, slot_of[each])]
        return [folded.places[node][1], folded.nodes[node].variable or 0, *addresses]

    table = np.array([[indices(node) for node in step] for step in steps], np.int32)
    weight, variable, *rest = np.moveaxis(table, -1, 0)
    result, *others = map(Address, rest[::2], rest[1::2])
    return Lanes(weight, variable, result, others)


def whole_route(sweep: Sweep, stage: Stage) -> Route:
    return Route(lanes_of(sweep, stage.steps, len(stage.shape.operand_widths)))


def follow(
    route: Route, body: Callable[[Any, Lanes], Any], carry: Any, reverse: bool = False
) -> Any:
    """Run `body` for each step of the route."""
    if route.length is None:
        return jax.lax.scan(
            lambda carry, lanes: (body(carry, lanes), None), carry, route.lanes, reverse=reverse
        )[0]
    table = jax.tree.map(jax.numpy.asarray, route.lanes)

    def numbered(number: Any, carry: Any) -> Any:
        return body(carry, take(table, route.length - 1 - number if reverse else number))

    return jax.lax.fori_loop(0, route.length, numbered, carry)


def take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda array: array.at[index].get(**_IN_BOUNDS), tree)


def put(tree: Any, index: Any, update: Any) -> Any:
    return jax.tree.map(lambda old, new: old.at[index].set(new, **_IN_BOUNDS), tree, update)


def add(tree: Any, index: Any, update: Any) -> Any:
    return jax.tree.map(lambda old, new: old.at[index].add(new, **_IN_BOUNDS), tree, update)


def with_values(tables: Tables, width: int, values: Any) -> Tables:
    """The tables, with new values and the same exponents at one width."""
    return tables | {width: tables[width]._replace(value=values)}
