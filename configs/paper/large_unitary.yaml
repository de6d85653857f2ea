# The size of the paper's largest model: 359 million parameters. It needs a GPU, and is untuned.
data:
  name: fashion_mnist
  validation: 5000
model:
  graph: {kind: quad_tree}
  basis: {kind: categorical}
  width: 76
  memory_limit: 4e10
fit:
  epochs: 50
