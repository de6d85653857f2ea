"""Converting the metadata of earlier releases to today's form, with the same scores."""

from typing import Any

Json = dict[str, Any]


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
        is_inner = source["name"] in targets
        rules.append(
            {"type": "lookup", "source": source["name"], "entries": entries, "is_inner": is_inner}
        )
    for column in columns:
        name = column.get("name")
        if column.get("flag_of") is not None:
            has_strays = column.get("has_strays", False)
            rules.append(
                {
                    "type": "blank",
                    "target": column["flag_of"],
                    "flag": name,
                    "has_strays": has_strays,
                }
            )
        if formula := column.get("formula"):
            expression = formula | {"operation": "product" if formula["is_product"] else "sum"}
            rules.append({"type": "formula", "target": name, "expression": expression})
        if column.get("gap_of"):
            low, high = column["gap_of"]
            base = {"operation": "sum", "terms": [[low, 1]], "constant": 0}
            rules.append({"type": "residual", "target": high, "base": base, "residual": name})
            column["is_written"] = False
        rules += [
            {"type": "order", "low": name, "high": high} for high in column.get("at_most", ())
        ]
        if column.get("type") == "numbers":
            column["cycle"] = column.get("daily")
            column["cdf"] = _fields(column, "transform", "cycle", "sentinels")
            column["form"] = _fields(column, "zone", "compact", "clock")
    return columns, rules


def _fields(column: Json, *names: str) -> Json:
    return {name: column[name] for name in names if name in column}
