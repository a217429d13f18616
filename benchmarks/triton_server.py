"""The real Triton Inference Server, on loopback, for benchmarks and tests.

It comes from `pip install --no-deps --target VENV/triton-server nvidia-pytriton==0.7.0`, whose dependencies would
force NumPy 1.
"""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

HOME = Path(sys.prefix) / "triton-server/pytriton/tritonserver"
LOOPBACK = "127.0.0.1"
_STUB = "triton_python_backend_stub"
_START_SECONDS, _STOP_SECONDS = 240, 20


class Server(NamedTuple):
    http: str
    grpc: str
    pid: int
    log: Path


def is_installed():
    return HOME.is_dir() and find_spec("tritonclient") is not None


@contextmanager
def running(repository):
    """Serves every model in the repository with this Python's packages."""
    _place_stub()
    ports = dict(zip(("http", "grpc", "metrics"), _free_ports(3), strict=True))
    command = [HOME / "bin/tritonserver", f"--model-repository={repository}", f"--backend-directory={HOME}/backends"]
    for kind, port in ports.items():
        command += [f"--{kind}-address={LOOPBACK}", f"--{kind}-port={port}"]
    command += ["--allow-gpu-metrics=false", "--exit-timeout-secs=3", "--disable-auto-complete-config"]
    command.append(f"--backend-config=python,shm-region-prefix-name=halfstep_{secrets.token_hex(4)}_")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }
    with tempfile.NamedTemporaryFile(prefix="triton-", suffix=".log") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_ready(ports["http"]):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"Triton did not start:\n{Path(log.name).read_text(errors='replace')[-6000:]}")
                time.sleep(0.1)
            yield Server(f"{LOOPBACK}:{ports['http']}", f"{LOOPBACK}:{ports['grpc']}", process.pid, Path(log.name))
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()  # Its Python processes watch it, and end with it.
            process.wait()


def infer(protocol, client, model, feed, **options):
    """The outputs by name. `protocol` is `tritonclient.http` or `tritonclient.grpc`."""
    from tritonclient.utils import np_to_triton_dtype

    inputs = [
        protocol.InferInput(name, value.shape, np_to_triton_dtype(value.dtype)).set_data_from_numpy(value)
        for name, value in feed.items()
    ]
    result = client.infer(model, inputs, **options)
    response = result.get_response()
    names = [each["name"] for each in response["outputs"]] if isinstance(response, dict) else None
    return {name: result.as_numpy(name) for name in names or (each.name for each in response.outputs)}


def _place_stub():
    """The package has one for each Python, and the backend looks for it beside itself."""
    if not (stub := HOME / "backends/python" / _STUB).exists():
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        partial = stub.with_suffix(f".{os.getpid()}")
        shutil.copy(HOME / "python_backend_stubs" / version / _STUB, partial)
        partial.replace(stub)


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


def _is_ready(port):
    connection = HTTPConnection(LOOPBACK, port, timeout=5)
    try:
        connection.request("GET", "/v2/health/ready")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()
