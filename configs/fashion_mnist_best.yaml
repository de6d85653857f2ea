# The lowest FashionMNIST figure in docs/results.md: a tree learned from the pixels, 32 smooth
# functions in place of the 256 grey levels, and wide Hadamard layers with free weights.
data:
  name: fashion_mnist
  validation: 5000
model:
  graph: {kind: chow_liu}
  basis: {kind: cosine, size: 32, masses: histogram}
  product: hadamard
  unitary: false
  width: 96
fit:
  epochs: 5
  learning_rate: 0.005
