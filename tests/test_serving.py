import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import openai
import pytest
from support.tiny import read_log

import outfold
from outfold import Outage, UserError
from outfold.retrieval.remote import RemoteRetriever
from outfold.runs import Run


@contextmanager
def served(run, **environment):
    command = [sys.executable, "-m", "outfold", "serve", run, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            yield next(line for line in process.stderr if "Serving" in line).split()[-1].removesuffix("/v1")
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def url(tiny_run):
    with served(tiny_run) as address:
        yield address


def chat(url, content, key="none", **options):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": content}]
    return client.chat.completions.create(model="any", messages=messages, **options)


def test_sixteen_clients_each_get_their_own_answer_beside_a_bad_question(url, tiny_run):
    questions = [f"{letter}?" for letter in "ABCDEFGHIJKLMNOP"]
    with ThreadPoolExecutor(17) as pool:
        refused = pool.submit(chat, url, "word " * 5000)
        replies = list(pool.map(lambda question: chat(url, question), questions))
    with pytest.raises(openai.BadRequestError, match="1024 tokens"):
        refused.result()
    expected = outfold.Solver(tiny_run).ask_all(questions)
    assert any(reply.citations for reply in replies)
    for reply, wanted in zip(replies, expected, strict=True):
        assert (reply.choices[0].message.content, reply.searches) == (wanted["answer"], wanted["searches"])
        assert [passage["source"] for passage in reply.citations] == wanted["sources"]


def test_streams_content_parts_and_the_model_list(url, tiny_run):
    (chunk,) = chat(url, [{"type": "text", "text": "B?"}], stream=True)
    assert chunk.choices[0].delta.content == chat(url, "B?").choices[0].message.content
    assert [model.id for model in openai.OpenAI(base_url=f"{url}/v1", api_key="none").models.list()] == [tiny_run.name]


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        ({"content": b"{"}, 400),
        ({"json": {"queries": ["B"] * 257}}, 400),
        ({"json": {"queries": ["B"], "topk": 10**9}}, 400),
        ({"json": {"queries": ["B" * 1_000_001]}}, 413),
        ({"json": {"queries": ["B"]}, "headers": {"Host": "rebound.example"}}, 403),
        ({"json": {"queries": ["B"]}, "headers": {"Origin": "https://page.example"}}, 403),
    ],
)
def test_bad_requests_are_refused(url, request_, status):
    assert httpx.post(f"{url}/retrieve", **request_).status_code == status


def test_another_address_needs_a_key_and_a_key_is_checked(tiny_run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="OUTFOLD_SERVE_KEY"):
        patch.setattr("socket.create_server", lambda *_, **__: pytest.fail("it listened"))
        outfold.serve(tiny_run, host="0.0.0.0")
    with served(tiny_run, OUTFOLD_SERVE_KEY="secret") as url:
        with pytest.raises(openai.AuthenticationError):
            chat(url, "B?", key="wrong")
        assert chat(url, "B?", key="secret").choices
        monkeypatch.setenv("OUTFOLD_SEARCH_KEY", "secret")
        assert RemoteRetriever(url).search(["B"], 2) == Run(tiny_run).index.search(["B"], 2)


def test_training_through_a_retrieval_server_equals_training_on_its_index(url, train_tiny, tiny_run, tmp_path):
    train_tiny(tmp_path, settings={"agent.search_url": url})
    assert read_log(tmp_path, "episodes.jsonl") == read_log(tiny_run, "episodes.jsonl")
    with pytest.raises(UserError, match="searched a server"):
        outfold.ask(tmp_path, "B?")


@contextmanager
def stand_in(status, reply):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(status if asked["return_scores"] and self.path == "/retrieve" else 500)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_search_r1_s_documents_are_read_whole():
    entries = [
        {"document": {"id": 7, "contents": text}, "score": 1} for text in ('"Oban"\nA port.\nIt rains.', "Bare.")
    ]
    with stand_in(200, {"result": [entries]}) as url:
        (hits,) = RemoteRetriever(f"{url}/retrieve").search(["x"], 2)
    assert [tuple(hit.passage.row().values()) for hit in hits] == [
        ("Oban", "Oban", "A port.\nIt rains."),
        ("", "", "Bare."),
    ]


@pytest.mark.parametrize(("status", "reply"), [(500, {}), (200, "junk"), (200, {"result": []})])
def test_a_failing_retrieval_server_is_an_outage_that_names_it(tiny_run, status, reply):
    with stand_in(status, reply) as url, pytest.raises(Outage, match=f"3 times.*{url}"):
        outfold.ask(tiny_run, "B?", settings={"agent.search_url": url})
