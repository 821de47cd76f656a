"""What to read, in which order and under which ids: folders, archives, globs, DataFrames and objects.

It lists entries, which others parse. It may import `formats`, `tables`, `store`, `label_choice.py` and
`options.py`.
"""
