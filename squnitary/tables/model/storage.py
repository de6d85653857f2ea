"""A table's model file: an ordinary model file whose metadata describes the columns."""

import os

import msgspec

from squnitary.bases import Categorical
from squnitary.circuit import Kronecker, Sum
from squnitary.models import Mixture, files
from squnitary.tables.columns.categories import Categories
from squnitary.tables.columns.column import Ignored
from squnitary.tables.columns.numbers import Numbers
from squnitary.tables.columns.styles import Style
from squnitary.tables.model.fits import Fits
from squnitary.tables.model.migration import from_version_3
from squnitary.tables.model.tallies import Tallies, are_sound
from squnitary.tables.rules.blanks import Blank
from squnitary.tables.rules.formulas import Formula
from squnitary.tables.rules.lookups import Lookup
from squnitary.tables.rules.orders import Order
from squnitary.tables.rules.residuals import Residual
from squnitary.tables.rules.schema import Schema

VERSION = 4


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
