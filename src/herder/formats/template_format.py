"""The format of a model that has a tokenizer and, for chat, Jinja templates."""

from collections.abc import Mapping

import msgspec
import xxhash

from herder.core.errors import InvalidRequest, Unsupported
from herder.core.events import Events
from herder.core.prompt import Prompt
from herder.core.request import Request
from herder.formats.base import Reader
from herder.formats.config import ModelConfig
from herder.formats.parts import PlainText
from herder.formats.reader import TextReader
from herder.formats.templating.template import ChatTemplate
from herder.formats.tokenizing.tokenizer import ModelTokenizer


class TemplateFormat:
    def __init__(
        self, tokenizer: ModelTokenizer, templates: Mapping[str, ChatTemplate], config: ModelConfig
    ) -> None:
        self.tokenizer = tokenizer
        self.templates = templates
        named_tokens = config.named_tokens()
        eos = tokenizer.added_tokens.get(named_tokens.get("eos_token", ""))
        self.eos_token_ids = frozenset(config.eos_token_ids() | (set() if eos is None else {eos}))
        self.sampling_defaults = config.sampling_defaults()
        self.context_length = config.context_length()
        sources = {name: template.source.removesuffix("\n") for name, template in templates.items()}
        self.fingerprint = xxhash.xxh3_128_hexdigest(
            msgspec.json.encode([tokenizer.digest, sources, named_tokens], order="sorted")
        )

    def render(self, request: Request) -> list[Prompt]:
        if request.prompts:
            return [self._plain_prompt(each, request) for each in request.prompts]
        if not request.messages:
            raise InvalidRequest("The request has no messages and no prompt.", param="messages")
        text = self.template(bool(request.tools)).render(request.messages, request.tools, request.templating)
        ids = self.tokenizer.encode(text, bool(request.templating.add_special_tokens))
        if not ids:
            raise InvalidRequest(
                "The chat template made an empty prompt of these messages.", param="messages"
            )
        return [Prompt(ids, text, request.constraint)]

    def reader(self, request: Request, prompt: Prompt, choice: int, events: Events) -> Reader:
        parts = PlainText(choice, events)
        return TextReader(
            self.tokenizer.vocabulary, self.eos_token_ids, request, prompt, choice, events, parts
        )

    def template(self, has_tools: bool) -> ChatTemplate:
        template = self.templates.get("tool_use" if has_tools and "tool_use" in self.templates else "default")
        if template is None:
            raise Unsupported(
                f"This model has no {'default ' if self.templates else ''}chat template. "
                "Send a plain prompt, or start the gateway with --chat-template.",
                param="messages",
            )
        return template

    def _plain_prompt(self, content: str | list[int], request: Request) -> Prompt:
        if isinstance(content, str):
            ids = self.tokenizer.encode(content, request.templating.add_special_tokens is not False)
            prompt = Prompt(ids, content, request.constraint, echo=content)
        else:
            ids = self.tokenizer.pack(content)
            # Decoded here, since a long prompt is rendered in a thread and a reader runs on the loop.
            skipped = self.tokenizer.skipped(request.decoding.skip_special_tokens)
            prompt = Prompt(
                ids, None, request.constraint, echo=self.tokenizer.vocabulary.decode(ids, skipped)
            )
        if not content or not ids:
            raise InvalidRequest("The prompt is empty.", param="prompt")
        return prompt
