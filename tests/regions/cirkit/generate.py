"""Write the files in this folder with cirkit 0.3.1. Run it in an environment that has libcirkit."""

from pathlib import Path

import torch
from cirkit.templates import region_graph as rg

data = torch.randint(0, 2, (200, 6), generator=torch.Generator().manual_seed(0))
data[:, 1:4] = (data[:, :1] + data[:, 1:4] * data[:, 4:5]) % 2

GRAPHS = {
    "chow_liu_tree": rg.ChowLiuTree(data, "categorical"),
    "fully_factorized": rg.FullyFactorized(4, num_repetitions=2),
    "linear_tree": rg.LinearTree(4, num_repetitions=2, randomize=True),
    "poon_domingos": rg.PoonDomingos((1, 2, 3), delta=1),
    "quad_graph": rg.QuadGraph((1, 2, 3)),
    "quad_tree_2": rg.QuadTree((1, 3, 3), num_patch_splits=2),
    "quad_tree_4": rg.QuadTree((2, 2, 2), num_patch_splits=4),
    "random_binary_tree": rg.RandomBinaryTree(6, depth=1, num_repetitions=2),
    "single_variable": rg.LinearTree(1),
}

for name, graph in GRAPHS.items():
    graph.dump(str(Path(__file__).with_name(f"{name}.json")))
