"""From a region graph to a circuit.

The graph is made binary and, for unitary weights, unshared. Each region then gets the largest width
that the caps and the conditions U1 and U3 allow, and becomes its layers.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

from squnitary._checks import require_choice, require_integer
from squnitary.bases import Basis
from squnitary.circuit.ir import Circuit, Input, Layer, Sum, require_kind
from squnitary.circuit.products import ProductKind, product_kind
from squnitary.layers import SumKind
from squnitary.regions.graph import Leaf, RegionGraph
from squnitary.regions.scopes import union
from squnitary.regions.trees import binarize
from squnitary.regions.unshare import unshare

MAX_WIDTH = 1_000_000
# So few variables with one unit are no surprise: the listing of a toy circuit shows them all.
_MAX_VARIABLES_CUT_OFF = 8

_GOALS = {"all": "U4", "one": "U2"}

Value = TypeVar("Value")


def build(
    graph: RegionGraph,
    inputs: Basis | Sequence[Basis],
    *,
    width: int | Sequence[int],
    input_width: int | Sequence[int] | None = None,
    product: str = "kronecker",
    sums: SumKind | None = None,
    unitary: bool = True,
    witnesses: str = "all",
) -> Circuit:
    """Make an input layer of each leaf, and a sum over one product per partition of other regions.

    Partitions with many parts and leaves with many variables first become balanced binary trees,
    so every product has two inputs.

    Args:
        graph: The region graph.
        inputs: One basis for all variables, or one for each. A graph for images also takes one for
            each channel.
        width: The most outputs of a sum, or a sequence of such caps by height: the first is for
            the sums just above the inputs, and the last repeats. A sum has no more outputs than
            inputs (U3), and the root has one.
        input_width: The most outputs of an input layer, for all variables or one for each; by
            default the first cap. A variable's input layers divide its basis functions evenly
            between them (U1).
        product: "kronecker" or "hadamard". The two inputs of a Hadamard product need one width,
            so the wider is narrowed to the other. In a unitary Hadamard tree no sum is therefore
            wider than the narrowest input layer below it.
        sums: A kind of sum from `sq.layers`, in place of dense matrices. It serves the regions that
            have one partition, at the sizes that it has weights for.
        unitary: False lifts the caps of U1 and U3, and leaves shared regions shared.
        witnesses: For regions with several partitions. "all" unshares every region, which gives
            U4. "one" gives U2 alone: only one variable of each gets separate input layers.

    Raises:
        TypeError: `graph` is not a region graph, or `inputs` holds something other than bases.
        ValueError: An option is invalid. Or unsharing needs more input layers over a variable than
            its basis has functions. Or unitarity would narrow the layers over most variables to
            one unit, which would leave them all but independent.

    Example:
        >>> circuit = sq.circuit.build(sq.regions.chain(3), sq.Categorical(2), width=6)
        >>> circuit.widths  # the first sum is narrowed to its 4 inputs
        (2, 2, 4, 4, 2, 8, 1)
    """
    if not isinstance(graph, RegionGraph):
        raise TypeError(
            f"Expected a RegionGraph, not {type(graph).__name__}. Make one with sq.regions."
        )
    kind = product_kind(product)
    require_choice("witnesses", witnesses, _GOALS)
    bases = _bases(inputs, graph)
    caps = [require_integer("width", cap, most=MAX_WIDTH) for cap in _listed(width, 1)]
    if not caps:
        raise ValueError("width is empty. Give an integer, or one for each height.")
    given = _per_variable(
        "input_width", caps[0] if input_width is None else input_width, len(bases)
    )
    input_caps = [require_integer("input_width", cap, most=MAX_WIDTH) for cap in given]
    if sums is not None:
        require_kind(sums)
        caps = [sums.unitary_width(cap) for cap in caps] if unitary else caps
    graph = binarize(graph)
    if unitary:
        input_caps = [min(cap, basis.size) for cap, basis in zip(input_caps, bases, strict=True)]
    if unitary and not graph.is_tree:
        graph = unshare(graph, [basis.size for basis in bases], _GOALS[witnesses])
    wanted = [
        caps[min(height, len(caps)) - 1] if height else input_caps[region.variables[0]]
        for region, height in zip(graph.regions, graph.heights, strict=True)
    ]
    wanted[-1] = 1
    widths = _divide_bases(graph, wanted, bases) if unitary else wanted.copy()
    while _narrow(graph, widths, kind, unitary):
        pass
    if unitary and 1 in widths[:-1]:
        _require_interaction(graph, widths, wanted)
    return Circuit(_layers(graph, widths, kind, sums), bases)


def _divide_bases(graph: RegionGraph, wanted: list[int], bases: Sequence[Basis]) -> list[int]:
    """The widths, with each leaf narrowed to an equal part of its variable's basis (U1)."""
    copies = Counter(variable for region in graph.regions for variable in region.variables)
    return [
        min([width, *(bases[v].size // copies[v] for v in region.variables)])
        for region, width in zip(graph.regions, wanted, strict=True)
    ]


def _narrow(graph: RegionGraph, widths: list[int], product: ProductKind, unitary: bool) -> bool:
    """Sweep up the graph once, and narrow in place what U3 or a Hadamard product demands.

    Returns whether a part was narrowed. Its other parents must then follow, in another sweep.
    """
    narrowed_a_part = False
    for index, region in enumerate(graph.regions):
        columns = 0
        for parts in region.partitions:
            fitted = product.fitted([widths[part] for part in parts])
            for part, width in zip(parts, fitted, strict=True):
                narrowed_a_part |= width < widths[part]
                widths[part] = width
            columns += product.width(fitted)
        if unitary and columns:
            widths[index] = min(widths[index], columns)
    return narrowed_a_part


def _require_interaction(graph: RegionGraph, widths: list[int], wanted: list[int]) -> None:
    """Refuse widths that cut most variables off from the rest, unless the caps ask for that.

    A region with one unit is a common factor of all that reads it. Its variables then depend on the
    others only through the few branches of the sums above.
    """
    could_be_wider: list[bool] = []  # by its cap and by what is below it
    for parts, cap in zip(graph.parts, wanted, strict=True):
        could_be_wider.append(cap > 1 and (not parts or any(could_be_wider[i] for i in parts)))
    narrowed = [i for i, width in enumerate(widths) if width == 1 and could_be_wider[i]]
    count = union(graph.scopes.spans[i] for i in narrowed).size
    if count > max(graph.num_variables / 2, _MAX_VARIABLES_CUT_OFF):
        raise ValueError(
            f"Unitary weights would leave {count:,} of {graph.num_variables:,} variables below "
            "layers of width 1, so the model could learn little more than independent variables. "
            "A variable's input layers divide its basis between them (U1), and a Hadamard product "
            'narrows its inputs to the narrowest. Use witnesses="one" with product="kronecker", '
            "a tree such as quad_tree, or a larger basis. input_width=1 builds it anyway."
        )


def _layers(
    graph: RegionGraph, widths: list[int], product: ProductKind, sums: SumKind | None
) -> list[Layer]:
    layers: list[Layer] = []
    layer_of: list[int] = []
    for region, width in zip(graph.regions, widths, strict=True):
        if isinstance(region, Leaf):
            layers.append(Input(region.variables[0], width))
        else:
            first = len(layers)
            layers += [product.layer((layer_of[a], layer_of[b])) for a, b in region.partitions]
            kind = None
            if sums is not None and len(region.partitions) == 1:
                inputs = product.shape([widths[part] for part in region.partitions[0]])
                kind = sums if sums.weights(width, inputs) else None
            layers.append(Sum(tuple(range(first, len(layers))), width, kind))
        layer_of.append(len(layers) - 1)
    return layers


def _bases(inputs: Basis | Sequence[Basis], graph: RegionGraph) -> list[Basis]:
    if isinstance(inputs, str) or not isinstance(inputs, Basis | Iterable):
        raise TypeError(f"inputs must be a basis such as Categorical(2), not {inputs!r}.")
    listed = _listed(inputs, graph.num_variables)
    if graph._image is not None and len(listed) == graph._image[2]:  # one for each channel
        listed *= graph.num_variables // len(listed)
    bases = _per_variable("inputs", listed, graph.num_variables)
    for variable, basis in enumerate(bases):
        if not isinstance(basis, Basis):
            raise TypeError(f"inputs[{variable}] is {basis!r}, not a basis.")
    return bases


def _per_variable(name: str, given: Value | Sequence[Value], variables: int) -> list[Value]:
    values = _listed(given, variables)
    if len(values) != variables:
        raise ValueError(
            f"The region graph has {variables} variables but {name} has {len(values)} entries. "
            "Give one for all, or one for each variable."
        )
    return values


def _listed(given: Value | Sequence[Value], count: int) -> list[Value]:
    """The values that were given, or `count` copies of a single one."""
    is_single = isinstance(given, str | Basis) or not isinstance(given, Iterable)
    return [given] * count if is_single else list(given)  # pyright: ignore
