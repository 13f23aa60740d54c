"""Reads one value in JSON, Python or Gemma notation, and writes it as JSON while it arrives.

Slips whose meaning is plain are repaired: raw newlines and unknown escapes in strings, single quotes,
unquoted keys, trailing commas and Python's constants.
"""

import re
from dataclasses import dataclass
from json.encoder import encode_basestring

from herder.formats.parsing.cursor import Cursor, Step, Write
from herder.formats.parsing.patterns import END, Patterns

MAX_DEPTH = 100

_WORD = re.compile(r"[\w.+$@-]*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_PYTHON_NUMBER = re.compile(r"(?:(-)|\+)?(?=\.?[0-9])([0-9]*)(?:\.([0-9]*))?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_PYTHON_ESCAPES = {"a": "\a", "v": "\v", "0": "\0", "\n": ""}
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}
_LOW_HALF = re.compile(r"\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_WHOLE_ESCAPE = rf"\\u(?![dD][89a-fA-F])[0-9a-fA-F]{{4}}|\\u[dD][89abAB][0-9a-fA-F]{{2}}{_LOW_HALF.pattern}"
# Runs that are the same in JSON. The bound keeps the expression's own stack small.
_JSON_RUN = re.compile(rf'(?:[^"\\\x00-\x1f{END}]+|\\["\\/bfnrt]|{_WHOLE_ESCAPE}){{1,512}}')
_PYTHON_RUN = re.compile(rf"""(?:[^"'\\\x00-\x1f{END}]+|\\["\\bfnrt]){{1,512}}""")


def quote(text: str) -> str:
    return encode_basestring(text)


def escape(text: str) -> str:
    return encode_basestring(text)[1:-1]


@dataclass(frozen=True)
class Notation:
    python: bool = False
    """Whether strings have Python's escapes and triple quotes."""
    raw_quote: Patterns | None = None
    """The delimiter of strings that have no escapes at all."""

    def read(self, cursor: Cursor, write: Write, depth: int = 0) -> Step[bool]:
        """False if the value is malformed or cut off. What was written is then not whole JSON."""
        first = yield from cursor.peek()
        if first in _CLOSERS:
            return depth < MAX_DEPTH and (yield from self._container(cursor, write, first, depth + 1))
        if first in "\"'<":
            return (yield from self._string(cursor, write, first))
        word = yield from cursor.take(_WORD)
        scalar = _scalar(word)
        if scalar is None:
            cursor.unread(word)
            return False
        write(scalar)
        return True

    def read_key(self, cursor: Cursor, write: Write) -> Step[bool]:
        """A key and its colon, with the white space around that."""
        if word := (yield from cursor.take(_WORD)):
            write(quote(word))
        elif not (yield from self._string(cursor, write, (yield from cursor.peek()))):
            return False
        gap = yield from cursor.take()
        if not (yield from cursor.skip(":")):
            return False
        write(gap + ":" + (yield from cursor.take()))
        return True

    def _container(self, cursor: Cursor, write: Write, opener: str, depth: int) -> Step[bool]:
        cursor.at += 1
        is_object, closer = opener == "{", _CLOSERS[opener]
        write("{" if is_object else "[")
        comma, gap = "", (yield from cursor.take())
        while not (yield from cursor.skip(closer)):
            write(comma + gap)
            if is_object and not (yield from self.read_key(cursor, write)):
                return False
            if not (yield from self.read(cursor, write, depth)):
                return False
            comma, gap = ",", (yield from cursor.take())
            if (yield from cursor.skip(",")):
                gap = yield from cursor.take()
            elif (yield from cursor.peek()) != closer:
                return False
        write(gap + ("}" if is_object else "]"))
        return True

    def _string(self, cursor: Cursor, write: Write, delimiter: str) -> Step[bool]:
        if delimiter not in "\"'":
            return (yield from self._raw_string(cursor, write))
        if self.python and (yield from cursor.sees(delimiter * 3)):
            delimiter *= 3
        cursor.at += len(delimiter)
        write('"')
        run = _JSON_RUN if delimiter == '"' and not self.python else _PYTHON_RUN
        while (character := (yield from cursor.copy(run, write))) != END:
            if (yield from cursor.skip(delimiter)):
                write('"')
                return True
            cursor.at += 1
            write((yield from self._escape(cursor, run)) if character == "\\" else escape(character))
        return False

    def _raw_string(self, cursor: Cursor, write: Write) -> Step[bool]:
        if not self.raw_quote or not (yield from cursor.match(self.raw_quote)):
            return False
        write('"')
        if not (yield from cursor.scan(self.raw_quote, lambda text: write(escape(text)))):
            return False
        yield from cursor.match(self.raw_quote)
        write('"')
        return True

    def _escape(self, cursor: Cursor, run: re.Pattern[str]) -> Step[str]:
        """What follows a backslash, as JSON. An unknown escape keeps its backslash, as in Python."""
        letter = yield from cursor.peek()
        if letter == "u" or (self.python and letter in _HEX_DIGITS):
            size = 1 + _HEX_DIGITS[letter]
            while len(cursor.text) - cursor.at < size and not cursor.ended:
                yield
            digits = cursor.text[cursor.at + 1 : cursor.at + size]
            if re.fullmatch("[0-9a-fA-F]+", digits) and (code := int(digits, 16)) < 0x110000:
                cursor.at += size
                escaped = f"\\u{digits[-4:]:0>4}" if code < 0x10000 else chr(code)
                return (yield from _paired(cursor, escaped, code)) if 0xD800 <= code < 0xE000 else escaped
        elif letter == "'" or run.fullmatch("\\" + letter):
            cursor.at += 1
            return letter if letter == "'" else "\\" + letter
        elif self.python and letter in _PYTHON_ESCAPES:
            cursor.at += 1
            return escape(_PYTHON_ESCAPES[letter])
        return "\\" if letter == END else "\\\\"


def _paired(cursor: Cursor, half: str, code: int) -> Step[str]:
    """Half of a surrogate pair is no text, and no request could bring it back in its history."""
    if code < 0xDC00 and (yield from cursor.sees("\\u")):
        while len(cursor.text) - cursor.at < len(half) and not cursor.ended:
            yield
        if low := _LOW_HALF.match(cursor.text, cursor.at):
            cursor.at = low.end()
            return half + low[0]
    return "\ufffd"


def _scalar(word: str) -> str | None:
    if _NUMBER.fullmatch(word):
        return word
    if number := _PYTHON_NUMBER.fullmatch(word):
        sign, whole, fraction, exponent = number.groups()
        text = f"{sign or ''}{whole or 0}{'' if fraction is None else f'.{fraction or 0}'}{exponent or ''}"
        return text if _NUMBER.fullmatch(text) else None
    return _CONSTANTS.get(word.lower())


JSON = Notation()
PYTHON = Notation(python=True)
GEMMA = Notation(raw_quote=Patterns('<|"|>'))
FUNCTION_GEMMA = Notation(raw_quote=Patterns("<escape>"))
