"""MiniLM behind the real Triton server on loopback: requests a second, latency and memory, against ONNX Runtime."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

import halfstep
from benchmarks import models, triton_server
from benchmarks.cases import relative_l2
from benchmarks.loaders import onnxruntime_runner
from benchmarks.race import FP32_TOLERANCE
from benchmarks.traffic import INT8_TOLERANCE, build
from benchmarks.workloads import sentences

OURS, PEERS = "halfstep", ("ort", "ort-padded")
MOST_CLIENTS = 64
MEMORY_READINGS = 10


def write_repository(traffic, threads, scratch, peers):
    build(traffic, threads, engine := scratch / "engine.onnx")
    ours = scratch / "models" / OURS
    halfstep.export(engine, ours, format="triton", threads=threads)
    for name in peers:
        (version := ours.with_name(name) / "1").mkdir(parents=True)
        shutil.copy(ours / "config.pbtxt", version.parent)
        shutil.copy(Path(__file__).with_name("serving_peer.py"), version / "model.py")
        shutil.copy(traffic.quantised or traffic.model, version / "model.onnx")
    return ours.parent


def send(server, model, requests, clients, keeps_answers=False):
    """Each client has one request in flight. Gives the seconds for them all, and each one's seconds or outputs."""
    from tritonclient import grpc

    waiting, results = iter(range(len(requests))), [None] * len(requests)

    def client(_):
        with closing(grpc.InferenceServerClient(server.grpc)) as connection:
            for place in waiting:
                start = time.perf_counter()
                outputs = triton_server.infer(grpc, connection, model, requests[place])
                results[place] = outputs if keeps_answers else time.perf_counter() - start

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    return time.perf_counter() - start, results


def race(server, traffic, options):
    """Whether Halfstep's answers were right. The pass that checks them also warms each side up."""
    sides, load = [OURS, *PEERS], partial(send, server, requests=traffic.requests, clients=options.clients)
    expected = list(map(onnxruntime_runner(traffic.model, 1), traffic.requests))
    errors = {side: max(map(relative_l2, load(side, keeps_answers=True)[1], expected)) for side in sides}
    turns = {side: [] for side in sides}
    for number in range(options.rounds):
        for side in np.roll(sides, number).tolist():
            turns[side].append(load(side))
    print(f"{'':11} {'requests/s':>10} {'p50 ms':>8} {'p99 ms':>8} {'error':>8}  our speed-up (range over rounds)")
    seconds = {side: np.array([total for total, _ in turns[side]]) for side in sides}
    for side in sides:
        p50, p99 = 1000 * np.percentile([calls for _, calls in turns[side]], [50, 99])
        rate, ratios = len(traffic.requests) / seconds[side].mean(), seconds[side] / seconds[OURS]
        speedup = f"{seconds[side].sum() / seconds[OURS].sum():.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
        print(f"{side:11} {rate:10.0f} {p50:8.1f} {p99:8.1f} {errors[side]:8.1e}  {speedup if side != OURS else ''}")
    return errors[OURS] <= (INT8_TOLERANCE if traffic.calibration else FP32_TOLERANCE)


def resident_mb(pid):
    """Of a process and its descendants."""
    process = Path(f"/proc/{pid}")
    children = [child for task in process.glob("task/*/children") for child in task.read_text().split()]
    pages = int((process / "statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6 + sum(map(resident_mb, children))


def watch_memory(server, traffic, options):
    step = options.memory // MEMORY_READINGS
    requests = [traffic.requests[place % len(traffic.requests)] for place in range(step)]
    for reading in range(1, MEMORY_READINGS + 1):
        send(server, OURS, requests, options.clients)
        print(f"{reading * step:8,} requests {resident_mb(server.pid):8.1f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=["fp32", "int8"], default="int8")
    parser.add_argument("--threads", type=int, default=1, help="for each runtime")
    parser.add_argument("--clients", type=int, default=16, choices=range(1, MOST_CLIENTS + 1), metavar="N")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--memory", type=int, metavar="N", help="instead, watch the server's memory over N requests")
    data = Path(os.environ.get("HALFSTEP_TEST_DATA", "."), "data")
    parser.add_argument("--data", type=Path, default=data, help="the data folder (default: $HALFSTEP_TEST_DATA/data)")
    models.add_folder_options(parser)
    options = parser.parse_args()
    if not triton_server.is_installed():
        parser.error("Triton's server and client are not installed. .ci/run installs them.")
    with tempfile.TemporaryDirectory() as scratch:
        traffic = sentences(1, options.precision == "int8", options, Path(scratch))
        repository = write_repository(traffic, options.threads, Path(scratch), () if options.memory else PEERS)
        with triton_server.running(repository) as server:
            if options.memory:
                watch_memory(server, traffic, options)
            elif not race(server, traffic, options):
                sys.exit("Halfstep's answers are WRONG.")


if __name__ == "__main__":
    main()
