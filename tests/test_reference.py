"""public_names.txt lists exactly the public API, so that no name joins or leaves unseen.

After a deliberate change, run this file to write the list again.
"""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import squnitary
from squnitary._compiler.lower.plans import Plan
from squnitary.models.constrained_sequence import ConstrainedSequences
from squnitary.models.head import Head
from squnitary.models.posterior import Conditional, Posterior

PACKAGE = Path(squnitary.__file__).parent
LIST = Path(__file__).with_name("public_names.txt")
RETURNED = Plan, Posterior, Conditional, Head, ConstrainedSequences
NAMED_BY_THE_MANUAL = {"squnitary.circuit.properties": ["witnesses"]}


def public_modules():
    """Those with an `__all__`, the top one first."""
    names = set(NAMED_BY_THE_MANUAL)
    for path in PACKAGE.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        if any(isinstance(node, ast.Name) and node.id == "__all__" for node in nodes):
            parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
            names.add(".".join(parts).removesuffix(".__init__"))
    return sorted(names)


def signature(function):
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # an exception class
        return ""
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return str(inspect.Signature(plain))


def members(kind):
    """The methods and properties that our own classes give it."""
    names = {name for base in kind.__mro__ if is_ours(base) for name in vars(base)}
    for name in sorted(name for name in names if not name.startswith("_")):
        member = inspect.getattr_static(kind, name)
        own = getattr(kind, name, None)
        if isinstance(member, property) or type(member).__name__ == "cached_property":
            yield f".{name}"
        elif isinstance(member, classmethod) or (inspect.isfunction(own) and is_ours(own)):
            yield f".{name}{signature(getattr(kind, name))}"


def is_ours(value):
    return value.__module__.startswith("squnitary")


def surface():
    """For each heading, its lines. A name that an earlier module exports too stands bare."""
    seen = set()
    sections = {}
    for module_name in public_modules():
        module = importlib.import_module(module_name)
        lines = sections[module_name] = []
        for name in NAMED_BY_THE_MANUAL.get(module_name) or module.__all__:
            value = getattr(module, name)
            if not callable(value) or id(value) in seen:
                lines.append(name)
                continue
            seen.add(id(value))
            lines.append(f"{name}{signature(value)}")
            lines.extend(members(value) if inspect.isclass(value) else [])
    sections["What queries return"] = [
        line for kind in RETURNED for line in (kind.__name__, *members(kind))
    ]
    return sections


def as_text(sections):
    return "\n".join("\n".join([f"[{name}]", *lines, ""]) for name, lines in sections.items())


def test_the_list_has_every_public_name_with_its_arguments():
    assert LIST.read_text("utf-8") == as_text(surface())


def test_the_site_has_a_page_for_every_public_module():
    settings = (PACKAGE.parent / "docs" / "conf.py").read_text("utf-8")
    pages = re.findall(r'MODULES = """(.*?)"""', settings, re.DOTALL)[0].split()
    expected = set(public_modules()) - {"squnitary", *NAMED_BY_THE_MANUAL}
    assert {f"squnitary.{page}" for page in pages} == expected


def test_a_star_import_gives_the_top_level_names():
    namespace = {}
    exec("from squnitary import *", namespace)
    assert sorted(namespace.keys() - {"__builtins__"}) == squnitary.__all__
    assert namespace["experiments"].run is squnitary.experiments.run


@pytest.mark.parametrize("module_name", public_modules())
def test_every_public_name_has_a_docstring(module_name):
    module = importlib.import_module(module_name)
    for name in NAMED_BY_THE_MANUAL.get(module_name) or module.__all__:
        assert getattr(module, name).__doc__, name


if __name__ == "__main__":
    LIST.write_text(as_text(surface()), encoding="utf-8")
