ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# Extras of pyproject.toml, with commas between them. `worker` adds the built-in engine, and so PyTorch.
ARG EXTRAS=postgres,redis,otel
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY src src
RUN python -m venv /opt/herder \
    && /opt/herder/bin/pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}"

FROM ${BASE}
RUN useradd --uid 10001 --user-group --create-home herder
COPY --from=build /opt/herder /opt/herder
ENV PATH=/opt/herder/bin:$PATH HOME=/home/herder HERDER_HOST=0.0.0.0 HERDER_PROMETHEUS_HOST=0.0.0.0
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /home/herder
EXPOSE 30000 29000
ENTRYPOINT ["herder"]
CMD ["launch"]
