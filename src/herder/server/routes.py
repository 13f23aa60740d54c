"""The routes of the gateway's API."""

from herder.server.fleet_routes import fleet_routes
from herder.server.inference_routes import inference_routes
from herder.server.messages_routes import messages_routes
from herder.server.model_routes import model_routes
from herder.server.parse_routes import parse_routes
from herder.server.responses.background import Background
from herder.server.responses.conversations import conversation_routes
from herder.server.responses.routes import response_routes
from herder.server.services import Services
from herder.server.visit import Route
from herder.server.worker_routes import worker_routes


def api_routes(services: Services, background: Background) -> list[Route]:
    return [
        *inference_routes(services),
        *messages_routes(services),
        *response_routes(services, background),
        *conversation_routes(services),
        *model_routes(services),
        *worker_routes(services),
        *fleet_routes(services),
        *parse_routes(services.offload),
    ]
