"""A server in a process of its own, and the real openai client."""

import http.client
import json
import os
import subprocess
from contextlib import contextmanager

import openai
import psutil

from tests.support.commands import GRAPHBUILDER


@contextmanager
def serving(folder, *flags, key="secret", strict=True):
    """With `strict`, replies must have the package's types.

    Those lack two things that the protocol has: base64 embeddings, and a completion's unfinished chunks.
    """
    command = [*GRAPHBUILDER, "serve", folder, "--port", "0", "--threads", "1", *map(str, flags)]
    process = psutil.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"GRAPHBUILDER_API_KEY": key}
    )
    try:
        url = process.stdout.readline().split()[-1]
        assert url.startswith("http://127.0.0.1:")
        client = openai.OpenAI(
            base_url=url, api_key=key, max_retries=0, timeout=120, _strict_response_validation=strict
        )
        client.process = process
        yield client
    finally:
        for each in [*process.children(recursive=True), process] if process.poll() is None else ():
            each.kill()


def raw(client, body, path="/v1/completions", **headers):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    usual = {"Authorization": "Bearer secret", "Content-Type": "application/json"}
    connection.request("POST" if body else "GET", path, body, usual | headers)
    reply = connection.getresponse()
    return reply.status, json.loads(reply.read())
