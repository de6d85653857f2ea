"""Check that the installed package runs its native kernels, and that they give right answers."""

import itertools
import warnings

import numpy as np

import squnitary as sq

warnings.simplefilter("error", RuntimeWarning)  # as when the kernels cannot be loaded
rows = np.array(list(itertools.product(range(3), repeat=4)))
model = sq.compile(sq.regions.balanced_tree(4), sq.Categorical(3), width=3)
chain = sq.SequenceModel(sq.Categorical(3), width=3)
assert model.plan.backend == "native"
assert np.allclose([np.exp(one.log_prob(rows)).sum() for one in (model, chain)], 1, atol=1e-5)
print(f"squnitary {sq.__version__} runs natively from {sq.__path__[0]}.")
