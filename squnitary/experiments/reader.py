"""YAML 1.2 and command-line overrides into a `Config`, and back.

An error names the line or the override, and the keys or values that the types allow there.
"""

import difflib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect
from ruamel.yaml import YAML, MappingNode, SafeConstructor, SequenceNode
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from squnitary.experiments.config import Config
from squnitary.files import replacing

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 1_000_000  # keys and values, with every alias written out

Place = tuple[str | int, ...]  # keys and list positions, from the top of the file

_YAML_WORDS = {"object": "mapping", "array": "list", "enum ": "", "`": ""}


def load(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Config:
    """Read an experiment.

    Args:
        path: The YAML file.
        overrides: Each is `dotted.key=value`, with the value in YAML. Later ones win.

    Raises:
        ValueError: The YAML or a setting is invalid. The message names the line or the override.
        OSError: The file cannot be read.

    Example:
        >>> load("configs/digits.yaml", ["fit.epochs=3"]).fit.epochs
        3
    """
    path = Path(path)
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise ValueError(f"{path} is larger than a configuration may be, {MAX_BYTES:,} bytes.")
    try:
        config = _convert(text, path, overrides)
    except ValueError as error:
        raise ValueError(f"{error}{_whitespace_hint(text)}") from None
    return msgspec.structs.replace(config, output=config.output or f"runs/{path.stem}")


def dump(config: Config, path: Path) -> None:
    """Write an experiment as YAML that `load` reads back."""
    yaml = _yaml()
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # pyright: ignore[reportAttributeAccessIssue]
    # ruamel.yaml writes UTF-8 to a binary file, but would open a path in the locale's encoding.
    with replacing(path) as temporary, temporary.open("wb") as file:
        yaml.dump(msgspec.to_builtins(config), file)


def _convert(text: bytes, path: Path, overrides: Sequence[str]) -> Config:
    document = _parse(text, str(path))
    if not isinstance(document, dict):
        raise ValueError(f"{path} must hold keys and values, such as `data: {{name: digits}}`.")
    changed: list[tuple[Place, str]] = []
    for override in overrides:
        place, document = _apply_override(override, document)
        changed.append((place, override))
    # A section whose keys are all commented out reads as null.
    document = {key: value for key, value in document.items() if (key, value) != ("fit", None)}
    try:
        return msgspec.convert(document, Config)
    except msgspec.ValidationError as error:
        place, problem = _explain(error, document)
        origin = (
            _responsible_override(place, changed) or f"{path}, line {_line_number(text, place)}"
        )
        problem += "" if problem.endswith("?") else "."
        raise ValueError(": ".join(filter(None, [origin, _dotted(place), problem]))) from None


def _whitespace_hint(text: bytes) -> str:
    """A hint about the first blank that looks like a space and is none to YAML."""
    for number, line in enumerate(text.splitlines(), 1):
        content = line.partition(b"#")[0]
        if "\N{NO-BREAK SPACE}".encode() in content:
            return f" Line {number} has a no-break space: use a plain one."
        if b"\t" in content:
            return f" Line {number} has a tab: use spaces."
    return ""


class _BoundedConstructor(SafeConstructor):
    """Refuses a document that aliases make too large: each line of merge keys can double it."""

    def construct_document(self, node: Any) -> Any:
        if _expanded_size(node, {}) > MAX_VALUES:
            raise ValueError(
                f"its aliases and merge keys expand to more than {MAX_VALUES:,} values"
            )
        return super().construct_document(node)


def _expanded_size(node: Any, sizes: dict[int, int]) -> int:
    """The nodes at and below `node`, counting each alias in full but visiting it once."""
    if id(node) not in sizes:
        sizes[id(node)] = MAX_VALUES  # seen only by an alias inside its own anchor
        children = []
        if isinstance(node, MappingNode):
            children = [child for pair in node.value for child in pair]
        elif isinstance(node, SequenceNode):
            children = node.value
        size = 1 + sum(_expanded_size(child, sizes) for child in children)
        sizes[id(node)] = min(size, MAX_VALUES + 1)
    return sizes[id(node)]


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _BoundedConstructor
    yaml.max_depth = MAX_DEPTH
    return yaml


def _parse(text: bytes | str, origin: str) -> Any:
    """The value of a file's bytes or of an override's text. Errors begin with `origin`."""
    try:
        return _yaml().load(text)
    except (MaxDepthExceededError, RecursionError):  # the second from a long chain of merges
        raise ValueError(f"{origin} is nested more than {MAX_DEPTH} levels deep.") from None
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(filter(None, [error.context, error.problem]))
        line = f", line {mark.line + 1}" if mark and isinstance(text, bytes) else ""
        raise ValueError(f"{origin}{line}: invalid YAML: {problem[:200]}.") from None
    except YAMLError as error:
        problem = str(error).splitlines()[0]
        raise ValueError(f"{origin}: {problem}. Save it as plain text in UTF-8.") from None
    except (ValueError, TypeError) as error:  # a scalar such as the date 2020-13-45
        raise ValueError(f"{origin}: invalid YAML: {error}.") from None


def _apply_override(override: str, document: Any) -> tuple[Place, Any]:
    """The place that an override sets, and the document with it set."""
    key, equals, text = override.partition("=")
    place = tuple(int(step) if step.isdecimal() else step for step in key.strip().split("."))
    if not equals or "" in place or len(place) > MAX_DEPTH:
        raise ValueError(f"The override {override!r} must look like fit.epochs=10.")
    value = _parse(text, f"override {override}")
    return place, _with_value(document, place, value, override)


def _with_value(node: Any, place: Place, value: Any, override: str) -> Any:
    """A copy of `node` with the value at `place`. Aliases share nodes, so none is changed."""
    if not place:
        return value
    step = place[0]
    rest = place[1:]
    if isinstance(node, list) and isinstance(step, int) and step < len(node):
        return [*node[:step], _with_value(node[step], rest, value, override), *node[step + 1 :]]
    if isinstance(node, dict | None) and isinstance(step, str):
        node = node or {}
        return {**node, step: _with_value(node.get(step), rest, value, override)}
    raise ValueError(f"override {override}: there is no {step} to set. Override its parent whole.")


def _responsible_override(place: Place, changed: list[tuple[Place, str]]) -> str | None:
    """The last override that wrote at, above or below `place`."""
    for written, override in reversed(changed):
        if place and written[: len(place)] == place[: len(written)]:
            return f"override {override}"
    return None


def _line_number(text: bytes, place: Place) -> int:
    """The line of the key at `place`, or of the nearest one above it that the file spells out."""
    node = _yaml().compose(text)
    children: dict[str | int, Any]
    line = node.start_mark.line
    for step in place:
        if isinstance(node, MappingNode):
            children = {key.value: (key, value) for key, value in node.value if key.id == "scalar"}
        elif isinstance(node, SequenceNode):
            children = {index: (item, item) for index, item in enumerate(node.value)}
        else:
            break
        if step not in children:
            break
        marker, node = children[step]
        line = marker.start_mark.line
    return line + 1


def _dotted(place: Place) -> str:
    """A place as an override spells it: model.graph.1.seed."""
    return ".".join(map(str, place))


def keys() -> dict[str, list[str]]:
    """Every dotted key, with the words that it allows as values."""
    choices: dict[str, list[str]] = {}
    for place, words in _walk(inspect.type_info(Config), ()):
        choices.setdefault(_dotted(place), []).extend(words)
    return {key: list(dict.fromkeys(words)) for key, words in choices.items() if key}


def _walk(kind: inspect.Type, place: Place) -> Iterator[tuple[Place, list[str]]]:
    """Each place at or below one of type `kind`, with its words. A place may come several times."""
    match kind:
        case inspect.UnionType():
            for member in kind.types:
                yield from _walk(member, place)
        case inspect.ListType():
            yield from _walk(kind.item_type, place)
        case inspect.StructType():
            yield place, []
            if kind.tag_field:
                yield (*place, kind.tag_field), [str(kind.tag)]
            for field in kind.fields:
                yield from _walk(field.type, (*place, field.name))
        case inspect.LiteralType():
            yield place, list(map(str, kind.values))
        case inspect.BoolType():
            yield place, ["true", "false"]
        case _:
            yield place, []


def _explain(error: msgspec.ValidationError, document: Any) -> tuple[Place, str]:
    """Where the error lies, and what is wrong in the words of YAML."""
    message, _, at = str(error).partition(" - at ")
    steps = re.findall(r"\.(\w+)|\[(\d+)\]", at)
    place = tuple(name or int(position) for name, position in steps)
    section = _dotted(tuple(step for step in place if isinstance(step, str)))
    known = keys()
    prefix = f"{section}." if section else ""
    unknown = re.fullmatch(r"Object contains unknown field `(.*)`", message, re.DOTALL)
    if unknown:
        return (*place, unknown[1]), _explain_unknown_key(
            unknown[1], prefix, _value_at(document, place)
        )
    missing = re.fullmatch(r"Object missing required field `(.*)`", message)
    if missing:
        return place, f"the key {missing[1]} is missing{_choices(known[prefix + missing[1]])}"
    if "`key` in" in at:
        return place, "keys must be names"
    for json_word, yaml_word in _YAML_WORDS.items():
        # A word after a slash or a quote is part of the user's own value.
        message = re.sub(rf"(?<![/']){json_word}", yaml_word, message)
    value = _value_at(document, place)
    if not isinstance(value, dict | list | None) and repr(value) not in message:
        message += f" (the value is {repr(value)[:80]})"
    message = message[0].lower() + message[1:]
    if isinstance(value, str) and value in known.get(f"{prefix}kind", ()):
        return place, f"{message}. Write {{kind: {value}}}"
    if isinstance(value, str) and "got str" in message and re.fullmatch(r"[-+.\de]*\d", value):
        return place, f"{message}. Write the number without quotes"
    return place, message + _choices(known.get(section, []))


def _explain_unknown_key(key: str, prefix: str, section: dict[str, Any]) -> str:
    known = keys()
    if prefix + key in known:
        return f"this key does not apply to the kind {section.get('kind')}"
    names = [name.removeprefix(prefix) for name in known if name.startswith(prefix)]
    names = [name for name in names if "." not in name]
    elsewhere = [name for name in known if name.endswith(f".{key}")]
    close = difflib.get_close_matches(key, names, n=1, cutoff=0.7) or elsewhere
    if close:
        return f"unknown key. Did you mean {' or '.join(close)}?"
    return f"unknown key. The keys here are {', '.join(names)}"


def _choices(words: list[str]) -> str:
    return f". The choices are {', '.join(words)}" if words else ""


def _value_at(document: Any, place: Place) -> Any:
    for step in place:
        document = document[step]
    return document
