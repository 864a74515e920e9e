"""An image registry on loopback that serves one small image, which holds no program."""

import gzip
import hashlib
import io
import json
import os
import platform
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_MANIFEST = "application/vnd.oci.image.manifest.v1+json"


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _documents():
    """By the last part of their paths."""
    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("noise")
        member.size = 2 << 20
        archive.addfile(member, io.BytesIO(os.urandom(member.size)))
    machine = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
    root = {"type": "layers", "diff_ids": [_digest(layer.getvalue())]}
    config = json.dumps({"os": "linux", "architecture": machine, "config": {}, "rootfs": root}).encode()
    packed = gzip.compress(layer.getvalue(), 1)

    def described(kind, data):
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": _digest(data), "size": len(data)}

    parts = {"config": described("config.v1+json", config), "layers": [described("layer.v1.tar+gzip", packed)]}
    manifest = json.dumps({"schemaVersion": 2, "mediaType": _MANIFEST, **parts}).encode()
    return {"v2": b"{}", "1": manifest, **{_digest(data): data for data in (manifest, config, packed)}}


@contextmanager
def served_image():
    """Its name."""
    documents = _documents()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = documents.get(self.path.rstrip("/").rpartition("/")[2], b"")
            self.send_response(200 if body else 404)
            self.send_header("Content-Type", _MANIFEST)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Docker-Content-Digest", _digest(body))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def parse_request(self):
            # A daemon tries TLS first, and needs a plain refusal.
            if self.raw_requestline.startswith(b"\x16"):
                self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
                return False
            return super().parse_request()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"127.0.0.1:{server.server_port}/flowcage-test-base:1"
        finally:
            server.shutdown()
