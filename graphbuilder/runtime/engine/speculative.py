"""Prompt lookup: proposes the next tokens from what followed the same few tokens earlier in the text."""

from collections.abc import Iterable

from graphbuilder.folder.manifest import Manifest

# The lengths of the runs of tokens whose places are kept.
_RUNS = (8, 4)
_LONGEST_DRAFT, _MOST_DOUBT = 15, 12


class NgramProposer:
    """Proposes as many tokens as have matched so far. After a failure, it waits for a longer match."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self._tokens: list[int] = []
        # Where the token after each short run was, the last time.
        self._after: dict[tuple[int, ...], int] = {}
        self._doubt = 0
        for token in tokens:
            self.add(token)

    def add(self, token: int) -> None:
        for size in _RUNS:
            self._after[tuple(self._tokens[-size:])] = len(self._tokens)
        self._tokens.append(token)

    def propose(self, most: int) -> list[int]:
        """A draft of up to `most` tokens, which may be empty."""
        tokens = self._tokens
        start = next(filter(None, (self._after.get(tuple(tokens[-size:])) for size in _RUNS)), 0)
        backs = range(1, min(start, _LONGEST_DRAFT + _MOST_DOUBT + 1) + 1)
        matched = next((back - 1 for back in backs if tokens[start - back] != tokens[-back]), len(backs))
        if (trusted := matched - self._doubt) < min(_RUNS):
            return []
        return tokens[start : start + min(trusted - 1, _LONGEST_DRAFT, most)]

    def learn(self, proposed: int, accepted: int) -> None:
        self._doubt = 0 if accepted == proposed else min(self._doubt + 2 * (not accepted), _MOST_DOUBT)


def drafts_by_default(manifest: Manifest) -> bool:
    """Whether a build checks a draft cheaply, and gives the same text with drafts as without.

    A step of several tokens adds up in another order, which rounding to few bits magnifies into other words.
    """
    options, graph = manifest.options, manifest.main
    precisions = {options.dtype, *(cache.dtype for cache in graph.caches)}
    is_exact = precisions == {"fp32"} and not (options.quantize or graph.storage)
    has_state = any(cache.slots for cache in graph.caches)
    is_plain = (options.target, options.cache, options.ranks) == ("cpu", "static", options.tp)
    return is_exact and is_plain and not (has_state or options.shapes)
