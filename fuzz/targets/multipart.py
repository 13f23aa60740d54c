"""A form: its Content-Type on the first line, then its body. Setting one field must change no other."""

from herder.api.multipart import Form
from herder.core.errors import InvalidRequest

FIELDS = ("model", "prompt", "file")
_MODEL = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nwhisper\r\n'
_FILE = b"--b\r\ncontent-disposition: form-data; name=file; filename*=UTF-8''%C3%A9.wav\r\n\r\nRIFF\xff\r\n"
SEEDS = [
    b"multipart/form-data; boundary=b\n" + _MODEL + _FILE + b"--b--\r\n",
    b'Multipart/Form-Data; charset=utf-8; boundary="b"\npreamble\r\n' + _FILE + b"--b--",
]
WORDS = {_MODEL, b"\r\n", b"\r\n--b", b"--", b"; name", b"; boundary", b'"prompt"', b"*=", b"*0=", b"*1*="}
WORDS |= {b"utf-8''", b"utf-16''", b"idna''", b"%ff", b"%00", b"=?utf-8?q?a?=", b"\r\n\t", b'\\"'}


def _fields(form):
    def read(method, name):
        try:
            return method(name)
        except InvalidRequest as error:
            return error.message

    return {name: (read(form.size, name), read(form.text, name)) for name in FIELDS}


def check(data):
    content_type, _, body = data.partition(b"\n")
    try:
        form = Form(body, content_type.decode(errors="surrogateescape"))
        changed = form.with_text("model", "other")
    except InvalidRequest:
        return None
    assert _fields(Form(changed, form.content_type)) == _fields(form) | {"model": (5, "other")}
    return _fields(form)
