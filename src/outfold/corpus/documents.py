"""A file that is one document, to its title and plain text. Each library is imported when its format is first met."""

import html
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from outfold.corpus.chunking import clean
from outfold.corpus.files import (
    MAX_FILE_CHARACTERS,
    MAX_ROW_CHARACTERS,
    Report,
    Unreadable,
    display_name,
    read_text,
    suffix,
)
from outfold.corpus.links import html_targets, linked_paths, markdown_targets
from outfold.records import Passage

_BLOCK_TAGS = frozenset(
    re.findall(
        r"\w+",
        "address article aside blockquote body caption center dd details div dl dt fieldset figcaption figure footer "
        "form h1 h2 h3 h4 h5 h6 header hr legend li main ol option p pre section summary table tr ul",
    )
)
_UNSEEN_TAGS = frozenset(("head", "nav", "noscript", "script", "style", "svg", "template", "iframe"))
_INLINE_TAGS = ("a", "b", "code", "em", "font", "i", "img", "kbd", "picture", "small", "span", "strong", "sub", "sup")
# Only HTML's own tags are markup in Markdown: <answer> and <your name> are text.
_HTML_MARKUP = re.compile(
    rf"<!--.*?-->|<(script|style)\b.*?</\1>|</?(?:{'|'.join(_INLINE_TAGS)})(?:\s[^<>]*)?/?>"
    rf"|(?P<gap></?(?:{'|'.join(sorted(_BLOCK_TAGS))}|br|td|th|tbody|thead)(?:\s[^<>]*)?/?>)",
    re.DOTALL | re.IGNORECASE,
)
_FRONT_MATTER = re.compile(
    r"\s*(---|\+\+\+)[ \t]*\n(\w[\w-]* ?[:=].*?)\n(?:\1|\.\.\.)[ \t]*$", re.DOTALL | re.MULTILINE
)
_FRONT_TITLE = re.compile(r"^title ?[:=](.*)", re.MULTILINE | re.IGNORECASE)
_TABLE_RULE = re.compile(r"^(?=.*\|)(?=.*-)[-|: ]+$\n?", re.MULTILINE)
_WORD_XML = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_WORD_CHARACTERS = {"tab": " ", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}


class _Content(NamedTuple):
    title: str
    text: str
    targets: Iterable[str] = ()  # of its hyperlinks, as written


def read_document(path: Path, name: str, report: Report) -> Passage:
    """The whole document, as one passage with `name` for its source."""
    title, text, targets = DOCUMENT_READERS[suffix(path)](path, report)
    if len(text) > MAX_ROW_CHARACTERS:
        raise Unreadable(path, f"one document may have {MAX_ROW_CHARACTERS:,} characters at most. Split it.")
    if not clean(text).strip():
        raise Unreadable(path, "has no text.")
    file_name = Path(display_name(path).removesuffix(".gz")).stem.replace("_", " ")
    return Passage(name, " ".join(clean(title).split()) or file_name, text, links=linked_paths(name, targets))


def _join(blocks: Iterable[str]) -> str:
    """Blocks become paragraphs, except that the items of a list and the rows of a table stay together."""
    parts: list[str] = []
    for block in filter(None, (block.strip() for block in blocks)):
        together = parts and block[:2] == parts[-1][:2] and block[:2] in ("- ", "| ")
        parts += ["\n" if together else "\n\n", block]
    return "".join(parts[1:])


def _plain(path: Path, report: Report) -> _Content:
    return _Content("", read_text(path))


def _markdown(path: Path, report: Report) -> _Content:
    from markdown_it import MarkdownIt

    text = read_text(path)
    front = _FRONT_MATTER.match(text)
    blocks, titles, marker = [front[2] if front else ""], [], ""
    # Tables and link references stay as typed, since their parsers drop surplus cells and unused definitions.
    parser = MarkdownIt("commonmark", {"maxNesting": 100}).disable("reference")
    tokens = parser.parse(text[front.end() :] if front else text)
    for index, token in enumerate(tokens):
        if token.level >= 99:
            raise Unreadable(path, "nested more than 100 levels deep.")
        if token.type == "list_item_open":
            marker = f"{token.info}. " if token.info else "- "
        elif token.type == "inline":
            content = _TABLE_RULE.sub("", _inline_text(token.children or []))
            if tokens[index - 1].type == "heading_open":
                titles.append(content)
            blocks.append(marker + content)
            marker = ""
        elif token.type == "html_block":
            blocks.append(html.unescape(_without_markup(token.content)))
        else:
            blocks.append(token.content)
    titles += [title.strip(" \"'") for title in _FRONT_TITLE.findall(blocks[0])]
    return _Content(next(filter(str.strip, titles), ""), _join(blocks), markdown_targets(tokens))


def _inline_text(tokens: list[Any]) -> str:
    return "".join(
        "\n"
        if token.type in ("softbreak", "hardbreak")
        else _without_markup(token.content)
        if token.type == "html_inline"
        else token.content
        for token in tokens
    )


