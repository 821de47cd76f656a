"""Tables of labels, and matching their rows to files and structures. It may import `formats`."""
