"""What a document or a row links to. Whether the target exists is known only when the whole corpus has been read."""

import html
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from outfold.corpus.columns import answers_in

_ELSEWHERE = re.compile(r"[a-z][a-z0-9+.-]*:|//", re.IGNORECASE)
_ANCHOR = re.compile(r"""<a\s(?:[^<>]*?\s)?href\s*=\s*(?:"([^"<>]*)"|'([^'<>]*)'|([^\s<>]+))""", re.IGNORECASE)
_DEFINITION = re.compile(r"^\[[^\]^\n][^\]\n]*\]:[ \t]*<?([^\s<>]+)", re.MULTILINE)


def markdown_targets(tokens: Iterable[Any]) -> Iterator[str]:
    for token in tokens:
        if token.type == "link_open":
            yield token.attrs["href"]
        elif token.type in ("html_block", "html_inline"):
            yield from (html.unescape("".join(forms)) for forms in _ANCHOR.findall(token.content))
        elif token.type == "inline":
            yield from _DEFINITION.findall(token.content)
            yield from markdown_targets(token.children or [])


def html_targets(page: Any) -> list[str]:
    """Menus link every page to every other, which says nothing of any."""
    menus = {node.mem_id for node in page.css("nav a, footer a")}
    return [node.attributes["href"] or "" for node in page.css("a[href]") if node.mem_id not in menus]


def linked_paths(name: str, targets: Iterable[str]) -> tuple[str, ...]:
    """The paths within the corpus that the file `name` links to."""
    paths = set()
    for target in map(str.strip, targets):
        path = unquote(target.partition("#")[0].partition("?")[0])
        if path and not _ELSEWHERE.match(target):
            paths.add(posixpath.normpath(posixpath.join(posixpath.dirname(name), path).lstrip("/")))
    return tuple(sorted(path for path in paths if path != name and path.partition("/")[0] != ".."))


def links_in_cell(value: Any) -> tuple[str, ...]:
    """The items of a list, of a printed list, or of a text that separates them."""
    if value is None:
        return ()
    if isinstance(value, str) and not value.lstrip().startswith("["):
        value = re.split(r"[;|\n]", value)
    elif isinstance(value, str) and re.fullmatch(r"\s*\[[\d\s,]*\]\s*", value):
        value = re.findall(r"\d+", value)
    return answers_in(value)


def renamed_links(links: Iterable[str], sources: dict[str, str]) -> tuple[str, ...]:
    """Links with each row id replaced by the source of that row. Commas separate ids, but may be part of a title."""
    found = []
    for link in links:
        parts = [part.strip() for part in link.split(",")]
        found += [sources[part] for part in parts] if set(parts) <= sources.keys() else [sources.get(link, link)]
    return tuple(found)
