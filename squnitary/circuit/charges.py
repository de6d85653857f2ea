"""Conserved charges: checking what the user gives, and choosing the charges of a tree's units.

A charge is a tuple of integers on a variable's state or on a unit. A product adds charges, and a
weight joins only units of one charge. So ψ is zero on every row whose charges do not sum to those
of the root. The units of a layer with one charge are a *sector*.

A region can use only the charges that it can reach and that the other variables can complete, each
at most as often as either side has states. Within that, its share of the rows sizes a sector.
"""

import heapq
from collections import Counter
from collections.abc import Collection, Mapping, Sequence, Sized
from dataclasses import replace
from operator import add, sub

import numpy as np

from squnitary._checks import is_integer
from squnitary.bases import Basis, Categorical
from squnitary.circuit.ir import MAX_CHARGE, Charge, Charges, Circuit, Input, StateCharges, Sum
from squnitary.circuit.products import Product

MAX_PAIRS = 10_000_000  # of the charges of two siblings, in the whole tree
_UNIFORM_PART = 0.1  # of a sector's claim in `widened`, so that one not yet in use can start

Counts = Mapping[Charge, int]
Children = dict[int, tuple[int, ...]]


def state_charges(
    bases: Sequence[Basis], charges: Sequence | None, total: int | Sequence[int] | None
) -> tuple[StateCharges, Charge]:
    """What `sq.compile` takes as `charges` and `total`, checked and as tuples.

    Raises:
        ValueError: A variable is not Categorical, or the charges do not fit its states.
    """
    if total is None:
        raise ValueError("charges needs the total that every row must have, as in total=3.")
    checked_total = _as_charge(total, "total")
    for variable, basis in enumerate(bases):
        if type(basis) is not Categorical:
            raise ValueError(
                f"A total needs Categorical variables, but variable {variable} has {basis!r}."
            )
    if charges is None:
        charges = [range(basis.size) for basis in bases]
    if not isinstance(charges, Sized) or len(charges) != len(bases):
        raise ValueError(f"charges needs one list for each of the {len(bases)} variables.")
    states = []
    for variable, (basis, listed) in enumerate(zip(bases, charges, strict=True)):
        if not isinstance(listed, Collection) or len(listed) != basis.size:
            raise ValueError(
                f"charges[{variable}] needs one charge for each of the {basis.size} states."
            )
        states.append(tuple(_as_charge(charge, f"charges[{variable}]") for charge in listed))
        if {len(charge) for charge in states[-1]} != {len(checked_total)}:
            raise ValueError(
                f"total has {len(checked_total)} charges, so every state of variable {variable} "
                "needs as many. Give them as charges[variable][state]."
            )
    return tuple(states), checked_total


def describe_charge(charge: Sequence[int]) -> str:
    """A lone integer without its brackets."""
    integers = tuple(map(int, charge))
    return str(integers[0] if len(integers) == 1 else integers)


def _as_charge(value: int | Sequence[int], name: str) -> Charge:
    parts = list(value) if isinstance(value, Collection) else [value]
    if not parts or not all(is_integer(part) and abs(part) < MAX_CHARGE for part in parts):
        raise ValueError(
            f"{name} must hold integers below 2³¹ in size, or tuples of them, not {value!r}. "
            "Double a half-integer charge."
        )
    return tuple(map(int, parts))


def binary_tree(circuit: Circuit) -> Children | None:
    """The two children of each sum and none of each input, if this is a tree of Kronecker sums."""
    children: Children = {}
    for index in circuit.weight_shapes:
        inputs = circuit.layers[index].inputs
        children[index] = circuit.layers[inputs[0]].inputs if inputs else ()
        # Only a product whose units form a grid is seen with two axes.
        is_grid = len(inputs) == 1 and len(circuit.input_shape(inputs[0])) == 2
        if inputs and not (is_grid and len(children[index]) == 2):
            return None
    read = sorted(child for pair in children.values() for child in pair)
    return children if [*read, circuit.root] == list(children) else None


def conserving(circuit: Circuit, states: StateCharges, total: Charge) -> Circuit:
    """The circuit with charges, and no layer wider than it was.

    A layer that is wide enough has every sector, so that no row with this total is impossible.

    Raises:
        ValueError: The circuit is not a tree of Kronecker sums, or no row has this total.
    """
    census = _Census(circuit, states, total)
    units: dict[int, list[Charge]] = {}
    for layer, charge in sorted(census.typical_row().items()):
        width = circuit.widths[layer]
        room = census.room(layer, units)
        # A narrow layer starts with the sector of one row, so that the model is not zero.
        first = sorted(room) if len(room) <= width else [charge]
        units[layer] = sorted(_filled(first, width, room, census.shares(layer)))
    return with_units(circuit, states, units)


