"""How talking to an MCP server fails."""


class ServerFailure(Exception):
    """The message reaches clients and models, so it holds no URL, header or command."""


class Disconnected(ServerFailure):
    """The session is over, and the server may have acted on the request."""


class Undelivered(Disconnected):
    """The session is over, and the request is known not to have been acted on."""
