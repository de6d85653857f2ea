"""A table's model file: an ordinary model file whose metadata describes the columns and rules.

The metadata of earlier releases is converted on loading, and gives the same scores.
"""

import os
from typing import Any

import msgspec

from squnitary.bases import Categorical
from squnitary.circuit import Kronecker, Sum
from squnitary.models import Mixture, files
from squnitary.tables.columns.categories import Categories
from squnitary.tables.columns.column import Ignored
from squnitary.tables.columns.numbers import Numbers
from squnitary.tables.columns.styles import Style
from squnitary.tables.model.fits import Fits
from squnitary.tables.model.tallies import Tallies, are_sound
from squnitary.tables.rules.blanks import Blank
from squnitary.tables.rules.formulas import Formula
from squnitary.tables.rules.lookups import Lookup
from squnitary.tables.rules.orders import Order
from squnitary.tables.rules.residuals import Residual
from squnitary.tables.rules.schema import Schema

VERSION = 4
Json = dict[str, Any]


class Metadata(msgspec.Struct):
    """The fields of a `TableModel` but for its mixture, and the version of their format."""

    version: int
    columns: tuple[Categories | Numbers | Ignored, ...]
    missing: tuple[str, ...] | None = None
    calibration: tuple[float, ...] | None = None
    styles: dict[str, Style] = {}
    fits: Fits | None = None
    tallies: Tallies | None = None
    rules: tuple[Lookup | Blank | Formula | Residual | Order, ...] = ()


MODEL_FIELDS = Metadata.__struct_fields__[1:]


def write(path: str | os.PathLike[str], mixture: Mixture, metadata: Metadata) -> None:
    """Write the file, whole or not at all."""
    as_json = msgspec.json.decode(msgspec.json.encode(metadata))
    files.save(mixture, path, metadata={"table": as_json})


def read(path: str | os.PathLike[str]) -> tuple[Mixture, Metadata]:
    """Read the file. Raises a ValueError unless it is a sound table model of a known version."""
    mixture, all_metadata = files.read(path)
    table = all_metadata.get("table") if isinstance(all_metadata, dict) else None
    if not isinstance(table, dict) or not isinstance(mixture, Mixture):
        raise ValueError(f"{path} holds a circuit, but no table's columns. Open it with sq.load.")
    if table.get("version") not in range(1, VERSION + 1):
        raise ValueError(f"{path} describes its columns in a newer format. Upgrade squnitary.")
    try:
        if table["version"] < VERSION:
            table["columns"], table["rules"] = from_version_3(table["columns"])
        metadata = msgspec.convert(table, Metadata)
        schema = Schema(metadata.columns, metadata.rules)
        schema.require_sound()
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"The column descriptions in {path} are damaged: {error}.") from error
    bases = tuple(Categorical(column.states) for column in schema.variables)
    if mixture.bases != bases or not _has_one_tree(mixture):
        raise ValueError(f"The columns in {path} do not match its circuit. Fit the model again.")
    if metadata.fits and not metadata.fits.describes(mixture):
        raise ValueError(f"The fits in {path} do not match its components. Fit the model again.")
    if metadata.tallies and not are_sound(metadata.tallies, metadata.columns):
        raise ValueError(f"The counts in {path} do not match its columns. Fit the model again.")
    return mixture, metadata


def _has_one_tree(mixture: Mixture) -> bool:
    """Whether all components have one circuit, in which each sum reads one Kronecker product."""
    try:
        circuit = mixture.stacked.circuit
    except ValueError:
        return False
    sums = [layer for layer in circuit.layers if isinstance(layer, Sum)]
    return all([type(circuit.layers[n]) for n in layer.inputs] == [Kronecker] for layer in sums)


def from_version_3(columns: list[Json]) -> tuple[list[Json], list[Json]]:
    """The columns and the rules. Versions 1 and 2 only lack some of version 3's fields.

    Rules were then fields of their columns, and had no exceptions.
    """
    columns = [dict(column) for column in columns]
    sources = [column for column in columns if column.get("determines")]
    sources.sort(key=lambda source: -len(source["labels"]))
    targets = {name for source in sources for name, _ in source["determines"]}
    rules = []
    for source in sources:
        entries = [{"target": name, "values": values} for name, values in source["determines"]]
        lookup = {"type": "lookup", "source": source["name"], "entries": entries}
        rules.append(lookup | {"is_inner": source["name"] in targets})
    for column in columns:
        name = column["name"]
        if column.get("flag_of") is not None:
            blank = {"type": "blank", "target": column["flag_of"], "flag": name}
            rules.append(blank | _fields(column, "has_strays"))
        if formula := column.get("formula"):
            expression = formula | {"operation": "product" if formula["is_product"] else "sum"}
            rules.append({"type": "formula", "target": name, "expression": expression})
        if column.get("gap_of"):
            low, high = column["gap_of"]
            base = {"operation": "sum", "terms": [[low, 1]], "constant": 0}
            rules.append({"type": "residual", "target": high, "base": base, "residual": name})
            column["is_written"] = False
        for high in column.get("at_most", ()):
            rules.append({"type": "order", "low": name, "high": high})
        if column.get("type") == "numbers":
            column["cycle"] = column.get("daily")
            column["cdf"] = _fields(column, "transform", "cycle", "sentinels")
            column["form"] = _fields(column, "zone", "compact", "clock")
    return columns, rules


def _fields(column: Json, *names: str) -> Json:
    return {name: column[name] for name in names if name in column}
