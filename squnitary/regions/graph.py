"""Region graphs: which sets of variables a circuit has, and how each is split."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from squnitary._checks import is_integer, require_integer
from squnitary.regions.diagram import BLUE, GREEN, ORANGE, Diagram, Node
from squnitary.regions.scopes import Scopes, depth_first, node_heights, union
from squnitary.regions.text import counted, describe, joined, listing

MAX_VARIABLES = 1_000_000


@dataclass(frozen=True)
class Leaf:
    """A region that is not split.

    Args:
        variables: The numbers of its variables, in any order.

    Raises:
        ValueError: A variable is not an integer from 0 to 999,999.

    Example:
        >>> sq.regions.Leaf(4, 3)
        Leaf(variables=(3, 4))
    """

    variables: tuple[int, ...]

    def __init__(self, *variables: int) -> None:
        for variable in variables:
            require_integer("A variable", variable, 0, MAX_VARIABLES - 1)
        object.__setattr__(self, "variables", tuple(sorted(map(int, variables))))

    @property
    def partitions(self) -> tuple[tuple[int, ...], ...]:
        """Empty, so that code can treat both kinds of region alike."""
        return ()


@dataclass(frozen=True)
class Split:
    """A region with one or more partitions.

    Args:
        partitions: Each lists its parts by their position in the graph.

    Example:
        >>> sq.regions.Split([0, 1], [2, 3, 4])
        Split(partitions=((0, 1), (2, 3, 4)))
    """

    partitions: tuple[tuple[int, ...], ...]

    def __init__(self, *partitions: Iterable[int]) -> None:
        object.__setattr__(self, "partitions", tuple(map(tuple, partitions)))

    @property
    def variables(self) -> tuple[int, ...]:
        """Empty: only leaves list variables. `RegionGraph.scope` gives those below a region."""
        return ()


Region = Leaf | Split


@dataclass(frozen=True, repr=False)
class RegionGraph:
    """Regions that name their parts by position, parts first and the root last.

    `from_nested` and `from_partitions` are the short ways to write a graph by hand.

    Args:
        regions: A `Leaf` or a `Split` each. The root holds the variables 0 to n − 1. Several
            partitions may share a region.
        names: One for each region, to stand in for its position in messages.

    Raises:
        ValueError: A partition overlaps, leaves a gap or names a later region; a region is not
            below the root; or a variable's number is skipped.
        TypeError: A region is neither a `Leaf` nor a `Split`.

    Example:
        >>> graph = RegionGraph([Leaf(0), Leaf(1, 2), Split((0, 1))])
        >>> graph, graph.scope(graph.root)
        (RegionGraph(3 variables, 3 regions, 1 partition), (0, 1, 2))
    """

    regions: tuple[Region, ...]
    names: tuple[str, ...] | None = field(default=None, compare=False)
    _image = None  # (height, width, channels), which the builders for images set for the picture

    def __init__(self, regions: Iterable[Region], names: Iterable[str] | None = None) -> None:
        object.__setattr__(self, "regions", tuple(regions))
        object.__setattr__(self, "names", None if names is None else tuple(names))
        _validate_links(self)
        _validate_scopes(self)

    @property
    def root(self) -> int:
        """The position of the root, which is the last."""
        return len(self.regions) - 1

    @property
    def num_variables(self) -> int:
        """The size of the root's scope."""
        return len(self.scopes.items)

    @property
    def is_tree(self) -> bool:
        """Whether every region has one partition at most. No region is then shared."""
        return all(len(region.partitions) <= 1 for region in self.regions)

    @cached_property
    def parts(self) -> tuple[tuple[int, ...], ...]:
        """For each region, the parts of all its partitions."""
        return tuple(tuple(chain.from_iterable(region.partitions)) for region in self.regions)

    @cached_property
    def heights(self) -> tuple[int, ...]:
        """For each region, the length of the longest path down to a leaf."""
        return node_heights(self.parts)

    @cached_property
    def scopes(self) -> Scopes:
        """The scopes of all regions, in a compact form."""
        return Scopes(self.parts, [region.variables for region in self.regions])

    def scope(self, region: int) -> tuple[int, ...]:
        """A region's variables, sorted."""
        return self.scopes.members(self.scopes.spans[region])

    def name(self, region: int) -> str:
        """What messages call the region at a position."""
        return str(region) if self.names is None else self.names[region]

    def __repr__(self) -> str:
        partitions = sum(len(region.partitions) for region in self.regions)
        return (
            f"RegionGraph({counted(self.num_variables, 'variable')}, "
            f"{counted(len(self.regions), 'region')}, {counted(partitions, 'partition')})"
        )

    def __str__(self) -> str:
        return listing(repr(self), len(self.regions), self.describe)

    def describe(self, region: int) -> str:
        """One region as a line of text."""
        splits = [joined(" × ", map(self.name, parts)) for parts in self.regions[region].partitions]
        text = f"{self.name(region):>6} = {joined('  |  ', splits) or 'leaf'}"
        return f"{text:<40}  {describe(self.scope(region))}"

    def _repr_svg_(self) -> str:
        """The picture that notebooks show. Partitions get a box where a region has several."""
        nodes: list[Node] = []
        node_of: list[int] = []
        for index, region in enumerate(self.regions):
            size = self.scopes.spans[index].size
            children = [node_of[i] for i in self.parts[index]]
            if len(region.partitions) > 1:
                children = range(len(nodes), len(nodes) + len(region.partitions))
                for parts in region.partitions:
                    nodes.append(Node([node_of[i] for i in parts], size, "partition", None))
            node_of.append(len(nodes))
            nodes.append(Node(children, size, "region" if children else "leaf", index))
        colours = {"region": BLUE, "leaf": GREEN, "partition": ORANGE}
        return Diagram(self, nodes, colours, image=self._image).svg()

    def _labels(self, region: int) -> list[str]:
        """What a picture may write on a region, from the longest to the shortest."""
        scope = describe(self.scope(region))
        size = self.scopes.spans[region].size
        return [scope, scope.partition(" ")[2], f"{size} variables", f"{size} vars"]


