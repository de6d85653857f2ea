"""Small generated region graphs and circuits, from a seed or as hypothesis strategies."""

import hypothesis.strategies as st
import numpy as np

import squnitary as sq
from squnitary.regions import Leaf, unfold
from squnitary.regions.unshare import count_paths


def random_graph(variables, seed, forks=0, binary=False):
    """A tree of any shape and order; with `forks`, that many regions at most get two partitions.

    The root is the first to fork, and from three variables on it splits in two different ways.
    Regions with one scope are shared. Unless `binary`, some partitions have three parts and some
    leaves two variables. A variable lies on at most 2 ** forks paths.
    """
    rng = np.random.default_rng(seed)

    def partition(scope):
        parts = 3 if len(scope) > 2 and not binary and rng.random() < 0.2 else 2
        cuts = np.sort(rng.choice(np.arange(1, len(scope)), parts - 1, replace=False))
        return [frozenset(part.tolist()) for part in np.split(rng.permutation(sorted(scope)), cuts)]

    def rule(scope):
        nonlocal forks
        if len(scope) == 1 or (len(scope) == 2 < variables and not binary and rng.random() < 0.2):
            return Leaf(*sorted(scope))
        first = partition(scope)
        if not forks or (len(scope) < variables and rng.random() < 0.3):
            return [first]
        forks -= 1
        second = partition(scope)
        while len(scope) > 2 and set(second) == set(first):
            second = partition(scope)
        return [first, second]

    return unfold(frozenset(range(variables)), rule)


def roomy_bases(graph, seed):
    """Categorical bases of mixed sizes, large enough for the graph to be unshared."""
    paths = np.zeros(graph.num_variables, int)
    for region, count in zip(graph.regions, count_paths(graph), strict=True):
        paths[list(region.variables)] += count
    extra = np.random.default_rng(seed).integers(0, 3, len(paths))
    return [sq.Categorical(int(size)) for size in np.maximum(paths, 2) + extra]


def random_circuit(variables, seed, forks=0, width=3, **options):
    """A circuit over `random_graph` and `roomy_bases`. Options go to `sq.circuit.build`."""
    graph = random_graph(variables, seed, forks)
    return sq.circuit.build(graph, roomy_bases(graph, seed), width=width, **options)


seeds = st.integers(0, 2**16)


def trees(max_variables=6):
    return st.builds(random_graph, st.integers(1, max_variables), seeds)


def non_structured(max_variables=5):
    return st.builds(random_graph, st.integers(3, max_variables), seeds, st.integers(1, 2))


def circuits(max_variables=5, max_forks=2):
    """Unitary circuits of both products: trees, and non-structured ones with U4 or U2 alone."""
    return st.builds(
        random_circuit,
        st.integers(1, max_variables),
        seeds,
        st.integers(0, max_forks),
        width=st.integers(1, 4),
        product=st.sampled_from(["kronecker", "hadamard"]),
        witnesses=st.sampled_from(["all", "one"]),
    )
