"""The workers that the settings list."""

from herder.core.errors import InvalidRequest
from herder.core.handoff import Role
from herder.engines.urls import parse_worker_url
from herder.fleet.spec import WorkerSpec
from herder.settings.gateway import GatewaySettings


def listed_workers(settings: GatewaySettings) -> list[WorkerSpec]:
    lists: dict[Role, tuple[str, ...]] = {
        "regular": settings.worker_urls,
        "encode": settings.encode,
        "prefill": settings.prefill,
        "decode": settings.decode,
    }
    specs: dict[str, WorkerSpec] = {}
    for role, words in lists.items():
        for spec in _read(role, words):
            if specs.setdefault(spec.url, spec).worker_type != role:
                raise InvalidRequest(f"{spec.url} is listed for {specs[spec.url].worker_type} and for {role}")
    return list(specs.values())


def _read(role: Role, words: tuple[str, ...]) -> list[WorkerSpec]:
    """URLs, each with an optional bootstrap port or `none` after it."""
    specs: list[WorkerSpec] = []
    after_url = False
    for word in words if role == "regular" else " ".join(words).split():
        if after_url and (word.isdecimal() or word.lower() == "none"):
            if word.isdecimal() and not 0 < int(word[:6]) < 65536:
                raise InvalidRequest(f"--{role} takes a bootstrap port from 1 to 65535, not {word[:20]}")
            specs[-1].bootstrap_port = int(word) if word.isdecimal() else None
            after_url = False
        else:
            specs.append(WorkerSpec(url=str(parse_worker_url(word)), worker_type=role))
            after_url = role in ("prefill", "encode")
    return specs
