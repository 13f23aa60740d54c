"""The dialects that generate text. A new one is registered here."""

from herder.api.base import Dialect, GenerationExchange
from herder.api.chat.dialect import ChatDialect
from herder.api.completions.dialect import CompletionsDialect
from herder.api.generate.dialect import GenerateDialect
from herder.api.messages.dialect import MessagesDialect

GENERATION_DIALECTS: tuple[Dialect[GenerationExchange], ...] = (
    ChatDialect(),
    CompletionsDialect(),
    GenerateDialect(),
    MessagesDialect(),
)
