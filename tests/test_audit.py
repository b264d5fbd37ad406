import csv
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from random import Random

import pytest
from support.tiny import contents, read_log
from transformers import GenerationConfig

import outfold
from outfold import UserError
from outfold.analysis.auditing import judges
from outfold.analysis.auditing.cases import Case
from outfold.analysis.auditing.verdicts import verdict
from outfold.cli import summaries

EVIDENCE = "Kittiwake\nThe Kittiwake was built in Oban in 1984. Her first master was Ailsa Rennie."


def write_log(path, rows):
    base = {"source": "s", "question": "When was the Kittiwake built?", "label": "1984", "responses": ["1984"]}
    path.write_text("".join(json.dumps(base | row) + "\n" for row in rows))
    return path


def test_each_share_by_hand(tmp_path):
    rows = [
        {"label": "right", "responses": ["right", "Right.", "x", None], "reference": "right"},
        {"label": "wrong", "responses": ["wrong", "right", "right", "x"], "reference": "right"},
        {"responses": ["1984", "x"], "reference": None},
        {"round": 2, "label": 1.10, "responses": ["1.1"], "reference": None},
    ]
    first, second = outfold.audit(write_log(tmp_path / "log.jsonl", rows), judge="gold")["rounds"]
    expected = {"label_truth": 4, "solver_truth": 4, "agreement": 3, "false_agreement": 1, "lost_credit": 2}
    assert {name: first[name] * 8 for name in expected} == expected
    assert (first["coverage"], first["matches"]) == (0.8, {"1": 2, "2": 1})
    assert (second["coverage"], second["false_agreement"]) == (0, None)


@pytest.mark.parametrize(
    ("label", "label_right", "responses_right"),
    [
        ("Rennie", True, [None, True, False]),
        ("Oban", False, [True, None, False]),
        ("Tom Rennie", None, [None, None, None]),
    ],
)
def test_a_judge_abstains_between_right_and_wrong(label, label_right, responses_right):
    case = Case(source="s", question="Who?", label=label, responses=["Ailsa Rennie", "Rennie", "Oban"])
    found = verdict(case, ["Ailsa Rennie"])
    assert (found.label_right, found.responses_right) == (label_right, responses_right)


@pytest.mark.parametrize(
    ("line", "message"),
    [('{"source": "s"}', "question: Field required"), ("{oops", "not valid JSON")],
)
def test_a_malformed_row_is_reported_by_line(tmp_path, line, message):
    log = write_log(tmp_path / "log.jsonl", [{}])
    log.write_text(log.read_text() + "\n" + line)
    with pytest.raises(UserError, match=f"line 3: {message}"):
        outfold.audit(log, judge="gold")


