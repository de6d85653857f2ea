# CIFAR-10, losslessly: one circuit for all 8 × 8 patches, in the colours of YCoCg-R. The images are
# downloaded once; data.path names a copy of cifar-10-binary.tar.gz instead.
data:
  name: cifar10
  validation: 1000
  color: ycocg
  patch: 8
  flip: true
  shift: 4
model:
  graph: {kind: chow_liu}
  basis: {kind: cosine, size: 64, masses: histogram}
  product: hadamard
  unitary: false
  width: 64
fit:
  epochs: 6
  batch_size: 512
