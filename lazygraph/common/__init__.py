"""Helpers that know nothing of atoms: arguments, wording, ranks and tracing. They import no other part."""
