"""Helpers that know nothing of atoms: files, text, processes, and torch itself."""
