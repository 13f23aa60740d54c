"""An engine that tells all about itself in two calls."""

from abc import abstractmethod
from typing import Any

from herder.core.capabilities import EngineInfo
from herder.engines.grpc.service import GrpcEngine


class DescribedEngine(GrpcEngine):
    _info: EngineInfo
    """Set by `describe`, which is always the first call."""

    @abstractmethod
    def _read_info(self, model: Any, server: Any) -> EngineInfo: ...

    def _adopt(self, model: Any, server: Any) -> None:
        """Keeps what later requests depend on, beside `_info`."""

    async def describe(self) -> EngineInfo:
        self._info = await self._ask_info()
        self._remember_model(_identity(self._info))
        return self._info

    async def _model_identity(self) -> object:
        return _identity(await self._ask_info())

    async def _ask_info(self) -> EngineInfo:
        model = await self._ask("GetModelInfo", self.messages.GetModelInfoResponse)
        server = await self._ask("GetServerInfo", self.messages.GetServerInfoResponse)
        self._adopt(model, server)
        return self._read_info(model, server)


def _identity(info: EngineInfo) -> object:
    """Restarted with other flags, an engine may silently drop what it honoured before."""
    return info.models, info.tokenizer, info.capabilities, info.kv
