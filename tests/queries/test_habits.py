"""JAX's habits: jitting a bound method, strict promotion, and export for any batch size."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import scipy.stats
import zoo
from statistics_of_draws import KEY, PASSES

import squnitary as sq
from squnitary._compiler.queries.sampling import uniform_noise


@zoo.each("real", "mixture")
def test_a_bound_method_can_be_jitted_and_is_a_pytree(model):
    x, expected = zoo.states(model), np.log(oracle.joint(model).ravel())
    zoo.assert_close(model, jax.jit(model.log_prob)(x), expected)
    assert jax.eval_shape(lambda method: method(x), model.log_prob).shape == expected.shape
    assert jax.jit(model.sample, static_argnames="n")(KEY, n=3).shape == (3, model.num_variables)


@pytest.mark.parametrize("unitary", [True, False])
def test_every_query_traces_under_strict_promotion(unitary):
    bases = [sq.Hermite(2), sq.Categorical(3)]
    model = sq.compile(sq.regions.chain(2), bases, width=2, unitary=unitary)
    x = np.array([[0.5, 1], [np.nan, 2]], np.float32)
    mask = ~np.isnan(x)

    def queries(model, x):
        posterior = model.posterior(x, likelihoods={1: np.ones(3)})
        return [
            *(model.log_amplitude(x), model.amplitude(x), model.log_norm(), model.leave_one_out(x)),
            *(model.log_conditional(x, ~mask, mask), model.log_box(0, 1, x=x), model.mode(x)),
            *(posterior[0].quantile(0.5), posterior[0].variance(), posterior[1].probs),
            *(model.sample(KEY, 2), model.complete(KEY, x)),
        ]

    def loss(model):
        return model.log_prob(x[:1], clip=4)[0] + model.log_marginal(x)[1]

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        gradient = jax.jit(jax.grad(loss)).trace(model)
        gradient = gradient.lower(lowering_platforms=("cuda" if unitary else "cpu",))
        answers = jax.jit(queries).lower(model, x)
        with pytest.raises(ValueError, match="broadcast"):  # the caller's own setting stands
            jnp.ones(2) + jnp.ones((2, 2))
    dtypes = {str(each.dtype) for each in jax.tree.leaves([gradient.out_info, answers.out_info])}
    assert dtypes == {"float32", "complex64"}


def test_an_export_takes_any_number_of_rows():
    model = sq.compile(sq.regions.chain(2), sq.Categorical(2), width=2, dtype="float32")
    x, expected = zoo.every_marginal(model)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 2"), np.float32)
    exported = jax.export.export(jax.jit(model.log_marginal))(rows)
    order = np.arange(70) % len(x)
    zoo.assert_close(model, exported.call(x[order].astype(np.float32)), np.log(expected[order]))

    def others(x):
        conditional = model.posterior(x)[0]
        answers = model.log_prob(x), conditional.cdf(0), model.log_box(0, x), model.leave_one_out(x)
        return *answers, model.complete(KEY, x), model.mode(x), model.sample(KEY, x.shape[0])

    assert all(each.shape[0] == rows.shape[0] for each in jax.eval_shape(others, rows))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_noise_is_uniform_and_independent_along_rows_places_and_keys(x64, dtype):
    make = jax.jit(lambda seed: uniform_noise(jax.random.key(seed), jnp.arange(512), 256, dtype))
    noise = np.array([make(seed) for seed in range(4)])
    assert noise.min() > 0 and noise.max() < 1
    assert scipy.stats.kstest(noise.ravel(), "uniform").pvalue > PASSES
    for digits in (16, 2**20):  # the highest four bits, and four of the lowest
        cells = (noise.astype(float) * digits).astype(int) % 16
        for axis in range(3):
            pairs = np.moveaxis(cells, axis, 0)
            counts = np.bincount((16 * pairs[::2] + pairs[1::2]).ravel(), minlength=256)
            assert scipy.stats.chisquare(counts).pvalue > PASSES


@zoo.each("real")
def test_a_query_leaves_the_pytree_as_it_was(model):
    fresh = jax.tree.map(jnp.copy, model)
    before = jax.tree.structure(fresh)
    fresh.log_prob(zoo.states(model))
    assert jax.tree.structure(fresh) == before


@zoo.each("tree")
@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("mapped", ["key", "x", "observed", "likelihood"])
def test_a_vmap_over_one_argument_of_a_single_row_is_the_loop(model, is_mixed, mapped):
    if is_mixed:
        model = sq.Mixture([model, sq.compile(model.circuit, key=KEY, dtype=model.dtype)])

    def answers(arguments):
        key, x, observed, likelihood = (
            arguments[name] for name in ("key", "x", "observed", "likelihood")
        )
        evidence = {"x": x, "observed": observed, "likelihoods": {0: likelihood}}
        return [
            model.complete(key, **evidence),
            model.sample(key, 1),
            model.log_marginal(**evidence),
            model.posterior(**evidence)[1].probs,
        ]

    rng = np.random.default_rng(0)
    shape = 3, model.num_variables
    many = {
        "key": jax.random.split(KEY, 3),
        "x": rng.integers(0, 2, shape).astype(float),
        "observed": np.arange(shape[1]) > np.arange(3)[:, None],
        "likelihood": rng.random((3, model.bases[0].size)),
    }
    first = {name: values[0] for name, values in many.items()}
    found = jax.jit(jax.vmap(lambda own: answers(first | {mapped: own})))(many[mapped])
    for number, own in enumerate(many[mapped]):
        for all_answers, expected in zip(found, answers(first | {mapped: own}), strict=True):
            zoo.assert_close(model, all_answers[number], expected)
