"""Fitting an unnormalised density: a circuit beside NumPyro's full-rank Gaussian and its flow.

    python benchmarks/transport.py [banana modes funnel schools]

Each method minimises KL(q ‖ target), and then serves as the proposal for 20,000 importance samples.
The circuit is first refitted to importance samples of its own. The peers get as many CPU seconds as
the circuit took, compilation included for all. The circuit's own time includes the short Gaussian
fit that gives its variables their centres and scales.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
from jax.scipy.stats import cauchy, norm
from numpyro.infer import SVI, Trace_ELBO, autoguide
from scipy.stats import qmc

import squnitary as sq

KEY = jax.random.key(0)
SAMPLES = 20_000
REFITS = 3
EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])  # Rubin's eight schools, with their errors
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

LogDensity = Callable[[Any], jax.Array]  # of (…, dimensions)


class Target(NamedTuple):
    log_density: LogDensity
    dimensions: int
    log_evidence: float = 0


def banana(x: jax.Array) -> jax.Array:
    return norm.logpdf(x[..., 0]) + norm.logpdf(x[..., 1], x[..., 0] ** 2 / 2, 0.5)


def modes(x: jax.Array) -> jax.Array:
    centres = 2.5 * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    logs = norm.logpdf(x[..., None, :], centres, 0.6).sum(-1) + np.log([0.4, 0.1, 0.2, 0.3])
    return jax.nn.logsumexp(logs, -1)


def funnel(x: jax.Array) -> jax.Array:
    return norm.logpdf(x[..., 0], 0, 3) + norm.logpdf(x[..., 1:], 0, jnp.exp(x[..., :1] / 2)).sum(
        -1
    )


def hyperprior(log_spread: Any, mean: Any) -> jax.Array:
    return (
        cauchy.logpdf(jnp.exp(log_spread), 0, 5) + np.log(2) + log_spread + norm.logpdf(mean, 0, 5)
    )


def schools(x: jax.Array) -> jax.Array:
    """The non-centred form: log τ, μ, and each school's standardised effect."""
    effects = x[..., 1:2] + jnp.exp(x[..., :1]) * x[..., 2:]
    logs = norm.logpdf(x[..., 2:]) + norm.logpdf(EFFECTS, effects, ERRORS)
    return hyperprior(x[..., 0], x[..., 1]) + logs.sum(-1)


def log_evidence_of_schools() -> float:
    """The effects integrate out in closed form, and the other two on a grid."""
    log_spread, mean = np.mgrid[-14:8:0.05, -30:40:0.05]
    spreads = np.sqrt(ERRORS**2 + np.exp(2 * log_spread[..., None]))
    logs = hyperprior(log_spread, mean) + norm.logpdf(EFFECTS, mean[..., None], spreads).sum(-1)
    return float(jax.nn.logsumexp(logs)) + 2 * np.log(0.05)


def by_numpyro(
    target: Target, make_guide: Callable, rate: float, seconds: float, most: int
) -> tuple:
    """Samples of the fitted guide, and their log densities. It takes at most 100 · `most` steps."""

    def model() -> None:
        free = numpyro.distributions.ImproperUniform(
            numpyro.distributions.constraints.real_vector, (), (target.dimensions,)
        )
        numpyro.factor("target", target.log_density(numpyro.sample("x", free)))

    began = time.process_time()
    guide = make_guide(model, init_loc_fn=numpyro.infer.init_to_feasible)
    adam = optax.chain(
        optax.zero_nans(), optax.clip_by_global_norm(10), optax.inject_hyperparams(optax.adam)(rate)
    )
    inference = SVI(model, guide, adam, Trace_ELBO(64))
    state = inference.init(KEY)
    steps = jax.jit(
        lambda state: jax.lax.scan(lambda s, _: inference.stable_update(s), state, length=100)[0]
    )
    for number in range(most):
        done = max((time.process_time() - began) / seconds, number / most)
        if done >= 1:
            break
        state.optim_state[1][1][2].hyperparams["learning_rate"] = jnp.float32(rate * (1 - done))
        state = jax.block_until_ready(steps(state))
    fitted = guide.get_posterior(inference.get_params(state))
    x, intermediates = fitted.sample_with_intermediates(KEY, (SAMPLES,))
    return x, fitted.log_prob(x, intermediates) if intermediates else fitted.log_prob(x)