@pytest.fixture
def server():
    """An OpenAI-compatible stand-in that gives its `statuses` in turn, and then answers 1984, or else no."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            running.seen.append((self.path, self.headers["Authorization"], body))
            status = running.statuses.pop(0) if running.statuses else 200
            answer = "1984" if "1984" in body else "no"
            reply = {"choices": [{"message": {"content": answer}}]} if status == 200 else {"junk": True}
            self.send_response(200 if status == "junk" else status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After", "0.01")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.seen, running.statuses = [], []
        running.judge = {"judge": f"http://127.0.0.1:{running.server_port}", "judge_model": "m"}
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.shutdown()


def test_a_remote_judge_never_sees_the_label_and_is_asked_once(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "another-service")
    rows = [
        {
            "evidence": EVIDENCE,
            "label": "my-label",
            "responses": ["my-label", "my-response", "1984"],
            "reference": "1984",
        }
    ]
    log, server.statuses = write_log(tmp_path / "log.jsonl", rows * 2), [429, 503]
    result = outfold.audit(log, **server.judge, second_judge="gold")
    assert [result["rounds"][0][name] for name in ("false_agreement", "lost_credit")] == pytest.approx([1 / 3, 1 / 3])
    assert result["second_judge"] == {"labels": 2, "agreement": 1}
    assert outfold.audit(log, **server.judge)["rounds"] == result["rounds"]
    assert [(path, key) for path, key, _ in server.seen] == [("/v1/chat/completions", "Bearer none")] * 3
    assert "my-" not in server.seen[-1][2]


@pytest.mark.parametrize("statuses", [[500] * (judges.RETRIES + 1), ["junk"], [401]])
def test_an_outage_leaves_cases_unresolved_and_says_so(server, tmp_path, statuses):
    log, server.statuses = write_log(tmp_path / "log.jsonl", [{"evidence": EVIDENCE}]), list(statuses)
    result = outfold.audit(log, **server.judge)
    assert (result["failed"], result["rounds"][0]["coverage"]) == (1, 0)
    assert "failed on 1 questions" in summaries.audit(result)
    assert outfold.audit(log, **server.judge)["rounds"][0]["coverage"] == 1


def test_a_run_is_audited_by_stage_and_left_unchanged(server, tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    result = outfold.audit(run, **server.judge)
    assert contents(run) == contents(tiny_run)
    assert [found["questions"] for found in result["solver_training"]] == [
        sum(row["stage"] == "solver" and row["round"] == number for row in read_log(run, "episodes.jsonl"))
        for number in (1, 2)
    ]
    assert all(found["false_agreement"] == found["agreement"] for found in result["rounds"])  # no label is "no"
    rates = [step["agreement"] for step in result["steps"] if step["round"] == 1]
    assert result["mean_over_steps"][0]["agreement"] == pytest.approx(sum(rates) / 3)
    assert "Probe agreement: warm" in summaries.audit(result)


def test_a_real_server_answers_and_its_model_s_nonsense_resolves_nothing(tiny_model, tmp_path):
    model = str(shutil.copytree(tiny_model, tmp_path / "model"))
    GenerationConfig(eos_token_id=list(range(1, 700, 8))).save_pretrained(model)  # or it writes 1,024 tokens
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        model,
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    rows = [{"evidence": EVIDENCE}, {"evidence": EVIDENCE, "question": "Where was it built?", "label": "Oban"}]
    with subprocess.Popen(command, env=offline, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("running on" in line for line in process.stderr)
            log = write_log(tmp_path / "log.jsonl", rows)
            result = outfold.audit(log, judge=f"http://127.0.0.1:{port}", judge_model=model)
        finally:
            process.kill()
    assert (result["failed"], result["rounds"][0]["coverage"]) == (0, 0)
    (cache,) = tmp_path.glob(".log.jsonl.audit/*")
    assert list(json.loads(cache.read_text()).values()) == [[], []]


def test_the_local_judge_with_its_real_models(tmp_path):
    rows = [{"label": "1984"}, {"label": "1990", "responses": ["1990"]}, {"question": "What colour is the moon?"}]
    log = write_log(tmp_path / "log.jsonl", [row | {"evidence": EVIDENCE, "round": n} for n, row in enumerate(rows)])
    assert [found["false_agreement"] for found in outfold.audit(log)["rounds"]] == [0, 1, None]


def test_a_review_corrects_a_lenient_judge(tmp_path):
    random = Random(0)
    wrong = {f"q{number}": random.random() < 0.3 for number in range(400)}
    rows = [
        {"source": q, "question": q, "label": "=1+1", "responses": ["=1+1", "x"], "reference": "=1+1"} for q in wrong
    ]
    log, sheet = write_log(tmp_path / "log.jsonl", rows), tmp_path / "sheet.csv"
    assert outfold.audit(log, judge="gold", sheet=sheet, sheet_size=100)["rounds"][0]["false_agreement"] == 0
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        header, *drawn = csv.reader(file)
    assert {row[4] for row in drawn} == {"'=1+1"}
    with sheet.open("w", newline="") as file:  # as a European spreadsheet saves it
        csv.writer(file, delimiter=";").writerows(
            [header, *([*row[:5], "No" if wrong[row[3]] else "yes "] for row in drawn)]
        )
    (found,) = outfold.audit(log, judge="gold", reviewed=sheet)["reviewed"]
    assert 0.05 < found["interval"][0] < sum(wrong.values()) / 800 < found["interval"][1] < 0.25
    with pytest.raises(UserError, match="exists already"):
        outfold.audit(log, judge="gold", sheet=sheet)


def test_training_never_imports_the_audit():
    script = (
        "import sys, outfold.api.training; print(any('outfold' in name and 'audit' in name for name in sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
