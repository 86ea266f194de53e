"""The `triton` backend. docs/kernel.md explains the method.

Names that every kernel uses:

    X      `Operands`: the inputs, the outputs of the forward pass, and the plan
    G      `Buffers`: the output's gradient, and what the backward pass writes
    Z      `Sizes`: numbers that change with the batch
    S      `Shape`: constants of the compiled variant
    h      the head that a program takes
    chunk  which part of that head's columns it writes, `S.width` at a time
    p      attention weights; `dp` is their gradient, and `ds` that of the scores
    lse    a query's log-sum-exp over its scores, in base 2
    delta  a query's sum of p * dp
"""
