"""A fitted table as text."""

from squnitary.circuit import Circuit, Input, Sum, check
from squnitary.tables.model.table import TableModel
from squnitary.tables.rules.schema import Schema

_SHOWN_SHARES = 10


def describe_schema(schema: Schema) -> str:
    """A line for each column, with its kind and its values, and one for each rule."""
    columns = schema.columns
    names = [_printable(column.name) for column in columns]
    name_width = min(max(map(len, names)), 32)
    lines = [
        f"  {name:<{name_width}}  {column.kind:<11}  {column.describe()}"
        for name, column in zip(names, columns, strict=True)
    ]
    return "\n".join([*lines, *(f"  Rule: {rule.describe()}" for rule in schema.rules)])


def describe_model(model: TableModel) -> str:
    """What `squnitary inspect` prints: columns, tree, checks, plan and size."""
    components = model.mixture.components
    first = components[0]  # all have the same circuit
    names = [_printable(column.name) for column in model.variables]
    shares = sorted(model.mixture.probabilities.tolist(), reverse=True)
    largest = " ".join(f"{share:.3f}" for share in shares[:_SHOWN_SHARES])
    size = len(components) * sum(weight.nbytes for weight in first.weights)
    sections = {
        "Columns": describe_schema(Schema(model.columns, model.rules)),
        "Tree of each component, with widths": _draw_tree(first.circuit, names),
        "Checks": str(check(first)),
        "Plan": str(first.plan),
        "Size": f"  {model!r}, {size:,} bytes of weights\n"
        f"  Shares of the largest components: {largest}",
    }
    return "\n\n".join(f"{title}\n{text}" for title, text in sections.items())


def _draw_tree(circuit: Circuit, names: list[str]) -> str:
    lines = []
    # Each entry is a layer, the start of its own line, and the start of its descendants' lines.
    pending = [(circuit.root, "  ", "  ")]
    while pending:
        index, prefix, indent = pending.pop()
        layer = circuit.layers[index]
        name = f" {names[layer.variable]}" if isinstance(layer, Input) else ""
        lines.append(f"{prefix}[{circuit.widths[index]}]{name}")
        if isinstance(layer, Sum):
            *others, last = circuit.layers[layer.inputs[0]].inputs
            pending.append((last, indent + "└─", indent + "  "))
            pending += [(child, indent + "├─", indent + "│ ") for child in reversed(others)]
    return "\n".join(lines)


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)
