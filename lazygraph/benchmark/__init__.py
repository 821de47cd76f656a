"""What `lazygraph bench` and the scripts in bench/ measure with. Internal: nothing here is promised.

It may import `alignn`, to time its finished batch, and all that it does.
"""