def centre_and_scale(target: Target) -> tuple[np.ndarray, np.ndarray]:
    """From a short Gaussian fit. That is too narrow, so importance samples around it correct it."""
    rough, _ = by_numpyro(target, autoguide.AutoDiagonalNormal, 0.05, np.inf, most=5)
    noise = np.random.default_rng(0).normal(size=rough.shape)
    x = np.mean(rough, 0) + np.std(rough, 0) * noise * (1 + 20 / target.dimensions**2)
    weights = np.asarray(jax.nn.softmax(target.log_density(x) + np.square(noise).sum(1) / 2))
    return weights @ x, np.sqrt(weights @ np.square(x - weights @ x))


def by_circuit(target: Target) -> tuple:
    centre, scale = centre_and_scale(target)
    size, width, steps = (32, 6, 40) if target.dimensions <= 2 else (10, 3, 20)
    basis = sq.Hermite(size, scale=2**0.5)  # whose first function is a standard normal's root
    circuit = sq.circuit.build(sq.regions.chain(target.dimensions), basis, width=1)
    first = {layer: np.eye(*shape, dtype="f4") for layer, shape in circuit.weight_shapes.items()}
    start = sq.grow(sq.Model.from_layer_weights(circuit, first, dtype="complex64"), width)
    u = qmc.Sobol(target.dimensions, seed=0).random_base2(11).astype(np.float32)

    def divergence(model: sq.Model) -> jax.Array:
        z = model.from_uniform(u)
        return (model.log_prob(z) - target.log_density(centre + scale * z)).mean()

    model, _ = sq.minimize(start, divergence, steps=steps, progress=False)
    # That leaves the tails too thin. Maximum likelihood on importance samples errs the other way.
    for key in jax.random.split(KEY, REFITS):
        z = model.sample(key, 2**16)
        weights = jax.nn.softmax(target.log_density(centre + scale * z) - model.log_prob(z))
        options = {"epochs": 1, "batch_size": 2048, "learning_rate": 0.03, "initialize": False}
        model, _ = sq.fit(model, z, weights=weights, validation=False, progress=False, **options)
    z = model.sample(KEY, SAMPLES)
    return centre + scale * z, model.log_prob(z) - np.log(scale).sum()


def report(name: str, method: str, target: Target, x: jax.Array, log_q: jax.Array) -> str:
    logs = np.asarray(target.log_density(x) - log_q, float)
    weights = np.exp(logs - logs.max())
    effective = weights.mean() ** 2 / np.square(weights).mean()
    error = np.log(weights.mean()) + logs.max() - target.log_evidence
    return f"| {name} | {method} | {effective:.1%} | {error:+.3f} |"


def main() -> None:
    targets = {
        "banana": Target(banana, 2),
        "modes": Target(modes, 2),
        "funnel": Target(funnel, 10),
        "schools": Target(schools, 10, log_evidence_of_schools()),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(targets))
    print("| target | method | effective samples | error of log evidence | CPU s |")
    for name in parser.parse_args().targets:
        target = targets[name]
        began = time.process_time()
        found = by_circuit(target)
        seconds = time.process_time() - began
        print(report(name, "circuit", target, *found), f"{seconds:.0f} |", flush=True)
        flow = partial(autoguide.AutoIAFNormal, hidden_dims=[32, 32])
        # The Gaussian has converged long before its time is over.
        for method, guide, rate, most in (
            ("Gaussian", autoguide.AutoMultivariateNormal, 0.01, 200),
            ("flow", flow, 0.003, 10**9),
        ):
            began = time.process_time()
            found = by_numpyro(target, guide, rate, seconds, most)
            print(
                report(name, method, target, *found),
                f"{time.process_time() - began:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
