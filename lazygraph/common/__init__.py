"""Helpers that know nothing of atoms: arguments, wording, ranks, pipes and tracing.

They import no other part.
"""
