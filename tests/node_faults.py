"""Gives a server's node a fault. A plain file stands in for the kernel log."""

SXID = "SXID_20034"
_LINE = "nvidia-nvswitch1: SXid (PCI:0000:c5:00.0): 20034, Fatal, Link 48 LTSSM Fault Up\n"


def kernel_log(machine):
    """Return the options with which a server reads the machine's kernel log."""
    (path := machine.directory / "kern.log").touch()
    return "--kernel-log", path


def raise_sxid(machine):
    """Log a fatal error of an NVSwitch."""
    with (machine.directory / "kern.log").open("a") as file:
        file.write(_LINE)


def node_codes(snapshot):
    return [condition.code for condition in snapshot.conditions]
