# Free Hadamard layers with ordinary weights, trained on images that are mirrored at random.
# docs/results.md compares this with data.flip=false, and with data.shift=1.
data:
  name: fashion_mnist
  validation: 5000
  flip: true
model:
  graph: {kind: chow_liu}
  basis: {kind: cosine, size: 32, masses: histogram}
  product: hadamard
  unitary: false
  width: 32
fit:
  epochs: 12
