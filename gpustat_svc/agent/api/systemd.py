"""Tells systemd that the server is ready, for a unit with Type=notify."""

import logging
import os
import socket

log = logging.getLogger(__name__)


def notify_ready() -> None:
    """Send the message, if systemd waits for one. The protocol is in sd_notify(3)."""
    if not (path := os.environ.get("NOTIFY_SOCKET")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as channel:
            channel.sendto(b"READY=1", f"\0{path[1:]}" if path[0] == "@" else path)
    except OSError as error:
        log.warning("Cannot tell systemd that the server is ready: %s.", error.strerror)
