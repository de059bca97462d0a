"""A lab of several servers on the double, for the tests of commands and of the web page."""

from tests.double.machine import GIB, Machine, memory
from tests.harness import Server, eventually

# This is markup to a browser and to rich, and has codes that a terminal would obey.
UNSAFE_NAME = "<img src=x>[red]\x1b]0;x\x07"


class Lab:
    """Three nodes: alpha has one free GPU of two, beta three of four, and gamma none of one."""

    def __init__(self, directory):
        self.machines, self.servers = {}, {}
        self._directory = directory
        for name, gpu_count, user in (("alpha", 2, "ada"), ("beta", 4, "ada"), ("gamma", 1, "bo")):
            machine = self.machines[name] = Machine(directory / name, gpu_count)
            (machine.directory / "etc").mkdir()
            (machine.directory / "etc/passwd").write_text(f"{user}:x:1000:1000::/:/bin/sh\n")
            gpu, size = machine.gpus[0], 10 * GIB * gpu_count
            gpu.memory, gpu.utilization = memory(used=size), (20 * gpu_count, 0)
            program = UNSAFE_NAME if name == "gamma" else "train"
            machine.add_process(gpu, program, used=size, sm_percent=50)
            machine.save()

    def start(self, name, *more_options):
        """Start a node's server, or start it again at the same address."""
        machine, log = self.machines[name], self._directory / f"{name}.log"
        address = self.servers[name].address if name in self.servers else "127.0.0.1:0"
        options = ("--listen", address, "--host-root", machine.directory, "--lease-grace", 0)
        self.servers[name] = Server(
            log, *options, *more_options, NODE_NAME=name, **machine.environment
        )

    def restart(self, name, *options):
        """Start a node's server again with more options, and wait for its first reading."""
        self.servers[name].stop()
        self.start(name, *options)
        self.servers[name].fresh()

    @property
    def addresses(self):
        return ",".join(server.address for server in self.servers.values())

    def __enter__(self):
        for name in self.machines:
            self.start(name)
        for server in self.servers.values():
            eventually(lambda server=server: server.fresh().gpus[0].processes[0].user)
        return self

    def __exit__(self, *_exception):
        for server in self.servers.values():
            server.stop()
            assert "Traceback" not in server.log
