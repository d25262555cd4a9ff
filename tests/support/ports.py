import socket


def allocate_port():
    """The port is left in TIME_WAIT, so a server can bind it but the kernel does not allocate it again."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]
