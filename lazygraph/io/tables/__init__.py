"""Tables of labels, and matching their rows to structures.

It may import `formats` and `label_choice.py`.
"""
