"""From files and objects to `Structures`. Its one public name is `lazygraph.load`.

`load.py` has the stages in order. `sources.py` lists what is there, `selection.py` chooses what to read,
`jobs.py` splits it up, `formats` parses it, `cleanup` checks and reduces it, and `tables.py` gives it labels.
`store` writes and maps a store, and `reuse.py` decides whether one can serve instead of the files.
"""
