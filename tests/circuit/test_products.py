import itertools
import subprocess
import sys
from functools import partial, reduce

import numpy as np
import pytest

from squnitary.circuit.products import HADAMARD, KRONECKER, PRODUCTS, product_kind

CASES = [
    (KRONECKER, np.kron, [2, 3, 1, 4]),
    (KRONECKER, np.kron, [1] * 70 + [2]),
    (KRONECKER, np.kron, [5]),
    (HADAMARD, np.multiply, [3, 3, 3]),
    (HADAMARD, np.multiply, [4]),
]


@pytest.mark.parametrize(("kind", "multiply", "widths"), CASES)
def test_every_view_of_a_product_agrees_with_numpy(kind, multiply, widths):
    rng = np.random.default_rng(0)
    factors = [rng.normal(size=width) for width in widths]
    expected = reduce(multiply, factors)
    units = kind.units(widths)
    assert kind.width(widths) == len(expected)
    gathered = [factor[unit] for factor, unit in zip(factors, units, strict=True)]
    np.testing.assert_allclose(np.prod(gathered, axis=0), expected)
    np.testing.assert_allclose(reduce(partial(kind.combine, np.multiply), factors), expected)
    np.testing.assert_array_equal(kind.strides(widths) @ units, np.arange(len(expected)))


@pytest.mark.parametrize(("kind", "axis"), list(itertools.product(PRODUCTS.values(), (0, 1))))
def test_the_ports_contract_a_weight_with_the_combined_inputs(kind, axis):
    rng = np.random.default_rng(0)
    widths = kind.fitted([2, 3])
    left, right = (rng.normal(size=(width, 5)) for width in widths)
    weight = rng.normal(size=(4, *kind.shape(widths)))
    k, i, j = kind.ports
    expected = np.einsum(f"{kind.axes},{i}r,{j}r->{k}r", weight, left, right)
    combined = kind.combine(np.multiply, left.swapaxes(0, axis), right.swapaxes(0, axis), axis)
    np.testing.assert_allclose(weight.reshape(4, -1) @ combined.swapaxes(0, axis), expected)


def test_an_unknown_name_is_refused():
    assert [product_kind(name).layer([0]).product.name for name in PRODUCTS] == list(PRODUCTS)
    with pytest.raises(ValueError, match="'kronecker' or 'hadamard', not 'tucker'"):
        product_kind("tucker")


def test_the_frontend_needs_neither_jax_nor_the_libraries_for_files():
    program = """
import sys
for name in ("jax", "msgspec", "clevercsv", "pooch", "ruamel"):
    sys.modules[name] = None
import squnitary as sq
circuit = sq.circuit.build(sq.regions.quad_tree(2, 2), sq.Categorical(2), width=2)
assert sq.check(circuit).unitary and circuit._repr_svg_() and sq.units and sq.layers
"""
    subprocess.run([sys.executable, "-c", program], check=True)
