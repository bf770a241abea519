"""Clients that come and go, on a server of each task."""

import io
import random
import shutil
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import openai

import graphbuilder as gb
from tests.support import tiny
from tests.support.servers import raw

# The tiny model for each task.
MODELS = {"generate": "llama", "embed": "bert", "rerank": "reranker", "transcribe": "whisper", "T5": "t5"}
CLIENTS, QUESTIONS = 16, 24


def build_for(task, folder):
    name, source = MODELS[task], folder / "source"
    if task == "rerank":
        model = tiny.make_model(
            "bert", "AutoModelForSequenceClassification", **tiny.ENCODERS["bert"][2], num_labels=1
        )
    else:
        model = tiny.oracle(name)
    shutil.rmtree(source, ignore_errors=True)
    tiny.save_checkpoint(name, model, source)
    tiny.write_word_tokenizer(source)
    return gb.build(source, folder / "out", force=True)


def _recording(seed):
    with wave.open(file := io.BytesIO(), "wb") as out:
        out.setparams((1, 2, 16000, 0, "NONE", ""))
        samples = np.arange(4000 * (1 + seed % 4))
        out.writeframes(
            np.int16(8000 * np.sin(samples ** (1 + seed / 60) / 9) * np.sin(samples / 900)).tobytes()
        )
    return file.getvalue()


def ask(client, task, number):
    """The answer to one of a task's questions, as text or as numbers."""
    texts = [tiny.words(row) for row in tiny.rows(1 + number, 3, 20, seed=number)]
    if task == "embed":
        return np.ravel(
            [each.embedding for each in client.embeddings.create(model="any", input=texts).data]
        ).tolist()
    if task == "rerank":
        body = {"query": texts[1], "documents": texts}
        results = client.post("/rerank", body=body, cast_to=object)["results"]
        return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]
    if task == "transcribe":
        return client.audio.transcriptions.create(model="any", file=("a.wav", _recording(number))).text
    return (
        client.completions.create(model="any", prompt=texts[0], max_tokens=1 + number, temperature=0)
        .choices[0]
        .text
    )


def disagreements(client, task, requests):
    """Counts the answers to CLIENTS clients, each of so many requests, that differ from those given alone.

    Now and then a client hangs up on a request, or comes back on a new connection.
    """
    alone = [ask(client, task, number) for number in range(QUESTIONS)]
    assert len(set(map(str, alone))) > 1

    def visit(seed):
        chance, wrong = random.Random(seed), 0
        own = client.copy(http_client=openai.DefaultHttpxClient())
        for number in chance.choices(range(QUESTIONS), k=requests):
            if chance.random() < 0.05:
                with suppress(openai.APITimeoutError):
                    ask(own.with_options(timeout=0.002), task, QUESTIONS - 1)
            answer, expected = ask(own, task, number), alone[number]
            wrong += not (
                answer == expected if isinstance(answer, str) else np.allclose(answer, expected, atol=1e-4)
            )
        own.close()
        return wrong

    with ThreadPoolExecutor(CLIENTS) as clients:
        wrong = sum(clients.map(visit, range(CLIENTS)))
    assert raw(client, None, "/health")[0] == 200
    return wrong
