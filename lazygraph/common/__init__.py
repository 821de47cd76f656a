"""Helpers that know nothing of atoms: arguments, wording, ranks, pipes, tracing. They import no other part."""
