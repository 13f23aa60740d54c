"""Runs inside vLLM's own environment, and lets its gRPC server pull tensors by RDMA."""


def register() -> None:
    """vLLM calls this in each of its processes, perhaps twice. It does nothing unless RDMA is wanted."""
    import os

    from herder.settings.transport import TransportSettings

    settings = TransportSettings.from_variables(os.environ)
    if settings.wants_rdma:
        from herder.vllm_plugin.servicer import install

        install(settings)