def _validate_links(graph: RegionGraph) -> None:
    """The regions must form a graph with one root, before their scopes can be found."""
    if not graph.regions:
        raise ValueError("A region graph needs at least one region.")
    if graph.names is not None and len(graph.names) != len(graph.regions):
        raise ValueError(f"There are {len(graph.names)} names for {len(graph.regions)} regions.")
    for index, region in enumerate(graph.regions):
        if not isinstance(region, Region):
            raise TypeError(f"Region {graph.name(index)} is {region!r}, not a Leaf or a Split.")
        if not (region.variables or region.partitions):
            raise ValueError(f"Region {graph.name(index)} has no variables and no partitions.")
        if len(set(region.variables)) < len(region.variables):
            raise ValueError(f"Region {graph.name(index)} lists a variable twice.")
        for parts in region.partitions:
            _validate_parts(graph, index, parts)
    unused = set(range(graph.root)).difference(depth_first(graph.parts))
    if unused:
        raise ValueError(f"Region {graph.name(min(unused))} is not below the root. Remove it.")


def _validate_parts(graph: RegionGraph, index: int, parts: Sequence[int]) -> None:
    if len(parts) < 2:
        raise ValueError(f"A partition of region {graph.name(index)} has fewer than two parts.")
    for part in parts:
        if not (is_integer(part) and 0 <= part < index):
            raise ValueError(
                f"Region {graph.name(index)} has the part {part!r}. "
                "A part must be the position of an earlier region."
            )


def _validate_scopes(graph: RegionGraph) -> None:
    """Each partition must cover its region exactly once, and the root hold 0 to n − 1."""
    scopes = graph.scopes
    for index, region in enumerate(graph.regions):
        for parts in region.partitions:
            if clash := scopes.clash(parts):
                first, second, variable = clash
                raise ValueError(
                    f"A partition of region {graph.name(index)} overlaps: its parts "
                    f"{graph.name(first)} and {graph.name(second)} both hold variable {variable}."
                )
            if sum(scopes.spans[i].size for i in parts) < scopes.spans[index].size:
                gap = scopes.spans[index].difference(union(scopes.spans[i] for i in parts))
                raise ValueError(
                    f"A partition of region {graph.name(index)} leaves a gap: none of its parts "
                    f"({joined(', ', map(graph.name, parts))}) holds {scopes.describe(gap)}."
                )
    missing = set(range(graph.num_variables)).difference(scopes.position)
    if missing:
        raise ValueError(
            f"No region holds variable {min(missing)}, though one holds variable "
            f"{max(scopes.position)}. Number the variables from 0 without gaps."
        )
