# FashionMNIST with 5% of the training and validation pixels removed at random. Each image
# contributes its exact marginal likelihood. The test images stay whole.
data:
  name: fashion_mnist
  validation: 5000
  missing: 0.05
model:
  graph: {kind: quad_tree}
  basis: {kind: categorical}
  product: kronecker
  width: 8
fit:
  epochs: 1
  batch_size: 256
