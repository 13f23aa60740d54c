"""Which workers can serve one request together."""

from collections.abc import Collection, Iterable

from herder.core.errors import HerderError, Unsupported
from herder.core.media import Modality
from herder.fleet.worker import Worker


def pairs(prefill: Worker, decode: Worker) -> bool:
    return _mismatch(prefill, decode) is None


def feeds(encoder: Worker, prefill: Worker, modality: Modality) -> bool:
    gives, takes = encoder.info.capabilities, prefill.info.capabilities
    return modality in gives.encodes and takes.takes_embeddings and _difference(encoder, prefill) is None


def serves_alone(worker: Worker) -> bool:
    handoff = worker.info.capabilities.handoff
    return handoff is None or handoff.serves_alone


def kinds(workers: Iterable[Worker]) -> list[Worker]:
    """One of each set of workers that pair alike."""
    by_kind = {(w.info.capabilities, w.kv.role, w.kv.connector, w.kv.pairing_protocol): w for w in workers}
    return list(by_kind.values())


def pairing_objection(prefills: Collection[Worker], decodes: Collection[Worker]) -> str | None:
    """Why none of these could ever pair. A role that has no worker yet may still get one."""
    causes = [_mismatch(prefill, decode) for prefill in prefills for decode in decodes]
    return causes[0] if causes and all(causes) else None


def encoding_objection(
    encoders: Collection[Worker], prefills: Collection[Worker], modality: Modality
) -> HerderError | None:
    if not encoders or not prefills or any(feeds(e, p, modality) for e in encoders for p in prefills):
        return None
    encoder, prefill = next(iter(encoders)), next(iter(prefills))
    if not any(modality in each.info.capabilities.encodes for each in encoders):
        cause = f"{_named(encoder)} cannot encode {modality} input for another worker"
    elif not prefill.info.capabilities.takes_embeddings:
        cause = f"{_named(prefill)} cannot take embeddings from an encoder"
    else:
        cause = "the encoders are not of the prefill workers' kind"
    return Unsupported(f"{modality.capitalize()} 1 cannot be used: {cause}.", param="messages")


def _mismatch(prefill: Worker, decode: Worker) -> str | None:
    for worker in (prefill, decode):
        if worker.info.capabilities.handoff is None:
            return f"{_named(worker)} cannot hand a KV cache from prefill to decode"
        if worker.kv.role not in (None, worker.role):
            return f"a worker that is listed for {worker.role} was started as a {worker.kv.role} worker"
    ours, theirs = prefill.kv.connector, decode.kv.connector
    differ = ours and theirs and ours != theirs
    return _difference(prefill, decode) or (
        f"prefill has the connector {ours} and decode {theirs}" if differ else None
    )


def _difference(first: Worker, second: Worker) -> str | None:
    ours, theirs = first.info.capabilities.handoff, second.info.capabilities.handoff
    if ours is None or theirs is None or ours.family != theirs.family:
        return f"{_named(first)} cannot hand over to {_named(second)}"
    protocols = {first.kv.pairing_protocol, second.kv.pairing_protocol} - {None}
    return "their pairing protocols differ" if len(protocols) > 1 else None


def _named(worker: Worker) -> str:
    return f"{worker.info.runtime} over {worker.spec.connection_mode}"
