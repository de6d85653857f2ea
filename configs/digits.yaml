# scikit-learn's 8×8 digits, 17 grey levels. Needs no download.
data:
  name: digits
model:
  graph: {kind: quad_tree}
  basis: {kind: categorical}
  width: 4
