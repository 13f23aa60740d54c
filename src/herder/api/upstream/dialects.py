"""The dialects that a request can be translated into. A new one is registered here."""

from herder.api.upstream.base import Upstream
from herder.api.upstream.chat_body import chat_body, completions_body
from herder.api.upstream.chat_stream import ChunkReader
from herder.api.upstream.messages_body import messages_body
from herder.api.upstream.messages_stream import MessagesReader
from herder.core.capabilities import Capabilities
from herder.core.errors import Unsupported
from herder.core.request import Request

CHAT = Upstream("chat", "/v1/chat/completions", chat_body, ChunkReader)
MESSAGES = Upstream("messages", "/v1/messages", messages_body, MessagesReader)
COMPLETIONS = Upstream("completions", "/v1/completions", completions_body, ChunkReader)


def upstream_for(request: Request, can: Capabilities) -> Upstream:
    for upstream in (COMPLETIONS,) if request.prompts else (CHAT, MESSAGES):
        if upstream.dialect in can.dialects:
            return upstream
    what, param = ("plain prompts", "prompt") if request.prompts else ("conversations", "messages")
    raise Unsupported(f"The workers of the model {request.model!r} take no {what}", param=param)
