"""A conversation that is rendered, with a gap for each of its media items."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Protocol

from msgspec.structs import replace

from herder.core.errors import InvalidRequest, Unsupported
from herder.core.prompt import Prompt, TokenIds, pack_ids
from herder.core.request import MediaRef, Request
from herder.formats.chat.model import ChatModel
from herder.formats.markup import Markup
from herder.formats.room import Room
from herder.formats.tokenizing.tokenizer import ModelTokenizer


class Filling(Protocol):
    """What replaces an anchor. `lead` and `trail` are tokenized with the text beside them."""

    @property
    def lead(self) -> str: ...

    @property
    def body(self) -> TokenIds: ...

    @property
    def trail(self) -> str: ...


class Draft:
    """Items are numbered in the order of the request. The prompt may have them in another."""

    def __init__(self, request: Request, chat: ChatModel, tokenizer: ModelTokenizer, markup: Markup) -> None:
        self._tokenizer = tokenizer
        self._markup = markup
        self._add_special_tokens = bool(request.templating.add_special_tokens)
        self._items = request.media()
        prepared = markup.prepared(request)
        self._chat = chat.render(prepared)
        wanted = Counter(markup.marks[ref.modality].anchor for _, ref in self._items)
        found = markup.anchors.findall(self._chat.text)
        if Counter(found) != wanted:
            raise self._mismatch(request, chat, len(found))
        waiting: dict[str, deque[int]] = {anchor: deque() for anchor in wanted}
        numbers = {id(ref): number for number, (_, ref) in enumerate(prepared.media())}
        for _, ref in replace(prepared, messages=self._chat.messages).media():
            waiting[markup.marks[ref.modality].anchor].append(numbers[id(ref)])
        self._order = [waiting[anchor].popleft() for anchor in found]

    def fill(self, fillings: Sequence[Filling], room: Room | None = None) -> tuple[Prompt, list[int]]:
        """The prompt, and where each item's body starts in it."""
        markup, chat = self._markup, self._chat
        tokens = [markup.marks[ref.modality].token for _, ref in self._items]
        held = (fillings[n].lead + tokens[n] + fillings[n].trail for n in self._order)
        text = markup.anchors.sub(lambda _: next(held), chat.text)
        short = markup.encode(self._tokenizer, text, self._add_special_tokens, room)
        token_ids = {token: self._tokenizer.encode(token)[-1] for token in set(tokens)}
        if sum(map(short.count, set(token_ids.values()))) != len(tokens):
            raise _stray_placeholder()
        ids, offsets, start = pack_ids(), [0] * len(tokens), 0
        for number in self._order:
            place = short.index(token_ids[tokens[number]], start)
            ids += short[start:place]
            offsets[number], start = len(ids), place + 1
            ids += fillings[number].body
        ids += short[start:]
        constraint = chat.constraint and replace(chat.constraint, value=markup.uncut(chat.constraint.value))
        return Prompt(ids, markup.uncut(chat.text), constraint, repaired_calls=chat.repaired_calls), offsets

    def _mismatch(self, request: Request, chat: ChatModel, shown: int) -> InvalidRequest:
        """An item is dropped if the prompt has as many anchors without it."""
        for message, ref in self._items if shown < len(self._items) else ():
            without = replace(message, parts=[part for part in message.parts if part is not ref])
            messages = [without if each is message else each for each in request.messages]
            try:
                text = chat.render(self._markup.prepared(replace(request, messages=messages))).text
            except InvalidRequest:
                continue
            if len(self._markup.anchors.findall(text)) == shown:
                return _dropped(request, ref, message.role)
        return _stray_placeholder()


def _dropped(request: Request, ref: MediaRef, role: str) -> InvalidRequest:
    cause = f"this model's chat template shows no {ref.modality} in that {role[:32]} message"
    return Unsupported(f"{request.name_of(ref)} cannot be used: {cause}.", param="messages")


def _stray_placeholder() -> InvalidRequest:
    message = "The chat template did not write one placeholder for each media item of these messages."
    return InvalidRequest(message, param="messages")
