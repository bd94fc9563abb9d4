"""A fake of the two S3 calls that mirroring makes, on loopback. tests/cluster has a real server."""

import hashlib
import http.server
import threading
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape


def _etag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        address, objects = urlsplit(self.path), self.server.objects
        key = unquote(address.path).lstrip("/").partition("/")[2]
        if not key:
            prefix = parse_qs(address.query).get("prefix", [""])[0]
            items = "".join(
                f"<Contents><Key>{escape(name)}</Key><ETag>{_etag(content)}</ETag><Size>{len(content)}</Size></Contents>"
                for name, content in sorted(objects.items())
                if name.startswith(prefix)
            )
            self._send(200, f"<ListBucketResult><IsTruncated>false</IsTruncated>{items}</ListBucketResult>".encode())
        elif key not in objects:
            self._send(404, b"<Error><Code>NoSuchKey</Code></Error>")
        elif self.headers["If-Match"] != _etag(objects[key]):
            self._send(412, b"<Error><Code>PreconditionFailed</Code></Error>")
        elif (start := int(self.headers["Range"][6:-1])) >= len(objects[key]):
            self._send(416, b"<Error><Code>InvalidRange</Code></Error>")
        else:
            self.server.sent.append(key)
            self._send(206, objects[key][start:])

    def _send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class S3Server(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.sent = {}, []
        endpoint = f"http://127.0.0.1:{self.server_port}"
        self.variables = {"AWS_S3_ENDPOINT": endpoint, "AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
