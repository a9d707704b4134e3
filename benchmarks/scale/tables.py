"""Markdown, and the figures in it."""


def print_table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def figure(value):
    """With two or three digits that matter."""
    return f"{value:,.0f}" if value >= 20 or not value else f"{value:.{1 if value >= 2 else 2}f}"


def seconds(value):
    return f"{figure(value)} s" if value >= 1 else f"{figure(value * 1e3)} ms"


def size(value):
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if value >= scale:
            return f"{figure(value / scale)} {unit}"
    return f"{value:.0f} B"
