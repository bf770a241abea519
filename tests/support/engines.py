"""An engine with the server's settings, driven a step at a time."""

from collections import defaultdict

from graphbuilder.runtime.engine.engine import Engine
from graphbuilder.runtime.engine.sampling_params import SamplingParams
from graphbuilder.serving.server import Limits
from graphbuilder.text.prompts import Prompt


class Driven:
    """Requests are known by their names. `results` has each one's, by the index of its sequence."""

    def __init__(self, model, cache_bytes=1 << 30, batch=8):
        self.task = model._generation if model.is_decoder else model._embedding
        self.engine = Engine(self.task, Limits(batch, 0, cache_bytes).scheduler_config())
        self.scheduler, self.results = self.engine.scheduler, defaultdict(dict)

    @property
    def pool(self):
        return self.scheduler.pool

    def add(self, name, prompt, new_tokens, **options):
        params = SamplingParams.of({"max_new_tokens": new_tokens, "stop_tokens": [], **options})
        self.scheduler.add(name, [sequence := self.task.sequence(Prompt(prompt), params, with_text=False)])
        return sequence

    def step(self, **new):
        """Adds requests of a prompt and a count, takes a step, and gives the names of those with outputs."""
        for name, request in new.items():
            self.add(name, *request)
        outputs = self.engine.step()
        for output in outputs:
            if output.result is not None:
                self.results[output.request_id][output.index] = output.result
        return {output.request_id for output in outputs}

    def finish(self):
        while self.scheduler.has_unfinished:
            self.step()

    def tokens(self, name):
        return self.results[name][0].tokens
