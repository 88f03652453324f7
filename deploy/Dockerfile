# ps-server, ps-inspect and ps-valkey, without torch. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t raw-embedding-streaming:0.3.0 .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/ps-server \
    && /opt/ps-server/bin/pip install --no-cache-dir -c requirements/dev.txt ".[valkey]"

FROM ${BASE}
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin ps \
    && install -d -o ps -g ps /data
COPY --from=build /opt/ps-server /opt/ps-server
# On this host the server refuses to start without TLS and authentication, or --insecure.
# Numba keeps its compiled loops in /tmp, since the root file system may be read-only.
ENV PATH=/opt/ps-server/bin:$PATH \
    NUMBA_CACHE_DIR=/tmp/numba \
    PS_SERVER_HOST=0.0.0.0 \
    PS_SERVER_PORT=50051 \
    PS_SERVER_HEALTH_PORT=50052 \
    PS_SERVER_METRICS_PORT=9464 \
    PS_SERVER_DATA_DIR=/data
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
VOLUME /data
EXPOSE 50051 50052 9464
COPY deploy/healthcheck.py /opt/ps-server/healthcheck.py
HEALTHCHECK --interval=15s --timeout=10s --start-period=5m \
    CMD ["python", "/opt/ps-server/healthcheck.py"]
ENTRYPOINT ["ps-server"]
