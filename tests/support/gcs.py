"""A stand-in for Google Cloud Storage's XML API, with one bucket. It has not met the real service."""

import base64
import hashlib
import itertools
import json
import threading
import uuid
from datetime import UTC, datetime
from email.utils import format_datetime
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.stand_ins import JsonHandler, StandIn

ACCOUNT = "headrace@example.invalid"
_PAGE = 50


class Blob(NamedTuple):
    content: bytes
    generation: int
    modified: datetime
    metadata: dict

    @property
    def etag(self):
        return f'"{hashlib.md5(self.content).hexdigest()}"'


class Gcs(StandIn):
    """A context manager. `options` hold a service account's key, which signs its own tokens."""

    def __init__(self):
        super().__init__(_Handler)
        self.blobs, self.uploads = {}, {}
        self.lock, self.generations = threading.Lock(), itertools.count(1)
        self._pem = rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        self.options = self.options_of(ACCOUNT)

    def options_of(self, account):
        key = {"private_key": self._pem.decode(), "private_key_id": "1", "client_email": account}
        return {
            "google_service_account_key": json.dumps(key),
            "google_endpoint_url": f"http://127.0.0.1:{self.server_port}",
        }

    def url(self):
        return f"gs://lake/{uuid.uuid4().hex[:12]}"


class _Handler(JsonHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        path, _, query = self.path.partition("?")
        bucket, _, key = unquote(path).removeprefix("/").partition("/")
        self.query = dict(parse_qsl(query, keep_blank_values=True))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            if self._account() != ACCOUNT:
                self.fail(403, "AccessDenied")
            elif bucket != "lake":
                self.fail(404, "NoSuchBucket")
            elif not key:
                self.list()
            elif "uploads" in self.query or "uploadId" in self.query:
                self.upload(key)
            elif self.command == "PUT":
                self.put(key, self.body)
            elif key not in self.server.blobs:
                self.fail(404, "NoSuchKey")
            elif self.command == "DELETE":
                del self.server.blobs[key]
                self.reply(204)
            else:
                self.get(self.server.blobs[key])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def _account(self):
        claims = self.headers.get("Authorization", "..").split(".")[1]
        return claims and json.loads(base64.urlsafe_b64decode(f"{claims}=="))["iss"]

    def put(self, key, content):
        present = self.server.blobs[key].generation if key in self.server.blobs else 0
        if int(self.headers.get("x-goog-if-generation-match", present)) != present:
            return self.fail(412, "PreconditionFailed")
        metadata = {name: value for name, value in self.headers.items() if name.startswith("x-goog-meta-")}
        blob = Blob(content, next(self.server.generations), datetime.now(UTC), metadata)
        self.server.blobs[key] = blob
        done = f"<CompleteMultipartUploadResult><ETag>{blob.etag}</ETag></CompleteMultipartUploadResult>"
        return self.reply(200, done.encode() if self.command == "POST" else b"", _described(blob))

    def upload(self, key):
        uploads = self.server.uploads
        if "uploads" in self.query:
            uploads[upload := uuid.uuid4().hex] = {}
            begun = f"<InitiateMultipartUploadResult><UploadId>{upload}</UploadId></InitiateMultipartUploadResult>"
            self.reply(200, begun.encode())
        elif self.command == "PUT":
            uploads[self.query["uploadId"]][int(self.query["partNumber"])] = self.body
            self.reply(200, headers={"ETag": '"part"'})
        else:
            self.put(key, b"".join(part for _, part in sorted(uploads.pop(self.query["uploadId"]).items())))

    def get(self, blob):
        if self.headers.get("If-Match", blob.etag) != blob.etag:
            return self.fail(412, "PreconditionFailed")
        if "Range" not in self.headers:
            return self.reply(200, blob.content, _described(blob))
        size, (first, last) = len(blob.content), self.headers["Range"].removeprefix("bytes=").split("-")
        start = int(first) if first else max(0, size - int(last))
        end = min(int(last) + 1, size) if first and last else size
        if start >= size:
            return self.fail(416, "InvalidRange")
        extent = {"Content-Range": f"bytes {start}-{end - 1}/{size}"}
        return self.reply(206, blob.content[start:end], _described(blob) | extent)

    def list(self):
        prefix, entries = self.query.get("prefix", ""), {}
        for key, blob in self.server.blobs.items():
            folder, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix) and slash and "delimiter" in self.query:
                name = f"{prefix}{folder}/"
                entries[name] = f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>"
            elif key.startswith(prefix):
                entries[key] = (
                    f"<Contents><Key>{escape(key)}</Key><Size>{len(blob.content)}</Size>"
                    f"<ETag>{escape(blob.etag)}</ETag>"
                    f"<LastModified>{blob.modified.isoformat()}</LastModified></Contents>"
                )
        after = self.query.get("continuation-token") or self.query.get("start-after", "")
        names = sorted(name for name in entries if name > after)
        listed = sorted((entries[name] for name in names[:_PAGE]), key=lambda entry: entry[:4])
        if len(names) > _PAGE:
            listed.append(f"<NextContinuationToken>{escape(names[_PAGE - 1])}</NextContinuationToken>")
        self.reply(200, f"<ListBucketResult>{''.join(listed)}</ListBucketResult>".encode())

    def fail(self, status, code):
        self.reply(status, f"<Error><Code>{code}</Code></Error>".encode())

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _described(blob):
    modified = format_datetime(blob.modified, usegmt=True)
    return {
        "ETag": blob.etag,
        "Last-Modified": modified,
        "x-goog-generation": blob.generation,
        **blob.metadata,
    }
