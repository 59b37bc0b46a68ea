"""What .gitignore and .musterignore leave out. It is asked of each folder on the way down."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

# The later decides, so `!data/` in .musterignore sends what git leaves out.
IGNORE_FILES = (".gitignore", ".musterignore")


class _Patterns(NamedTuple):
    base: Path
    for_files: GitIgnoreSpec
    for_folders: GitIgnoreSpec


Rules = Sequence[_Patterns]


def rules_in(folder: Path, names: Sequence[str] = IGNORE_FILES) -> Rules:
    lines = []
    for name in names:
        with suppress(FileNotFoundError, NotADirectoryError):
            lines += (folder / name).read_text("utf-8-sig", "surrogateescape").split("\n")
    # pathspec is made for the paths of files, and would let `*` overrule a later `!*/` for a folder.
    for_files = (line for line in lines if not line.rstrip().endswith("/"))
    for_folders = (re.sub(r"(?<=[^!])/\s*$", "", line) for line in lines)
    return [_Patterns(folder, *map(GitIgnoreSpec.from_lines, (for_files, for_folders)))] if lines else []


def rules_above(folder: Path) -> Rules:
    """Those of the repository that it is a part of, unless that leaves it out altogether."""
    if not (top := next((one for one in (folder, *folder.parents) if (one / ".git").exists()), None)):
        return []
    rules = list(rules_in(top, [".git/info/exclude"]))
    for step in (one for one in reversed((folder, *folder.parents)) if one.is_relative_to(top)):
        if step != top and is_ignored(step, True, rules):
            return []
        rules += rules_in(step) if step != folder else ()
    return rules


def is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    for base, for_files, for_folders in reversed(rules):
        found = (for_folders if is_folder else for_files).check_file(path.relative_to(base))
        if found.include is not None:
            return found.include
    return False
