"""Graphs in the forms that other projects take, with a file for each project."""
