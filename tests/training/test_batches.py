import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from squnitary.training.batches import Batches
from squnitary.training.rows import Rows, Strata


@given(st.lists(st.booleans(), min_size=1, max_size=200), st.integers(1, 64), st.integers(1, 5))
def test_an_epoch_counts_every_row_once_in_even_steps_of_one_shape(holes, batch_size, devices):
    holes = np.array(holes)
    rows = Rows.of(np.arange(len(holes))[:, None], "rows")
    strata = Strata(rows[~holes], rows[holes])
    batches = Batches(strata, batch_size, parameters=1, devices=devices, dtype=np.dtype(float))
    shuffled = batches.shuffle(np.random.default_rng(0))
    seen, sizes, shapes = ([], []), np.zeros(batches.steps), set()
    for start in range(0, batches.steps, batches.per_dispatch):
        steps = range(start, min(start + batches.per_dispatch, batches.steps))
        for stratum, batch in enumerate(batches.read(shuffled, steps)):
            if batch is not None:
                seen[stratum].extend(batch.x[batch.counted, 0])
                sizes[steps] += batch.counted.sum(axis=1)[: len(steps)]
                shapes.add((stratum, batch.x.shape))
    assert sorted(seen[0]) == list(np.flatnonzero(~holes))
    assert sorted(seen[1]) == list(np.flatnonzero(holes))
    assert max(sizes.max() - 1, 1) <= sizes.min() <= sizes.max() <= batch_size
    assert len(shapes) == len(set(holes))
    assert all(shape[1] % devices == 0 for _, shape in shapes)
