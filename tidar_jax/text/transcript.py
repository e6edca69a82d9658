"""Generated tokens turned into text as they arrive, up to the first stop string."""

import itertools
from collections.abc import Sequence

from tidar_jax.text.tokenizer import Tokenizer


class Transcript:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self.token_ids: list[int] = []
        self.text = ""
        self.stopped = False
        self._ends: list[int] = []  # of the text, after each token
        self._tokenizer = tokenizer
        self._stops = stops
        self._decode_next = tokenizer.decode_stream()
        self._closed = False
        self._released = 0

    def extend(self, tokens: Sequence[int]) -> None:
        """Add tokens, up to and including the one that completes a stop string."""
        for token in tokens:
            if self.stopped:
                return
            self.token_ids.append(token)
            if token not in self._tokenizer.eos_ids:
                self._append(self._decode_next(token) or "")
            self._ends.append(len(self.text))

    def close(self) -> None:
        """Add what the stream held back in the hope of a complete character."""
        if not self.stopped:
            spoken = [token for token in self.token_ids if token not in self._tokenizer.eos_ids]
            self._append(self._tokenizer.decode(spoken)[len(self.text) :])
        self._closed = True

    def pieces(self, totals: Sequence[int]) -> list[str]:
        """The text, cut wherever it held one of these numbers of tokens."""
        cuts = [0, *(self._ends[total - 1] for total in totals[:-1]), len(self.text)]
        return [self.text[start:stop] for start, stop in itertools.pairwise(cuts)]

    def release(self) -> str:
        """The text not yet released, less any ending that could still grow into a stop string."""
        end = len(self.text)
        if not (self._closed or self.stopped):
            openings = (stop[:size] for stop in self._stops for size in range(1, len(stop)))
            end -= max((len(opening) for opening in openings if self.text.endswith(opening)), default=0)
        piece, self._released = self.text[self._released : end], end
        return piece

    def _append(self, piece: str) -> None:
        searched = len(self.text)
        self.text += piece
        places = (self.text.find(stop, max(0, searched - len(stop) + 1)) for stop in self._stops)
        if found := [place for place in places if place >= 0]:
            self.text, self.stopped = self.text[: min(found)], True
