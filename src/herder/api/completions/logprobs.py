"""The logprobs of a completion: parallel lists, with each token's place in the text."""

from collections.abc import Sequence

from herder.api.logprobs import finite
from herder.core.events import TokenLogprob

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class LogprobColumns:
    def __init__(self, alternatives: int) -> None:
        self.tokens: list[TokenLogprob] = []
        self._offsets: list[int] = []
        self._alternatives = alternatives
        self._characters = 0

    def add_prompt(self, text: str, entries: Sequence[TokenLogprob]) -> None:
        """A tokenizer may add what the text lacks: a special token, or a space before the first word."""
        encoded = text.encode()
        at = 0
        for entry in entries:
            candidates = (entry.piece, entry.piece.removeprefix(b" "))
            shown = next((piece for piece in candidates if encoded.startswith(piece, at)), b"")
            at += len(shown)
            self._add(entry, shown)
        self._characters = len(text)

    def add(self, entries: Sequence[TokenLogprob]) -> None:
        for entry in entries:
            self._add(entry, entry.piece)

    def take(self) -> dict[str, object]:
        """The tokens added since the last call."""
        tokens, offsets = self.tokens, self._offsets
        self.tokens, self._offsets = [], []
        return {
            "tokens": [_name(token) for token in tokens],
            "token_logprobs": [None if token.logprob is None else finite(token.logprob) for token in tokens],
            "top_logprobs": [None if token.logprob is None else self._top(token) for token in tokens],
            "text_offset": offsets,
        }

    def _add(self, entry: TokenLogprob, shown: bytes) -> None:
        inside_character = bool(shown) and shown[0] in _CONTINUATION_BYTES and self._characters > 0
        self.tokens.append(entry)
        self._offsets.append(self._characters - inside_character)
        self._characters += len(shown.translate(None, _CONTINUATION_BYTES))

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token in (*entry.alternatives[: self._alternatives], entry):
            top.setdefault(_name(token), finite(token.logprob))
        return top


def _name(token: TokenLogprob) -> str:
    """Names are keys here, so pieces of characters are spelled out, as OpenAI does, to stay distinct."""
    try:
        return token.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.piece)
