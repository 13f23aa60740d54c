"""The routes of the gateway's API."""

from herder.server.drain_watch import DrainWatch
from herder.server.engine_metrics import engine_metrics_route
from herder.server.fleet_routes import fleet_routes
from herder.server.health_routes import health_routes
from herder.server.inference_routes import inference_routes
from herder.server.messages_routes import messages_routes
from herder.server.model_routes import model_routes
from herder.server.openapi import openapi_route
from herder.server.parse_routes import parse_routes
from herder.server.profile_routes import profile_routes
from herder.server.realtime_routes import realtime_routes
from herder.server.relayed_routes import relayed_routes
from herder.server.responses.background import Background
from herder.server.responses.compact import compact_route
from herder.server.responses.conversations import conversation_routes
from herder.server.responses.routes import response_routes
from herder.server.responses.socket import socket_route
from herder.server.services import Services
from herder.server.tokenizer_routes import tokenizer_routes
from herder.server.visit import Route
from herder.server.worker_routes import worker_routes


def api_routes(services: Services, background: Background) -> list[Route]:
    """Called once, before the services start."""
    drain = DrainWatch(services.gate)
    routes = [
        *inference_routes(services),
        *relayed_routes(services),
        *realtime_routes(services, drain),
        *messages_routes(services),
        socket_route(services, drain),
        compact_route(services),
        *response_routes(services, background),
        *conversation_routes(services),
        *model_routes(services),
        *worker_routes(services),
        *fleet_routes(services),
        *parse_routes(services.offload),
        *tokenizer_routes(services),
        *profile_routes(services),
        engine_metrics_route(services),
    ]
    return [*routes, openapi_route(health_routes(services) + routes)]
