"""How a model that no family describes marks its media, learned from its template and configuration."""

from collections import Counter
from collections.abc import Mapping
from typing import get_args

from herder.core.errors import InvalidRequest
from herder.core.media import Modality
from herder.core.request import Message, Part, Templating, Text
from herder.formats.markup import Mark, Markup
from herder.formats.templating.messages import Anchored
from herder.formats.templating.template import ChatTemplate
from herder.formats.tokenizing.segments import token_pattern


def probe_markup(
    template: ChatTemplate | None, added_tokens: Mapping[str, int], declared: Mapping[Modality, str]
) -> Markup:
    """`declared` holds the placeholders that the configuration names."""
    pattern = token_pattern(added_tokens)

    def tokens_with(*parts: Part) -> Counter[str]:
        try:
            messages = [Message("user", [*parts, Text("Hello.")])]
            return Counter(pattern.findall(template.render(messages, [], Templating())) if template else ())
        except InvalidRequest:
            return Counter()

    plain = tokens_with()
    written: dict[Modality, list[str]] = {}
    for modality in get_args(Modality):
        shown = tokens_with(Anchored(modality, "", inline=declared.get(modality, "")))
        written[modality] = [token for token, times in shown.items() if times == 1 and token not in plain]
    uses = Counter(token for tokens in written.values() for token in tokens)
    marks = {}
    for modality, tokens in written.items():
        if tokens:
            token = min(tokens, key=lambda each: (each != declared.get(modality), uses[each]))
            marks[modality] = Mark(token, token, token)
    return Markup(marks, [*uses, *declared.values()])
