"""Servers that are reached at another address than they listen on. test_private_links.py has real NAT."""

import contextlib
import socket
import socketserver
import threading

from rig import PACELINE, PROBE, ProcessTest, free_port


def pass_on(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


class TestAdvertising(ProcessTest):
    def forwarder_to(self, address):
        """Returns its own address, and a list with an entry for each connection."""
        connections = []

        class Forward(socketserver.BaseRequestHandler):
            def handle(self):
                connections.append(self.client_address)
                with socket.create_connection(address) as far:
                    threading.Thread(target=pass_on, args=(self.request, far), daemon=True).start()
                    pass_on(far, self.request)

        server = self.cleanups.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward))
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.cleanups.callback(server.shutdown)
        return f"127.0.0.1:{server.server_address[1]}", connections

    def train(self, address):
        self.finish(self.start(PROBE, "tcp", "traffic", address, 4096, 4, 3))

    def test_a_shard_is_reached_through_a_port_forwarder(self):
        servers, address = self.serve("--local-shards", 0)
        port = free_port()
        outside, connections = self.forwarder_to(("127.0.0.2", port))
        flags = ("--coordinator", address, "--address", f"127.0.0.2:{port}", "--advertise", outside)
        shard = self.start(PACELINE, "serve", "--shard", 0, *flags)
        self.train(address)
        self.finish(shard)
        self.finish(servers)
        assert len(connections) == 1

    def test_each_listener_advertises_its_own_port_though_the_first_is_busy(self):
        with socket.create_server(("127.0.0.3", 0)) as busy:
            first = busy.getsockname()[1]
            servers, address = self.serve("--address", "127.0.0.3", "--advertise", f"127.0.0.3:{first}", "--shards", 2)
            assert first < int(address.rpartition(":")[2]) < first + 64
            self.train(address)
            self.finish(servers)

    def test_an_address_that_nobody_could_dial_is_refused(self):
        for text in ("0.0.0.0", ":7100", "http://node", "node:65535"):
            assert f"'{text}'" in self.finish(self.start(PACELINE, "serve", "--advertise", text), 2)[1]
