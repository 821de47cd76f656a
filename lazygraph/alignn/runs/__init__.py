"""What `lazygraph train` and `predict` do: a run's data, its training, its files and its predictions.

It may import the rest of `alignn`, which takes only `Predictor` from it.
"""
