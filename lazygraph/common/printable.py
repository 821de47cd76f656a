"""Users' text and sizes, as messages show them."""

_BYTE_UNITS = ("kB", "MB", "GB", "TB")


def printable(text: str) -> str:
    """Spell out control characters but for newlines, so that a file's name cannot steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def format_bytes(size: float) -> str:
    """Return, say, "512 bytes" or "50.7 kB"."""
    power = sum(size >= 1000**step for step in range(1, len(_BYTE_UNITS) + 1))
    return f"{size / 1000**power:,.1f} {_BYTE_UNITS[power - 1]}" if power else f"{size:.0f} bytes"
