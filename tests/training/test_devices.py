import math
import re

import jax
import numpy as np
import oracle
import pytest

import squnitary as sq
from squnitary._compiler.lower.layout import layout_of
from squnitary._compiler.native import library
from squnitary.training import Batch, Stepper
from squnitary.training.steps import run_steps


def assert_close(result, expected):
    """Distributions are compared: rounding moves the weights' phases, which no loss pins down."""
    np.testing.assert_allclose(result[1].validation, expected[1].validation, rtol=1e-4)
    np.testing.assert_allclose(oracle.joint(result[0]), oracle.joint(expected[0]), atol=5e-4)
    assert [w.shape for w in result[0].weights] == [w.shape for w in expected[0].weights]


def test_rows_and_folds_give_the_single_device_result(fit, holed):
    options = {"train": holed[:600], "validation": holed[600:]}
    assert_close(fit(mesh=jax.make_mesh((2, 2), ("data", "folds")), **options), fit(**options))


def test_a_run_resumes_on_a_mesh_that_divides_no_stack_and_back(fit, interrupt, tmp_path):
    path = tmp_path / "c.npz"
    interrupt(1, checkpoint=path)
    interrupt(2, checkpoint=path, mesh=jax.make_mesh((3,), ("folds",), devices=jax.devices()[:3]))
    assert_close(fit(checkpoint=path), fit())


@pytest.mark.slow
def test_no_device_of_four_folds_holds_a_whole_stack_of_a_large_model():
    """As on an accelerator: the native kernels read whole weights. The step is only compiled."""
    circuit = sq.circuit.build(sq.regions.chain(130), sq.Categorical(16), width=16)
    mesh = jax.make_mesh((4,), ("folds",))
    stepper = Stepper("landing_pc", mesh)
    shapes = [stack.shape for stack in layout_of(circuit).stacks]
    model = sq.Model(tuple(jax.ShapeDtypeStruct(s, "complex64") for s in shapes), circuit, True)
    model = jax.tree.map(lambda w: w.update(shape=(-(-len(w) // 4) * 4, *w.shape[1:])), model)
    state = model, jax.eval_shape(stepper.transformation().init, model)
    state = jax.tree.map(
        lambda leaf, spec: leaf.update(sharding=jax.NamedSharding(stepper.devices.mesh, spec)),
        state,
        stepper.devices.specs(state, model),
    )
    rows = Batch(np.zeros((1, 8, 130), "f"), np.ones((1, 8), bool))
    with library.chosen("portable"):
        step = run_steps.lower(stepper, state, rows, None, np.ones(1, "f"), 1).compile()
    buffers = set(re.findall(r"c64\[([\d,]+)\]", step.as_text()))
    largest = max(math.prod(map(int, shape.split(","))) for shape in buffers)
    assert largest == max(map(math.prod, shapes)) / 4
