# The baseline at 358 million parameters. It needs a GPU, and is untuned.
data:
  name: fashion_mnist
  validation: 5000
model:
  graph: {kind: quad_tree}
  basis: {kind: categorical}
  product: hadamard
  unitary: false
  width: 560
  memory_limit: 4e10
fit:
  epochs: 50
