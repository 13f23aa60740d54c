"""Finds the fields of a `multipart/form-data` body (RFC 7578), without copying their content."""

from email.message import Message
from email.parser import BytesHeaderParser

from herder.api.fields import invalid
from herder.core.errors import InvalidRequest

MAX_FIELDS = 256
MAX_FIELD_HEAD_BYTES = 8192
MAX_TEXT_BYTES = 2**20


class Form:
    def __init__(self, body: bytes, content_type: str) -> None:
        self.body = body
        self.content_type = content_type
        self._delimiter = b"\r\n--" + _boundary(content_type)
        self._places: dict[str, list[slice]] = {}
        self._start = 0
        if not body.startswith(self._delimiter[2:]):
            self._start = self._next_delimiter(0) + 2
        at = self._start - 2
        for _ in range(MAX_FIELDS + 1):
            at += len(self._delimiter)
            if body.startswith(b"--", at):
                return
            at = self._read_field(at)
        raise _malformed(f"has more than {MAX_FIELDS} fields")

    def size(self, name: str) -> int | None:
        place = self._place(name)
        return max(place.stop - place.start, 0) if place else None

    def text(self, name: str) -> str | None:
        if not (place := self._place(name)):
            return None
        if place.stop - place.start > MAX_TEXT_BYTES:
            raise invalid(name, f"expected at most {MAX_TEXT_BYTES} bytes")
        try:
            return self.body[place].decode()
        except UnicodeDecodeError:
            raise invalid(name, "expected text in UTF-8") from None

    def with_text(self, name: str, text: str) -> bytes:
        """The body with one field set. All others keep their bytes."""
        body, value = memoryview(self.body), text.encode()
        if not (place := self._place(name)):
            head = b'%b\r\nContent-Disposition: form-data; name="%b"' % (self._delimiter[2:], name.encode())
            place, value = slice(self._start, self._start), b"%b\r\n\r\n%b\r\n" % (head, value)
        return b"".join((body[: place.start], value, body[place.stop :]))

    def _place(self, name: str) -> slice | None:
        places = self._places.get(name, ())
        if len(places) > 1:  # The worker might read another than the gateway did.
            raise invalid(name, "the form has it more than once")
        return places[0] if places else None

    def _read_field(self, at: int) -> int:
        end = self._next_delimiter(at)
        blank_line = self.body.find(b"\r\n\r\n", at, min(end + 2, at + MAX_FIELD_HEAD_BYTES))
        head = BytesHeaderParser().parsebytes(self.body[at : max(blank_line, at)].lstrip())
        if (name := _parameter(head, "content-disposition", "name")) is None:
            raise _malformed("has a field with no name")
        # A field with only headers shares its blank line with the delimiter, and so starts after its end.
        self._places.setdefault(name, []).append(slice(blank_line + 4, end))
        return end

    def _next_delimiter(self, at: int) -> int:
        if (found := self.body.find(self._delimiter, at)) < 0:
            raise _malformed("is cut off, or does not use the boundary that its Content-Type names")
        return found


def _boundary(content_type: str) -> bytes:
    header = Message()
    header["content-type"] = content_type if content_type.isascii() else ""
    boundary = (_parameter(header, "content-type", "boundary") or "").rstrip()
    if header.get_content_type() != "multipart/form-data" or not boundary:
        raise _malformed("must be sent as multipart/form-data, with a boundary")
    return boundary.encode()


def _parameter(head: Message, header: str, name: str) -> str | None:
    """Only a plain one. `email` gives those of RFC 2231 as tuples, and fails on some."""
    try:
        value = head.get_param(name, header=header)
    except (TypeError, ValueError):
        return None
    return value if isinstance(value, str) else None


def _malformed(cause: str) -> InvalidRequest:
    return InvalidRequest(f"The request body {cause}.", code="invalid_form")
