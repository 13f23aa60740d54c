"""What becomes of each flag of `smg launch` (1.13.0) that is not a setting of Herder's.

A setting of the same name wins over its entry here. In the table, `--a` is a switch, `--a=` takes one
value and `--a...` several; `--a=x|y` lists the values that ask for nothing, which are always accepted.
"""

from types import MappingProxyType
from typing import Literal

from herder.settings.gateway import GatewaySettings
from herder.settings.schema import ForeignFlag, settings_of

SMG_SPELLINGS = MappingProxyType({"--cache-match-threshold": "--cache-threshold"})

_ACCEPTED = (
    ("Herder always serves several models", "--enable-igw"),
    ("overload protection is on by default", "--worker-overload-protection"),
    ("the tokenizer cache is on by default", "--tokenizer-cache-enable-l1"),
)

_IGNORED = (
    (
        "cache_aware weighs cached tokens against each worker's backlog, and needs no tuning",
        """--cache-threshold= --balance-token-usage-threshold= --overload-token-usage-threshold=
        --overlap-decay= --selection-policy= --selection-temperature= --selection-accounting-ttl-ms=
        --worker-warmup-secs= --worker-warmup-share= --worker-warmup-blocks= --worker-warmup-thin-ratio=
        --worker-warmup-divert-every=""",
    ),
    (
        "Herder has one prefix index, which evicts as it fills",
        "--kv-index= --cache-index= --cache-boundaries= --cache-ttl-secs= --eviction-interval-secs=",
    ),
    ("--worker-stall-secs finds workers that have gone silent", "--worker-wedge-secs= --worker-stale-secs="),
    (
        "Herder probes a new worker at once, and again until it answers",
        "--worker-startup-delay= --worker-startup-check-interval=",
    ),
    ("changes to the fleet need no job queue", "--job-queue-capacity= --job-queue-concurrency="),
    ("Herder speaks HTTP/1.1 to HTTP workers", "--upstream-http2"),
    (
        "Herder reads each request whole, up to --max-payload-size",
        "--max-buffered-request-bytes= --stream-body-stall-timeout-secs=",
    ),
    (
        "the one tokenizer cache, sized by --tokenizer-cache-l1-max-memory, covers repeated prompts",
        "--tokenizer-cache-enable-l0 --tokenizer-cache-l0-max-entries= --tokenizer-cache-l0-max-memory=",
    ),
    ("Herder does not use jemalloc", "--jemalloc-prof-dir="),
    ("--policy chooses among the ranks that --dp-aware registers", "--dp-minimum-tokens-scheduler"),
    ("with --enable-trace, each request's media has a span", "--log-mm-timing"),
    ("the scheduler's metrics go by class, not by tenant", "--priority-scheduler-tenant-metric-top-n="),
)

_REFUSED = (
    (
        "Herder does not store history in Oracle; use --history-backend postgres, redis or sqlite",
        """--oracle-wallet-path= --oracle-tns-alias= --oracle-connect-descriptor= --oracle-username=
        --oracle-password= --oracle-external-auth --oracle-pool-min=1 --oracle-pool-max=16
        --oracle-pool-timeout-secs=30""",
    ),
    (
        "Herder does not run WebAssembly modules; use Python hooks, with --plugins",
        "--enable-wasm --storage-hook-wasm-path=",
    ),
    (
        "Herder has no RL routes; call the workers directly",
        "--enable-rl --rl-control-timeout-secs=600 --rl-fanout-concurrency=32",
    ),
    (
        "Herder has no gateway mesh; replicas share state through --state-url",
        """--enable-mesh --mesh-peer-urls... --router-selector... --mesh-tls-ca-cert= --mesh-tls-cert=
        --mesh-tls-key= --mesh-server-name= --mesh-host=0.0.0.0 --mesh-advertise-host= --mesh-port=39527""",
    ),
)


def foreign_flags(
    treatment: Literal["accepted", "ignored", "refused"], *groups: tuple[str, str]
) -> tuple[ForeignFlag, ...]:
    entries = []
    for reason, flags in groups:
        for written in flags.split():
            flag, takes_value, harmless = written.removesuffix("...").partition("=")
            many = written.endswith("...")
            entries.append(
                ForeignFlag(
                    flag=flag,
                    treatment=treatment,
                    reason=reason,
                    switch=not (many or takes_value),
                    many=many,
                    harmless=tuple(harmless.split("|")) if harmless else (),
                )
            )
    return tuple(entries)


SMG_FLAGS = (
    foreign_flags("accepted", *_ACCEPTED)
    + foreign_flags("ignored", *_IGNORED)
    + foreign_flags("refused", *_REFUSED)
)

SMG_SERVE_FLAGS = foreign_flags(
    "accepted", ("usage always holds the cached tokens", "--enable-token-usage-details")
) + foreign_flags(
    "refused",
    ("for vLLM's Rust servicer, set SMG_VLLM_SERVICER_IMPL=rust", "--servicer-impl=python"),
    ("the built-in engine runs a model on one device", "--tensor-parallel-size=1"),
)


def serve_spellings() -> dict[str, str]:
    """`smg serve` spells each of the gateway's flags `--router-NAME`."""
    flags = {entry.flag: entry.flag for entry in SMG_FLAGS} | SMG_SPELLINGS
    for entry in settings_of(GatewaySettings):
        flags |= dict.fromkeys((entry.flag, *entry.option.aliases), entry.flag)
    prefixed = {f"--router-{spelling[2:]}": flag for spelling, flag in flags.items()}
    return prefixed | SMG_SPELLINGS | {"--worker-startup-timeout": "--worker-startup-timeout-secs"}
