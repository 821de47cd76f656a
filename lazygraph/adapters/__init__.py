"""A `Graph` in the forms that other libraries take, with a file for each.

They may import `builder` and what it does, but not `engine`.
"""
