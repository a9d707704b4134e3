"""A server for the ranks to run, and clients for it."""

import re
import socket
import urllib.request

from ...harness.waiting import PATIENCE_S

# It answers a request by its first line: `flood` without end, HTTP with its rank, and anything else
# with the rest of the request, but only once the client has closed its half.
SERVE = """%%spmd
import socket, socketserver, threading

class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        line = self.rfile.readline()
        if line.startswith(b"GET"):
            while self.rfile.readline().strip():
                pass
            self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\nrank %d" % rank)
        elif line == b"flood\\n":
            try:
                while True:
                    self.server.flooded += self.request.send(bytes(2**16))
            except OSError:
                self.server.floods_ended += 1
        elif line:
            self.wfile.write(self.rfile.read())

class Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size, flooded, floods_ended = True, 512, 0, 0

def serve(host="localhost", port=0):
    server = Server((host, port), Handler)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    return server
"""


def forward(notebook, line):
    """The local port."""
    said = notebook.run(f"%spmd_forward {line}").text
    return int(re.search(r"is at http://127\.0\.0\.1:(\d+)\n", said)[1])


def connect(port):
    return socket.create_connection(("127.0.0.1", port), PATIENCE_S)


def get(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}", timeout=PATIENCE_S) as response:
        return response.read().decode()


def echo(port, data):
    with connect(port) as connection, connection.makefile("rb") as reader:
        connection.sendall(b"echo\n" + data)
        connection.shutdown(socket.SHUT_WR)
        return reader.read()


def is_closed(port):
    try:
        connect(port).close()
    except ConnectionError:
        return True
    return False
