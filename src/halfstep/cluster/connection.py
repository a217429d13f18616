"""Joins a Ray cluster, or starts a private one, and leaves the process as it found it."""

import importlib.util
import ipaddress
import logging
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from halfstep.errors import DeviceError, UsageError, how_to_install
from halfstep.runtime.target import allowed_cores

_REACH_S = 10.0
_CLIENT_PORT = 10001
_HTTP2_HELLO = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_HTTP2_SETTINGS = b"\x04"
_FORMS = "Give local, auto, HOST:PORT or ray://HOST:PORT."


@contextmanager
def connected(address: str) -> Iterator[None]:
    """A connection that the caller had already made is used, and left open."""
    place = None if address in ("local", "auto") else _host_and_port(address)
    if importlib.util.find_spec("ray") is None:
        raise UsageError(f"--ray needs Ray, which is not installed. {how_to_install('ray')}")
    if place:
        _reach(address, place)
    import ray

    with ExitStack() as undo:
        if not ray.is_initialized():
            _connect(address, place, undo)
        elif address not in ("auto", ray.get_runtime_context().gcs_address):
            raise UsageError(f"This process is already connected to Ray. Give ray='auto', not {address!r}.")
        yield


@contextmanager
def kept_to_this_machine() -> Iterator[None]:
    """Nodes started within listen on loopback alone, and contact nothing else.

    Even with the dashboard and usage statistics off, Ray's API server asks three clouds' metadata addresses where it
    runs. No option stops that, and tasks do not need the server, so it is never started.
    """
    from ray._private.node import Node

    with _on_loopback(), mock.patch.object(Node, "start_api_server"):
        yield


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Ray otherwise swaps a loopback address for the one that leads to a public name server."""
    from ray._private import ray_constants

    with (
        mock.patch.dict(os.environ, {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


def _connect(address: str, place: tuple[str, int] | None, undo: ExitStack) -> None:
    import ray

    if threading.current_thread() is threading.main_thread():
        undo.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
    try:
        with ExitStack() as starting:
            options = {}
            if address == "local":
                options = _private_node(undo)
                starting.enter_context(kept_to_this_machine())
            elif place and _is_loopback(place[0]):
                starting.enter_context(_on_loopback())
            undo.callback(ray.shutdown)
            ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False, **options)
    except Exception as error:
        said = " ".join(f"{error} {error.__cause__ or ''}".partition("Traceback")[0].split())
        if address == "local":
            raise DeviceError(f"Ray could not start. Leave out --ray, or mend this. Ray says: {said}") from error
        raise DeviceError(
            f"Cannot join the Ray cluster at {address}. Run this on one of its nodes, or else give ray://HOST:PORT, "
            f"with the cluster's versions of Ray and Python. Ray says: {said}"
        ) from error


def _private_node(undo: ExitStack) -> dict[str, Any]:
    from ray._private.accelerators import get_all_accelerator_resource_names

    # The folder holds sockets, whose paths must be short. Ray looks an accelerator up in the cloud's metadata.
    base = min(filter(lambda each: os.access(each, os.W_OK), [tempfile.gettempdir(), "/tmp"]), key=len)
    folder = undo.enter_context(tempfile.TemporaryDirectory(prefix="ray-", dir=base, ignore_cleanup_errors=True))
    return {
        "num_cpus": allowed_cores(),
        "num_gpus": 0,
        "resources": {name: 0 for name in get_all_accelerator_resource_names() if name != "GPU"},
        "include_dashboard": False,
        "_temp_dir": folder,
    }


def _host_and_port(address: object) -> tuple[str, int]:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}") if isinstance(address, str) else None
        if parts and parts.hostname and (parts.scheme == "ray" or (parts.port and not parts.scheme)):
            return parts.hostname, parts.port or _CLIENT_PORT
    except ValueError:
        pass
    raise UsageError(f"--ray cannot be {address!r}. {_FORMS}")


def _reach(address: str, place: tuple[str, int]) -> None:
    """Ray itself would try for minutes."""
    try:
        with socket.create_connection(place, _REACH_S) as link:
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
                link.sendall(_HTTP2_HELLO)  # Ray speaks gRPC. Its dashboard, or a Redis on the same usual port, do not.
                if link.recv(4, socket.MSG_WAITALL)[3:] != _HTTP2_SETTINGS:
                    raise OSError("something else listens there")
    except (OSError, UnicodeError) as error:
        raise DeviceError(
            f"Cannot reach a Ray cluster at {address}: {getattr(error, 'strerror', None) or error}. "
            "Check the address with `ray status`, or start one with --ray local."
        ) from error


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
