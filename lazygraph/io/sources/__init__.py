"""What to read, in which order and under which ids: folders, archives, globs, DataFrames and objects.

It lists entries, which others parse. It may import `formats`, `labels`, `tables`, `store` and `options.py`.
"""