def _without_markup(text: str) -> str:
    return _HTML_MARKUP.sub(lambda match: " " if match["gap"] else "", text)


def _html(path: Path, report: Report) -> _Content:
    from selectolax.lexbor import LexborHTMLParser

    page = LexborHTMLParser(read_text(path))
    titles = (node.text() for selector in ("head > title", "h1") if (node := page.css_first(selector)))
    return _Content(next(filter(str.strip, titles), ""), _join(_html_blocks(page.root)), html_targets(page))


def _html_blocks(root: Any) -> Iterator[str]:
    parts: list[str] = []
    marker = ""
    pending = [(root, False)]  # a node, or None for the end of a block; and whether it is preformatted
    while pending:
        node, preformatted = pending.pop()
        if node is None or node.tag in _BLOCK_TAGS:
            if block := "".join(parts).strip():
                yield marker + block
                marker = ""
            parts = []
        if node is None or node.tag in _UNSEEN_TAGS:
            continue
        if node.is_text_node:
            parts.append(node.text_content if preformatted else re.sub(r"\s+", " ", node.text_content))
        elif node.is_element_node:
            parts.append({"br": "\n", "td": " | ", "th": " | "}.get(node.tag, ""))
            if node.tag in _BLOCK_TAGS:
                marker = "- " if node.tag == "li" else marker
                pending.append((None, False))
            inside = preformatted or node.tag == "pre"
            pending += [(child, inside) for child in reversed(list(node.iter(include_text=True)))]


def _pdf(path: Path, report: Report) -> _Content:
    import pypdfium2

    pages = []
    try:
        with pypdfium2.PdfDocument(path) as document:
            for page in document:
                # PDFium marks the hyphen of a word that was broken across lines.
                pages.append(re.sub("[\x02\ufffe]", "", page.get_textpage().get_text_bounded()).strip())
                page.close()
    except (pypdfium2.PdfiumError, OSError) as error:
        raise Unreadable(path, f"cannot be read as PDF ({str(error).rstrip('.')}).") from error
    blank = [number for number, text in enumerate(pages, 1) if not text]
    if len(blank) == len(pages):
        raise Unreadable(path, "has no text, and is probably scanned. Run OCR on it first.")
    if blank:
        report(f"{len(blank)} of {len(pages)} pages are blank or scanned, from page {blank[0]}; the rest were read")
    return _Content("", "\n".join(filter(None, pages)))  # a PDF's own title is too often that of its template


def _docx(path: Path, report: Report) -> _Content:
    import docx
    from docx.oxml import parse_xml

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_FILE_CHARACTERS:
                raise Unreadable(path, f"unpacks to more than {MAX_FILE_CHARACTERS:,} bytes. Split it.")
        document = docx.Document(str(path))
        notes = [
            parse_xml(relation.target_part.blob)
            for relation in document.part.rels.values()
            if relation.reltype.endswith(("/footnotes", "/endnotes"))
        ]
    except (OSError, KeyError, ValueError, SyntaxError, zipfile.BadZipFile) as error:
        raise Unreadable(path, f"cannot be read as a Word document ({error}).") from error
    styles = {style.style_id for style in document.styles if (style.name or "").startswith(("Title", "Heading"))}
    headings = (_word_text(p) for p in document.element.body.iter(f"{_WORD_XML}p") if p.style in styles)
    blocks = [block for part in (document.element.body, *notes) for block in _word_blocks(part)]
    return _Content(next(filter(str.strip, headings), ""), _join(blocks))


def _word_blocks(element: Any) -> Iterator[str]:
    """Paragraphs and table rows. python-docx's own text leaves out tracked insertions and content controls."""
    for child in element:
        if child.tag == f"{_WORD_XML}p":
            is_item = child.find(f"{_WORD_XML}pPr/{_WORD_XML}numPr") is not None
            if text := _word_text(child).strip():
                yield f"- {text}" if is_item else text
        elif child.tag == f"{_WORD_XML}tr":
            yield "| " + " | ".join(filter(None, (" ".join(_word_blocks(cell)) for cell in child)))
        else:
            yield from _word_blocks(child)


def _word_text(element: Any) -> str:
    name = str(element.tag).rpartition("}")[2]
    if name in ("pPr", "Fallback", "del", "moveFrom"):  # tab stops, a second copy of a text box, and removed text
        return ""
    own = (element.text or "") if name == "t" else _WORD_CHARACTERS.get(name, "")
    text = own + "".join(_word_text(child) for child in element)
    return f"\n{text}\n" if name == "p" else text


DOCUMENT_READERS = {
    **dict.fromkeys((".txt", ".text", ".rst"), _plain),
    **dict.fromkeys((".md", ".markdown", ".mdx"), _markdown),
    **dict.fromkeys((".html", ".htm", ".xhtml"), _html),
    ".pdf": _pdf,
    ".docx": _docx,
}
