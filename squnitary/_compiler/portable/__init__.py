"""The portable back end: plain XLA operations, arranged for a GPU or TPU.

One `sweep` visits a schedule's stages, upwards for the values and downwards for the derivatives.
An *arithmetic* says what a node's value is, as a sum of `contractions` of scaled numbers:

    vectors     ℓ(x), for complete rows
    matrices    ∫ ℓℓ†, for the norm, and for each row and node whichever its mask needs
    channels    ∫ ℓ O ℓ′† for each part O of an operator

`operations` makes the back end's operations of these, and `sampler` walks the tape.
"""
