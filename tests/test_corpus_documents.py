import gzip
import subprocess
import sys

import docx
import pytest
from support.documents import pdf

from outfold.config import CorpusSettings
from outfold.corpus import files, inspect, read_passages
from outfold.errors import UserError
from outfold.records import Passage


def read(path, skipped=None):
    return list(read_passages(path, CorpusSettings(), skipped))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def test_markdown_loses_its_markup_and_keeps_its_text(tmp_path):
    text = (
        "---\nowner: Mira\n---\n```\n# not a heading\n```\n\n# The *Leave* policy\n\n"
        "Ask [your lead](https://example.org), as <your name>, for <b>25</b> days.<!-- draft -->\n\n"
        "1. Ask\n\n| Grade | Days |\n|---|---|\n| A | 25 | extra |\n"
    )
    passages = read(write(tmp_path / "leave.md", text))
    assert {(passage.source, passage.title) for passage in passages} == {("leave.md", "The Leave policy")}
    assert "\n".join(passage.text for passage in passages).splitlines() == [
        "owner: Mira",
        "# not a heading",
        "The Leave policy",
        "Ask your lead, as <your name>, for 25 days.",
        "1. Ask",
        "| Grade | Days |",
        "| A | 25 | extra |",
    ]


def test_html_is_read_as_it_shows(tmp_path):
    page = (
        "<title>Café</title><style>p {}</style><nav>Home</nav><script>x()</script><h1>Hours</h1><!-- old -->"
        "<p>It <b>op</b>ens\n at nine &amp; ten.<ul><li>Tea<li><p>Cake</ul><table><tr><td>Mon<td>9</table>"
    )
    expected = "Hours\nIt opens at nine & ten.\n- Tea\n- Cake\n| Mon | 9"
    assert read(write(tmp_path / "a.html", page)) == [Passage("a.html", "Café", expected)]


def test_docx_keeps_tables_in_place_and_follows_tracked_changes(tmp_path):
    document = docx.Document()
    document.add_heading("Travel")
    paragraph = document.add_paragraph("Go by ")
    for change, word in (("del", "plane"), ("ins", "train")):
        run = f"<w:{change} {docx.oxml.ns.nsdecls('w')}><w:r><w:t>{word}</w:t></w:r></w:{change}>"
        paragraph._p.append(docx.oxml.parse_xml(run))
    cells = document.add_table(1, 2).rows[0].cells
    cells[0].text, cells[1].text = "Hotel", "90"
    document.add_paragraph("Keep receipts.")
    document.save(tmp_path / "a.docx")
    assert read(tmp_path) == [Passage("a.docx", "Travel", "Travel\nGo by train\n| Hotel | 90\nKeep receipts.")]


def test_pdf_lines_are_rejoined_and_pages_without_text_are_named(tmp_path):
    write(tmp_path / "fire_drill.pdf", pdf(["Meet at the assem-", "bly point", "by the gate."], []))
    skipped = []
    assert read(tmp_path, skipped) == [
        Passage("fire_drill.pdf", "fire drill", "Meet at the assembly point by the gate.")
    ]
    assert [item.path for item in skipped] == ["fire_drill.pdf"]
    assert "from page 2" in skipped[0].reason


def test_a_folder_accounts_for_everything_in_it(tmp_path):
    for name in ("a/notes.txt", "b/notes.TXT", ".git/x.txt", "run/x.txt", "index/x.txt"):
        write(tmp_path / name, "\ufeffSome text.\r\n")
    write(tmp_path / "c.md.gz", gzip.compress(b"Packed text."))
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "0.txt").symlink_to(tmp_path / "a/notes.txt")
    (tmp_path / "gone.txt").symlink_to(tmp_path / "nowhere")
    write(tmp_path / "run/outfold-run.json", "{}")
    write(tmp_path / "index/outfold-index.json", "{}")
    bad = {
        "latin.txt": (b"fine\ncaf\xe9", "line 2: not UTF-8"),
        "wide.txt": ("text".encode("utf-16-le"), "not UTF-8"),
        "empty.md": (" \n", "no text"),
        "scan.pdf": (pdf([]), "scanned"),
        "broken.pdf": ("junk", "cannot be read"),
        "broken.docx": ("junk", "cannot be read"),
        "broken.parquet": ("junk", "cannot be read"),
        "cut.txt.gz": (gzip.compress(b"text")[:-6], "cannot be read"),
        "sheet.xlsx": ("junk", "CSV"),
        "package.json": ('{"name": "site", "version": "1.0"}', "corpus.text_column"),
    }
    for name, (content, _) in bad.items():
        write(tmp_path / name, content)
    causes = {name: cause for name, (_, cause) in bad.items()}
    causes |= {".git": "hidden", "run": "run", "index": "index", "a/loop": "link", "0.txt": "link", "gone.txt": "link"}

    skipped = []
    assert read(tmp_path, skipped) == [
        Passage("a/notes.txt", "notes", "Some text."),
        Passage("b/notes.TXT", "notes", "Some text."),
        Passage("c.md.gz", "c", "Packed text."),
    ]
    assert sorted(item.path for item in skipped) == sorted(causes)
    assert [item for item in skipped if causes[item.path] not in item.reason] == []
    assert [item["path"] for item in inspect(tmp_path)["skipped"]] == [item.path for item in skipped]


def test_skipped_files_are_logged_when_no_list_is_given(tmp_path, caplog):
    write(tmp_path / "photo.png", "junk")
    assert read(tmp_path) == []
    assert "photo.png" in caplog.text


def test_a_bad_path_is_an_error(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        read(tmp_path / "missing")
    with pytest.raises(UserError, match=r"photo\.png: .*not supported"):
        read(write(tmp_path / "photo.png", "junk"))
    with pytest.raises(UserError, match="is a training run"):
        read(write(tmp_path / "outfold-run.json", "{}").parent)


def test_a_document_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(UserError, match="1,000 characters at most"):
        read(write(tmp_path / "big.txt.gz", gzip.compress(b"word " * 300)))


def test_importing_loads_no_heavy_library():
    code = "import sys, outfold.corpus, outfold.retrieval; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "pyarrow", "pypdfium2", "docx", "selectolax", "datasets"} & set(loaded)
