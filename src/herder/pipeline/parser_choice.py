"""The parsers that workers' descriptions name for their models, ahead of the flags."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from weakref import WeakKeyDictionary

from herder.fleet.member import Member
from herder.fleet.spec import WorkerSpec
from herder.formats.base import ModelFormat
from herder.formats.chat.options import chat_options, parser_problem
from herder.settings.gateway import ParserSettings

log = logging.getLogger(__name__)

KINDS = ("tool_parser", "reasoning_parser")


def unknown_parser(spec: WorkerSpec) -> str | None:
    """What is wrong with the first name in it that no parser has."""
    named = [(kind, spec.labels.get(kind)) for kind in KINDS]
    named += [(kind, getattr(model, kind)) for model in spec.models for kind in KINDS]
    return next(filter(None, (parser_problem(kind, name) for kind, name in named)), None)


class ParserChoice:
    """One choice for all workers of a model, so that an answer can move between them."""

    def __init__(self, settings: ParserSettings) -> None:
        self._settings = settings
        self._named: dict[tuple[str, str], set[str]] = {}
        self._chosen: dict[tuple[str, str], str | None] = {}
        self._variants: WeakKeyDictionary[ModelFormat, dict[tuple[str | None, ...], ModelFormat]]
        self._variants = WeakKeyDictionary()

    def follow(self, members: Iterable[Member]) -> None:
        named: dict[tuple[str, str], set[str]] = defaultdict(set)
        for member in members:
            spec = member.worker.spec
            for model in member.names if spec.labels or spec.models else ():
                card = next((each for each in spec.models if each.id == model), None)
                for kind in KINDS:
                    if name := (getattr(card, kind, None) or spec.labels.get(kind, "")).strip().lower():
                        named[model, kind].add(name)
        self._chosen = {
            key: self._chosen[key] if self._named.get(key) == names else _choose(*key, names)
            for key, names in named.items()
        }
        self._named = named

    def applied(self, format: ModelFormat, model: str) -> ModelFormat:
        if not self._chosen:
            return format
        tools, reasoning = names = tuple(self._chosen.get((model, kind)) for kind in KINDS)
        if not any(names):
            return format
        variants = self._variants.setdefault(format, {})
        if names not in variants:
            settings = replace(
                self._settings,
                tool_call_parser=tools or self._settings.tool_call_parser,
                reasoning_parser=reasoning or self._settings.reasoning_parser,
            )
            variants[names] = format.with_options(chat_options(settings))
        return variants[names]


def _choose(model: str, kind: str, names: set[str]) -> str | None:
    """As in SMG, the first in the alphabet, which every replica finds alike."""
    known = []
    for name in sorted(names):
        # A replica with other plugins may have registered it.
        if problem := parser_problem(kind, name):
            log.warning("A worker's %s for the model %r is ignored. %s", kind, model, problem)
        else:
            known.append(name)
    if len(known) > 1:
        log.warning("The workers of %r differ in their %s: %s. The first is used", model, kind, known)
    return known[0] if known else None
