"""ALIGNN's convolutions, with nothing kept for the backward pass that can be computed again.

It may import `engine`. It imports Triton at the first use on a GPU, and never DGL or ALIGNN.
"""
