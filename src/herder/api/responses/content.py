"""The content of messages and of tool outputs."""

import base64
from urllib.parse import unquote_to_bytes

from herder.api.fields import Fields, invalid, quoted, wrong_type
from herder.api.media_options import PART_OPTIONS, read_part_options
from herder.api.responses.file_types import PDF, media_type_of
from herder.api.responses.shapes import Json, unsupported
from herder.core.request import MediaRef, Part, Text

_HINTS = frozenset({"annotations", "logprobs", "parsed", "cache_control", "prompt_cache_breakpoint"})
_PART_TYPES = (
    "input_text",
    "output_text",
    "input_image",
    "image_url",
    "input_video",
    "input_audio",
    "input_file",
)
_PAYLOADS = frozenset(
    {"text", "image_url", "video_url", "input_audio", "data", "file_data", "file_id", "file_url"}
)


def text_part(text: str, role: str) -> Json:
    if role == "assistant":
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {"type": "input_text", "text": text}


def is_part(value: object) -> bool:
    """Whether it has a type that no tool's own data is likely to have."""
    if type(value) is not dict or type(kind := value.get("type")) is not str:
        return False
    return kind.strip().lower() in _PART_TYPES and not _PAYLOADS.isdisjoint(value)


def read_content(item: Fields, key: str, role: str) -> list[Json]:
    content = item.take(key)
    if content is None:
        return []
    if type(content) is str:
        return [text_part(content, role)]
    if type(content) is not list:
        raise wrong_type(item.param(key), "a string or an array of content parts", content)
    return [
        text_part(value, role) if type(value) is str else _read_part(item.item(key, index, value), role)
        for index, value in enumerate(content)
    ]


def as_parts(content: str | list[Json]) -> list[Part]:
    return [Text(content)] if isinstance(content, str) else [_as_part(part) for part in content]


def _read_part(fields: Fields, role: str) -> Json:
    kind = fields.word("type") or "text"
    if kind in ("input_text", "output_text", "text"):
        part = text_part(fields.required("text", str), role)
    elif kind == "refusal":
        part = {"type": kind, "refusal": fields.required("refusal", str)}
    elif kind in ("input_image", "image_url"):
        part = {"type": "input_image", "detail": "auto", **_read_media(fields, "image_url")}
    elif kind == "input_video":
        part = {"type": kind, **_read_media(fields, "video_url")}
    elif kind == "input_audio":
        audio = fields.child(kind) or fields
        sound = {"data": audio.required("data", str), "format": audio.word("format") or "wav"}
        part = {"type": kind, kind: sound}
    elif kind == "input_file":
        part = _read_file(fields)
    else:
        raise unsupported(fields.param("type"), f"there is no content part of type {quoted(kind)}")
    fields.close(_HINTS)
    return part


def _read_media(fields: Fields, key: str) -> Json:
    source = fields.child(key) if type(fields.values.get(key)) is dict else None
    url = source.required("url", str).strip() if source else _read_url(fields, key)
    return {key: url, **(read_part_options(fields, source) or {})}


def _options_of(part: Json) -> Json | None:
    return {name: value for name, value in part.items() if name in PART_OPTIONS and value != "auto"} or None


def _read_url(fields: Fields, key: str) -> str:
    if not fields.has(key) and fields.has("file_id"):
        raise unsupported(fields.param("file_id"), f"this server stores no files, so send '{key}'")
    if type(fields.values.get(key)) is dict:
        return fields.required_child(key).required("url", str).strip()
    return fields.required(key, str).strip()


def _read_file(fields: Fields) -> Json:
    if not fields.has("file_data") and fields.has("file_url"):
        raise unsupported(fields.param("file_url"), "files are not fetched, so send 'file_data'")
    data, name = _read_url(fields, "file_data"), fields.optional("filename", str) or ""
    if not data.startswith("data:"):
        data = f"data:{media_type_of(name)};base64,{data}"
    try:
        refused = _refused_type(data)
    except ValueError:
        raise invalid(
            fields.param("file_data"), "expected UTF-8 text, an image, audio or video, in base64"
        ) from None
    if refused:
        what = f"a file may be text, an image, audio or video, but not {refused}"
        raise unsupported(fields.param("file_data"), what)
    return {"type": "input_file", "filename": name, "file_data": data}


def _refused_type(url: str) -> str | None:
    """Text comes under many types, so the content decides. Raises `ValueError` if that is not UTF-8."""
    if _media_in(url):
        return None
    content = _content_of(url)
    if _declared_type(url) == PDF or content.startswith(b"%PDF-"):
        return quoted(PDF)
    return "binary data" if "\0" in content.decode() else None


def _as_part(part: Json) -> Part:
    match part["type"]:
        case "input_image":
            return MediaRef("image", part["image_url"], _options_of(part))
        case "input_video":
            return MediaRef("video", part["video_url"], _options_of(part))
        case "input_audio":
            return MediaRef("audio", "data:audio/{format};base64,{data}".format_map(part["input_audio"]))
        case "input_file":
            return _file_as_part(part)
        case "refusal":
            return Text(part["refusal"])
    return Text(part["text"])


def _file_as_part(part: Json) -> Part:
    if media := _media_in(part["file_data"]):
        return media
    text = _content_of(part["file_data"]).decode("utf-8-sig")
    return Text(f"{part['filename']}:\n{text}" if part["filename"] else text)


def _declared_type(url: str) -> str:
    return url.partition(",")[0].removeprefix("data:").partition(";")[0].lower()


def _media_in(url: str) -> MediaRef | None:
    media_type = _declared_type(url)
    for modality in ("image", "video", "audio"):
        if media_type.startswith(modality + "/"):
            return MediaRef(modality, url)
    return None


def _content_of(url: str) -> bytes:
    head, _, data = url.partition(",")
    content = unquote_to_bytes(data)
    if not head.lower().endswith(";base64"):
        return content
    # Unless it validates, the decoder drops what it does not know, and the rest reads as other text.
    letters = b"".join(content.split()).rstrip(b"=")
    return base64.b64decode(letters + b"=" * (-len(letters) % 4), b"-_", validate=True)
