"""From files and objects to `Structures`. Its one public name is `lazygraph.load`.

`load.py` has the stages in order. `sources.py` lists what is there, `selection.py` chooses what to read,
`jobs.py` splits it up, `formats` parses it, `cleanup` checks and reduces it, and `assembly.py` gathers it.
All imports point from `load.py` down to `structures`, and nothing here knows of graphs.
"""
