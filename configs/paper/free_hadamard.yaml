# The baseline: free weights and Hadamard products, trained with Adam.
data:
  name: fashion_mnist
  validation: 5000
model:
  graph: {kind: quad_tree}
  basis: {kind: cosine, size: 32, masses: histogram}
  product: hadamard
  unitary: false
  width: 5
fit:
  epochs: 2
