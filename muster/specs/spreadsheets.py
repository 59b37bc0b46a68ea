"""Usage as CSV, the same from the API and the CLI."""

import csv
import io
from collections.abc import Iterable

from muster.specs import replies


def as_csv(rows: Iterable[replies.UsageRow], by: str) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow([by, "kind", "held_hours", "measured_hours", "used_hours"])
    writer.writerows([_as_text(row.name), row.kind, row.held, row.measured, row.used] for row in rows)
    return text.getvalue()


def _as_text(name: str) -> str:
    """A spreadsheet would run it as a formula, or make a number or a date of it."""
    return name if not name or name[0].isalpha() else f"'{name}"
