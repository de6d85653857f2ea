"""A tied chain, read from its root: v ← vAₓ, and p(x | prefix) = ‖vAₓ‖² / Σᵧ ‖vAᵧ‖².

The sum is vGv† with G = Σᵧ AᵧAᵧ†, which is I on the manifold. Computing it keeps the model
normalised for any weights, whatever optimiser moves them.

A *prefix* is each row's vector v up to a factor, as a `Scaled` array (rows, width) with an exponent
for each unit. A unit may trail far behind the others and come back after later symbols, as the
unlikely class does in a mixture of Markov chains.

    portable.py    the steps as a JAX program
    operation.py   reading sequences on either back end, and the derivatives of that
"""
