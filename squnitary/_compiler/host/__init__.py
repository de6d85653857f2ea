"""The tree algebra in NumPy and double precision: whatever changes the shapes of a circuit.

It knows circuits and arrays, and no model, so that models/ and networks/ can both use it.

    matrices.py   LQ and SVD that keep exact zeros, and products along a tensor's axes
    tree.py       a tree of tensors, the moves that keep its state, and its overlap with another
    forward.py    the forward pass through a circuit
    canonical.py  a structured circuit as a tree, in canonical form or in the given gauge
    algebra.py    conditioning, products, overlaps, truncation and Schmidt spectra
    restriction.py  the product with a constraint
    sweeps.py     the lowest state of an operator
"""
