"""Who runs the tools of a request that could also be relayed."""

from typing import Protocol

from herder.core.request import Request
from herder.core.tool_servers import ToolEvents
from herder.server.services import Services


class ServingSink(Protocol):
    """The sink of a dialect whose request has `served` tools."""

    tool_events: ToolEvents


def leave_unhosted_to_workers(services: Services, request: Request) -> None:
    """A provider may have a hosted tool that the gateway lacks. Any other worker refuses it by name."""
    if request.served and (
        lacking := [each for each in request.served.hosted if not services.tools.hosts(each)]
    ):
        request.relay_only += tuple(tool.param for tool in lacking)
        request.served = None
