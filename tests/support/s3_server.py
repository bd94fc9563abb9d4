"""A fake of the S3 calls that we make, on loopback. tests/cluster has a real server."""

import base64
import hashlib
import http.server
import threading
import zlib
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape


def _etag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


class _Handler(http.server.BaseHTTPRequestHandler):
    @property
    def _key(self):
        return unquote(urlsplit(self.path).path).lstrip("/").partition("/")[2]

    def do_PUT(self):
        """As the many stores that know none of AWS's newer checksums."""
        content = self.rfile.read(int(self.headers["Content-Length"]))
        if any("checksum" in name.lower() for name in self.headers):
            return self._send(400, b"<Error><Code>InvalidArgument</Code></Error>")
        self.server.objects[self._key] = content
        return self._send(200, b"")

    def do_GET(self):
        address, objects, key = urlsplit(self.path), self.server.objects, self._key
        if not (self.headers["Authorization"] or self.server.is_public) or not (key or self.server.may_list):
            self._send(403, b"<Error><Code>AccessDenied</Code></Error>")
        elif not key:
            prefix = parse_qs(address.query).get("prefix", [""])[0]
            items = "".join(
                f"<Contents><Key>{escape(name)}</Key><ETag>{_etag(content)}</ETag><Size>{len(content)}</Size></Contents>"
                for name, content in sorted(objects.items())
                if name.startswith(prefix)
            )
            self._send(200, f"<ListBucketResult><IsTruncated>false</IsTruncated>{items}</ListBucketResult>".encode())
        elif key not in objects:
            self._send(404, b"<Error><Code>NoSuchKey</Code></Error>")
        elif self.command == "HEAD":
            self._send(200, objects[key], ETag=_etag(objects[key]))
        elif self.headers["If-Match"] != _etag(objects[key]):
            self._send(412, b"<Error><Code>PreconditionFailed</Code></Error>")
        elif not self.headers["Range"]:
            self.server.sent.append(key)
            checksum = base64.b64encode(zlib.crc32(objects[key]).to_bytes(4)).decode()
            self.server.garbled -= (is_garbled := self.server.garbled > 0)
            self._send(200, objects[key][::-1] if is_garbled else objects[key], x_amz_checksum_crc32=checksum)
        elif (start := int(self.headers["Range"][6:-1])) >= len(objects[key]):
            self._send(416, b"<Error><Code>InvalidRange</Code></Error>")
        else:
            self.server.sent.append(key)
            self._send(206, objects[key][start:])

    do_HEAD = do_GET

    def _send(self, status, body, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class S3Server(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.sent = {}, []
        self.is_public, self.may_list, self.garbled = False, True, 0
        endpoint = f"http://127.0.0.1:{self.server_port}"
        self.variables = {"AWS_S3_ENDPOINT": endpoint, "AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
