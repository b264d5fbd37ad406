"""OpenAI's chat endpoint for the agent, and Search-R1's /retrieve for its index."""

import json
import time
from collections.abc import Awaitable, Callable
from hmac import compare_digest
from ipaddress import ip_address
from typing import Any
from uuid import uuid4

from pydantic import BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from outfold.agents.searching import Retriever
from outfold.errors import Outage, UserError
from outfold.records import Hit
from outfold.serving.batching import Batcher, Busy

BODY_BYTES, MOST_QUERIES, MOST_RESULTS = 1_000_000, 256, 256
Handler = Callable[[bytes], Awaitable[Response]]


class Part(BaseModel):
    text: str


class Message(BaseModel):
    role: str
    content: str | list[Part] | None = None


class Chat(BaseModel):
    messages: list[Message]
    stream: bool | None = False
    n: int | None = Field(default=1, ge=1, le=1)

    @property
    def question(self) -> str:
        """The agent answers one question at a time, so earlier messages are not read."""
        content = next((message.content for message in reversed(self.messages) if message.role == "user"), None)
        return "\n".join(part.text for part in content) if isinstance(content, list) else content or ""


class Retrieve(BaseModel):
    queries: list[str] = Field(max_length=MOST_QUERIES)
    topk: int | None = Field(default=None, ge=1, le=MOST_RESULTS)
    return_scores: bool = False


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def make_app(name: str, batcher: Batcher, retriever: Retriever, key: str | None) -> Starlette:
    async def models(_: bytes) -> Response:
        listed = {"id": name, "object": "model", "created": 0, "owned_by": "outfold"}
        return JSONResponse({"object": "list", "data": [listed]})

    async def chat(body: bytes) -> Response:
        asked = Chat.model_validate_json(body)
        reply = await batcher.ask(asked.question)
        message = {"role": "assistant", "content": reply["answer"]}
        cited = [
            {k: v for k, v in passage.items() if k != "cited"} for passage in reply["passages"] if passage["cited"]
        ]
        frame = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time()), "model": name}
        frame |= {"citations": cited, "searches": reply["searches"]}
        choice = {"index": 0, "finish_reason": "length" if reply["stop"].startswith("out_of") else "stop"}
        if not asked.stream:
            return JSONResponse(frame | {"object": "chat.completion", "choices": [choice | {"message": message}]})
        chunk = frame | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
        return Response(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", media_type="text/event-stream")

    async def retrieve(body: bytes) -> Response:
        asked = Retrieve.model_validate_json(body)
        found = await run_in_threadpool(retriever.search, asked.queries, asked.topk or 3)
        return JSONResponse({"result": [[_entry(hit, asked.return_scores) for hit in hits] for hits in found]})

    handlers = [("/v1/models", models, "GET"), ("/v1/chat/completions", chat, "POST"), ("/retrieve", retrieve, "POST")]
    return Starlette(routes=[Route(path, _guarded(handler, key), methods=[verb]) for path, handler, verb in handlers])


def _entry(hit: Hit, scored: bool) -> dict[str, Any]:
    passage = hit.passage
    document = {"id": passage.source, "source": passage.source, "contents": f'"{passage.title}"\n{passage.text}'}
    return {"document": document, "score": hit.score} if scored else document


def _guarded(handler: Handler, key: str | None) -> Callable[[Request], Awaitable[Response]]:
    async def respond(request: Request) -> Response:
        if key and not compare_digest(request.headers.get("authorization", "").encode(), f"Bearer {key}".encode()):
            return _error(401, "Give the server's key as a bearer token.")
        # Without a key, a web page could otherwise read the documents by pointing its own name at this machine.
        if not key and ("origin" in request.headers or not is_loopback(request.url.hostname or "")):
            return _error(403, "A server without a key answers only programs that call it by a loopback address.")
        body = bytearray()
        async for chunk in request.stream():
            if len(body := body + chunk) > BODY_BYTES:
                return _error(413, f"A request may have {BODY_BYTES:,} bytes.")
        try:
            return await handler(bytes(body))
        except ValidationError as error:
            problem = error.errors()[0]
            return _error(400, f"{'.'.join(map(str, problem['loc'])) or 'The request'}: {problem['msg']}.")
        except UserError as error:
            return _error(400, str(error))
        except (Busy, Outage) as error:
            return _error(503, str(error) or "Too many questions are waiting. Try again.")

    return respond


def _error(status: int, message: str) -> Response:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return JSONResponse({"error": {"message": message, "type": kind, "param": None, "code": None}}, status)
