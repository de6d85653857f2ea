"""From a region graph to a circuit."""

from collections import Counter
from collections.abc import Iterable, Sequence

from squnitary._checks import require_choice, require_integer
from squnitary.bases import Basis
from squnitary.circuit.ir import Circuit, Input, Layer, Sum, require_kind
from squnitary.circuit.products import ProductKind, product_kind
from squnitary.layers import SumKind
from squnitary.regions.binarize import binarize
from squnitary.regions.graph import Leaf, RegionGraph
from squnitary.regions.unshare import unshare_all, unshare_witnesses

MAX_WIDTH = 1_000_000

_UNSHARE = {"all": unshare_all, "one": unshare_witnesses}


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
        inputs: One basis for all variables, or one for each.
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
        ValueError: An option is invalid, or unsharing needs more input layers over a variable than
            its basis has functions.
    """
    if not isinstance(graph, RegionGraph):
        raise TypeError(
            f"Expected a RegionGraph, not {type(graph).__name__}. Make one with sq.regions."
        )
    kind = product_kind(product)
    require_choice("witnesses", witnesses, _UNSHARE)
    bases = _bases(inputs, graph.num_variables)
    caps = _caps_by_height(width)
    input_caps = _input_caps(caps[0] if input_width is None else input_width, len(bases))
    if sums is not None:
        require_kind(sums)
        caps = [sums.unitary_width(cap) for cap in caps] if unitary else caps
    graph = binarize(graph)
    if unitary and not graph.is_tree:
        graph = _UNSHARE[witnesses](graph, [basis.size for basis in bases])
    widths = [
        caps[min(height, len(caps)) - 1] if height else input_caps[region.variables[0]]
        for region, height in zip(graph.regions, graph.heights, strict=True)
    ]
    widths[-1] = 1
    if unitary:
        _divide_bases(graph, widths, bases)
    while _narrow(graph, widths, kind, unitary):
        pass
    return Circuit(_layers(graph, widths, kind, sums), bases)


def _divide_bases(graph: RegionGraph, widths: list[int], bases: Sequence[Basis]) -> None:
    """Narrow each leaf, in place, to an equal part of its variable's basis (U1)."""
    copies = Counter(variable for region in graph.regions for variable in region.variables)
    for index, region in enumerate(graph.regions):
        for variable in region.variables:
            widths[index] = min(widths[index], bases[variable].size // copies[variable])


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


def _bases(inputs: Basis | Sequence[Basis], variables: int) -> list[Basis]:
    if isinstance(inputs, str) or not isinstance(inputs, Basis | Iterable):
        raise TypeError(f"inputs must be a basis such as Categorical(2), not {inputs!r}.")
    bases = [inputs] * variables if isinstance(inputs, Basis) else list(inputs)
    if len(bases) != variables:
        raise ValueError(
            f"The region graph has {variables} variables but inputs has {len(bases)} bases. "
            "Give one basis, or one for each variable."
        )
    for variable, basis in enumerate(bases):
        if not isinstance(basis, Basis):
            raise TypeError(f"inputs[{variable}] is {basis!r}, not a basis.")
    return bases


def _caps_by_height(width: int | Sequence[int]) -> list[int]:
    """The largest width at each height, from the sums just above the inputs up."""
    listed = [width] if isinstance(width, str) or not isinstance(width, Iterable) else list(width)
    if not listed:
        raise ValueError("width is empty. Give an integer, or one for each height.")
    return [require_integer("width", cap, most=MAX_WIDTH) for cap in listed]


def _input_caps(input_width: int | Sequence[int], variables: int) -> list[int]:
    if isinstance(input_width, str) or not isinstance(input_width, Iterable):
        return [require_integer("input_width", input_width, most=MAX_WIDTH)] * variables
    caps = [require_integer("input_width", cap, most=MAX_WIDTH) for cap in input_width]
    if len(caps) != variables:
        raise ValueError(
            f"The region graph has {variables} variables but input_width has {len(caps)} entries. "
            "Give one integer, or one for each variable."
        )
    return caps
