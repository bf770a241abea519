"""The replies of the completion routes, whole and as a stream of events, and those that need no stream."""

import base64
import json
import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from graphbuilder.core.weights import Floats
from graphbuilder.runtime.engine.sampler import Logprob
from graphbuilder.runtime.engine.sequence import Completion, Output
from graphbuilder.serving.protocol import CompletionBody, GenerationBody, Json
from graphbuilder.serving.requests import GenerationRequest
from graphbuilder.text.tokenizer import Tokenizer


class Reply:
    """The reply to a generation request. A stream is `opening`, each output's `events`, and `closing`."""

    prefix: str

    def __init__(
        self, model: str, tokenizer: Tokenizer, body: GenerationBody, request: GenerationRequest
    ) -> None:
        self.id, self.created, self.model = f"{self.prefix}{uuid.uuid4().hex}", int(time.time()), model
        self.tokenizer, self.body, self.request = tokenizer, body, request

    def whole(self, results: Sequence[Completion]) -> Json:
        raise NotImplementedError

    def opening(self) -> list[str]:
        return []

    def events(self, output: Output) -> list[str]:
        raise NotImplementedError

    def closing(self, results: Sequence[Completion]) -> list[str]:
        raise NotImplementedError

    def failure(self, message: str) -> list[str]:
        raise NotImplementedError

    def token_text(self, token: int) -> str:
        """A token in running text. Part of a character is spelled as OpenAI spells it."""
        content = self.tokenizer.token_bytes(token)
        try:
            return content.decode() or self.tokenizer.special_text(token)
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)

    def described(self, entries: Sequence[Logprob]) -> list[Json]:
        """Log-probabilities as chats and responses have them."""

        def one(token: int, logprob: float) -> Json:
            return {
                "token": self.token_text(token),
                "logprob": logprob,
                "bytes": list(self.tokenizer.token_bytes(token)),
            }

        return [
            one(entry.token, entry.logprob) | {"top_logprobs": [one(*top) for top in entry.top.items()]}
            for entry in entries
        ]


class _ChoicesReply(Reply):
    """A reply with a choice for each sequence."""

    whole_kind: str
    chunk_kind: str

    def whole(self, results: Sequence[Completion]) -> Json:
        choices = [self._whole_choice(index, result) for index, result in enumerate(results)]
        return self._object(self.whole_kind, choices) | {"usage": self._usage(results)}

    def closing(self, results: Sequence[Completion]) -> list[str]:
        usage = self._object(self.chunk_kind, []) | {"usage": self._usage(results)}
        return [_data(usage)] * self.body.stream_options.include_usage + ["data: [DONE]\n\n"]

    def failure(self, message: str) -> list[str]:
        return [_data(error(500, message))]

    def _whole_choice(self, index: int, result: Completion) -> Json:
        raise NotImplementedError

    def _chunk(self, choice: Json) -> str:
        return _data(self._object(self.chunk_kind, [choice]))

    def _object(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "created": self.created,
            "model": self.model,
            "object": kind,
            "choices": choices,
        }

    def _usage(self, results: Sequence[Completion]) -> Json:
        firsts = results[:: self.body.choices]
        prompt, answer = sum(each.prompt_tokens for each in firsts), sum(len(each.tokens) for each in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
        }


