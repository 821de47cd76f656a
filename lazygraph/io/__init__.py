"""From files and objects to `Structures`. Its one public name is `lazygraph.load`.

`loading.py` has the stages in order: list, split, parse, label, check, reduce, gather. The modules beside it
may import every folder. Of them the folders import only `options.py` and `label_choice.py`. All may import
`structures` and `convert`, and nothing here knows of graphs.
"""
