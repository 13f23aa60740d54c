"""Which models the fleet serves, and by which pools."""

from collections import defaultdict
from functools import partial
from itertools import count

from herder.core.errors import InvalidRequest, NotFound, SetupError, Unavailable
from herder.fleet.member import ANY_MODEL, Member
from herder.fleet.registry import Fleet
from herder.formats.base import ModelFormat
from herder.pipeline.format_loader import FormatLoader
from herder.pipeline.parser_choice import ParserChoice
from herder.pipeline.pool import Pool
from herder.pipeline.split.pool import SplitPool
from herder.settings.gateway import GatewaySettings

NAMES_SHOWN = 20
NAME_LENGTH_SHOWN = 200

PoolKey = tuple[str, ModelFormat | None, bool]
"""The model, the format if its workers take tokens, and whether they have roles."""


class Catalog:
    """Follows the fleet lazily, so that a burst of changes costs one rebuild."""

    def __init__(self, settings: GatewaySettings, fleet: Fleet, formats: FormatLoader) -> None:
        self._settings = settings
        self._fleet = fleet
        self._formats = formats
        self._parsers = ParserChoice(settings)
        self._flagged_aliases = dict(map(_parse_alias, settings.model_alias))
        self._version = -1
        self._aliases: dict[str, str] = {}
        self._pools: dict[PoolKey, Pool] = {}
        self._by_model: dict[str, list[Pool]] = {}
        self._turns = count()

    def names(self) -> dict[str, str]:
        """Every name that clients may ask for, with the model that it stands for."""
        self._refresh()
        aliases = {alias: model for alias, model in self._aliases.items() if model in self._by_model}
        return {model: model for model in self._by_model if model != ANY_MODEL} | aliases

    @property
    def takes_any_name(self) -> bool:
        return self._pools_of(ANY_MODEL) is not None

    def resolve(self, name: str | None) -> str:
        self._refresh()
        if name in self._by_model and name != ANY_MODEL:
            return name
        if (model := self._aliases.get(name or "")) in self._by_model:
            return model
        if self.takes_any_name:
            return self._unlisted(name)
        if not self._by_model:
            raise Unavailable("No worker has come up yet", code="no_models_available", retry_after=1)
        served = ", ".join(list(self._by_model)[:NAMES_SHOWN])
        if name is not None:
            message = f"The model {name[:NAME_LENGTH_SHOWN]!r} is not served here. These are: {served}"
            raise NotFound(message, code="model_not_found", param="model")
        base_models = {member.model for member in self._fleet.members.values() if member.names}
        if len(base_models) > 1:
            raise InvalidRequest(f"'model' is required, since several are served: {served}", param="model")
        return base_models.pop()

    def _unlisted(self, name: str | None) -> str:
        if name is None:
            raise InvalidRequest("'model' is required, since several are served", param="model")
        # A guess would send the prompt, and perhaps the client's key, to the wrong company.
        if sum(len(pool.members) for pool in self._by_model[ANY_MODEL]) > 1:
            message = (
                f"Several providers might have the model {name[:NAME_LENGTH_SHOWN]!r}. "
                "Register each with its `models`, or with a key that can list them"
            )
            raise NotFound(message, code="model_not_found", param="model")
        return self._aliases.get(name, name)

    def only_pool(self, model: str | None) -> list[Pool] | None:
        """The usual case of `pools`: a resolved name with one pool, which is up."""
        pools = self._by_model.get(model or "") if self._version == self._fleet.version else None
        return pools if pools and len(pools) == 1 and pools[0].available else None

    async def pools(self, model: str) -> list[Pool]:
        """In the order in which to try them. Each leads as often as it has available workers."""
        pools = self._pools_of(model)
        if pools is None and self.takes_any_name:
            model = ANY_MODEL
        if self._awaits_tokenizer(model):
            await self._fleet.wait_until(lambda: not self._awaits_tokenizer(model))
        pools = self._pools_of(model)
        if not pools:
            cause = (
                "has no worker"
                if pools is None
                else "has no worker that has answered and given its tokenizer"
            )
            raise Unavailable(f"The model {model!r} {cause}", code="no_available_workers", retry_after=1)
        if len(pools) == 1:
            return pools
        turn = next(self._turns) % (sum(len(pool.available) for pool in pools) or 1)
        for index, pool in enumerate(pools):
            turn -= len(pool.available)
            if turn < 0:
                return pools[index:] + pools[:index]
        return pools

    async def format_for(self, name: str | None) -> ModelFormat:
        """For work that needs the tokenizer alone. That of workers which take text is loaded on first use."""
        if added := self._formats.added.format_named(name):
            return self._parsers.applied(added, name or "")
        if self._formats.flagged and not self.names():
            return self._formats.flagged
        model = self.resolve(name)
        if added := self._formats.added.format_named(model):
            return self._parsers.applied(added, model)
        pools = await self.pools(model)
        if format := next((pool.format for pool in pools if pool.format), self._formats.flagged):
            return format
        return await self._formats.on_demand(next(iter(pools[0].members)))

    def unready_reason(self) -> str | None:
        self._refresh()
        must_split = self._settings.pd_disaggregation or self._settings.epd_disaggregation
        if any(pool.ready for (*_, split), pool in self._pools.items() if split or not must_split):
            return None
        waiting = any(
            member.available and member.worker.info.capabilities.takes_tokens
            for member in self._fleet.members.values()
            if not self._formats.format_of(member.worker)
        )
        return "tokenizer not yet registered" if waiting else "insufficient healthy workers"

    def _awaits_tokenizer(self, model: str) -> bool:
        pools = self._pools_of(model)
        return pools is not None and not any(pool.available for pool in pools) and self._formats.busy

    def _pools_of(self, model: str) -> list[Pool] | None:
        self._refresh()
        return self._by_model.get(model)

    def _refresh(self) -> None:
        if self._version == self._fleet.version:
            return
        self._version = self._fleet.version
        self._aliases = dict(self._flagged_aliases)
        self._by_model = {}
        self._parsers.follow(self._fleet.members.values())
        groups: dict[PoolKey, list[Member]] = defaultdict(list)
        encoders: dict[str, list[Member]] = defaultdict(list)
        for member in self._fleet.members.values():
            worker = member.worker
            self._aliases |= {alias: model.id for model in worker.spec.models for alias in model.aliases}
            takes_tokens = worker.info.capabilities.takes_tokens
            format = self._formats.format_of(worker) if takes_tokens else None
            for model in member.names:
                self._by_model.setdefault(model, [])
                if member.engine and worker.role == "encode":
                    encoders[model].append(member)
                elif member.engine and (format or not takes_tokens):
                    parsed = format and self._parsers.applied(format, model)
                    groups[model, parsed, worker.role != "regular"].append(member)
        _join_lanes(groups)
        for key in self._pools.keys() - groups.keys():
            self._pools.pop(key).fill([])
        for key, members in groups.items():
            model, format, split = key
            if key not in self._pools:
                kind = partial(SplitPool, settings=self._settings) if split else Pool
                self._pools[key] = kind(model, format, self._refresh)
            self._pools[key].fill(members + encoders[model] if split else members)
            self._by_model[model].append(self._pools[key])


def _join_lanes(groups: dict[PoolKey, list[Member]]) -> None:
    """A leg that takes text is given token ids where that is the only way to find it or another a partner."""

    def roles(members: list[Member]) -> set[str]:
        return {member.worker.role for member in members}

    for (model, format, split), members in list(groups.items()):
        texts = groups.get((model, None, True), []) if split and format else []
        if len(roles(texts)) < 2 or len(roles(members)) < 2:
            members.extend([each for each in texts if each.worker.info.capabilities.takes_jobs])


def _parse_alias(text: str) -> tuple[str, str]:
    alias, _, model = (part.strip() for part in text.partition("="))
    if not alias or not model:
        raise SetupError(f"--model-alias takes ALIAS=MODEL, not {text!r}")
    return alias, model
