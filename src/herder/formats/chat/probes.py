"""Learning what a template does with tools and system messages, by rendering small conversations."""

import json
from dataclasses import dataclass
from typing import Literal

from herder.core.errors import InvalidRequest
from herder.core.request import Message, Reasoning, Templating, Text, Tool, ToolCall
from herder.formats.templating.template import ChatTemplate

TOOL = Tool(
    {
        "name": "get_tide",
        "description": "Gives the next high tides.",
        "parameters": {
            "type": "object",
            "properties": {
                "port": {"type": "string", "description": "The port."},
                "days": {"type": "integer", "description": "How many days."},
            },
            "required": ["port"],
        },
    }
)
ARGUMENTS = {"port": '\n  Brest "rade"\n', "days": 2}

SYSTEM = Message("system", [Text("Be brief.")])
QUESTION = Message("user", [Text("When is high tide?")])
ANSWER = Message("assistant", [Text("At noon.")])
FOLLOW_UP = Message("user", [Text("And tomorrow?")])
RESULT_TEXT = "12:04"
_THOUGHT = Reasoning("I need the tables.")
_NOTE = Message("system", [Text("900 tokens left.")])

LateSystem = Literal["keeps", "hoists", "drops", "raises"]


def tool_turn(*ids: str, arguments: tuple[object, ...] = (ARGUMENTS, {"port": "Cork"})) -> list[Message]:
    calls = [ToolCall(id, TOOL.name, json.dumps(each)) for id, each in zip(ids, arguments, strict=False)]
    return [
        Message("assistant", [*calls]),
        *(Message("tool", [Text(RESULT_TEXT)], TOOL.name, id) for id in ids),
    ]


def text_of(message: Message) -> str:
    return "".join(part.text for part in message.parts if isinstance(part, Text))


@dataclass(frozen=True, kw_only=True)
class Habits:
    tools_error: str | None
    """Why the template cannot render a request with tools, or a call."""
    shows_tools: bool
    call_text: str | None
    """What it writes from the end of the question to the tool's result, if it shows the call."""
    one_call_a_turn: bool
    needs_short_ids: bool
    alternates: bool
    """Whether it refuses a user's message that follows another, or a tool's result."""
    refuses_silence: bool
    """Whether it refuses an assistant's turn that has neither text nor calls."""
    shows_results: bool
    first_system: bool
    """Whether an opening system message reaches the prompt."""
    system_needs_question: bool
    """Whether it does so only if the last message is a user's."""
    second_system: bool
    """Whether two opening system messages both do."""
    late_system: LateSystem
    rewrites_at: str | None
    """The kind of turn whose prompt does not extend the last one's, if any."""
    tool_prompt: str
    sample: str
    """A prompt that shows as much of the above as the template can."""
    thinking_prompts: str


class _Prober:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.error: str | None = None
        self.tools = [TOOL]

    def render(self, *messages: Message, **variables: bool) -> str:
        """Empty if the template raises."""
        try:
            return self._template.render(list(messages), self.tools, Templating(variables=variables))
        except InvalidRequest as error:
            self.error = str(error.__cause__ or error)
            return ""

    def shows(self, *messages: Message) -> bool:
        prompt = self.render(*messages)
        return all(text_of(message) in prompt for message in messages)

    def extends(self, before: list[Message], added: list[Message]) -> bool:
        """Whether the prompt stays the same to the end of its last message. What follows that is small."""
        prompt, last = self.render(*before), text_of(before[-1])
        return self.render(*before, *added).startswith(prompt[: prompt.rfind(last) + len(last)])

    def late_system(self, before: list[Message], after: list[Message]) -> LateSystem:
        prompt = self.render(*before, _NOTE, *after)
        if not prompt:
            return "raises"
        if text_of(_NOTE) not in prompt:
            return "drops"
        # Taking the note for the system prompt, or for the last turn, rewrites what came before it.
        in_place = prompt.find(text_of(_NOTE)) > prompt.find(text_of(before[-1]))
        stable = self.extends(before, [_NOTE, *after]) or not self.extends(before, after)
        return "keeps" if in_place and stable else "hoists"


def observe(template: ChatTemplate) -> Habits:
    prober = _Prober(template)
    turn = tool_turn("call00001")
    tool_prompt, called = prober.render(QUESTION), prober.render(QUESTION, *turn)
    tools_error = None if tool_prompt and called else prober.error
    reply = called.partition(text_of(QUESTION))[2].partition(RESULT_TEXT)[0]
    shows_call = "Brest" in reply
    one_call_a_turn = shows_call and "Cork" not in prober.render(
        QUESTION, *tool_turn("call00001", "call00002")
    )
    needs_short_ids = bool(called) and not prober.render(QUESTION, *tool_turn("call_0123456789abcdef"))
    if not tool_prompt:
        prober.tools = []

    first_system = prober.shows(SYSTEM, QUESTION) or not prober.render(QUESTION)
    start = [SYSTEM, QUESTION] if first_system else [QUESTION]
    places = [(start, []), (start, [ANSWER, FOLLOW_UP]), ([*start, ANSWER], [FOLLOW_UP])]
    turns = {"a user's turn": (start, [ANSWER, FOLLOW_UP])}
    if RESULT_TEXT in called:
        places.append(([*start, *turn], []))
        reasoned = [*start, Message("assistant", [_THOUGHT, *turn[0].parts]), turn[1]]
        turns = {
            "a tool's result": (start, turn),
            **turns,
            "a user's turn after reasoned calls": (reasoned, [ANSWER, FOLLOW_UP]),
        }
    fates = [prober.late_system(before, after) for before, after in places]
    thought = Message("assistant", [_THOUGHT, *ANSWER.parts])
    answered = prober.render(*start, ANSWER)
    return Habits(
        tools_error=tools_error,
        shows_tools=TOOL.name in tool_prompt,
        call_text=reply if shows_call else None,
        one_call_a_turn=one_call_a_turn,
        needs_short_ids=needs_short_ids,
        alternates=bool(prober.render(QUESTION)) and not prober.render(QUESTION, FOLLOW_UP),
        refuses_silence=not prober.render(QUESTION, Message("assistant", [_THOUGHT]), FOLLOW_UP),
        shows_results=RESULT_TEXT in called,
        first_system=first_system,
        system_needs_question=first_system and bool(answered) and text_of(SYSTEM) not in answered,
        second_system=prober.shows(SYSTEM, _NOTE, QUESTION),
        late_system=next((fate for fate in fates if fate != "keeps"), "keeps"),
        rewrites_at=next((kind for kind, step in turns.items() if not prober.extends(*step)), None),
        tool_prompt=tool_prompt,
        sample=prober.render(*start, *turn) or prober.render(*start, ANSWER, FOLLOW_UP),
        thinking_prompts=prober.render(QUESTION, thought, enable_thinking=True, thinking=True),
    )
