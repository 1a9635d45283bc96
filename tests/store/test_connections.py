"""S3 as the AWS files describe it, and connections that break off."""

import contextlib
import datetime
import functools
import http.server
import ipaddress
import os
import select
import socket
import socketserver
import ssl
import threading

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from tune_sr import InputError
from tune_sr.backends.ray.credentials import credentials
from tune_sr.store.files import StorageError
from tune_sr.store.run import Run, open_files
from tune_sr.support import remote
from tune_sr.support.s3 import s3_client

CONTENT = np.random.default_rng(0).bytes(300_000)


@contextlib.contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to a port. For each number in `cuts`, one ends after that many bytes."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.cuts, self.connections, self._target = self.server_address[1], [], 0, port

    def finish_request(self, client, _):
        self.connections += 1
        passed = 0
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._target)) as server:
            while data := (source := select.select([client, server], [], [])[0][0]).recv(4096):
                passed += len(data) * (source is server)
                if self.cuts and passed > self.cuts[0]:
                    self.cuts.pop(0)
                    return
                (client if source is server else server).sendall(data)


def write_certificate(path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(private + certificate.public_bytes(pem))


@pytest.fixture
def storage(tmp_path, monkeypatch):
    """S3 over TLS behind a relay, of which only a profile in the AWS files tells."""
    look_up = socket.getaddrinfo

    def on_loopback(host, *arguments, **keys):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **keys)

    monkeypatch.setattr(socket, "getaddrinfo", on_loopback)
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    write_certificate(tmp_path / "test.pem")
    context, moto = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), DomainDispatcherApplication(create_backend_app)
    context.load_cert_chain(tmp_path / "test.pem")

    def answer(request, respond):
        relay.signatures.add(request.get("HTTP_AUTHORIZATION", "").partition("/s3/")[0].split("/")[-1])
        return moto(request, respond)

    server = make_server("127.0.0.1", 0, answer, threaded=True, ssl_context=context)
    with serving(server), serving(Relay(server.port)) as relay:
        relay.signatures = set()
        (tmp_path / "config").write_text(
            f"[profile lab]\nregion = eu-west-3\nendpoint_url = https://127.0.0.1:{relay.port}\n"
            f"ca_bundle = {tmp_path / 'test.pem'}\n"
        )
        (tmp_path / "keys").write_text("[lab]\naws_access_key_id = a\naws_secret_access_key = b\n")
        settings = {"CONFIG_FILE": tmp_path / "config", "SHARED_CREDENTIALS_FILE": tmp_path / "keys"}
        for name, value in (settings | {"PROFILE": "lab", "EC2_METADATA_DISABLED": "true"}).items():
            monkeypatch.setenv(f"AWS_{name}", str(value))
        client = s3_client({})
        with contextlib.suppress(client.exceptions.BucketAlreadyOwnedByYou):
            client.create_bucket(Bucket="lab", CreateBucketConfiguration={"LocationConstraint": "eu-west-3"})
        for name in ("data/a.bin", "data/more/b.bin"):
            client.put_object(Bucket="lab", Key=name, Body=CONTENT, ACL="public-read")
        yield relay


def fetch(url):
    with remote.open_url(url) as file:
        return file.read()


def test_data_runs_and_other_nodes_follow_a_profile(storage):
    assert remote.matching("s3://lab/data/*.bin") == ["s3://lab/data/a.bin"]
    assert fetch("s3://lab/data/a.bin") == open_files("s3://lab/data").read("a.bin") == CONTENT
    assert storage.signatures == {"eu-west-3"}
    place = {"AWS_DEFAULT_REGION": "eu-west-3", "AWS_ENDPOINT_URL": f"https://127.0.0.1:{storage.port}"}
    assert credentials(Run("s3://lab/run")) == place


def test_public_data_needs_no_keys_and_a_wrong_profile_is_named(storage, tmp_path, monkeypatch):
    (tmp_path / "keys").unlink()
    assert fetch("s3://lab/data/a.bin") == CONTENT
    monkeypatch.setenv("AWS_PROFILE", "lap")
    with pytest.raises(InputError, match="lap"):
        fetch("s3://lab/data/a.bin")


def test_tls_that_drops_in_the_handshake_or_in_the_body_is_retried(storage):
    for read in (lambda: fetch("s3://lab/data/a.bin"), lambda: open_files("s3://lab/data").read("a.bin")):
        storage.cuts = [0, 100_000]
        assert read() == CONTENT and not storage.cuts


def test_a_certificate_that_is_not_trusted_is_refused_at_once(storage, tmp_path):
    write_certificate(tmp_path / "test.pem")
    storage.connections = 0
    with pytest.raises(StorageError, match="CERTIFICATE_VERIFY_FAILED"):
        open_files("s3://lab/data").read("a.bin")
    assert storage.connections == 1


def test_a_web_server_that_drops_connections_is_asked_again(tmp_path):
    (tmp_path / "a.bin").write_bytes(CONTENT)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    with serving(server), serving(Relay(server.server_port)) as relay:
        relay.cuts = [0, 0, 0, 0, 0, 280_000, 280_000]
        assert fetch(f"http://127.0.0.1:{relay.port}/a.bin") == CONTENT and not relay.cuts
