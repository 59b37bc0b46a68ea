"""Files, most of them small JSON, that other processes see whole or not at all."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


@contextmanager
def _draft(path: Path, content: object, *, durable: bool) -> Iterator[Path]:
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        with draft.open("w") as file:
            json.dump(content, file)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def create_once(path: Path, content: object) -> bool:
    """Of all who race to create the file, exactly one gets True."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _draft(path, content, durable=False) as draft, suppress(FileExistsError):
        path.hardlink_to(draft)
        return True
    return False


def replace(path: Path, content: object, *, durable: bool) -> None:
    with _draft(path, content, durable=durable) as draft:
        draft.replace(path)


def read(path: Path) -> Any:
    """None if the file is missing, or if a power cut left it empty."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def names_in(folder: Path) -> list[str]:
    try:
        return [entry.name for entry in folder.iterdir() if not entry.name.startswith(".")]
    except FileNotFoundError:
        return []


def store(path: Path, pieces: Iterable[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
