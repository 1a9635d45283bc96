"""moto's S3 on loopback, behind faults that can be ordered."""

import logging
import re
import socket
import threading
import time

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

SECRET = "a-secret-that-must-not-leak"


class FlakyS3:
    def __init__(self):
        self.requests = []
        self.denied = None  # a pattern of the paths that may not be written
        self._down_until, self._drops = 0.0, False
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.variables = {
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._server.port}",
        }
        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def new_bucket(self):
        """`variables` must be in the environment."""
        self.bucket = boto3.Session().resource("s3").create_bucket(Bucket="runs")
        self.bucket.objects.all().delete()

    def down(self, seconds, *, drops=False):
        """It answers 503, or drops each connection."""
        self._down_until, self._drops = time.monotonic() + seconds, drops

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, request, respond):
        method, path = request["REQUEST_METHOD"], request["PATH_INFO"]
        self.requests.append(method)
        if time.monotonic() < self._down_until:
            if self._drops:
                request["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            status, code = "503 Service Unavailable", "SlowDown"
        elif self.denied and method == "PUT" and re.search(self.denied, path):
            status, code = "403 Forbidden", "AccessDenied"
        else:
            return self._moto(request, respond)
        respond(status, [])
        return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
