"""Calls into csrc, the Triton kernel of the line graph, and the choice of back end.

It may import `structures` and `graph`. It knows no model and no file format.
"""