def widened(
    circuit: Circuit, widths: Mapping[int, int], probabilities: Mapping[int, Mapping[Charge, float]]
) -> Circuit:
    """A circuit with charges, with more units after the present ones, up to `widths` by layer.

    They go to the sectors by the model's `probabilities` of each.
    """
    assert circuit.charges is not None
    census = _Census(circuit, circuit.charges.states, circuit.charges.units[-1][0])
    units: dict[int, list[Charge]] = {}
    for layer in census.children:
        first = list(circuit.charges.units[layer])
        room = census.room(layer, units)
        absent = sorted(room.keys() - set(first))
        if len(first) + len(absent) <= widths[layer]:
            first += absent
        # Schmidt values fall off so fast that a sector's need grows slower than its probability.
        claims = {
            charge: probabilities[layer].get(charge, 0) ** 0.5 + _UNIFORM_PART * share
            for charge, share in census.shares(layer).items()
        }
        units[layer] = _filled(first, widths[layer], room, claims)
    return with_units(circuit, circuit.charges.states, units)


def with_units(
    circuit: Circuit, states: StateCharges, units: Mapping[int, list[Charge]]
) -> Circuit:
    """The circuit whose input and sum layers have units of these charges, and as many."""
    layers = [
        layer if isinstance(layer, Product) else replace(layer, width=len(units[index]))
        for index, layer in enumerate(circuit.layers)
    ]
    by_layer = tuple(tuple(units.get(index, ())) for index in range(len(layers)))
    return Circuit(layers, circuit.bases, Charges(states, by_layer))


def require_rows_in_sectors(
    circuits: Sequence[Circuit], rows: np.ndarray, numbers: np.ndarray, name: str
) -> None:
    """Raise a ValueError for a row that the charges rule out in every one of the circuits.

    `rows` (rows, variables) holds valid states, and NaN for a hole. Errors call them the rows
    `numbers` of `name`.
    """
    if any(circuit.charges is None for circuit in circuits):
        return
    is_possible = np.zeros(len(rows), bool)
    for circuit in circuits:
        is_possible |= np.all([fits for _, fits in _charges_of_rows(circuit, rows).values()], 0)
    if is_possible.all():
        return
    row = is_possible.argmin()
    circuit = circuits[0]
    by_layer = _charges_of_rows(circuit, rows[[row]])
    layer = max(layer for layer, (_, fits) in by_layer.items() if not fits[0])
    found = " to ".join(dict.fromkeys(map(describe_charge, by_layer[layer][0][:, 0])))
    subject = f"Row {numbers[row]} of {name} sums to {found}"
    if layer == circuit.root:
        total = describe_charge(circuit.unit_charges[layer][0])
        raise ValueError(f"{subject}, but the model has the total {total}.")
    raise ValueError(
        f"{subject} on {circuit.scopes.describe(circuit.scopes.spans[layer])}, and no unit there "
        f"has that charge. The width is {circuit.widths[layer]}: compile or grow a wider model."
    )


def _charges_of_rows(
    circuit: Circuit, rows: np.ndarray
) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """By layer the rows' least and greatest charges, (2, rows, charges), and if a unit fits."""
    bounds: list[np.ndarray] = []
    by_layer = {}
    for index, layer in enumerate(circuit.layers):
        if isinstance(layer, Input):
            table = circuit.column_charges(index)
            column = rows[:, layer.variable].astype(float)
            known = table[np.nan_to_num(column).astype(int)]
            bounds.append(np.where(np.isnan(column)[:, None], _extremes(table)[:, None], known))
        elif isinstance(layer, Sum):
            bounds.append(bounds[layer.inputs[0]])
        else:
            bounds.append(np.sum([bounds[i] for i in layer.inputs], 0))
            continue
        least, most = bounds[-1]
        sectors = np.unique(circuit.unit_charges[index], axis=0)[:, None]
        by_layer[index] = bounds[-1], ((least <= sectors) & (sectors <= most)).all(2).any(0)
    return by_layer


