"""Docker's health check: exit 0 if the ps-server in this container says that it is serving."""

import os
import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

address = f"127.0.0.1:{os.environ['PS_SERVER_HEALTH_PORT']}"
with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
    try:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 5)
    except grpc.RpcError as error:
        sys.exit(f"{address}: {error.details()}")
sys.exit(answer.status != answer.SERVING)
