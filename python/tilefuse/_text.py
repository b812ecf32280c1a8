"""Showing numbers, and text that came from a user."""


def on_one_line(text: str) -> str:
    """A name may hold a line break, or a terminal's escape code."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"


def format_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return (
        f"{seconds * scale:.3g} {unit}"
        if seconds * scale < 999.5
        else f"{seconds * scale:.0f} {unit}"
    )
