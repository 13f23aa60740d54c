"""Structured output, through llguidance."""

import re
from typing import Any, get_args

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from herder.core.errors import HerderError, InvalidRequest
from herder.core.request import Constraint, ConstraintKind

CONSTRAINT_KINDS = frozenset(get_args(ConstraintKind))
# llguidance recurses once for each link in a chain of rules or references, and running out of stack kills
# the process. These lengths bound the chain, and threads get a stack that holds the longest.
MAX_CONSTRAINT_CHARS = 2**20
MAX_GRAMMAR_CHARS = 2**17
THREAD_STACK_BYTES = 512 * 2**20
# Room for pretty-printing. Given unlimited whitespace, a small model may write nothing else.
JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"
SPECIAL_MARK = b"\xff"
GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
GBNF_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|#.*|[\w-]+')


class ConstraintFailed(HerderError):
    status = 400


class Matcher:
    """One sequence's place in a grammar."""

    def __init__(self, matcher: LLMatcher, eos_token_ids: frozenset[int]) -> None:
        self._matcher = matcher
        self._eos_token_ids = eos_token_ids

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._eos_token_ids)

    def allowed(self) -> bytes:
        allowed = self._matcher.compute_logit_bias()
        self._check()
        return allowed

    def accept(self, token: int) -> bool:
        # An end token is not consumed, so that the grammar still holds if `ignore_eos` passes over it.
        if token in self._eos_token_ids and self._matcher.is_accepting():
            return self._matcher.is_stopped()
        self._matcher.consume_token(token)
        self._check()
        return False

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ConstraintFailed(f"The constraint could not be followed: {_error_of(self._matcher)}")


class Structure(msgspec.Struct):
    begin: str
    schema: dict[str, Any]
    end: str


class StructuralTag(msgspec.Struct):
    structures: list[Structure]
    triggers: list[str]


class TextTokenizer:
    """The same vocabulary, but text never becomes an added token.

    llguidance tokenizes the text that a grammar forces, and rejects an added token in the result.
    """

    bos_token_id = None

    def __init__(self, tokenizer: LLTokenizer, special_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._special_ids = special_ids
        self.eos_token_id = tokenizer.eos_token
        self.tokens = [
            (SPECIAL_MARK if token in special_ids else b"") + tokenizer.decode_bytes([token])
            for token in range(tokenizer.vocab_size)
        ]

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._tokenizer.tokenize_bytes(text)
        if self._special_ids.isdisjoint(tokens):
            return tokens
        return self._tokenizer.greedy_tokenize(text.decode())


class GrammarCompiler:
    def __init__(self, tokenizer_json: str, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._eos_token_ids = eos_token_ids
        ends = sorted(eos_token_ids) or None
        self._tokenizer = LLTokenizer(tokenizer_json, vocab_size, ends, slices=[])
        self._special_ids = frozenset(filter(self._tokenizer.is_special_token, range(vocab_size)))
        wrapper = TokenizerWrapper(TextTokenizer(self._tokenizer, self._special_ids))
        self._text_tokenizer = LLTokenizer(wrapper, eos_token=ends)

    def compile(self, constraint: Constraint) -> Matcher:
        """May take a second, so call it on a thread, and one with `THREAD_STACK_BYTES` of stack."""
        longest = MAX_GRAMMAR_CHARS if constraint.kind == "grammar" else MAX_CONSTRAINT_CHARS
        if len(constraint.value) > longest:
            raise InvalidRequest(f"The {constraint.kind} is over {longest} characters long")
        try:
            grammar = self._translate(constraint)
        except Exception as error:
            # The GBNF reader is Python, and raises bare exceptions and recursion errors too.
            raise InvalidRequest(f"Invalid {constraint.kind}: {error}") from None
        matcher = LLMatcher(
            self._text_tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
        )
        if matcher.is_error():
            raise InvalidRequest(f"Invalid {constraint.kind}: {_error_of(matcher)}")
        return Matcher(matcher, self._eos_token_ids)

    def _translate(self, constraint: Constraint) -> str:
        text = constraint.value
        match constraint.kind:
            case "json_object" | "json_schema":
                schema = text if constraint.kind == "json_schema" else '{"type":"object"}'
                return LLMatcher.grammar_from_json_schema(schema, {"whitespace_pattern": JSON_WHITESPACE})
            case "structural_tag":
                return self._translate_tag(msgspec.json.decode(text, type=StructuralTag))
            case "choice":
                # Quoted here since llguidance writes emoji as surrogate pairs, which it cannot read.
                if not (choices := msgspec.json.decode(text, type=list[str])):
                    raise ValueError("it lists no choices")
                quoted = " | ".join(msgspec.json.encode(choice).decode() for choice in choices)
                return "start: " + quoted.replace("\x7f", "\\u007f")
            case "regex":
                # This keeps \d to 0-9, where llguidance would allow the digits of every script.
                return f"start: /{regex_to_lark(text or '()', 'd')}/"
            case "grammar":
                text = text.removeprefix("\ufeff").replace("\r\n", "\n")
                return LLMatcher.grammar_from_lark(_read_gbnf(text) if GBNF_RULE.search(text) else text)

    def _translate_tag(self, tag: StructuralTag) -> str:
        """To llguidance, no text matches an added token such as `</think>`, so these are named by id."""
        if not tag.structures:
            raise ValueError("it lists no structures")
        rules, free = [], self._special_ids - self._eos_token_ids
        for number, structure in enumerate(tag.structures):
            trigger = next((each for each in tag.triggers if each and structure.begin.startswith(each)), None)
            if trigger is None:
                raise ValueError(f"{structure.begin!r} starts with none of the triggers")
            schema = {"x-guidance": {"whitespace_pattern": JSON_WHITESPACE}} | structure.schema
            rest = f"%json {msgspec.json.encode(schema).decode()} {self._spell(structure.end)}"
            first = self._tokenizer.tokenize_str(trigger, parse_special=True)[0]
            if first in self._special_ids:
                free -= {first}
                rules.append(f"tag_{number}: TEXT {self._spell(structure.begin)} {rest}")
            else:
                rest = f"{self._spell(structure.begin.removeprefix(trigger))} {rest}"
                rules.append(f"tag_{number}: trigger_{number} {rest}")
                rules.append(f"trigger_{number}[lazy]: TEXT {msgspec.json.encode(trigger).decode()}")
        steps = [f"tag_{number}" for number in range(len(tag.structures))]
        if free:
            steps.append(f"TEXT <[{','.join(map(str, sorted(free)))}]>")
        return "\n".join([f"start: ({' | '.join(steps)})* TEXT", r"TEXT: /(.|\n)*/", *rules])

    def _spell(self, text: str) -> str:
        items = []
        for token in self._tokenizer.tokenize_str(text, parse_special=True):
            if token in self._special_ids:
                before, _, text = text.partition(self._tokenizer.decode_str([token]))
                items += [msgspec.json.encode(before).decode() if before else "", f"<[{token}]>"]
        return " ".join([*items, msgspec.json.encode(text).decode() if text else ""])


def _error_of(matcher: LLMatcher) -> str:
    return matcher.get_error().removesuffix("<non-verbose/>").strip()


def _read_gbnf(text: str) -> str:
    # The converter renames `root` to `start`, and fails if a rule already has that name.
    return gbnf_to_lark(GBNF_TOKEN.sub(lambda token: "start-rule" if token[0] == "start" else token[0], text))
