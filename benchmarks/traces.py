"""Reading a trace: CSV, plain or gzipped, with a header."""

import csv
import gzip
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Row = TypeVar("Row")


def read_trace(path: Path, parse: Callable[[dict[str, str]], Row]) -> list[Row]:
    rows, line = [], 1
    try:
        with (gzip.open if path.suffix == ".gz" else open)(
            path, "rt", encoding="utf-8-sig", newline=""
        ) as file:
            reader = csv.DictReader(file, restval="", skipinitialspace=True)
            reader.fieldnames = [name.strip().lower() for name in reader.fieldnames or ()]
            for fields in reader:
                line = reader.line_num
                if any(fields.values()):
                    rows.append(parse(fields))
    except KeyError as column:
        raise SystemExit(f"{path} has no column {column}.") from None
    except (OSError, EOFError, UnicodeError, csv.Error) as error:
        raise SystemExit(f"{path} cannot be read as CSV in UTF-8: {error}") from None
    except ValueError as error:
        raise SystemExit(f"{path}, line {line}: {error}") from None
    if not rows:
        raise SystemExit(f"{path} has no rows.")
    return rows


def amount(fields: dict[str, str], column: str) -> int:
    try:
        number = float(fields[column])
    except ValueError:
        number = -1
    if not 0 <= number < 1e18:
        raise ValueError(f"{column} is {fields[column]!r}, and has to be a number that is not negative.")
    return round(number)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number
