"""The examples in the frontend's docstrings run, and print what they show."""

import doctest
import importlib
import pkgutil

import numpy as np
import pytest

import squnitary as sq


@pytest.mark.parametrize("folder", ["regions", "bases", "layers", "circuit", "units", "draw"])
def test_the_examples_in_docstrings_are_true(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    package = getattr(sq, folder)
    names = [
        module.name for module in pkgutil.iter_modules(package.__path__, f"squnitary.{folder}.")
    ]
    known = {"sq": sq, "np": np}
    results = [
        doctest.testmod(module, extraglobs=known)
        for module in (package, *map(importlib.import_module, names))
    ]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
