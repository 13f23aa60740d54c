from herder.server.services import Services
from herder.server.visit import Route


def dashboard_routes(services: Services) -> list[Route]:
    return []
