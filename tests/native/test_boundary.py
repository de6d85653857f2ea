"""What reaches the kernels unchecked gives an error or NaN. `make sanitise` also watches memory."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import zoo

import squnitary as sq
from squnitary._compiler import backend
from squnitary._compiler.evidence import Evidence, Given
from squnitary._compiler.lower.tape import noise_count
from squnitary._compiler.native import sweeps
from squnitary._compiler.program import Program

NONSENSE = np.array([np.nan, np.inf, -np.inf, -1, 0.5, 4, 2**31, -(2**31) - 1e3, 1e30, 0, 1])


@zoo.each("curves", "by hand")
def test_nonsense_under_a_trace_spoils_only_its_own_rows(model):
    rng = np.random.default_rng(0)
    x, lower, upper = rng.choice(NONSENSE, (3, 40, model.num_variables))
    x[7], lower[7], upper[7] = 1, -np.inf, np.inf

    @jax.jit
    def everything(model, x, lower, upper):
        posterior = model.posterior(x, lower=lower, upper=upper)
        drawn = model.complete(jax.random.key(0), x, lower=lower, upper=upper)
        gradient = jax.grad(lambda m: m.log_marginal(x, lower=lower, upper=upper)[7])(model)
        return posterior.log_evidence, drawn, gradient

    logs, drawn, _ = everything(model, x, lower, upper)
    zoo.assert_close(model, logs[7], model.log_prob(x[7]))
    assert (drawn[7] == 1).all()
    assert np.isnan(logs[(lower > upper).any(1)]).all()
    spoiled = jax.tree.map(lambda w: w * rng.choice(NONSENSE, w.shape), model)
    assert np.isnan(everything(spoiled, x, lower, upper)[0][7])


def raw_call(monkeypatch, program, change_plan=lambda numbers: numbers, change=lambda given: given):
    plan = sweeps.plan_of(program.circuit)
    with monkeypatch.context() as patch:
        patch.setattr(
            sweeps, "plan_of", lambda _: plan._replace(numbers=change_plan(plan.numbers.copy()))
        )
        values = np.where(np.eye(4, 9, dtype=bool), np.nan, np.ones((4, 9)))[None]
        given = change(Given(Evidence(values), np.isnan(values)))
        stacked = jax.tree.map(lambda stack: stack[None], program)
        options = sweeps.Options(sweeps.Goal.ENVIRONMENTS, 1)
        assert backend.default_for(program.circuit).name == "native"  # which loads the kernels
        return jax.block_until_ready(sweeps.at_inputs(options, stacked, given))


@pytest.mark.parametrize("has_blocks", [False, True])
def test_a_damaged_plan_is_refused_or_stays_in_bounds(monkeypatch, x64, has_blocks):
    model = zoo.get("by hand")
    if has_blocks:
        model = zoo.built(
            sq.regions.chain(4), sq.Categorical(4), width=4, sums=sq.layers.Monarch(2)
        )
    program = Program(model.weights, model.circuit, True)
    length = len(sweeps.plan_of(model.circuit).numbers)
    rng = np.random.default_rng(0)
    refused = 0
    for place in rng.permutation(length)[: 400 if "SQUNITARY_KERNELS" in os.environ else 25]:

        def damage(numbers, place=place):
            numbers[place] = rng.choice([-2, numbers[place] + 1, numbers[place] - 1, 2**40])
            return numbers

        try:
            raw_call(monkeypatch, program, damage)
        except jax.errors.JaxRuntimeError as error:
            assert "squnitary's kernels" in str(error)
            refused += 1
    assert refused >= 15
    with pytest.raises(jax.errors.JaxRuntimeError, match="plan"):
        raw_call(monkeypatch, program, lambda numbers: numbers[:-3])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"values": np.ones((1, 3, 9))}, "values has the wrong shape"),
        ({"values": np.ones((1, 4, 9), np.int32)}, "values has the wrong type"),
        ({"lower": np.ones((1, 4, 9))}, "bounds come in pairs"),
        (
            {"allowed": np.ones((1, 2, 4, 9)), "allowed_at": np.full((1, 4, 1), 2)},
            "entry that it lacks",
        ),
    ],
)
def test_arrays_that_do_not_fit_are_refused(monkeypatch, x64, fields, message):
    model = zoo.get("by hand")
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        raw_call(
            monkeypatch,
            Program(model.weights, model.circuit, True),
            change=lambda given: given._replace(evidence=given.evidence._replace(**fields)),
        )


def test_the_least_and_the_largest_uniform_numbers_draw_no_negligible_state():
    circuit = sq.circuit.build(sq.regions.chain(1), sq.Categorical(4), width=1)
    weight = np.sqrt([[1e-20, 0.5, 0.5, 1e-20]])
    model = sq.Model.from_layer_weights(circuit, {0: weight}, dtype="float32")
    noise = np.tile(np.float32([0, 1 - 2**-23]), (noise_count(circuit), 1))
    given = Given(Evidence(np.full((1, 2), np.nan, np.float32)), np.ones((1, 1), bool))
    drawn = backend.draw(Program(model.weights, circuit, True), given, np.zeros(2, np.int32), noise)
    np.testing.assert_array_equal(drawn.values, [[1, 2]])


@pytest.mark.parametrize(
    ("variable", "value", "warns"),
    [("SQUNITARY_BACKEND", "portable", False), ("SQUNITARY_KERNELS", "missing.so", True)],
)
def test_the_switch_and_missing_kernels_give_the_portable_program(variable, value, warns):
    model = "sq.compile(sq.regions.chain(2), sq.Categorical(2), width=2)"
    script = f"import squnitary as sq; print({model}.plan.backend)"
    environment = os.environ | {variable: value}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert done.stdout == "portable\n"
    assert ("native kernels cannot be loaded" in done.stderr) == warns
