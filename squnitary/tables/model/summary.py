"""A fitted table as text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from squnitary.circuit import Circuit, Input, Sum, check
from squnitary.tables.columns.kinds import Column

if TYPE_CHECKING:
    from squnitary.tables.model.table import TableModel


def describe_columns(columns: Sequence[Column]) -> str:
    names = [_printable(column.name) for column in columns]
    room = min(max(map(len, names)), 32)
    return "\n".join(
        f"  {name:<{room}}  {column.kind:<11}  {column.describe()}"
        for name, column in zip(names, columns, strict=True)
    )


def describe_model(model: "TableModel") -> str:
    components = model.mixture.components
    first, names = components[0], [_printable(column.name) for column in model.variables]
    shares = " ".join(f"{share:.3f}" for share in model.mixture.probabilities.tolist())
    size = sum(weight.nbytes for component in components for weight in component.weights)
    sections = {
        "Columns": describe_columns(model.columns),
        "Tree of each component, with widths": _tree(first.circuit, names),
        "Checks": str(check(first)),
        "Plan": str(first.plan),
        "Size": f"  {model!r}, {size:,} bytes of weights\n"
        f"  Shares of the components, the independent one last: {shares}",
    }
    return "\n\n".join(f"{title}\n{text}" for title, text in sections.items())


def _tree(circuit: Circuit, names: list[str]) -> str:
    lines, pending = [], [(circuit.root, "  ", "  ")]
    while pending:
        index, lead, indent = pending.pop()
        layer = circuit.layers[index]
        name = f" {names[layer.variable]}" if isinstance(layer, Input) else ""
        lines.append(f"{lead}[{circuit.widths[index]}]{name}")
        if isinstance(layer, Sum):
            *others, last = circuit.layers[layer.inputs[0]].inputs
            pending.append((last, indent + "└─", indent + "  "))
            pending += [(part, indent + "├─", indent + "│ ") for part in reversed(others)]
    return "\n".join(lines)


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)
