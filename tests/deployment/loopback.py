"""HTTPS in front of a fake, since plain HTTP never asks for credentials."""

import os
import select
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


def make_certificate(folder):
    """A self-signed certificate for 127.0.0.1. Its key is beside it."""
    certificate = folder / "loopback.pem"
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=loopback -addext subjectAltName=IP:127.0.0.1"
    )
    files = ["-out", certificate, "-keyout", certificate.with_suffix(".key")]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    return certificate


@contextmanager
def over_https(endpoint, certificate, garbles=lambda data: False):
    """`garbles` sees each piece that passes, and says whether to send bytes that are no TLS in its place."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))

    def relay(client, *_):
        with (
            suppress(OSError),
            context.wrap_socket(client, server_side=True) as front,
            socket.create_connection(("127.0.0.1", urlsplit(endpoint).port)) as back,
        ):
            while data := (source := select.select([front, back], [], [])[0][0]).recv(65536):
                if garbles(data):
                    os.write(front.fileno(), bytes(100))
                    return
                (back if source is front else front).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"https://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
