"""Batched SVDs that run side by side on a CPU can deadlock XLA's threads.

The race is too rare to test for, so these look for its cause in the programs.
"""

import re

import jax
import numpy as np
import pytest

import squnitary as sq
from squnitary._compiler.native import library
from squnitary._orthonormal import project

STACK = np.random.default_rng(0).normal(size=(2, 3, 4, 18)).astype(np.float32).view(np.complex64)


def batch_axes_of_svds(function, *arguments):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cpu",)).as_text()
    return set(re.findall(r'lapack_\w+.*num_batch_dims = "(\d+)"', text))


def test_a_stack_is_projected_one_matrix_at_a_time():
    u, _, vh = np.linalg.svd(STACK, full_matrices=False)
    np.testing.assert_allclose(project(STACK), u @ vh, atol=1e-5)
    assert batch_axes_of_svds(project, STACK) == {"0"}


@pytest.mark.parametrize("smallest", [1, 1e-2, 1e-6, 0])
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_matrices_of_any_scale_and_condition_have_their_projection(scale, smallest):
    u, _, vh = np.linalg.svd(STACK, full_matrices=False)
    values = np.float32([1, 0.5, 0.2, smallest])
    found = np.asarray(jax.jit(project)(np.float32(scale) * (u * values) @ vh))
    np.testing.assert_allclose(found @ found.conj().mT - np.eye(4), 0, atol=2e-6)
    decided = 4 if smallest > 1e-3 else 3  # rounding chooses the other direction
    np.testing.assert_allclose((u.conj().mT @ found - vh)[..., :decided, :], 0, atol=5e-5)


@pytest.mark.parametrize("make", [sq.landing_pc, sq.optim.retraction])
def test_no_optimiser_batches_its_svds(make):
    optimizer = make(0.1)
    with library.chosen("portable"):
        assert batch_axes_of_svds(optimizer.update, STACK, optimizer.init(STACK), STACK) == {"0"}
