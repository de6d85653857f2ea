# A unitary circuit with Kronecker products. scripts/paper.py varies its width and optimiser.
data:
  name: fashion_mnist
  validation: 5000
model:
  graph: {kind: quad_tree}
  basis: {kind: cosine, size: 32, masses: histogram}
  width: 4
fit:
  epochs: 2
