"""A client for one vLLM server. Every call is tried a few times, and then raises an Outage that names the server."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import httpx
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, ValidationError

from outfold.errors import with_retries

KEY_VARIABLE = "OUTFOLD_VLLM_KEY"
TIMEOUT_SECONDS, BRIEF_SECONDS = 600.0, 10.0  # a turn may queue behind a whole batch
# The model's own distribution. vLLM fills in whatever is left out from the model's generation settings.
UNALTERED = {
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "watermarking": False,
}


class Refusal(ConnectionError):
    """The server is up, and will not do what was asked."""


class Card(BaseModel):
    id: str
    max_model_len: int | None = None  # set for the base model


class _Cards(BaseModel):
    data: list[Card] = Field(min_length=1)


class _LogProbs(BaseModel):
    token_logprobs: list[FiniteFloat]
    top_logprobs: list[dict[str, FiniteFloat]]


class _Choice(BaseModel):
    prompt_token_ids: list[int]
    token_ids: list[NonNegativeInt] = Field(min_length=1)
    logprobs: _LogProbs
    finish_reason: Literal["stop", "length"]


class _Completion(BaseModel):
    model: str
    choices: list[_Choice]


class Server:
    def __init__(self, url: str, vocabulary: int) -> None:
        self.url, self.vocabulary = url.rstrip("/").removesuffix("/v1"), vocabulary
        self.name, key = f"The vLLM server at {self.url}", os.environ.get(KEY_VARIABLE)
        self.client = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            # vLLM closes idle connections after 5 s, and a request that races with that is lost.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def cards(self) -> list[Card]:
        """The base model, and then the adapters."""
        return self._retried(self._cards)

    def load(self, folder: Path) -> None:
        """Serve the adapter in `folder` under the folder's name."""

        def load() -> None:
            if folder.name not in [card.id for card in self._cards()]:  # an earlier try may have lost only its reply
                self._request("load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})

        self._retried(load)

    def unload(self, prefix: str) -> None:
        """Stop serving every adapter whose name starts with `prefix`."""

        def unload() -> None:
            for card in self._cards():
                if card.id.startswith(prefix):
                    self._request("unload_lora_adapter", {"lora_name": card.id}, BRIEF_SECONDS)

        self._retried(unload)

    def sample(
        self, model: str, ids: list[int], seed: int | None, limit: int, tags: Sequence[str], ends: Sequence[int]
    ) -> list[tuple[int, float]]:
        """Tokens and their log-probabilities, up to one of the `tags` or `ends`. Greedy if there is no seed."""
        options = {
            "temperature": 0 if seed is None else 1,
            "seed": seed,
            "max_tokens": limit,
            "stop": tags,
            "stop_token_ids": ends,
            "skip_special_tokens": False,  # or a tag that is a special token would not stop it
            "spaces_between_special_tokens": False,
        }

        def sample() -> list[tuple[int, float]]:
            (choice,) = self._complete(model, [ids], options)
            if max(choice.token_ids) >= self.vocabulary:
                raise ConnectionError("it gave a token that the model does not have")
            return list(zip(choice.token_ids, choice.logprobs.token_logprobs, strict=True))

        return self._retried(sample)

    def score(self, model: str, prompts: list[list[int]], tokens: Sequence[int]) -> list[float]:
        """The log-probability of each token after its prompt.

        They come from the sampler, as those of rollouts do. With adapters enabled, asking for the log-probabilities
        of a prompt itself crashes vLLM's CPU engine.
        """
        options = {"max_tokens": 1, "temperature": 0, "logprob_token_ids": sorted(set(tokens))}

        def score() -> list[float]:
            choices = self._complete(model, prompts, options | {"return_tokens_as_token_ids": True})
            found = zip(choices, tokens, strict=True)
            return [choice.logprobs.top_logprobs[0][f"token_id:{token}"] for choice, token in found]

        return self._retried(score)

    def _cards(self) -> list[Card]:
        return _parse(_Cards, self._request("models", None, BRIEF_SECONDS)).data

    def _complete(self, model: str, prompts: list[list[int]], options: dict[str, Any]) -> list[_Choice]:
        body = {"model": model, "prompt": prompts, "logprobs": 0, "return_token_ids": True, **UNALTERED, **options}
        reply = _parse(_Completion, self._request("completions", body))
        if reply.model != model or [choice.prompt_token_ids for choice in reply.choices] != prompts:
            raise ConnectionError("it answered for another model or prompt")
        return reply.choices

    def _request(self, path: str, body: dict[str, Any] | None, seconds: float | None = None) -> bytes:
        timeout = httpx.Timeout(seconds or TIMEOUT_SECONDS, connect=BRIEF_SECONDS)
        response = self.client.request("POST" if body else "GET", f"{self.url}/v1/{path}", json=body, timeout=timeout)
        if response.is_success:
            return response.content
        status = response.status_code
        # An adapter that vLLM cannot take, such as one of too high a rank, is reported as an internal error.
        refused = status in (400, 401, 403, 404) or (status == 500 and path == "load_lora_adapter")
        raise (Refusal if refused else ConnectionError)(f"/v1/{path} gave status {status}: {response.text[:400]}")

    def _retried[Result](self, call: Callable[[], Result]) -> Result:
        return with_retries(call, self.name)


def _parse[Reply: BaseModel](kind: type[Reply], content: bytes) -> Reply:
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise ConnectionError(f"it did not answer as vLLM does ({where or 'reply'}: {problem['msg']})") from error
