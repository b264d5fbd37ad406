import json
import os
import subprocess
import sys

import docx
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from support.documents import pdf
from support.tiny import HANDBOOK, SETTINGS, SMOLLM
from transformers import AutoModelForCausalLM

import outfold
from outfold.agents.episode import Solve
from outfold.cli import main


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["outfold", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        return err if status == 2 else json.loads(out) if "--json" in arguments else out

    return run


@pytest.fixture
def question_files(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"question": q, "answer": "the"}) + "\n" for q in "BDFHJLN"))
    (tmp_path / "b.csv").write_text("Question;Answer\nC;and\nE;no\n")
    return tmp_path / "a.jsonl", tmp_path / "b.csv"


def tiny_options(model):
    return ["--model", model, *(part for key, value in SETTINGS.items() for part in ("--set", f"{key}={value}"))]


def test_train_then_verify(command, tiny_corpus, tiny_model, tiny_run, tmp_path, question_files):
    train = ["train", tiny_corpus, "--out", tmp_path / "run", "--method", "coupled", *tiny_options(tiny_model)]
    assert "Nothing was saved" in command(*train, "--dry-run")
    text = command(*train, "--questions", question_files[0])
    assert "round-2 against warm" in text
    assert "not accuracy" in text
    assert command(*train, "--json")["checkpoints"] == ["base", "warm", "round-1", "round-2"]
    assert "leaks by design" in command("verify", tmp_path / "run", status=1)
    assert command("verify", tiny_run, "--json").keys() >= {"scores", "leaks", "episodes_by_rank"}


def test_eval_reports_each_file_their_mean_and_pairs(command, tiny_run, question_files, tmp_path):
    arguments = ["eval", tiny_run, "--questions", *question_files, "--at", "round-2,base", "--at", "warm"]
    result = command(*arguments, "--set", "engine.rollout_groups=4", "--json")
    files = list(result["files"].values())
    assert (result["at"], result["count"], [file["count"] for file in files]) == ("round-2", 9, [7, 2])
    assert result["em"] == pytest.approx((files[0]["em"] + files[1]["em"]) / 2)
    pairs = [(pair["from"], pair["to"]) for pair in result["comparisons"]]
    assert pairs == [("base", "warm"), ("base", "round-2"), ("warm", "round-2")]
    assert "round-2  mean" in command(*arguments)
    saved = tmp_path / "predictions.jsonl"
    limited = command(
        "eval", tiny_run, "--questions", question_files[0], "--limit", 5, "--predictions", saved, "--json"
    )
    assert command("score", saved, "--json").items() <= limited.items()
    assert limited["count"] == 5


def test_eval_of_a_model_equals_the_base_of_its_run(tiny_model, tiny_corpus, tiny_run, question_files):
    alone = outfold.evaluate(tiny_model, question_files, corpus=tiny_corpus, settings=SETTINGS)
    assert alone == outfold.evaluate(tiny_run, question_files, at="base")


def test_ask_cites_what_it_read(command, tiny_run):
    reply = command("ask", tiny_run, "B", "--json")
    assert (reply["searches"][0][0], reply["answer"] != "") == ("B", True)
    assert reply["sources"] == [passage["source"] for passage in reply["passages"] if passage["cited"]]
    assert command("ask", tiny_run, "B").startswith(reply["answer"])


@pytest.mark.parametrize("merge", [False, True])
def test_an_export_gives_the_solver_s_probabilities(command, tiny_run, tmp_path, merge):
    command("export", tiny_run, "--out", tmp_path / "out", *["--merge"] * merge)
    model = (AutoModelForCausalLM if merge else AutoPeftModelForCausalLM).from_pretrained(tmp_path / "out")
    solver = outfold.Solver(tiny_run)
    trace = solver.agent.run(solver.adapter(), [Solve("B D")])[0][0].trace
    logits = model(torch.tensor([trace.ids])).logits[0]
    for pick in trace.picks:
        allowed = sorted(pick.choice.ids)
        expected = (logits[pick.position - 1, allowed] / pick.choice.temperature).log_softmax(0)
        assert pick.logprob == pytest.approx(expected[allowed.index(trace.ids[pick.position])].item(), abs=1e-3)
    assert "not an empty folder" in command("export", tiny_run, "--out", tmp_path / "out", status=2)


