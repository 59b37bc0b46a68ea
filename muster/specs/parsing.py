"""From the bytes of a YAML or JSON file to plain data.

Scalars keep the text that was typed, and the document's schema gives them their types. So
`VERSION: 1.10` stays "1.10", `DEBUG: on` stays "on", and `time_limit: 1:30` does not become 90.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

import yaml

from muster.specs.errors import Malformed, TooLarge, quoted
from muster.specs.limits import Limits, how_to_raise
from muster.specs.quantities import format_bytes

_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
_NO_TAGS = "YAML tags are not supported. Quote text that starts with '!'."
_NO_BREAK_SPACE = "Replace each no-break space, as copied from a web page, with a plain one."
# The parser's own words do not name these causes, so they are looked for where it stopped.
_FIXES_BY_SIGHT = {
    rb"```": "Remove the ``` lines around the document.",
    rb"\xc2\xa0": _NO_BREAK_SPACE,
    rb"(^|\s)//": "Start a comment with #, not //.",
}


def parse_document(content: bytes, limits: Limits) -> Any:
    """The file's one document, or a list if it holds several."""
    if len(content) > limits.document_size:
        raise too_large(limits)
    try:
        documents = [_load_json(content, limits)]
    except ValueError:
        documents = _load_yaml(content, limits)
    documents = [document for document in documents if document is not None]
    if not documents:
        raise Malformed.at("", "The document is empty. Send YAML or JSON.")
    return documents[0] if len(documents) == 1 else documents


def too_large(limits: Limits, when: str = "") -> TooLarge:
    size = format_bytes(limits.document_size)
    return TooLarge.at("", f"The document is larger than {size}{when}. {how_to_raise('document_size')}")


def _too_deep(limits: Limits) -> Malformed:
    levels, advice = limits.document_depth, how_to_raise("document_depth")
    return Malformed.at("", f"The document is nested deeper than {levels} levels. {advice}")


def _load_json(content: bytes, limits: Limits) -> Any:
    try:
        data = json.loads(
            content, parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=_without_repeats
        )
    except RecursionError:
        raise _too_deep(limits) from None
    level = [data]
    for _ in range(limits.document_depth):
        level = [child for parent in level for child in _children(parent) if isinstance(child, dict | list)]
    if level:
        raise _too_deep(limits)
    return data


def _children(value: object) -> Iterable[object]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise Malformed.at("", f"The key {quoted(key)} appears twice in one object. Keep one.")
        mapping[key] = value
    return mapping


class _TextLoader(yaml.CSafeLoader):
    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag in (_NULL, _MERGE)]
        for first, resolvers in yaml.CSafeLoader.yaml_implicit_resolvers.items()
    }


class _TextDumper(yaml.SafeDumper):
    yaml_implicit_resolvers = _TextLoader.yaml_implicit_resolvers

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        tag = tag if tag == _NULL else "tag:yaml.org,2002:str"
        # YAML takes these for line breaks, unless they are escaped.
        style = '"' if re.search("[\x85\u2028\u2029]", value) else "|" if "\n" in value else style
        return super().represent_scalar(tag, value, style)

    def ignore_aliases(self, data: Any) -> bool:
        return True


def as_yaml(data: Any) -> str:
    """`parse_document` reads it back, with every scalar as text."""
    return yaml.dump(data, Dumper=_TextDumper, sort_keys=False, allow_unicode=True, width=float("inf"))


def _load_yaml(content: bytes, limits: Limits) -> list[Any]:
    try:
        _check_events(yaml.parse(content, _TextLoader), limits)
        documents = []
        for root in yaml.compose_all(content, _TextLoader):
            _check_keys(root)
            documents.append(yaml.constructor.SafeConstructor().construct_document(root))
        return documents
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, content) from None
    except UnicodeDecodeError:  # libyaml lets through some bad %-escapes in a tag.
        raise Malformed.at("", _NO_TAGS) from None
    except yaml.reader.ReaderError as error:
        message = f"Byte {error.position} is not text ({error.reason}). Save the file as UTF-8."
        raise Malformed.at("", message) from None


def _check_events(events: Iterable[yaml.Event], limits: Limits) -> None:
    """Measure the document as if its aliases were expanded, before anything expands them."""
    size, has_aliases = 0, False
    anchored: dict[str | None, tuple[int, int]] = {}
    open_collections: list[tuple[str | None, int]] = []
    heights = [0]
    for event in events:
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            raise _at_line(event.start_mark, _NO_TAGS)
        if isinstance(event, yaml.ScalarEvent):
            size += len(event.value) + 1
            anchored[event.anchor] = (len(event.value) + 1, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            anchored.pop(event.anchor, None)
            open_collections.append((event.anchor, size))
            heights.append(0)
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, size_before = open_collections.pop()
            height = heights.pop() + 1
            anchored[anchor] = (size - size_before, height)
            heights[-1] = max(heights[-1], height)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise _at_line(event.start_mark, f"*{event.anchor} refers to nothing that ends before it.")
            size, has_aliases = size + anchored[event.anchor][0], True
            heights[-1] = max(heights[-1], anchored[event.anchor][1])
        if has_aliases and size > limits.document_size:
            raise too_large(limits, " once its aliases are expanded")
        if len(open_collections) + heights[-1] > limits.document_depth:
            raise _too_deep(limits)


def _check_keys(node: yaml.Node) -> None:
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_keys(item)
    elif isinstance(node, yaml.MappingNode):
        first_line: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag == _NULL:
                raise _at_line(key.start_mark, "A key must be text. Put quotes around it, or around {{...}}.")
            if "\xa0" in key.value:
                raise _at_line(key.start_mark, _NO_BREAK_SPACE)
            if key.value in first_line:
                message = f"The key {quoted(key.value)} is already on line {first_line[key.value]}. Keep one."
                raise _at_line(key.start_mark, message)
            first_line[key.value] = key.start_mark.line + 1
            _check_keys(value)


def _syntax_error(error: yaml.MarkedYAMLError, content: bytes) -> Malformed:
    problem, context = error.problem or "not YAML", error.context or ""
    line = error.problem_mark.line if error.problem_mark else 0
    nearby = b"\n".join(content.splitlines()[max(line - 1, 0) : line + 1])
    if context == "while scanning a quoted scalar" and error.context_mark:
        fix = f"Close the quoted text that starts on line {error.context_mark.line + 1}."
    elif context == "while parsing a quoted scalar":
        fix = "Double each backslash inside double quotes."
    elif "duplicate anchor" in context:
        problem, fix = "duplicate anchor", "Give each &anchor a name of its own."
    elif seen := [fix for pattern, fix in _FIXES_BY_SIGHT.items() if re.search(pattern, nearby)]:
        fix = seen[0]
    elif "tab character" in problem or "cannot start any token" in problem:
        fix = "Indent with spaces, not tabs, and quote a value that starts with @, % or `."
    elif "mapping values" in problem:
        fix = "Check the indentation, and put quotes around a value that contains ': '."
    else:
        fix = "Check the indentation, quotes and brackets."
    return _at_line(error.problem_mark, f"Not valid YAML or JSON: {problem}. {fix}")


def _at_line(mark: Any, message: str) -> Malformed:
    return Malformed.at("", f"Line {mark.line + 1}, column {mark.column + 1}: {message}")
