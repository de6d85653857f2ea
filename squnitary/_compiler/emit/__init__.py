"""Emitting: plans become JAX computations.

`sweep` runs the loops of a schedule, forwards and backwards, in any `arithmetic.Arithmetic`:

    vectors        ℓ(x), for complete rows
    grams          ∫ ℓℓ†, for the norm
    normalised     both at once, to train free weights
    marginals      for each row and node a vector, a matrix or nothing, as its mask asks
    environments   marginals, with a backward pass that finds each variable's distribution
    unit_scaled    an exponent for each unit, for the rows that `doubt` has marked
    expectations   ∫ ℓ O ℓ† for each part O of an operator
    overlaps       ∫ ℓ ℓ′† for two models

`sampler` runs the instruction tape.
"""
