"""The keys and values that a configuration allows, read from its types, for error messages."""

import difflib
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import inspect

from squnitary.experiments.config import Config

Place = tuple[str | int, ...]  # keys and list positions, from the top of the file

_YAML_WORDS = {"object": "mapping", "array": "list", "enum ": "", "`": ""}


def dotted(place: Place) -> str:
    """A place as an override spells it: model.graph.1.seed."""
    return ".".join(map(str, place))


def keys() -> dict[str, list[str]]:
    """Every dotted key, with the words that it allows as values."""
    choices: dict[str, list[str]] = {}
    for place, words in _walk(inspect.type_info(Config), ()):
        choices.setdefault(dotted(place), []).extend(words)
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


def explain(error: msgspec.ValidationError, document: Any) -> tuple[Place, str]:
    """Where the error lies, and what is wrong in the words of YAML."""
    message, _, at = str(error).partition(" - at ")
    steps = re.findall(r"\.(\w+)|\[(\d+)\]", at)
    place = tuple(name or int(position) for name, position in steps)
    section = dotted(tuple(step for step in place if isinstance(step, str)))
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
