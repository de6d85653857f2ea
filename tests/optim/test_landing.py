"""The optimisers, away from circuits, on problems whose optimum is known."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import squnitary as sq
from squnitary import optim
from squnitary._orthonormal import project
from squnitary.optim.adam import adam

OPTIMISERS = [sq.landing, sq.landing_pc, optim.retraction]


def gaussian(seed, *shape, real=False):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=shape) + (0 if real else 1j * rng.normal(size=shape))
    return values.astype(np.float32 if real else np.complex64)


def polar(matrix):
    u, _, vh = np.linalg.svd(matrix, full_matrices=False)
    return u @ vh


def dagger(matrix):
    return matrix.conj().swapaxes(-1, -2)


def drift(x):
    return np.linalg.norm(x @ dagger(x) - np.eye(x.shape[-2]), axis=(-2, -1))


def minimise(optimizer, loss, params, steps):
    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.jit(lambda x: jax.lax.scan(step, (x, optimizer.init(x)), length=steps)[0])(params)


def first_update(optimizer, gradient, x):
    """As one program, which compiles far sooner than its operations one by one."""
    return jax.jit(lambda g, x: optimizer.update(g, optimizer.init(x), x))(gradient, x)


def misfit(x, target):
    return jnp.square(jnp.abs(x - target)).sum()


@pytest.mark.parametrize("make", OPTIMISERS)
def test_complex_pca_finds_the_leading_eigenvectors(make):
    vectors = polar(gaussian(0, 8, 8))
    covariance = dagger(vectors) * np.float32([4, 3, 2, 1, 0.5, 0.3, 0.2, 0.1]) @ vectors
    optimizer = make(optax.cosine_decay_schedule(0.1, 600))
    start = polar(gaussian(1, 3, 8))
    x, _ = minimise(optimizer, lambda x: -jnp.trace(x @ covariance @ dagger(x)).real, start, 600)
    np.testing.assert_allclose(dagger(x) @ x, dagger(vectors[:3]) @ vectors[:3], atol=2e-3)


@pytest.mark.parametrize("make", OPTIMISERS[:2])
def test_procrustes_on_a_pytree_of_wide_tall_stacked_and_real_leaves(make):
    targets = {
        "stack": gaussian(0, 2, 3, 2, 5),
        "tall": gaussian(1, 6, 2),
        "real": gaussian(2, 3, 7, real=True),
        "vector": gaussian(3, 4),
    }

    def nearest(x):
        return polar(np.atleast_2d(x)).reshape(x.shape)

    start = {k: nearest(gaussian(9, *t.shape, real=k == "real")) for k, t in targets.items()}
    found, state = minimise(
        make(optax.cosine_decay_schedule(0.1, 600)),
        lambda params: sum(misfit(params[k], targets[k]) for k in targets),
        start,
        600,
    )
    for name, target in targets.items():
        np.testing.assert_allclose(found[name], nearest(target), atol=3e-3)
    assert optim.distance(state) < 1e-2


def test_the_plain_landing_step_is_the_formula():
    x, g = polar(gaussian(0, 3, 6)) + 0.02 * gaussian(1, 3, 6), gaussian(2, 3, 6)
    optimizer = sq.landing(0.01, attraction=2.0, pull="before")
    update, state = first_update(optimizer, g.conj(), x)
    field = (x @ dagger(x) @ g - x @ dagger(g) @ x) / 2 + 2 * (x @ dagger(x) - np.eye(3)) @ x
    np.testing.assert_allclose(update, -0.01 * field, atol=1e-6)
    np.testing.assert_allclose(optim.distance(state), drift(x), rtol=1e-4)


@pytest.mark.parametrize("make", OPTIMISERS[:2])
@pytest.mark.parametrize(("rate", "tolerance"), [(0.05, 1e-6), (1e9, 2e-4)])
def test_by_default_a_step_ends_at_the_projection_of_the_plain_one(make, rate, tolerance):
    x, g = polar(gaussian(0, 20, 3, 6)), gaussian(1, 20, 3, 6)
    plain, _ = first_update(make(rate, pull="before"), g, x)
    update, _ = first_update(make(rate), g, x)
    assert drift(x + plain).min() > 500 * tolerance
    np.testing.assert_allclose(x + update, polar(x + plain), atol=tolerance)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((5, 9, 35), "complex64"),
        ((2, 2, 21, 4), "float32"),
        ((3, 17, 17), "complex128"),
        ((7,), "float64"),
    ],
)
def test_the_native_update_is_the_chain_of_parts(x64, shape, dtype):
    real = dtype.startswith("float")
    x = polar(np.atleast_2d(gaussian(0, *shape, real=real).astype(dtype))).reshape(shape)
    x = x + 0.004 * gaussian(1, *shape, real=real)
    target = gaussian(2, *shape, real=real)
    rate = optax.linear_schedule(0.4, 0.01, 5)
    parts = [optax.ema(0.9, debias=False), optim.tangent(exact=False), optim.scale_by_matrix_rms()]
    by_parts = optim.matrixwise(optax.chain(*parts, optim.land(rate)))
    found, expected = (
        minimise(optimizer, lambda x: misfit(x, target), x, 5)
        for optimizer in (sq.landing_pc(rate), by_parts)
    )
    tolerance = 2e-5 if np.finfo(dtype).bits == 32 else 1e-7
    jax.tree.map(
        partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance), found, expected
    )


def test_a_large_stack_moves_as_its_matrices_do_alone():
    x, targets = polar(gaussian(0, 37, 8, 256)), gaussian(1, 37, 8, 256)
    optimizer = sq.landing_pc(optax.linear_schedule(0.2, 0.0, 5))

    def run(x, target):
        return minimise(optimizer, lambda x: misfit(x, target), x, 4)[0]

    np.testing.assert_allclose(run(x, targets), jax.vmap(run)(x, targets), atol=1e-5)


def test_it_works_inside_chain_multisteps_and_partition():
    target = gaussian(0, 2, 5)
    rate = optax.cosine_decay_schedule(0.1, 400)
    unitary = optax.chain(optax.clip_by_global_norm(10.0), sq.landing_pc(rate))
    free = optax.chain(optim.conjugate(), optax.adam(rate))
    labels = {"x": "unitary", "y": "free"}
    parts = optax.partition({"unitary": unitary, "free": free}, labels)
    optimizer = optax.MultiSteps(parts, 2, accumulator_dtype=jnp.complex64)
    start = {"x": polar(gaussian(1, 2, 5)), "y": jnp.zeros((), jnp.complex64)}
    found, state = minimise(
        optimizer, lambda p: misfit(p["x"], target) + misfit(p["y"], 1 + 2j), start, 800
    )
    np.testing.assert_allclose(found["x"], polar(target), atol=3e-3)
    np.testing.assert_allclose(found["y"], 1 + 2j, atol=1e-3)
    assert optim.distance(state) < 1e-2


def drifts(optimizer, start, gradient, steps):
    """(steps, matrices): the drift after each step along a constant gradient."""

    def step(carry, _):
        x, state = carry
        update, state = optimizer.update(gradient, state, x)
        return (x + update, state), x + update

    path = jax.jit(lambda x: jax.lax.scan(step, (x, optimizer.init(x)), length=steps)[1])(start)
    return drift(np.asarray(path))


@pytest.mark.parametrize("rate", [0.1, 0.3, 1e9])
def test_landing_stays_in_the_safe_region_and_landing_pc_returns_at_once(rate):
    """Near the optimum the gradient is normal, and the direction of `landing_pc` least tangent."""
    start, gradient = polar(gaussian(0, 200, 3, 6)), gaussian(1, 200, 3, 6)
    assert drifts(sq.landing(rate), start, gradient, 200).max() <= 0.501
    path = drifts(sq.landing_pc(rate), start, gradient, 200)
    assert path.max() < 1.5
    assert (path[1:][path[:-1] > 0.501] < 1e-5).all()


def test_hard_cases_stay_finite_and_end_near_the_manifold():
    near = polar(gaussian(0, 3, 6))
    starts = np.stack([near, near, near, 1e3 * gaussian(1, 3, 6), 1e-3 * gaussian(2, 3, 6)])
    gradient = np.float32([0, 1, 1e25, 1, 1])[:, None, None] * gaussian(3, 3, 6)
    assert drifts(sq.landing(1e9), starts, gradient, 100)[-1].max() <= 0.501
    path = drifts(sq.landing_pc(1e9), starts, gradient, 100)
    assert np.isfinite(path).all()
    assert np.minimum(path[1:], path[:-1]).max() <= 0.501


def test_a_zero_gradient_leaves_the_weights_alone():
    x = polar(gaussian(0, 3, 6))
    found, _ = minimise(sq.landing_pc(0.1), lambda x: 0 * x.real.sum(), x, 10)
    np.testing.assert_allclose(found, x, atol=1e-6)


def test_landing_pc_projects_a_far_matrix_at_once_even_without_full_rank():
    x = np.stack([5 * gaussian(0, 3, 6), np.zeros((3, 6), np.complex64)])
    found, _ = minimise(sq.landing_pc(0.1), lambda x: x.real.sum(), x, 1)
    np.testing.assert_allclose(found[0], polar(x[0]), atol=1e-5)
    assert drift(np.asarray(found[1])) < 1e-5


def test_misuse_is_named():
    x, optimizer = jnp.eye(2), sq.landing_pc(0.1)
    with pytest.raises(ValueError, match="optax.partition"):
        optimizer.init({"bias": 1.0})
    with pytest.raises(ValueError, match="needs the weights"):
        optimizer.update(x, optimizer.init(x))
    with pytest.raises(ValueError, match="epsilon"):
        sq.landing(0.1, epsilon=2.0)
    with pytest.raises(ValueError, match="no Landing"):
        optim.distance(optax.adam(0.1).init(x))


def test_the_first_step_of_landing_pc_is_tangent_and_as_long_as_the_learning_rate():
    x, g = polar(gaussian(0, 3, 6)) + 0.005 * gaussian(1, 3, 6), 50 * gaussian(2, 3, 6)
    optimizer = sq.landing_pc(0.01, pull="before")
    update, _ = first_update(optimizer, g, x)
    along = np.asarray(update) + 0.01 * (x @ dagger(x) - np.eye(3)) @ x
    assert np.linalg.norm(along) == pytest.approx(0.01, rel=1e-4)
    assert np.linalg.norm(along @ dagger(x) + x @ dagger(along)) < 0.02 * drift(x) ** 2


def test_planar_adam_takes_the_steps_of_optax():
    start = {"tall": gaussian(0, 2, 5, 3), "real": gaussian(1, 2, 4, real=True)}
    schedule = optax.linear_schedule(0.1, 0.01, 20)

    def loss(params):
        return misfit(params["tall"] ** 2, 1j) + misfit(params["real"], 2)

    ours, _ = minimise(adam(schedule), loss, start, 20)
    theirs, _ = minimise(optax.chain(optim.conjugate(), optax.adam(schedule)), loss, start, 20)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), ours, theirs)


@pytest.mark.parametrize("make", OPTIMISERS)
def test_hyperparameters_can_be_injected_and_extra_arguments_are_ignored(make):
    x, gradient = polar(gaussian(0, 3, 6)), gaussian(1, 3, 6)
    plain = make(0.05, momentum=0.5)
    expected, _ = plain.update(gradient, plain.init(x), x, value=1.0)
    injected = optax.inject_hyperparams(make)(learning_rate=0.2, momentum=0.5)
    state = injected.init(x)
    state.hyperparams["learning_rate"] /= 4
    update, after = jax.jit(injected.update)(gradient, state, x)
    np.testing.assert_allclose(update, expected, atol=1e-6)
    assert jax.tree.structure(after) == jax.tree.structure(state)


@pytest.mark.parametrize(("shape", "drift"), [((2, 3, 5), 0), ((4, 2), 0), ((3, 3), 0.3)])
def test_the_projection_has_its_gradient_also_at_unitary_weights(x64, shape, drift):
    x = polar(gaussian(0, *shape).astype(complex)) + drift * gaussian(1, *shape)
    target, direction = gaussian(2, *shape), gaussian(3, *shape).astype(complex)
    gradient = jax.jit(jax.grad(lambda x: (project(x) * target).real.sum()))(x)
    ends = [(polar(x + step * direction) * target).real.sum() for step in (1e-6, -1e-6)]
    assert (gradient * direction).real.sum() == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-6)


@pytest.mark.parametrize("make", [*OPTIMISERS, adam])
def test_no_two_arrays_of_a_new_state_share_memory_so_that_it_can_be_donated(make):
    leaves = jax.tree.leaves(make(0.1).init([jnp.eye(2), jnp.eye(2)]))
    assert len({leaf.unsafe_buffer_pointer() for leaf in leaves}) == len(leaves)
