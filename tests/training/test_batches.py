import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import squnitary as sq
from squnitary.training.feeds import ArrayFeed
from squnitary.training.objectives import Likelihood
from squnitary.training.rows import Rows
from squnitary.training.settings import Settings

MODEL = sq.compile(sq.regions.chain(2), sq.Categorical(200), width=1)


@given(st.lists(st.booleans(), min_size=1, max_size=200), st.integers(1, 64), st.integers(1, 5))
def test_an_epoch_counts_every_row_once_in_even_steps_of_one_shape(holes, batch_size, devices):
    holes = np.array(holes)
    rows = Rows.of(np.column_stack([np.arange(len(holes)), np.where(holes, np.nan, 0)]), "rows")
    count = -(-len(holes) // batch_size)
    batches = ArrayFeed(rows, Likelihood(MODEL), Settings(MODEL, count), devices)
    seen, sizes, shapes = ([], []), np.zeros(count), set()
    for start in range(0, count, batches.per_dispatch):
        steps = range(start, min(start + batches.per_dispatch, count))
        for stratum, batch in enumerate(batches.read(0, steps)[0]):
            if batch is not None:
                seen[stratum].extend(batch.x[batch.counted, 0])
                sizes[steps] += batch.counted.sum(axis=1)[: len(steps)]
                shapes.add((stratum, batch.x.shape))
    assert sorted(seen[0]) == list(np.flatnonzero(~holes))
    assert sorted(seen[1]) == list(np.flatnonzero(holes))
    assert max(sizes.max() - 1, 1) <= sizes.min() <= sizes.max() <= batch_size
    assert len(shapes) == len(set(holes))
    assert all(shape[1] % devices == 0 for _, shape in shapes)
