"""Times one model in one precision against the peers, in this process."""

import math
import time
from dataclasses import asdict

import halfstep
from benchmarks import caps, peers
from benchmarks.cases import ALREADY_NARROW
from benchmarks.loaders import onnxruntime_runner
from halfstep.measure.speed.latency import compare_speed
from halfstep.measure.speed.roofline import measure_roofline
from halfstep.timer import Timing

OURS, OUR_FP32, OUR_ONE_THREAD = "halfstep", "our-fp32", "our-one-thread"
OWN_RIVALS = {OUR_FP32: "our fp32", OUR_ONE_THREAD: "our one thread"}
UNCAPPED = "ort is not capped and does not count"
FP32_TOLERANCE = 1e-4
_TURN_S = 0.02
_MIN_ROUNDS = 9
_COLD_CACHES_MATTER_S = 0.15


def race(case, precision, threads, batch, options):
    feed = next(case.feeds(1, batch))
    shapes = {name: value.shape for name, value in feed.items()}
    start = time.perf_counter()
    calibration = {"calib": case.feeds(options.samples), "no_check": True} if precision == "int8" else {}
    engine = halfstep.build(case.path, precision=precision, threads=threads, shapes=shapes, **calibration)
    row = {"model": case.name, "precision": precision, "threads": threads, "batch": batch}
    row |= {"build_s": time.perf_counter() - start, "notes": []}
    sides = {OURS: engine.run} | ({} if options.no_peers else _load_peers(case, row, feed, options.samples))
    if options.versus_fp32 and precision != "fp32":
        sides[OUR_FP32] = halfstep.build(case.path, threads=threads, shapes=shapes).run
    if options.versus_one_thread and threads > 1:
        sides[OUR_ONE_THREAD] = halfstep.build(engine, threads=1, shapes=shapes).run
    expected = onnxruntime_runner(case.path, threads)(feed)
    errors = {name: case.error(run(feed), expected) for name, run in sides.items()}
    exact = precision == "fp32" and case.name not in ALREADY_NARROW
    row["wrong"] = errors[OURS] > FP32_TOLERANCE if exact else math.isinf(errors[OURS])
    timings = time_in_turns(sides, feed, options.seconds)
    row["sides"] = {name: {"median_ms": 1000 * timings[name].median, "error": errors[name]} for name in sides}
    uncapped = options.isa and caps.onnxruntime_exceeds(options.isa, precision)
    rivals = [name for name in sides if name not in (OURS, *OWN_RIVALS) and not (uncapped and name.startswith("ort"))]
    if uncapped and not options.no_peers:
        row["notes"].append(UNCAPPED)
    if rivals:
        peer = min(rivals, key=lambda name: timings[name].median)
        comparison = compare_speed((peer, OURS), timings[peer], timings[OURS])
        row |= {"peer": peer, "speedup": comparison.speedup, "interval": comparison.interval}
    for name in rivals + [name for name in OWN_RIVALS if name in sides]:
        comparison = compare_speed((name, OURS), timings[name], timings[OURS])
        row["sides"][name]["speedup"] = [comparison.speedup, *comparison.interval]
    return row | ({"roofline": asdict(measure_roofline(engine, feed))} if options.profile else {})


def _load_peers(case, row, feed, samples):
    shapes = {name: value.shape for name, value in feed.items()}
    loaded = {}
    for name, load in peers.runners(case, row["precision"], row["threads"], shapes, samples).items():
        try:
            if run := load():
                run(feed)
                loaded[name] = run
        except Exception as error:
            row["notes"].append(f"{name} failed: {' '.join(str(error).split())[-120:]}")
    return loaded


def time_in_turns(sides, feed, seconds):
    """Unlike `halfstep.timer`, this waits between turns: the peers' workers spin for a while after each call."""

    def timed(name):
        run = sides[name]
        start = time.perf_counter()
        run(feed)
        return time.perf_counter() - start

    def turn(name):
        wait_until_idle()
        times, end = [], time.perf_counter() + _TURN_S
        while time.perf_counter() < end or (len(times) < 2 and times[0] < _COLD_CACHES_MATTER_S):
            times.append(timed(name))
        return times[1:] or times

    start = time.perf_counter()
    timings = {name: Timing(turn(name)) for name in sides}
    names = list(sides)
    for index in range(max(_MIN_ROUNDS, int(seconds / (time.perf_counter() - start)))):
        for place in range(len(names)):
            name = names[(index + place) % len(names)]
            timings[name].rounds.append(turn(name))
    return timings


def wait_until_idle(step_s=0.005, most_s=1.0):
    """A step spans a scheduler tick, at which other threads' CPU time is counted."""
    for _ in range(int(most_s / step_s)):
        used = time.process_time()
        time.sleep(step_s)
        if time.process_time() - used < step_s / 10:
            return


def profile_lines(roofline, most):
    """The limits, each kind of layer together, and the layers with the most time to be won."""

    def share(per_cent):
        return f"{'-':>5}" if per_cent is None else f"{per_cent:4.0f}%"

    peaks = ", ".join(f"{product} {rate:.1f}" for product, rate in roofline["peak_gmacs"].items())
    reads = ", ".join(f"{each['bytes'] / 2**20:.3g} MiB {each['gb_per_s']:.0f}" for each in roofline["bandwidths"])
    yield f"Peak GMAC/s with {roofline['isa']}: {peaks}. Read GB/s: {reads}"
    yield f"{'to win':>8} {'ms':>8} {'peak':>5} {'bandw':>5}"
    for each in roofline["kinds"]:
        yield (
            f"{each['to_win_ms']:8.3f} {each['time_ms']:8.3f} {share(each['share_of_peak'])} {'':5}  "
            f"all {each['layers']} {each['kind']} {each['precision']} together"
        )
    for each in roofline["layers"][:most]:
        yield (
            f"{each['to_win_ms']:8.3f} {each['time_ms']:8.3f} {share(each['share_of_peak'])} "
            f"{share(each['share_of_bandwidth'])}  {each['kind']} {each['precision']} {each['tactic']}  "
            f"{each['name'][-50:]}"
        )
