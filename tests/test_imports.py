"""Imports point one way, as docs/architecture.md says. Those inside functions count too."""

import ast
from pathlib import Path

import squnitary

PACKAGE = Path(squnitary.__file__).parent

# Each part may import itself and the parts on earlier lines.
LEVELS = """
_checks files
images constraints
regions bases
layers _planar
circuit
units draw _jax
_orthonormal _compiler.lower _compiler.numbers _compiler.blocks _compiler.devices
_compiler.factors _compiler.host _compiler.rows
_compiler.program operators
_compiler.evidence
_compiler.inputs _compiler.quadrature
_compiler.native _compiler.portable
_compiler.primitive
_compiler.backend _compiler.chains optim
_compiler.queries
models
networks
training
tables squnitary _compiler
experiments
cli
__main__
"""
LEVEL = {part: level for level, line in enumerate(LEVELS.splitlines()) for part in line.split()}


def part_of(module):
    names = module.split(".")[1:]
    return ".".join(names[:2] if names[:1] == ["_compiler"] else names[:1]) or "squnitary"


def is_module(name):
    path = PACKAGE.parent.joinpath(*name.split("."))
    return path.is_dir() or path.with_suffix(".py").is_file()


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                yield name if is_module(name) else node.module


def imports():
    """Pairs of one of our modules and one of ours that it imports."""
    for path in PACKAGE.rglob("*.py"):
        names = path.relative_to(PACKAGE.parent).with_suffix("").parts
        module = ".".join(names).removesuffix(".__init__")
        for target in imported_by(path):
            if target.split(".")[0] == "squnitary":
                yield module, target


def test_a_part_imports_only_the_parts_below_it():
    between = [(a, b) for a, b in imports() if part_of(a) != part_of(b)]
    assert len(between) > 100
    assert [(a, b) for a, b in between if LEVEL[part_of(a)] <= LEVEL[part_of(b)]] == []


def test_tables_import_no_private_part():
    used = {part_of(target) for module, target in imports() if part_of(module) == "tables"}
    assert "models" in used
    assert [part for part in used if part.startswith("_")] == []
