"""What squnitary's own work costs, as the query, the number of variables and the width change.

python benchmarks/scaling.py queries | variables | sampling | widths
"""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
from worker import Job, compare

import squnitary as sq

REPEATS = 3


def queries() -> Iterator[str]:
    """Each query of the FashionMNIST model at batch 256, beside `log_prob`."""
    model = sq.compile(sq.regions.quad_tree(28, 28), sq.Categorical(256), width=16)
    plans = {
        "log_prob": ("log_prob", model.plan),
        "half": ("half-image marginal", model.explain("log_marginal", np.arange(784) < 392)),
        "sample": ("sample", model.explain("sample")),
        "per_row": ("marginal, a mask per row", model.explain("log_marginal")),
        "complete": ("complete", model.explain("complete")),
        "posterior": ("posterior", model.explain("posterior")),
    }
    results = compare([Job("ours", "query", {"name": n, "width": 16}) for n in plans], 1, 5)
    yield "| query | seconds | × log_prob | × its FLOPs |\n|---|--:|--:|--:|"
    for (name, plan), result in zip(plans.values(), results, strict=True):
        measured, predicted = result["median"] / results[0]["median"], plan.flops / model.plan.flops
        yield f"| {name} | {result['median']:.3g} | {measured:.3g} | {predicted:.3g} |"


def variables() -> Iterator[str]:
    """A training step at width 8 over variables with 16 states."""
    return _over_variables("step")


def sampling() -> Iterator[str]:
    """256 samples at width 8 over variables with 16 states."""
    return _over_variables("query", name="sample")


def widths() -> Iterator[str]:
    """A training step of the FashionMNIST model."""
    yield from _costs({f"width {w}": Job("ours", "step", {"width": w}) for w in (4, 8, 16, 32)})


def _over_variables(function: str, **options: Any) -> Iterator[str]:
    options |= {"width": 8, "states": 16}
    return _costs(
        {
            f"{graph}({count})": Job("ours", function, options | {"graph": graph, "size": [count]})
            for graph in ("balanced_tree", "chain")
            for count in (100, 1000, 10_000)
        }
    )


def _costs(jobs: dict[str, Job]) -> Iterator[str]:
    yield "| model | parameters | seconds | peak MiB | set-up, s |\n|---|--:|--:|--:|--:|"
    for name, result in zip(jobs, compare(list(jobs.values()), REPEATS, 0.3), strict=True):
        yield (
            f"| {name} | {result['parameters']:,} | {result['median']:.3g} "
            f"| {result['bytes'] >> 20:,} | {result['first'] - result['median']:.1f} |"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (queries, variables, sampling, widths)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    print("\n".join(parts[parser.parse_args().part]()))