def test_corpus_commands(command, tmp_path):
    assert command("inspect", HANDBOOK, "--json")["sources"] == 24
    assert "24 sources" in command("index", HANDBOOK, "--out", tmp_path / "index")
    hits = command("search", tmp_path / "index", "Gantry Line", "--json")
    assert hits == command("search", HANDBOOK, "Gantry Line", "--json")
    assert hits[0]["source"] == "about-the-cooperative.md"
    assert set(hits[0]) == {"source", "title", "text", "score"}
    assert command("folds", HANDBOOK, "--json") == command("folds", tmp_path / "index", "--seed", 0, "--json")
    assert "fold 0: 12, fold 1: 12" in command("folds", HANDBOOK)


def test_a_document_cannot_command_the_terminal(command, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"id": "x\x1b[2J", "text": "ferry [red]\x1b]0;title\x07"}))
    shown = command("search", tmp_path, "ferry")
    assert "\x1b" not in shown
    assert "[red]" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ask", "nowhere", "Why?"], "nowhere is not a run"),
        (["ask", "RUN", " "], "question is empty"),
        (["ask", "RUN", "Why?", "--at", "round-9"], "It has base, warm, round-1, round-2"),
        (["eval", "RUN"], "--questions"),
        (["score", "nowhere.jsonl"], "nowhere.jsonl"),
        (["search", "nowhere", "x"], "does not exist"),
        (["inspect", "RUN", "--set", "colour"], "KEY=VALUE"),
    ],
)
def test_a_mistake_exits_2(command, tiny_run, arguments, message):
    assert message in command(*(tiny_run if part == "RUN" else part for part in arguments), status=2)


def test_light_commands_do_not_import_torch(tiny_run):
    script = (
        "import sys, outfold, outfold.cli; outfold.inspect(sys.argv[1]); outfold.search(sys.argv[1], 'B');"
        "outfold.folds(sys.argv[1]); outfold.verify(sys.argv[1]); outfold.score; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tiny_run], text=True) == "False\n"


def test_a_real_model_trains_on_a_mixed_folder(command, tmp_path):
    folder, pages = tmp_path / "documents", sorted(HANDBOOK.iterdir())
    paragraphs = [page.read_text().split("\n\n")[1] for page in pages]
    (folder / "nested").mkdir(parents=True)
    (folder / "a.html").write_text(f"<title>A</title><p>{paragraphs[0]}</p>")
    document = docx.Document()
    document.add_paragraph(paragraphs[1])
    document.save(folder / "nested" / "b.docx")
    (folder / "c.pdf").write_text(
        pdf(["The Kittiwake was built in 1984 at the yard in Oban.", "It carries 120 people."])
    )
    changes = [
        "rounds=1",
        "agent.turn_tokens=12",
        "agent.top_k=1",
        "warm.updates=1",
        "warm.batch=1",
        "proposer.batch=2",
        "admission.questions=6",
        "solver.batch=3",
        "solver.rollouts=2",
    ]
    options = [part for change in [*changes, "admission.strict=false"] for part in ("--set", change)]
    result = command(
        "train", folder, "--out", tmp_path / "run", "--preset", "smoke", "--model", SMOLLM, *options, "--json"
    )
    assert (result["decoding"], result["admission"][0]["sources"]) == ("guided", 3)
    assert (
        command("ask", tmp_path / "run", "When was the Kittiwake built?", "--json")["passages"][0]["source"] == "c.pdf"
    )


def test_output_that_cannot_take_a_character_shows_its_escape(tmp_path):
    (tmp_path / "a.txt").write_text("Zoë runs the ferry.", encoding="utf-8")
    outfold.index(tmp_path / "a.txt", tmp_path / "index")
    command = [sys.executable, "-m", "outfold", "search", tmp_path / "index", "ferry"]
    assert rb"Zo\xeb runs" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
