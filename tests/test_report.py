import os
import shutil
import subprocess
import sys

import pytest
from selectolax.lexbor import LexborHTMLParser

import outfold
from outfold import UserError
from outfold.analysis.auditing import judges
from outfold.analysis.reporting.page import verdict

MARKUP = '</blockquote><img src="x"><script>document.title = "ran"</script>'


@pytest.fixture
def contrary_judge(monkeypatch):
    """It finds every label wrong, so that the page lists false agreements."""
    monkeypatch.setattr(judges.LocalJudge, "references", lambda _, readings: [["<zebra>"]] * len(readings))


def in_browser(page, profile):
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    options = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={profile}", *quiet]
    options += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    shown = subprocess.run(
        [browser, *options, "--dump-dom", page.as_uri()], capture_output=True, check=True, timeout=90
    )
    return LexborHTMLParser(shown.stdout.decode())


def test_two_runs_side_by_side_with_their_text_kept_as_text(
    train_tiny, tiny_corpus, tiny_run, tmp_path, contrary_judge
):
    corpus = tmp_path / "corpus.jsonl"
    corpus.write_text(tiny_corpus.read_text().replace("a/b:", MARKUP.replace('"', '\\"')))
    train_tiny(tmp_path / "<b>coupled", corpus, method="coupled")
    runs = [tmp_path / "<b>coupled", shutil.copytree(tiny_run, tmp_path / "crossfit")]
    result = outfold.report(runs, tmp_path / "report.html")
    page = in_browser(tmp_path / "report.html", tmp_path / "profile")
    assert [node.text() for node in page.css(".verdict")] == list(result["verdicts"].values())
    assert (len(page.css("svg")), len(page.css(".leak"))) == (8, 1)
    assert page.css_first("title").text() == "outfold report"
    assert not page.css("img, script, link, zebra")
    assert MARKUP in page.css_first("details").text()


def test_cached_verdicts_need_no_torch(tiny_run, tmp_path, contrary_judge):
    outfold.audit(run := shutil.copytree(tiny_run, tmp_path / "run"))
    script = "import sys, outfold; outfold.report(*sys.argv[1:]); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, run, tmp_path / "page.html"], text=True) == "False\n"


def test_only_a_report_is_overwritten(tiny_run, tmp_path, contrary_judge):
    run, page = shutil.copytree(tiny_run, tmp_path / "run"), tmp_path / "report.html"
    assert outfold.report(run, page) == outfold.report(run, page)
    page.write_text("mine")
    with pytest.raises(UserError, match="not a report"):
        outfold.report(run, page)
    assert page.read_text() == "mine"


@pytest.mark.parametrize(
    ("shares", "coverage", "opening"),
    [
        ([0.1, 0.3], 0.9, "The loop is fooling itself"),
        ([0.1, 0.15], 0.9, "No clear change"),
        ([0.3, 0.1], 0.9, "False agreement is falling"),
        ([0.1, 0.3], 0.2, "Cannot tell"),
        ([0.1], 0.9, "Too early"),
    ],
)
def test_the_verdict_claims_only_what_the_intervals_show(shares, coverage, opening):
    rounds = [
        {"round": n, "coverage": coverage, "false_agreement": f, "intervals": {"false_agreement": [f - 0.05, f + 0.05]}}
        for n, f in enumerate(shares, 1)
    ]
    assert verdict(rounds).startswith(opening)
