import jax
import numpy as np
import pytest

from squnitary._compiler.native import library


def probe(coefficients, stacks, instances):
    assert library.is_enabled()  # which loads the kernels
    shape = instances, sum(stack.shape[1] for stack in stacks), 3
    result = jax.ShapeDtypeStruct(shape, coefficients.real.dtype)
    return np.asarray(jax.ffi.ffi_call("squnitary_probe", result)(coefficients, *stacks))


@pytest.mark.parametrize("dtype", ["float32", "complex64", "float64", "complex128"])
def test_the_probe_gives_the_inner_products_of_two_combinations_of_rows(dtype, x64):
    rng = np.random.default_rng(0)

    def normal(*shape):
        parts = rng.normal(size=(2, *shape))
        return (parts[0] + 1j * parts[1] if "complex" in dtype else parts[0]).astype(dtype)

    coefficients = normal(1, 9)
    stacks = [normal(2, 3, 1, 5), normal(1, 20, 9, 6001), normal(2, 4, 4, 16)]
    expected = []
    for stack in stacks:
        half = stack.shape[2] // 2
        terms = coefficients[0, : stack.shape[2], None] * stack.astype(np.clongdouble)
        u = terms[:, :, :half].sum(2)
        v = terms[:, :, half:].sum(2)
        sums = np.stack([(a * b.conj()).real.sum(2) for a, b in [(u, u), (v, v), (u, v)]], 2)
        expected.append(np.broadcast_to(sums, (2, *sums.shape[1:])))
    expected = np.concatenate(expected, 1)
    errors = np.abs(probe(coefficients, stacks, 2) - expected) / expected[..., :2].sum(2)[..., None]
    assert errors.max() < 3 * np.finfo(dtype).eps
    with pytest.raises(jax.errors.JaxRuntimeError, match="probe is too short"):
        probe(coefficients[:, :8], stacks, 2)
