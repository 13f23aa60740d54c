import pytest

from herder.engines.providers import provider_of
from herder.engines.urls import parse_worker_url


@pytest.mark.parametrize(
    ("url", "named", "runtime", "backend", "provider"),
    [
        ("https://API.OpenAI.com/v1", None, None, None, "openai"),
        ("https://api.anthropic.com", None, "external", "openai", "anthropic"),
        ("https://api.x.ai", None, None, "vllm", "openai"),
        ("https://generativelanguage.googleapis.com/v1beta/openai/", None, None, None, "openai"),
        ("https://max.ai", None, None, None, None),
        ("https://openai.com.example", None, None, None, None),
        ("http://proxy", "anthropic", None, None, "anthropic"),
        ("http://proxy", "xai", None, None, "openai"),
        ("http://proxy", None, "external", None, "openai"),
        ("http://proxy", None, None, "anthropic", "anthropic"),
        ("http://engine", None, "vllm", "openai", None),
        ("grpc://engine", None, None, "openai", None),
    ],
)
def test_which_workers_are_providers(url, named, runtime, backend, provider):
    assert provider_of(parse_worker_url(url), named, runtime, backend) == provider
