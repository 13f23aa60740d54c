"""The format of a model that has a tokenizer and, for chat, Jinja templates."""

import copy
from collections.abc import Mapping

import msgspec
import xxhash

from herder.core.errors import InvalidRequest, Unsupported
from herder.core.events import Events
from herder.core.prompt import Prompt
from herder.core.request import Request
from herder.formats.base import Reader
from herder.formats.chat.model import ChatModel
from herder.formats.chat.options import ChatOptions
from herder.formats.chat.replies import Replies
from herder.formats.config import ModelConfig
from herder.formats.draft import Draft
from herder.formats.markup import Markup
from herder.formats.media_probes import probe_markup
from herder.formats.parts import PartWriter, PlainText
from herder.formats.reader import TextReader
from herder.formats.room import Room
from herder.formats.tokenizing.tokenizer import ModelTokenizer


class TemplateFormat:
    def __init__(
        self, tokenizer: ModelTokenizer, chats: Mapping[str, ChatModel], config: ModelConfig
    ) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens
        self._replies = _replies(chats, tokenizer)
        named_tokens = config.named_tokens()
        ends = [named_tokens.get("eos_token"), *(text for chat in chats.values() for text in chat.end_tokens)]
        self.eos_token_ids = frozenset(
            config.eos_token_ids() | {added[text] for text in ends if text in added}
        )
        self.sampling_defaults = config.sampling_defaults()
        self.context_length = config.context_length()
        sources = {name: chat.template.source.removesuffix("\n") for name, chat in chats.items()}
        self.media_files: Mapping[str, bytes] = config.media_files()
        self._placeholders = config.placeholders(added) if self.media_files else {}
        self.fingerprint = xxhash.xxh3_128_hexdigest(
            msgspec.json.encode([tokenizer.digest, sources, named_tokens, self.media_files], order="sorted")
        )

    def with_options(self, options: ChatOptions) -> "TemplateFormat":
        other, added = copy.copy(self), self.tokenizer.added_tokens
        chats = {name: each.model.with_options(options, added) for name, each in self._replies.items()}
        other._replies = _replies(chats, self.tokenizer)
        return other

    def render(
        self, request: Request, markup: Markup | None = None, room: Room | None = None
    ) -> list[Prompt]:
        if request.prompts:
            return [self._plain_prompt(each, request, room) for each in request.prompts]
        if not request.messages:
            raise InvalidRequest("The request has no messages and no prompt.", param="messages")
        chat = self._replies_to(request).model.render(request)
        add_special_tokens = bool(request.templating.add_special_tokens)
        if markup:
            ids = markup.encode(self.tokenizer, markup.cut(chat.text), add_special_tokens, room)
        else:
            if room:
                room.check_text(chat.text, self.tokenizer.encode)
            ids = self.tokenizer.encode(chat.text, add_special_tokens)
        if not ids:
            raise InvalidRequest(
                "The chat template made an empty prompt of these messages.", param="messages"
            )
        return [Prompt(ids, chat.text, chat.constraint, repaired_calls=chat.repaired_calls)]

    def draft(self, request: Request, markup: Markup) -> Draft:
        return Draft(request, self._replies_to(request).model, self.tokenizer, markup)

    def probe_markup(self) -> Markup:
        replies = self._replies.get("default")
        template = replies.model.template if replies else None
        return probe_markup(template, self.tokenizer.added_tokens, self._placeholders)

    def reader(self, request: Request, prompt: Prompt, choice: int, events: Events) -> Reader:
        parts: PartWriter
        if request.prompts:
            parts = PlainText(choice, events)
        else:
            parts = self._replies_to(request).writer(request, prompt, choice, events)
        return TextReader(
            self.tokenizer.vocabulary, self.eos_token_ids, request, prompt, choice, events, parts
        )

    def _replies_to(self, request: Request) -> Replies:
        replies = (request.tools and self._replies.get("tool_use")) or self._replies.get("default")
        if not replies:
            raise Unsupported(
                f"This model has no {'default ' if self._replies else ''}chat template. "
                "Send a plain prompt, or start the gateway with --chat-template.",
                param="messages",
            )
        return replies

    def _plain_prompt(self, content: str | list[int], request: Request, room: Room | None) -> Prompt:
        if isinstance(content, str):
            if room:
                room.check_text(content, self.tokenizer.encode)
            ids = self.tokenizer.encode(content, request.templating.add_special_tokens is not False)
            if room:
                room.check_ids(ids)
            prompt = Prompt(ids, content, request.constraint, echo=content)
        else:
            if room:
                room.check_ids(content)
            ids = self.tokenizer.pack(content)
            # Decoded here, since a long prompt is rendered in a thread and a reader runs on the loop.
            skipped = self.tokenizer.skipped(request.decoding.skip_special_tokens)
            prompt = Prompt(
                ids, None, request.constraint, echo=self.tokenizer.vocabulary.decode(ids, skipped)
            )
        if not content or not ids:
            raise InvalidRequest("The prompt is empty.", param="prompt")
        return prompt


def _replies(chats: Mapping[str, ChatModel], tokenizer: ModelTokenizer) -> dict[str, Replies]:
    special_ids = tokenizer.vocabulary.special_ids
    special = {text: token for text, token in tokenizer.added_tokens.items() if token in special_ids}
    return {name: Replies(chat, special) for name, chat in chats.items()}
