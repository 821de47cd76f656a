"""What `lazygraph bench` and the scripts in bench/ measure with. Internal: nothing here is promised.

It may import `builder` and all that it does.
"""
