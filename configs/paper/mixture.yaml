# A mixture of two trees.
data:
  name: fashion_mnist
  validation: 5000
model:
  graph: [{kind: quad_tree}, {kind: quad_tree}]
  basis: {kind: cosine, size: 32, masses: histogram}
  width: 4
fit:
  epochs: 1
