"""Fits a conversation's earlier turns to a template that would lose, confuse or refuse some of them."""

import itertools

from msgspec.structs import replace

from herder.core.request import Message, Reasoning, Text, ToolCall
from herder.formats.parsing.syntax import CallSyntax
from herder.formats.templating.messages import parse_arguments


def calls_of(message: Message) -> list[ToolCall]:
    return [part for part in message.parts if isinstance(part, ToolCall)]


def count_malformed(messages: list[Message]) -> int:
    """Empty arguments are how many clients write a call that has none."""
    texts = [part.arguments for message in messages for part in message.parts if type(part) is ToolCall]
    return sum(map(_is_malformed, texts))


def _is_malformed(arguments: str) -> bool:
    return bool(arguments.strip()) and parse_arguments(arguments) is None


def pair_results(messages: list[Message]) -> list[Message]:
    """The APIs pair a result with its call by id. Most templates print no id, and pair them by place."""
    paired: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        group = list(run)
        paired += _answering(calls_of(paired[-1]), group) if are_results and paired else group
    return paired


def _answering(calls: list[ToolCall], results: list[Message]) -> list[Message]:
    """Where ids are missing or repeated, the place is all that pairs them."""
    by_id = {result.tool_call_id: result for result in results}
    answers = [
        replace(result, name=result.name or call.name)
        for call in calls
        if (result := by_id.pop(call.id, None))
    ]
    return answers if len(answers) == len(results) else results


def without_silent_turns(messages: list[Message]) -> list[Message]:
    """A reply that was cut off in its thought leaves one. The last message may be one to continue."""
    return [message for message in messages[:-1] if not _is_silent(message)] + messages[-1:]


def _is_silent(message: Message) -> bool:
    said = (part for part in message.parts if not isinstance(part, Reasoning) and part != Text(""))
    return message.role == "assistant" and not any(said)


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Turns parallel calls into a sequence of turns, each followed by its own result."""
    turns: list[Message] = []
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        calls = calls_of(message)
        if len(calls) < 2:
            turns.append(message)
            continue
        results: dict[str | None, list[Message]] = {}
        while at < len(messages) and messages[at].role == "tool":
            results.setdefault(messages[at].tool_call_id, []).append(messages[at])
            at += 1
        said = [part for part in message.parts if not isinstance(part, ToolCall)]
        for call in calls:
            turns.append(replace(message, parts=[*said, call]))
            if own := results.get(call.id):
                turns.append(own.pop(0))
            said = []
        turns += (result for unclaimed in results.values() for result in unclaimed)
    return turns


def calls_as_text(message: Message, syntax: CallSyntax) -> Message:
    """Writes the calls as the model did, for a template that prints only a message's text."""
    if not (calls := calls_of(message)):
        return message
    spelled = syntax.spell([(call.name, parse_arguments(call.arguments) or {}) for call in calls])
    return replace(message, parts=[*(p for p in message.parts if not isinstance(p, ToolCall)), Text(spelled)])
