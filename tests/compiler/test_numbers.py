"""Scaled numbers agree with long doubles, whose range holds every number here."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from squnitary._compiler.numbers import einsum, scaled

SUBSCRIPTS = "kij,bi,bj->bk"


def sparse(generator, shape, span):
    """Real float32 numbers of which half are zero, and the rest as small as 2^−span."""
    sizes = 2.0 ** generator.uniform(-span, 0, shape)
    return (sizes * generator.integers(2, size=shape)).astype(np.float32)


def operands(seed, span):
    generator = np.random.default_rng(seed)
    return [sparse(generator, shape, span) for shape in [(3, 3, 4), (50, 3), (50, 4)]]


def in_long_double(number):
    return np.ldexp(np.asarray(number.mantissa).astype(np.longdouble), np.asarray(number.exponent))


def expected(arrays):
    return np.einsum(SUBSCRIPTS, *(array.astype(np.longdouble) for array in arrays))


@jax.jit
def with_shared_exponents(weight, a, b):
    vectors = (scaled(vector, (1,), watched=True) for vector in (a, b))
    return einsum(SUBSCRIPTS, scaled(weight, (0, 1, 2), watched=True), *vectors).normalised()


@pytest.mark.parametrize("xp", [np, jnp])
def test_an_exponent_for_each_entry_loses_nothing(xp):
    arrays = operands(0, 120)
    found = einsum(SUBSCRIPTS, *(scaled(xp.asarray(array)) for array in arrays))
    doubled = found.plus(found).normalised()
    assert expected(arrays)[expected(arrays) > 0].min() < 2.0**-250
    np.testing.assert_allclose(in_long_double(doubled), 2 * expected(arrays), rtol=1e-6)


@pytest.mark.parametrize("span", [20, 60, 120])
def test_a_shared_exponent_is_right_in_every_row_that_is_not_flagged(span):
    flagged = []
    for seed in range(20):
        arrays = operands(seed, span)
        found = with_shared_exponents(*arrays)
        is_kept = ~np.asarray(found.watch.is_lost)[:, 0]
        flagged.append(1 - is_kept.mean())
        np.testing.assert_allclose(
            in_long_double(found)[is_kept], expected(arrays)[is_kept], rtol=1e-6
        )
    assert (np.mean(flagged) > 0) == (span > 20)
    assert np.mean(flagged) < 0.8


@pytest.mark.parametrize("count", range(2, 8))
def test_any_contraction_equals_numpys_in_whichever_order_it_runs(count):
    generator = np.random.default_rng(count)
    sizes = dict(zip("abcdefgh", [1, 2, 2, 3, 3, 4, 5, 6], strict=True))
    for _ in range(10):
        axes = ["".join(generator.permutation([*sizes])[: 1 + n % 3]) for n in range(count)]
        result = "".join(generator.permutation(sorted(set("".join(axes))))[:2])
        subscripts = f"{','.join(axes)}->{result}"
        arrays = [generator.uniform(0.1, 1, [sizes[axis] for axis in names]) for names in axes]
        found = in_long_double(einsum(subscripts, *map(scaled, arrays)))
        np.testing.assert_allclose(found, np.einsum(subscripts, *arrays), rtol=1e-12)
