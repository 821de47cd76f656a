"""What `lazygraph train` and `predict` do: a run's data, its training, its checkpoints and its predictions.

It may import the rest of `alignn`, which does not import it.
"""
