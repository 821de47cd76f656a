"""Helpers that know nothing of atoms: arguments, files, optional packages, processes, and torch itself."""
