"""Stands in for llm-d's endpoint picker: it takes that program's flags and files, and picks the endpoints in turn."""

import argparse
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from envoy.service.ext_proc.v3 import external_processor_pb2 as messages
from envoy.service.ext_proc.v3 import external_processor_pb2_grpc as service

parser = argparse.ArgumentParser()
parser.add_argument("--config-file", type=Path)
parser.add_argument("--grpc-port")
args, _ = parser.parse_known_args()
discovery = json.loads(args.config_file.read_text())["plugins"][0]
endpoints = json.loads(Path(discovery["parameters"]["path"]).read_text())["endpoints"]
turns = itertools.cycle(f"{each['address']}:{each['port']}" for each in endpoints)


class Picker(service.ExternalProcessorServicer):
    def Process(self, requests, context):
        for request in requests:
            kind, reply = request.WhichOneof("request"), messages.ProcessingResponse()
            part = getattr(reply, kind)
            part.SetInParent()
            if kind == "request_headers":
                header = part.response.header_mutation.set_headers.add().header
                header.key, header.raw_value = "x-gateway-destination-endpoint", next(turns).encode()
            elif kind.endswith("body"):
                echo, body = part.response.body_mutation.streamed_response, getattr(request, kind)
                echo.body, echo.end_of_stream = body.body, body.end_of_stream
            yield reply


server = grpc.server(ThreadPoolExecutor(256))
service.add_ExternalProcessorServicer_to_server(Picker(), server)
server.add_insecure_port(f"127.0.0.1:{args.grpc_port}")
server.start()
server.wait_for_termination(600)
