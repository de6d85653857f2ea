import runpy
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "missing_digits.py"


def test_marginalising_missing_pixels_beats_filling_them_with_modes():
    bits = runpy.run_path(str(SCRIPT))["compare"](seed=0, width=2, epochs=3)
    assert bits["30% missing, marginalised"] < bits["30% missing, filled with modes"] - 0.05
