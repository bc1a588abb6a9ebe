"""A loopback proxy in front of a real server, which records requests and injects faults."""

import contextlib
import http.client
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Request(BaseHTTPRequestHandler):
    """One request. A fault is a function of it, which ends it in its own way or calls `forward`."""

    def do_GET(self):
        self.forward()

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.prompt = self.body["messages"][0]["content"]
        self.server.bodies.append(self.body)
        with contextlib.suppress(ConnectionError):
            self.server.fault(self)

    def ask_server(self):
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as connection:
            body = json.dumps(self.body) if self.command == "POST" else None
            headers = {"Authorization": self.headers["Authorization"]}
            connection.request(self.command, self.path, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def forward(self):
        self.reply(*self.ask_server())

    def reply(self, status, text, missing=0):
        """Answer with `text`, and then close as if `missing` more bytes had been lost."""
        self.send_response(status)
        self.send_header("Content-Length", str(len(text.encode()) + missing))
        self.send_header("Retry-After", "0.01")
        self.end_headers()
        self.wfile.write(text.encode())

    def hang(self):
        """Say nothing until the client gives up."""
        self.rfile.read(1)

    def log_message(self, *_):
        pass


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), Request)
        self.upstream = server.address.removeprefix("http://")
        self.endpoint = f"http://127.0.0.1:{self.server_port}/v1"
        self.bodies, self.fault = [], Request.forward
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def prompts(self):
        return [body["messages"][0]["content"] for body in self.bodies]
