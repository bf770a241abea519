"""The protocol's replies, whole and as a stream of chunks."""

import base64
import time
import uuid
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from graphbuilder.core.weights import Floats
from graphbuilder.runtime.engine.sampler import Logprob
from graphbuilder.runtime.engine.sequence import Completion, Output
from graphbuilder.runtime.text.tokenizer import Tokenizer
from graphbuilder.serving.requests import GenerationRequest

Json = dict[str, Any]


class CompletionReply:
    """The reply to one request, which has a choice for each prompt."""

    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, tokenizer: Tokenizer, request: GenerationRequest) -> None:
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._tokenizer, self.request = tokenizer, request
        self._offsets = [0] * len(request)

    def whole(self, results: Sequence[Completion]) -> Json:
        choices = [
            self._choice(Output(0, index, each.text, each.logprobs or (), each), streamed=False)
            for index, each in enumerate(results)
        ]
        return {**self._head, "object": self.whole_kind, "choices": choices, "usage": _usage(results)}

    def opening(self) -> list[Json]:
        return []

    def chunk(self, output: Output) -> Json:
        return {
            **self._head,
            "object": self.chunk_kind,
            "choices": [self._choice(output, streamed=True)],
        }

    def usage_chunk(self, results: Sequence[Completion]) -> Json:
        return {**self._head, "object": self.chunk_kind, "choices": [], "usage": _usage(results)}

    def _choice(self, output: Output, *, streamed: bool) -> Json:
        index = output.index
        asked = self.request.params[index].logprobs is not None
        return {
            "index": index,
            **self._content(output.text, streamed),
            "logprobs": self._logprobs(index, output.logprobs) if asked else None,
            "finish_reason": output.result.finish_reason if isinstance(output.result, Completion) else None,
        }

    def _content(self, text: str, streamed: bool) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, entries: Sequence[Logprob]) -> Json:
        texts = [self._text(index, entry.token) for entry in entries]
        *offsets, self._offsets[index] = accumulate(map(len, texts), initial=self._offsets[index])
        return {
            "tokens": texts,
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [
                {self._text(index, t): value for t, value in entry.top.items()} for entry in entries
            ],
            "text_offset": offsets,
        }

    def _text(self, index: int, token: int) -> str:
        """A token's text, with the space that it has in running text."""
        detokenizer = self._tokenizer.detokenizer(self.request.prompts[index].tokens)
        return detokenizer.push(token) + detokenizer.flush()


class ChatReply(CompletionReply):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> list[Json]:
        first = self.chunk(Output(0, 0))
        first["choices"][0]["delta"]["role"] = "assistant"
        return [first]

    def _content(self, text: str, streamed: bool) -> Json:
        return (
            {"delta": {"content": text}} if streamed else {"message": {"role": "assistant", "content": text}}
        )

    def _logprobs(self, index: int, entries: Sequence[Logprob]) -> Json:
        def described(token: int, logprob: float) -> Json:
            text = self._text(index, token)
            return {
                "token": text,
                "logprob": logprob,
                "bytes": None if "\ufffd" in text else list(text.encode()),
            }

        return {
            "content": [
                described(entry.token, entry.logprob)
                | {"top_logprobs": [described(*top) for top in entry.top.items()]}
                for entry in entries
            ]
        }


def embeddings(model: str, vectors: Sequence[Floats], tokens: int, *, as_base64: bool) -> Json:
    encoded = (
        base64.b64encode(row.astype("<f4").tobytes()).decode() if as_base64 else row.tolist()
        for row in vectors
    )
    data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(encoded)]
    return {
        "object": "list",
        "model": model,
        "data": data,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def error(status: int, message: str, *, param: str | None = None, code: str | None = None) -> Json:
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _usage(results: Sequence[Completion]) -> Json:
    prompt, answer = (
        sum(result.prompt_tokens for result in results),
        sum(len(result.tokens) for result in results),
    )
    return {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
