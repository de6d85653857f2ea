# Three concentric rings in the plane. Needs no download. scripts/draw_density.py draws the result.
data:
  name: rings
model:
  basis: {kind: fourier, size: 33}
  width: 16
fit:
  epochs: 30
