"""What the probes found, in words, for `herder doctor` and for the gateway's log."""

from dataclasses import dataclass

from herder.formats.chat.model import ChatModel

_LATE_SYSTEM = {
    "keeps": "the template keeps one in place",
    "hoists": "the template hoists one out of its place",
    "drops": "the template drops one",
    "raises": "the template raises on one",
}


@dataclass(frozen=True)
class Check:
    subject: str
    finding: str
    ok: bool = True
    """False if agents will fail on this model until the operator acts."""


def checks(model: ChatModel) -> list[Check]:
    habits, options = model.habits, model.options
    late_system = _LATE_SYSTEM[habits.late_system]
    if model.folds_late_system(None):
        late_system += "; Herder folds it into the turn next to it"
    caching = "each turn's prompt extends the last"
    if not habits.sample:
        caching = late_system = "not known, since the template renders no conversation"
    elif habits.rewrites_at:
        caching = (
            f"{habits.rewrites_at} rewrites part of the earlier prompt, which workers must then read again"
        )
    return [
        Check("Tool-call parser", _parser(model.tool_parser, options.tool_parser)),
        Check("Reasoning parser", _parser(model.reasoning_parser, options.reasoning_parser)),
        _tool_calls(model),
        Check("Prompt caching", caching),
        Check("Late system message", late_system),
    ]


def _parser(name: str | None, flagged: str | None) -> str:
    return f"{name} (from the flag)" if name and name == flagged else name or "none"


def _tool_calls(model: ChatModel) -> Check:
    habits, subject = model.habits, "Tool calls"
    refusal = "it does not show tools to the model, so requests with tools are refused"
    if habits.tools_error and (habits.shows_tools or not habits.tool_prompt):
        return Check(subject, f"the template fails on tools or calls: {habits.tools_error}", ok=False)
    if not habits.call_text and not habits.shows_tools:
        return Check(subject, f"the template renders none, and {refusal}")
    if not habits.call_text:
        finding = "the template renders none, so Herder writes earlier calls into the text"
        guess = "; their syntax is unknown, so plain JSON is assumed unless --tool-call-parser names it"
        return Check(subject, finding + ("" if model.tool_parser else guess))
    if not model.round_trips():
        reader = f"the parser {model.tool_parser} does not read" if model.tool_parser else "no parser reads"
        finding = f"the template renders calls, but {reader} them back; they will reach clients as text"
        return Check(subject, finding, ok=False)
    return Check(subject, "a call round-trips" + ("" if habits.shows_tools else f", but {refusal}"))
