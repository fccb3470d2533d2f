"""An object store in memory, for servers that cannot be run here and for their faults.

It speaks the XML API that S3 and Google Cloud Storage share, and has the one bucket `bucket`.
It checks who is asking, and no signature.
"""

import hashlib
import re
import secrets
import threading
import time
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

PAGE = 5


@dataclass
class Request:
    method: str
    bucket: str
    key: str
    query: dict[str, str]
    headers: Message
    body: bytes


@dataclass
class Object:
    data: bytes
    # Google promises that a generation is new, and not that it is higher.
    generation: int = field(default_factory=lambda: secrets.randbits(50) + 2)
    written: float = field(default_factory=time.monotonic)

    def __post_init__(self):
        self.etag = f'"{hashlib.sha1(self.data).hexdigest()}"'


def error(status, code):
    return status, {}, f"<Error><Code>{code}</Code></Error>".encode()


class S3(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.parts, self.lock = {}, {}, threading.Lock()
        self.fault = lambda request: None
        """Answers in the server's place, unless it gives None. A status of 0 hangs up."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def is_known(self, request):
        return "Credential=someone" in request.headers["Authorization"]

    def versions(self, found):
        return {"ETag": found.etag}

    def refuse_put(self, request, found):
        if request.headers["If-Match"] and not found:
            return error(404, "NoSuchKey")
        if found and (request.headers["If-None-Match"] or not self.matches(request, found)):
            return error(412, "PreconditionFailed")

    def matches(self, request, found):
        return request.headers["If-Match"] in (None, found.etag)

    def answer(self, request):
        if not self.is_known(request):
            return error(403, "AccessDenied")
        if request.bucket != "bucket":
            return error(404, "NoSuchBucket")
        if "uploads" in request.query or "uploadId" in request.query:
            return self.in_parts(request)
        if not request.key:
            return self.delete(request) if "delete" in request.query else self.list(request.query)
        found = self.objects.get(request.key)
        if request.method == "PUT":
            return self.refuse_put(request, found) or self.put(request.key, request.body)
        if found is None:
            return error(404, "NoSuchKey")
        if request.method == "DELETE":
            del self.objects[request.key]
            return 204, {}, b""
        headers = self.versions(found) | {"Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        if not (span := request.headers["Range"]):
            return 200, headers, found.data
        (first, last), size = map(int, re.findall(r"\d+", span)), len(found.data)
        if first >= size:
            return error(416, "InvalidRange")
        headers["Content-Range"] = f"bytes {first}-{min(last, size - 1)}/{size}"
        return 206, headers, found.data[first : last + 1]

    def put(self, key, data):
        self.objects[key] = Object(data)
        return 200, self.versions(self.objects[key]), b""

    def in_parts(self, request):
        if "uploads" in request.query:
            self.parts[upload := secrets.token_hex()] = {}
            return 200, {}, f"<Result><UploadId>{upload}</UploadId></Result>".encode()
        if (upload := request.query["uploadId"]) not in self.parts:
            return error(404, "NoSuchUpload")
        if request.method == "PUT":
            part = self.parts[upload][request.query["partNumber"]] = Object(request.body)
            return 200, {"ETag": part.etag}, b""
        parts = self.parts.pop(upload)
        if request.method == "DELETE":
            return 204, {}, b""
        numbers = re.findall(r"<PartNumber>(\d+)", request.body.decode())
        _, headers, _ = self.put(request.key, b"".join(parts[number].data for number in numbers))
        return 200, headers, f"<Result><ETag>{headers['ETag']}</ETag></Result>".encode()

    def list(self, query):
        prefix, after = query.get("prefix", ""), query.get("continuation-token", "")
        keys = sorted(key for key in self.objects if key.startswith(prefix) and key > after)
        rows = [
            f"<Contents><Key>{escape(key)}</Key><Size>{len(self.objects[key].data)}</Size>"
            "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
            for key in keys[:PAGE]
        ]
        if keys[PAGE:]:
            rows.append(f"<NextContinuationToken>{escape(keys[PAGE - 1])}</NextContinuationToken>")
        return 200, {}, f"<ListBucketResult>{''.join(rows)}</ListBucketResult>".encode()

    def delete(self, request):
        keys = re.findall("<Key>(.*?)</Key>", request.body.decode())
        for key in keys:
            self.objects.pop(key, None)
        rows = "".join(f"<Deleted><Key>{key}</Key></Deleted>" for key in keys)
        return 200, {}, f"<DeleteResult>{rows}</DeleteResult>".encode()


class Ceph(S3):
    def matches(self, request, found):
        return request.headers["If-Match"] in (None, found.etag.strip('"'))


class Google(S3):
    """It takes a bearer token, conditions a put only on the generation, and deletes keys singly."""

    seconds_between_writes = 0.0
    """Google allows one write a second to a name."""

    def is_known(self, request):
        return request.headers["Authorization"] == "Bearer someone"

    def versions(self, found):
        return {"ETag": found.etag, "x-goog-generation": found.generation}

    def refuse_put(self, request, found):
        wanted = request.headers["x-goog-if-generation-match"]
        if wanted is not None and not wanted.isdigit():
            return error(400, "InvalidArgument")
        if wanted is not None and int(wanted) != (found.generation if found else 0):
            return error(412, "PreconditionFailed")
        if found and time.monotonic() - found.written < self.seconds_between_writes:
            return error(429, "SlowDown")

    def delete(self, request):
        return error(400, "NotImplemented")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        url, host = urlsplit(self.path), self.headers["Host"]
        # A host with a name is in the virtual-hosted style, and has come to this server as a proxy.
        path = url.path[1:] if host.startswith("127.") else host.partition(".")[0] + url.path
        bucket, _, key = unquote(path).partition("/")
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        request = Request(self.command, bucket, key, query, self.headers, body)
        if (answer := self.server.fault(request)) is None:
            with self.server.lock:
                answer = self.server.answer(request)
        status, headers, body = answer
        if status == 0:
            self.close_connection = True
            return
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def log_message(self, *_):
        pass
