# FashionMNIST on its 256 grey levels. The images are downloaded once; to use Debian's package
# dataset-fashion-mnist instead, add data.path=/usr/share/datasets/fashion-mnist to the command.
data:
  name: fashion_mnist
  validation: 5000
model:
  graph: {kind: quad_tree}
  basis: {kind: categorical}
  product: kronecker
  width: 16
fit:
  epochs: 2
  batch_size: 256
