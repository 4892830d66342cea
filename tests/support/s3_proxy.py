"""A loopback proxy in front of the tests' own S3 server, which notes requests and misbehaves when told to."""

import http.client
from urllib.parse import unquote

from headrace.log import leases
from tests.support.stand_ins import JsonHandler, StandIn


class S3Proxy(StandIn):
    """A context manager. Each of `faults` is used up by the next request whose "METHOD /path" holds its text."""

    def __init__(self, s3):
        super().__init__(_Relay)
        self.s3, self.requests, self.faults = s3, [], []
        self.ignores_conditions = False
        self.outage = None
        """While this is a text, every request that holds it gets a 503."""
        self.options = s3.options | {"aws_endpoint_url": f"http://127.0.0.1:{self.server_port}"}

    def __exit__(self, *exception):
        self.faults.clear()
        leases.keep_up(linger=0)
        super().__exit__(*exception)

    def answer_with(self, status, error, *, to="", times=1):
        self.faults += [(to, (status, f"<Error>{error}</Error>".encode()))] * times

    def lose_request(self, *, to="", times=1):
        self.faults += [(to, "request")] * times

    def before(self, act, *, to):
        """Hold a request until `act` has returned."""
        self.faults.append((to, act))

    def lose_reply(self, *, to=""):
        self.faults.append((to, "reply"))


class _Relay(JsonHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, line = self.server, f"{self.command} {self.path}"
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append(f"COPY {self.path}" if "x-amz-copy-source" in self.headers else line)
        fault = next((each for each in proxy.faults if each[0] in line), None)
        if fault:
            proxy.faults.remove(fault)
        what = fault and fault[1]
        if callable(what):
            what()
            what = None
        if proxy.outage is not None and proxy.outage in line:
            what = (503, b"<Error><Code>ServiceUnavailable</Code></Error>")
        if isinstance(what, tuple):
            return self.reply(*what, {"Content-Length": len(what[1])})
        answer = None if what == "request" else self.forward(body)
        if what:
            self.close_connection = True
            return None
        return self.reply(*answer)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def forward(self, body):
        s3 = self.server.s3
        if self.server.ignores_conditions and self.command == "PUT":
            # The conditions are signed, so it takes a new request to leave them out.
            _, bucket, key = unquote(self.path).split("/", 2)
            etag = s3.client.put_object(Bucket=bucket, Key=key, Body=body)["ETag"]
            return 200, b"", {"ETag": etag, "Content-Length": 0}
        connection = http.client.HTTPConnection("127.0.0.1", s3.port)
        try:
            connection.request(self.command, self.path, body or None, dict(self.headers))
            answer = connection.getresponse()
            content, headers = answer.read(), dict(answer.headers)
        finally:
            connection.close()
        headers.pop("Transfer-Encoding", None)
        return answer.status, content, {"Content-Length": len(content)} | headers

    def reply(self, status, content, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)
