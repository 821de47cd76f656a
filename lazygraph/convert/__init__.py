"""Objects of ASE, pymatgen and JARVIS, and torch's datasets, to and from `Structures`.

It may import `structures`. It reads no file.
"""
