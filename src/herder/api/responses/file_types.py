"""What a file's name says of it. The host's own table varies, and takes source code for other things."""

PDF = "application/pdf"
_ENDINGS = {
    PDF: "pdf",
    "audio/aac": "aac",
    "audio/aiff": "aif aiff",
    "audio/flac": "flac",
    "audio/mp4": "m4a",
    "audio/mpeg": "mp3 mpga",
    "audio/ogg": "oga ogg opus",
    "audio/wav": "wav",
    "image/avif": "avif",
    "image/bmp": "bmp",
    "image/gif": "gif",
    "image/heic": "heic heif",
    "image/jpeg": "jfif jpeg jpg",
    "image/png": "png",
    "image/tiff": "tif tiff",
    "image/webp": "webp",
    "video/mp4": "m4v mp4",
    "video/mpeg": "mpeg mpg",
    "video/quicktime": "mov",
    "video/webm": "webm",
    "video/x-matroska": "mkv",
    "video/x-msvideo": "avi",
}
_TYPES = {ending: media_type for media_type, endings in _ENDINGS.items() for ending in endings.split()}


def media_type_of(name: str) -> str:
    _, dot, ending = name.strip().lower().rpartition(".")
    return _TYPES.get(ending if dot else "", "text/plain")
