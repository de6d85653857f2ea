"""How Sphinx builds the manual: `make docs`. The site loads nothing from the network."""

import importlib
import inspect
import re
import shutil
from pathlib import Path

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.application import Sphinx
from sphinx.writers.html5 import HTML5Translator

import squnitary

DOCS = Path(__file__).parent

project = html_title = "squnitary"
release = squnitary.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**", "notebooks/*.ipynb"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
nb_execution_mode = "off"  # the notebooks are stored with their outputs
default_role = "code"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_use_ivar = True
napoleon_use_param = False
html_theme = "furo"
html_math_renderer = "mathml"
html_show_copyright = False
html_copy_source = False
html_static_path = ["style.css"]
html_css_files = ["style.css"]

# The pages of the API reference. A name is described on the first one that exports it.
MODULES = """
bases regions circuit circuit.square constraints draw images layers models models.files networks
operators optim training tables experiments units files cli
"""
_OF_SCIKIT_LEARN = "set_fit_request, set_score_request"
RETURNED = [
    "models.posterior.Posterior",
    "models.posterior.Conditional",
    "models.head.Head",
    "models.constrained_sequence.ConstrainedSequences",
    "_compiler.lower.plans.Plan",
]


def _directive(name: str, value: object) -> str:
    if not inspect.isclass(value):
        return f".. autofunction:: {name}\n\n"
    inherited = (
        "Module, tuple, BaseException, Struct, BaseEstimator, TransformerMixin, OutlierMixin"
    )
    if value.__name__ in ("DensityEstimator", "Imputer", "OutlierDetector"):
        return f".. autoclass:: {name}\n   :members:\n   :exclude-members: {_OF_SCIKIT_LEARN}\n\n"
    return f".. autoclass:: {name}\n   :members:\n   :inherited-members: {inherited}\n\n"


def write_reference(_: Sphinx) -> None:
    """One page for each public module, from its `__all__`."""
    folder = DOCS / "reference"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    described = []
    for name in ["squnitary", *(f"squnitary.{part}" for part in MODULES.split())]:
        module = importlib.import_module(name)
        summary = inspect.getdoc(module).splitlines()[:1]
        escape_mathematics(summary)
        text = f"{name}\n{'=' * len(name)}\n\n{summary[0]}\n\n"
        for member in module.__all__:
            value = getattr(module, member)
            if callable(value) and value not in described:
                described.append(value)
                text += _directive(f"{name}.{member}", value)
        (folder / f"{name}.rst").write_text(text, encoding="utf-8")
    text = "What queries return\n===================\n\n"
    text += "".join(f".. autoclass:: squnitary.{name}()\n   :members:\n\n" for name in RETURNED)
    (folder / "what-queries-return.rst").write_text(text, encoding="utf-8")


def add_contents(_: Sphinx, page: str, source: list[str]) -> None:
    """The tables of contents are kept out of the pages, which are also read as plain Markdown."""
    if page == root_doc:
        source[0] += (DOCS / "contents.txt").read_text(encoding="utf-8")
    if page == "docs/reference":
        source[0] += "\n```{toctree}\n:glob:\n:maxdepth: 1\n\nreference/*\n```\n"


def escape_mathematics(*arguments: object) -> None:
    """In a docstring, | and * outside code are mathematics, and not markup."""
    lines: list[str] = arguments[-1]
    is_example = False
    for number, line in enumerate(lines):
        is_example = line.lstrip().startswith(">>>") or (is_example and bool(line.strip()))
        if not is_example:
            line = re.sub(r"^( *\([^()]*\)):", r"\1 –", line)  # a shape, and not a type to link to
            line = line.replace("\\", "\\\\")
            lines[number] = re.sub(r"(`[^`]*`)|([|*])", lambda m: m[1] or f"\\{m[2]}", line)


def visit_math(translator: HTML5Translator, node: nodes.Element) -> None:
    """Browsers typeset MathML themselves, with no script or font to load."""
    display = "inline" if isinstance(node, nodes.math) else "block"
    translator.body.append(convert(node.astext(), display=display))
    raise nodes.SkipNode


def add_index_page(app: Sphinx, _: Exception | None) -> None:
    if (front := app.outdir / f"{root_doc}.html").exists():
        shutil.copy(front, app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", write_reference)
    app.connect("source-read", add_contents)
    app.connect("autodoc-process-docstring", escape_mathematics, priority=400)
    app.connect("build-finished", add_index_page)
    app.add_html_math_renderer("mathml", (visit_math, None), (visit_math, None))