class CompletionReply(_ChoicesReply):
    prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert isinstance(self.body, CompletionBody)
        self._given = self.body.prompts() if self.body.echo else None
        # The characters that each choice has sent, once it has begun.
        self._offsets: dict[int, int] = {}

    def events(self, output: Output) -> list[str]:
        is_empty = not (output.text or output.logprobs or output.result) and output.index in self._offsets
        return [] if is_empty else [self._chunk(self._choice(output))]

    def _whole_choice(self, index: int, result: Completion) -> Json:
        logprobs, prompt_logprobs = result.logprobs or (), result.prompt_logprobs or ()
        return self._choice(Output(0, index, result.text, logprobs, result, prompt_logprobs=prompt_logprobs))

    def _choice(self, output: Output) -> Json:
        index, text, entries = output.index, output.text, list[Logprob | int](output.logprobs)
        if self._given and index not in self._offsets:
            given, tokens = self._given[index // self.body.choices], self.request.prompts[index].tokens
            text = (given if isinstance(given, str) else self.tokenizer.decode_whole(tokens)) + text
            # Nothing predicts the first token.
            entries[:0] = [tokens[0], *output.prompt_logprobs]
        self._offsets.setdefault(index, 0)
        return {
            "index": index,
            "text": text,
            "logprobs": None
            if self.request.params[index].logprobs is None
            else self._logprobs(index, entries),
            "finish_reason": output.result.finish_reason if isinstance(output.result, Completion) else None,
        }

    def _logprobs(self, index: int, entries: Sequence[Logprob | int]) -> Json:
        def top(entry: Logprob) -> dict[str, float]:
            # Two tokens may have one text. The token's own entry wins, and then the likelier.
            ranked = [*reversed(entry.top.items()), (entry.token, entry.logprob)]
            return {self.token_text(token): logprob for token, logprob in ranked}

        texts = [self.token_text(each if isinstance(each, int) else each.token) for each in entries]
        *offsets, self._offsets[index] = accumulate(map(len, texts), initial=self._offsets[index])
        return {
            "tokens": texts,
            "token_logprobs": [None if isinstance(each, int) else each.logprob for each in entries],
            "top_logprobs": [None if isinstance(each, int) else top(each) for each in entries],
            "text_offset": offsets,
        }


class ChatReply(_ChoicesReply):
    prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._calls_sent: dict[int, int] = defaultdict(int)

    def opening(self) -> list[str]:
        first = {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk(self._choice(index, first, (), None)) for index in range(len(self.request))]

    def events(self, output: Output) -> list[str]:
        numbered = enumerate(output.delta.tool_calls, self._calls_sent[output.index])
        calls = [{"index": number, **call.as_json()} for number, call in numbered]
        self._calls_sent[output.index] += len(calls)
        parts = {"reasoning_content": output.delta.reasoning, "tool_calls": calls}
        delta = {"content": output.delta.content} | {key: part for key, part in parts.items() if part}
        if not (any(delta.values()) or output.logprobs or output.result):
            return []
        return [self._chunk(self._choice(output.index, {"delta": delta}, output.logprobs, output.result))]

    def _whole_choice(self, index: int, result: Completion) -> Json:
        return self._choice(index, {"message": result.message}, result.logprobs or (), result)

    def _choice(self, index: int, content: Json, logprobs: Sequence[Logprob], result: object) -> Json:
        reason: str | None = None
        if isinstance(result, Completion):
            reason = (
                "tool_calls" if result.tool_calls and result.finish_reason == "stop" else result.finish_reason
            )
        described = (
            None if self.request.params[index].logprobs is None else {"content": self.described(logprobs)}
        )
        return {"index": index, **content, "logprobs": described, "finish_reason": reason}


def embeddings(model: str, vectors: Floats, tokens: int, *, as_base64: bool) -> Json:
    encoded = (
        base64.b64encode(row.astype("<f4").tobytes()).decode() if as_base64 else row.tolist()
        for row in vectors
    )
    data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(encoded)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": model, "data": data, "usage": usage}


def ranking(
    model: str, scores: Sequence[float], tokens: int, top_n: int, texts: Sequence[str] | None
) -> Json:
    """The `top_n` best documents, or all if that is 0, with their `texts` if those are given."""
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: top_n or None]
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if texts else {})
        for index in best
    ]
    return {
        "id": f"rerank-{uuid.uuid4().hex}",
        "model": model,
        "results": results,
        "usage": {"total_tokens": tokens},
    }


def error(status: int, message: str, *, param: str | None = None, code: str | None = None) -> Json:
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _data(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"
