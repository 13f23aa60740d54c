"""A database's URL holds its password, so no message quotes any part of it."""

from urllib.parse import urlsplit

from herder.core.errors import SetupError


def check_url(url: str, flag: str, *schemes: str) -> None:
    """A bare `/`, `?` or `#` in a password would turn the rest of it into a host or a database's name."""
    try:
        parts = urlsplit(url)
    except ValueError:
        raise bad_url(flag, schemes[0]) from None
    if parts.scheme not in schemes or (":" in parts.netloc and "@" in url and "@" not in parts.netloc):
        raise bad_url(flag, schemes[0])


def bad_url(flag: str, scheme: str) -> SetupError:
    return SetupError(
        f"{flag} is not a URL of the form {scheme}://USER:PASSWORD@HOST:PORT/DATABASE; "
        "write special characters in the password as %XX"
    )
