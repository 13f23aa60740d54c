"""One chat template, from a request's messages to the prompt's text."""

from collections.abc import Mapping
from typing import Any

import jinja2
from jinja2.runtime import Context

from herder.core.errors import InvalidRequest, SetupError
from herder.core.request import Message, Templating, Tool
from herder.formats.files import first_line
from herder.formats.templating.messages import MessageStyle, template_message, template_tool
from herder.formats.templating.sandbox import compile_template
from herder.formats.templating.style import detect_style

_REQUEST_FIELDS = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")
# Appended to a message that is to be continued, to find where its text ends in the prompt.
_END_MARK = "HERDER_END_OF_PREFILL"


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], what: str) -> None:
        self.source = source.replace("\r\n", "\n")
        try:
            self._template = compile_template(self.source)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"{what} is not valid Jinja: line {error.lineno}: {first_line(error)}") from None
        self._given = {**self._template.globals, **named_tokens, "documents": None}
        self.style = detect_style(
            self.source, lambda messages, tools, style: self._render(messages, tools, Templating(), style)
        )

    def render(self, messages: list[Message], tools: list[Tool], options: Templating) -> str:
        return self._render(messages, tools, options, self.style)

    def _render(
        self, messages: list[Message], tools: list[Tool], options: Templating, style: MessageStyle
    ) -> str:
        conversation = [template_message(message, style) for message in messages]
        variables = {
            **self._given,
            **_caller_variables(options),
            "messages": conversation,
            "tools": [*map(template_tool, tools)] or None,
            "add_generation_prompt": options.add_generation_prompt,
        }
        if not options.continue_final_message:
            return self._run(variables)
        if options.add_generation_prompt:
            raise InvalidRequest(
                "continue_final_message needs add_generation_prompt to be false.",
                param="continue_final_message",
            )
        return self._run_to_end_of(conversation[-1], variables)

    def _run_to_end_of(self, message: dict[str, Any], variables: dict[str, Any]) -> str:
        content = message.get("content")
        if content is None or (isinstance(content, list) and "text" not in content[-1]):
            raise InvalidRequest("The final message has no text to continue.", param="continue_final_message")
        holder, key = (content[-1], "text") if isinstance(content, list) else (message, "content")
        text = holder[key]
        holder[key] = f"{text}{_END_MARK} "
        prompt, mark, rest = self._run(variables).rpartition(_END_MARK)
        if not mark or text.strip() not in prompt:
            raise InvalidRequest(
                "The final message cannot be continued, because the chat template changes or drops its text.",
                param="continue_final_message",
            )
        # A template that trimmed the mark's space would have trimmed the message's too.
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _run(self, variables: dict[str, Any]) -> str:
        template = self._template
        try:
            # Jinja's `render` would copy the variables twice more, and its globals once.
            context = Context(template.environment, variables, template.name, template.blocks)
            return "".join(template.root_render_func(context))
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InvalidRequest(
                f"The model's chat template refused the request: {error or type(error).__name__}",
                param="messages",
            ) from error


def _caller_variables(options: Templating) -> dict[str, Any]:
    variables = options.variables or {}
    if name := next(filter(variables.__contains__, _REQUEST_FIELDS), None):
        raise InvalidRequest(f"chat_template_kwargs cannot set '{name}'.", param="chat_template_kwargs")
    effort = options.reasoning_effort
    if effort is None:
        return variables
    switches = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
    return {**switches, **variables, "reasoning_effort": effort}