class _Census:
    """For each layer and charge, how many states the region has, and how many complete them."""

    def __init__(self, circuit: Circuit, states: StateCharges, total: Charge) -> None:
        children = binary_tree(circuit)
        if children is None:
            raise ValueError(
                'Charges need a region graph that is a tree, and product="kronecker". A mixture of '
                "such models keeps their total."
            )
        self.children = children
        self.sums = [(layer, *pair) for layer, pair in children.items() if pair]
        self.root = circuit.root
        self.total = total
        self.states = {
            index: Counter(states[layer.variable])
            for index, layer in enumerate(circuit.layers)
            if isinstance(layer, Input)
        }
        self.inside = self._count_inside()
        if not self.inside[self.root]:
            raise ValueError(f"No row has the total {describe_charge(total)}.")
        self.outside = self._count_outside()

    def shares(self, layer: int) -> dict[Charge, float]:
        """The fraction of all rows with the total that passes through each sector."""
        rows = self.inside[self.root][self.total]
        inside = self.inside[layer]
        return {
            charge: count * inside[charge] / rows for charge, count in self.outside[layer].items()
        }

    def room(self, layer: int, units: Mapping[int, list[Charge]]) -> Counts:
        """The most units of each charge that are of any use, above the children's `units`."""
        below = [Counter(units[child]) for child in self.children[layer]]
        available = _convolved(*below) if below else self.states[layer]
        return Counter(available) & Counter(self.outside[layer])

    def typical_row(self) -> dict[int, Charge]:
        """Each layer's charge in one row. With these the model is not zero, however narrow."""
        charges = {self.root: self.total}
        for layer, left, right in reversed(self.sums):
            of_right = self.shares(right)
            _, charges[left], charges[right] = max(
                (share * of_right[rest], charge, rest)
                for charge, share in self.shares(left).items()
                if (rest := tuple(map(sub, charges[layer], charge))) in of_right
            )
        return charges

    def _count_inside(self) -> dict[int, Counts]:
        """The states of each region by charge, without charges that the rest is too far from."""
        # (2, charges): the least and the most that a region can have.
        extremes = {layer: _extremes(np.array(list(q))) for layer, q in self.states.items()}
        for layer, left, right in self.sums:
            extremes[layer] = extremes[left] + extremes[right]
        inside: dict[int, Counts] = {}
        work = 0
        for layer, pair in self.children.items():
            work += len(inside[pair[0]]) * len(inside[pair[1]]) if pair else 0
            if work > MAX_PAIRS:
                raise ValueError(
                    f"The charges of the regions combine in more than {MAX_PAIRS:,} ways, which is "
                    "the limit. Conserve fewer charges, or use a chain."
                )
            counts = _convolved(*(inside[i] for i in pair)) if pair else self.states[layer]
            most, least = self.total - (extremes[self.root] - extremes[layer])
            charges = np.array(list(counts), int).reshape(-1, len(self.total))
            in_reach = ((least <= charges) & (charges <= most)).all(1)
            inside[layer] = {q: counts[q] for q, kept in zip(counts, in_reach, strict=True) if kept}
        return inside

    def _count_outside(self) -> dict[int, Counts]:
        """For each region and charge, the states of all other variables that give the total."""
        outside: dict[int, Counter[Charge]] = {layer: Counter() for layer in self.children}
        outside[self.root][self.total] = 1
        for layer, left, right in reversed(self.sums):
            for a, count_a in self.inside[left].items():
                for b, count_b in self.inside[right].items():
                    if above := outside[layer][tuple(map(add, a, b))]:
                        outside[left][a] += above * count_b
                        outside[right][b] += above * count_a
        return dict(outside)


def _extremes(charges: np.ndarray) -> np.ndarray:
    return np.stack([charges.min(0), charges.max(0)])


def _convolved(left: Counts, right: Counts) -> Counts:
    """The counts of the sums of a charge from each side."""
    counts: Counter[Charge] = Counter()
    for a, count_a in left.items():
        for b, count_b in right.items():
            counts[tuple(map(add, a, b))] += count_a * count_b
    return counts


def _filled(
    first: list[Charge], width: int, room: Counts, claims: Mapping[Charge, float]
) -> list[Charge]:
    """`first`, and more units up to `width`, so that the sectors' sizes follow their claims.

    This is the Sainte-Laguë method: the next unit goes to the largest claim / (units + ½).
    """
    units = list(first)
    counts = Counter(units)

    def entry(charge: Charge) -> tuple[float, Charge]:
        return -claims[charge] / (counts[charge] + 0.5), charge

    queue = sorted(entry(charge) for charge in room if counts[charge] < room[charge])
    while queue and len(units) < width:
        _, charge = heapq.heappop(queue)
        units.append(charge)
        counts[charge] += 1
        if counts[charge] < room[charge]:
            heapq.heappush(queue, entry(charge))
    return units
