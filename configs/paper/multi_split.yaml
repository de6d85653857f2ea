# A non-structured circuit: the image is cut both across and down. With witnesses: one it has U2
# alone, and the two cuts share their lower layers.
data:
  name: fashion_mnist
  validation: 5000
model:
  graph: {kind: multi_split, levels: 1}
  basis: {kind: cosine, size: 32, masses: histogram}
  witnesses: all
  width: 4
fit:
  epochs: 1
