"""The dashboard's routes. Its files are public, since they hold no data."""

from functools import partial
from pathlib import Path

from herder.core.errors import NotFound
from herder.server.dashboard.stats import stats_of
from herder.server.services import Services
from herder.server.visit import Access, Route, Visit

FOLDER = Path(__file__).with_name("static")
PAGE = "index.html"
CONTENT_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy allowed, the browser refuses every way of turning a string into markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
HEADERS = {
    "content-security-policy": "; ".join(POLICY),
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


def dashboard_routes(services: Services) -> list[Route]:
    files = {path.name: path.read_bytes() for path in FOLDER.iterdir() if path.suffix in CONTENT_TYPES}
    return [
        Route("GET", "/ui", partial(_file, files), Access.PUBLIC),
        Route("GET", "/ui/", _to_page, Access.PUBLIC),
        Route("GET", "/ui/static/{name}", partial(_file, files), Access.PUBLIC),
        Route("GET", "/ui/stats", partial(_stats, services), Access.ADMIN),
    ]


async def _file(files: dict[str, bytes], visit: Visit) -> None:
    name = visit.http.match_info.get("name", PAGE)
    if name not in files:
        raise NotFound(f"The dashboard has no file {name[:100]!r}", code="unknown_url")
    for header, value in HEADERS.items():
        visit.reply.add_header(header, value)
    visit.reply.send(files[name], 200, CONTENT_TYPES[Path(name).suffix])


async def _to_page(visit: Visit) -> None:
    """Relative, as all the page's links are, so that it works under a proxy's path prefix."""
    visit.reply.add_header("location", "../ui")
    visit.reply.send(b"", 307, "text/plain")


async def _stats(services: Services, visit: Visit) -> None:
    visit.json(stats_of(await services.meter.read()))
