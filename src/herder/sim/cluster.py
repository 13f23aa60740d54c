"""Many simulated workers in one process, built from the settings of `herder sim`."""

import math
import random
import ssl
from collections.abc import Callable

from msgspec import structs

from herder.core.errors import SetupError
from herder.core.paths import user_path
from herder.settings.sim import SimSettings
from herder.sim.engine import EngineModel
from herder.sim.fabric import Fabric
from herder.sim.script import Failure
from herder.sim.spec import VISION
from herder.sim.worker import SimWorker

LAST_PORT = 65535
RUNTIMES = {"http": ("vllm", "sglang"), "zmq": ("vllm", "tokenspeed")}


def build_workers(settings: SimSettings) -> list[SimWorker]:
    _check(settings)
    template, tls = _read_template(settings.chat_template), _tls_files(settings)
    workers, fabric = [], Fabric()
    for number in range(settings.workers):
        worker = SimWorker(
            settings.protocol,
            model=settings.served_model_name,
            host=settings.host,
            port=settings.base_port and settings.base_port + number,
            engine=engine_model(settings),
            context_length=settings.context_length,
            tokenizer=settings.tokenizer_path,
            chat_template=template,
            tls=tls,
            kept_calls=0,
            kv_events=settings.kv_events,
            pushes_load=settings.push_load,
            vision=settings.vision and structs.replace(VISION, dtype=settings.encoder_dtype),
            transport=settings,
            runtime=settings.runtime,
            role=settings.roles[number % len(settings.roles)] if settings.roles else "regular",
            fabric=fabric,
            ranks=settings.ranks,
            loras=settings.loras,
            api_key=settings.api_key,
        )
        worker.script.saboteur = _saboteur(settings, random.Random(f"{settings.seed}/{number}"))
        if settings.say is not None:
            worker.say(settings.say, times=None)
        if settings.first_token_delay_ms:
            worker.hold(seconds=settings.first_token_delay_ms / 1000)
        workers.append(worker)
    return workers


def engine_model(settings: SimSettings) -> EngineModel:
    return EngineModel(
        block_size=settings.block_size,
        cache_blocks=settings.cache_blocks,
        wait_for_blocks=settings.wait_for_blocks,
        max_running=settings.max_running,
        prefill_rate=settings.prefill_rate or math.inf,
        step=settings.step_ms / 1000,
        slowdown=settings.slowdown or math.inf,
        prefill_drag=settings.prefill_drag,
        warm_up=settings.warm_up_secs,
        warm_up_speedup=settings.warm_up_speedup,
    )


def _check(settings: SimSettings) -> None:
    if settings.base_port + settings.workers - 1 > LAST_PORT:
        raise SetupError(f"{settings.workers} workers from --base-port {settings.base_port} pass port 65535")
    if round(settings.error_rate + settings.die_rate + settings.end_rate, 9) > 1:
        raise SetupError("--error-rate, --die-rate and --end-rate add up to more than 1")
    if settings.protocol != "http" and (settings.api_key or settings.loras):
        raise SetupError("--api-key and --loras need --protocol http")
    if settings.runtime not in RUNTIMES.get(settings.protocol, (settings.runtime,)):
        raise SetupError(
            f"--protocol {settings.protocol} has only {' and '.join(RUNTIMES[settings.protocol])}"
        )


def _read_template(path: str | None) -> str | None:
    try:
        return None if path is None else user_path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"--chat-template {path} cannot be read: {error}") from error


def _tls_files(settings: SimSettings) -> tuple[str, str] | None:
    chain, key = settings.tls_cert_path, settings.tls_key_path
    if chain is None and key is None:
        return None
    if chain is None or key is None:
        raise SetupError("--tls-cert-path and --tls-key-path go together")
    chain, key = str(user_path(chain)), str(user_path(key))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, password="")
    except OSError as error:
        raise SetupError(f"{chain} and {key} are not a PEM certificate and its key: {error}") from error
    return chain, key


def _saboteur(settings: SimSettings, chance: random.Random) -> Callable[[], Failure | None]:
    failures = [
        Failure("status", status=settings.error_status),
        Failure("die", settings.fault_after),
        Failure("end", settings.fault_after),
        None,
    ]
    rates = [settings.error_rate, settings.die_rate, settings.end_rate]
    weights = [*rates, max(1 - sum(rates), 0)]
    return lambda: chance.choices(failures, weights)[0]
