"""Region graphs: which sets of variables a circuit has, and how each is split."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral

from squnitary.regions.scopes import Scopes, depth_first, describe, overlap, union
from squnitary.regions.text import counted, joined, listing

MAX_VARIABLES = 1_000_000


@dataclass(frozen=True)
class Leaf:
    """A region that is not split: one variable, or several."""

    variables: tuple[int, ...]

    def __init__(self, *variables: int) -> None:
        for variable in variables:
            if not (is_integer(variable) and 0 <= variable < MAX_VARIABLES):
                raise ValueError(
                    f"A variable is an integer from 0 to {MAX_VARIABLES - 1:,}, not {variable!r}."
                )
        object.__setattr__(self, "variables", tuple(sorted(map(int, variables))))

    @property
    def partitions(self) -> tuple[tuple[int, ...], ...]:
        return ()


@dataclass(frozen=True)
class Split:
    """A region with one or more partitions. Each lists its parts by their position in the graph."""

    partitions: tuple[tuple[int, ...], ...]

    def __init__(self, *partitions: Iterable[int]) -> None:
        object.__setattr__(self, "partitions", tuple(map(tuple, partitions)))

    @property
    def variables(self) -> tuple[int, ...]:
        return ()


Region = Leaf | Split


@dataclass(frozen=True, repr=False)
class RegionGraph:
    """Regions that name their parts by position, parts first and the root last.

    The root holds the variables 0 to n − 1. Several partitions may share a region. `names` stand
    in for the positions in messages. `from_nested` and `from_partitions` are the short ways to
    write a graph by hand.
    """

    regions: tuple[Region, ...]
    names: tuple[str, ...] | None = field(default=None, compare=False)

    def __init__(self, regions: Iterable[Region], names: Iterable[str] | None = None) -> None:
        object.__setattr__(self, "regions", tuple(regions))
        object.__setattr__(self, "names", None if names is None else tuple(names))
        _validate_links(self)
        _validate_scopes(self)

    @property
    def root(self) -> int:
        return len(self.regions) - 1

    @property
    def num_variables(self) -> int:
        return len(self.scopes.items)

    @property
    def is_tree(self) -> bool:
        """Whether every region has one partition at most. No region is then shared."""
        return all(len(region.partitions) <= 1 for region in self.regions)

    @cached_property
    def parts(self) -> tuple[tuple[int, ...], ...]:
        """For each region, the parts of all its partitions."""
        return tuple(tuple(i for parts in r.partitions for i in parts) for r in self.regions)

    @cached_property
    def heights(self) -> tuple[int, ...]:
        """For each region, the length of the longest path down to a leaf."""
        heights: list[int] = []
        for parts in self.parts:
            heights.append(1 + max((heights[i] for i in parts), default=-1))
        return tuple(heights)

    @cached_property
    def scopes(self) -> Scopes:
        return Scopes(self.parts, [region.variables for region in self.regions])

    def scope(self, region: int) -> tuple[int, ...]:
        """A region's variables, sorted."""
        return self.scopes.members(self.scopes.spans[region])

    def name(self, region: int) -> str:
        return str(region) if self.names is None else self.names[region]

    def __repr__(self) -> str:
        partitions = sum(len(region.partitions) for region in self.regions)
        return (
            f"RegionGraph({counted(self.num_variables, 'variable')}, "
            f"{counted(len(self.regions), 'region')}, {counted(partitions, 'partition')})"
        )

    def __str__(self) -> str:
        return listing(repr(self), len(self.regions), self.describe)

    def _repr_svg_(self) -> str:
        from squnitary.draw import graph_svg

        return graph_svg(self)

    def describe(self, region: int) -> str:
        """One region as a line of text."""
        partitions = self.regions[region].partitions
        splits = [joined(" × ", [self.name(i) for i in parts]) for parts in partitions]
        text = f"{self.name(region):>6} = {joined('  |  ', splits) or 'leaf'}"
        return f"{text:<40}  {describe(self.scope(region))}"


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def require_size(name: str, value: int, least: int = 1, most: int = MAX_VARIABLES) -> int:
    if not (is_integer(value) and least <= value <= most):
        raise ValueError(f"{name} must be an integer from {least} to {most:,}, not {value!r}.")
    return int(value)


def _validate_links(graph: RegionGraph) -> None:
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
    if unused := set(range(graph.root)).difference(depth_first(graph.parts)):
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
    scopes = graph.scopes
    for index, region in enumerate(graph.regions):
        for parts in region.partitions:
            spans = [scopes.spans[i] for i in parts]
            if (twice := overlap(spans)).size:
                first, second, *_ = (i for i in parts if scopes.spans[i].has(twice.start))
                raise ValueError(
                    f"A partition of region {graph.name(index)} overlaps: its parts "
                    f"{graph.name(first)} and {graph.name(second)} both hold variable "
                    f"{scopes.example(twice)}."
                )
            if sum(span.size for span in spans) < scopes.spans[index].size:
                raise ValueError(
                    f"A partition of region {graph.name(index)} leaves a gap: none of its parts "
                    f"({joined(', ', [graph.name(i) for i in parts])}) holds "
                    f"{scopes.describe(scopes.spans[index].difference(union(spans)))}."
                )
    if missing := set(range(graph.num_variables)).difference(scopes.position):
        raise ValueError(
            f"No region holds variable {min(missing)}, though one holds variable "
            f"{max(scopes.position)}. Number the variables from 0 without gaps."
        )
