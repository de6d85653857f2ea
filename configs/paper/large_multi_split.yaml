# Four input layers for each pixel, which fill its 256 grey levels. It needs a GPU, and is untuned.
data:
  name: fashion_mnist
  validation: 5000
model:
  graph: {kind: multi_split, levels: 2}
  basis: {kind: categorical}
  width: 48
  input_width: 64
  memory_limit: 4e10
fit:
  epochs: 50
