"""A `Graph` in the forms that other libraries take, with a file for each.

They may import `features`, `builder` and what that does, but not `engine`.
"""
