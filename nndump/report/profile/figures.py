"""How the numbers of a profile are written."""

from nndump.core.profile import PER_SECOND


def duration(value: float | None, unit: str, like: float | None = None) -> str:
    """`546.7 ms`, `61,874 cycles`. With `like`, in the unit and decimals of that value, so that a column lines up."""
    if value is None:
        return "-"
    if unit not in PER_SECOND:
        return f"{value:,.0f} {unit}"
    seconds = abs(value if like is None else like) / PER_SECOND[unit]
    shown = "s" if seconds >= 10 else "ms" if seconds >= 1e-3 else "us"
    size = seconds * PER_SECOND[shown]
    decimals = (1 if size >= 100 else 2 if size >= 10 else 3) if like is None else 1 if shown == "us" else 3
    return f"{value * PER_SECOND[shown] / PER_SECOND[unit]:,.{decimals}f} {shown}"


def amount(value: float | None) -> str:
    """`960`, `55.3k`, `1.63M`."""
    if value is None:
        return ""
    for power, suffix in ((12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if abs(value) >= 0.9995 * 10**power:
            return f"{value / 10**power:.3g}{suffix}"
    return f"{value:.3g}"


def size(value: int) -> str:
    """`960 bytes`, `13.2 KiB`."""
    for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if value >= 1024**power:
            return f"{value / 1024**power:,.1f} {unit}"
    return f"{value:,} bytes"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def bar(value: float | None, full: float, width: int = 16) -> str:
    """Drawn in eighths of a character."""
    eighths = round(8 * width * min((value or 0) / full, 1)) if full > 0 else 0
    return "█" * (eighths // 8) + " ▏▎▍▌▋▊▉"[eighths % 8].strip()
