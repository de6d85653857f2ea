"""Reading and writing region graphs in the JSON format of cirkit, a PyTorch library."""

import json
import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import TypeVar

from squnitary._checks import is_integer
from squnitary.files import replacing
from squnitary.regions.graph import MAX_VARIABLES, Leaf, RegionGraph
from squnitary.regions.text import describe, joined
from squnitary.regions.unfold import traverse

MAX_BYTES = 2**28
MAX_SCOPE_ENTRIES = 25_000_000

Member = TypeVar("Member")


def load(path: str | os.PathLike[str]) -> RegionGraph:
    """Read a region graph that cirkit or `save` wrote. Regions keep their keys as names.

    Args:
        path: A JSON file of up to 256 MiB.

    Raises:
        ValueError: The file is not in cirkit's format, or its graph has several roots, a cycle, an
            overlap, a gap, an unknown region or one that the root does not reach.

    Example:
        >>> sq.regions.save(sq.regions.chain(3), "chain.json")
        >>> sq.regions.load("chain.json") == sq.regions.chain(3)
        True
    """
    with Path(path).open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit.")
    try:
        return _graph(json.loads(data, object_pairs_hook=_unique_keys))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read as JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def save(graph: RegionGraph, path: str | os.PathLike[str]) -> None:
    """Write a region graph for `load` or cirkit. Regions are keyed by position, as cirkit needs.

    Args:
        graph: The region graph.
        path: The JSON file, which is replaced whole.

    Raises:
        ValueError: The scopes hold more than 25 million entries in all.

    Example:
        >>> sq.regions.save(sq.regions.quad_graph(4, 4), "image.json")
    """
    entries = sum(span.size for span in graph.scopes.spans)
    if entries > MAX_SCOPE_ENTRIES:
        raise ValueError(
            f"cirkit's format lists every scope in full, which takes {entries:,} entries for this "
            f"graph; the limit is {MAX_SCOPE_ENTRIES:,}. sq.save stores a model of any depth."
        )
    partitions = []
    for index, region in enumerate(graph.regions):
        for parts in region.partitions:
            partitions.append({"output": index, "inputs": [int(part) for part in parts]})
    regions = {str(i): {"scope": graph.scope(i)} for i in range(len(graph.regions))}
    document = {"regions": regions, "roots": [str(graph.root)], "graph": partitions}
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(document, separators=(",", ":")) + "\n", "utf-8")


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """A JSON object. Left to itself, `json` would silently keep the last of two equal keys."""
    members = dict(pairs)
    if len(members) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"The key {key!r} appears twice in one object.")
    return members


def _graph(document: object) -> RegionGraph:
    """The graph of a parsed file: {"regions": {name: {"scope"}}, "roots", "graph": [partition]}."""
    place = "It is not a cirkit region graph: it"
    entries = _member(document, "regions", dict, place)
    scopes = {name: _scope(name, entry) for name, entry in entries.items()}
    roots = _member(document, "roots", list, place)
    if len(roots) != 1:
        raise ValueError(f"There are {len(roots)} roots, and a circuit needs exactly one.")
    root = str(roots[0])
    if root not in scopes:
        raise ValueError(f"The root is the unknown region {root}.")
    partitions: dict[str, list[list[str]]] = defaultdict(list)
    for number, entry in enumerate(_member(document, "graph", list, place)):
        subject = f'Entry {number} of "graph"'
        parts = [str(name) for name in _member(entry, "inputs", list, subject)]
        output = str(entry.get("output"))
        for name in (output, *parts):
            if name not in scopes:
                raise ValueError(f"{subject} names the unknown region {name}.")
        partitions[output].append(parts)
    regions, names = traverse(root, lambda name: partitions.get(name) or Leaf(*scopes[name]), str)
    for name, listed in partitions.items():
        for parts in listed:
            _require_cover(name, parts, scopes)
    graph = RegionGraph(regions, names)
    if unused := set(scopes).difference(names):
        raise ValueError(f"Region {min(unused)} is not below the root. Is a partition missing?")
    return graph


def _member(entry: object, key: str, expected: type[Member], subject: str) -> Member:
    """`entry[key]`, if `entry` is a JSON object and that member has the expected type."""
    member = entry.get(key) if isinstance(entry, dict) else None
    if not isinstance(member, expected):
        raise ValueError(f"{subject} needs a {expected.__name__} under the key `{key}`.")
    return member


def _scope(name: str, entry: object) -> list[int]:
    scope = _member(entry, "scope", list, f"Region {name}")
    for variable in scope:
        if not (is_integer(variable) and 0 <= variable < MAX_VARIABLES):
            raise ValueError(
                f"Region {name} needs a scope of variable numbers below {MAX_VARIABLES:,}, "
                f"but has {variable!r}."
            )
    return scope


def _require_cover(name: str, parts: list[str], scopes: dict[str, list[int]]) -> None:
    """The scopes written for a partition's parts must add up to the one written for its region."""
    covered = {variable for part in set(parts) for variable in scopes[part]}
    place = f"The partition of region {name} into {joined(', ', parts) or 'nothing'}"
    if gap := sorted(set(scopes[name]) - covered):
        raise ValueError(f"{place} leaves a gap: no part holds {describe(gap)}.")
    if extra := sorted(covered.difference(scopes[name])):
        raise ValueError(f"{place} holds {describe(extra)}, outside the region's scope.")
