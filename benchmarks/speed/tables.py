"""Markdown output. A table row is a dictionary from column heading to cell."""


def format_ratio(ratio, target=None):
    """`ratio` is above 1 where Bumpless is better, and `target` is the minimum that it should reach."""
    return f"{ratio:.3g}x" + (f", target {target:g}x **missed**" if target and not ratio >= target else "")


def build_comparison_row(work, value, peer, peer_value, unit, target, is_rate=False, note=""):
    """A lower value is better, unless `is_rate`."""
    numerator, denominator = (value, peer_value) if is_rate else (peer_value, value)
    ratio = numerator / denominator if denominator else float("inf") if numerator else 1.0
    return {
        "Work": work,
        "Bumpless": f"{value:.4g} {unit}",
        "Peer": peer,
        "Peer's value": f"{peer_value:.4g} {unit}",
        "Ratio": format_ratio(ratio, target),
        "Note": note,
    }


def print_tables(rows):
    """Prints each row as it arrives. A row with other headings starts a new table."""
    headings = None
    for row in rows:
        if list(row) != headings:
            headings = list(row)
            print(f"\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
        print(f"| {' | '.join(map(str, row.values()))} |", flush=True)
