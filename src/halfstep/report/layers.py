"""An engine's layers, with their times and their errors, as tables and charts."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from halfstep.diagnose.figures import Culprit, LayerError
from halfstep.measure.figures import LayerFigures, Profile
from halfstep.report import charts
from halfstep.report.document import Cell, Chart, Section, Table, Text
from halfstep.report.sentences import error_text, figure

_CULPRITS_DRAWN = 6
LAYER_ERRORS = (
    "Own error is what a layer makes from the baseline's inputs, and inherited error comes from the layers before it. "
    "Effect is the error that its own alone makes in a typical output channel. They are measured on a few samples, "
    "the worst among them, so they can exceed the whole engine's error."
)


def time_table(caption: str, shown: Sequence[LayerFigures], profile: Profile) -> Table:
    """Shares are of the time of all the profile's layers."""
    total_ms = sum(layer.time_ms or 0 for layer in profile.layers)
    decimals = 4 if total_ms < 10 else 2
    rows = []
    for layer in shown:
        rows.append([layer.name, layer.kind, layer.precision, layer.tactic])
        if layer.time_ms is not None and total_ms:
            rows[-1] += [f"{layer.time_ms:.{decimals}f}", f"{100 * layer.time_ms / total_ms:.1f}%"]
    return Table(caption, ["Layer", "Kind", "Type", "Tactic", ">ms", ">Share"], rows)


def time_shares(profile: Profile) -> list[str]:
    splits = {"precision": profile.time_by_precision, "backend": profile.time_by_backend}
    return [
        f"Time by {title}: " + ", ".join(f"{name} {share:.1f}%" for name, share in shares.items())
        for title, shares in splits.items()
    ]


def time_charts(engines: Mapping[str, Sequence[LayerFigures]]) -> Iterator[Section]:
    longest = max((layer.time_ms or 0 for layers in engines.values() for layer in layers), default=0)
    drawn = []
    for name, layers in engines.items():
        times = [charts.LayerTime(layer.name, layer.precision, layer.time_ms or 0) for layer in layers]
        totals: dict[str, float] = {}
        for layer in times:
            totals[layer.precision] = totals.get(layer.precision, 0) + layer.ms
        if total := sum(totals.values()):
            legend = [(f"bar {each}", f"{each} {figure(ms)} ms ({ms / total:.0%})") for each, ms in totals.items()]
            drawn.append(Chart(partial(charts.time_by_layer, times, longest), name, legend=legend))
    if drawn:
        yield Section(
            "Time by layer and precision",
            drawn,
            "In ms. They leave out the cost of the call itself, so their sum is not the median.",
        )


def numbered_alike(errors: Sequence[LayerError], timed: Sequence[LayerFigures]) -> Sequence[LayerError]:
    """With an empty entry for each layer that was only timed, so that all charts and tables number layers alike."""
    measured = {each.name: each for each in errors}
    if not errors or not measured.keys() <= {each.name for each in timed}:
        return errors
    return [measured.get(each.name) or LayerError(each.name, each.nodes, each.kind, each.precision) for each in timed]


def error_charts(name: str, layers: Sequence[LayerError], culprits: Sequence[Culprit]) -> Iterator[Section]:
    if not layers:
        return
    blamed = _by_layer(layers, culprits)
    legend = [
        ("bar", "Own error"),
        *[("bar bad", "Own error, at a cause in the findings")] * bool(blamed),
        ("trace", "Inherited"),
    ]
    yield Section(
        f"Error by depth in {name}",
        [Chart(partial(charts.errors_by_depth, layers, blamed), legend=legend)],
        LAYER_ERRORS,
    )
    histograms = [
        Chart(
            partial(charts.histogram, each.histogram),
            ", ".join(each.nodes) or each.tensor or "",
            f"Tensor '{each.tensor}' {each.evidence}.",
        )
        for each in culprits
        if each.histogram
    ]
    if histograms:
        lead = "The baseline's values, counted on a logarithmic scale. Dashed lines mark where the format ends."
        yield Section("The worst tensors", histograms[:_CULPRITS_DRAWN], lead, side_by_side=True)


def every_layer(
    name: str, timed: Sequence[LayerFigures], errors: Sequence[LayerError] = (), culprits: Sequence[Culprit] = ()
) -> Iterator[Section]:
    """One table of all that is known, which is too long for a terminal."""
    times, measured = {each.name: each for each in timed}, {each.name: each for each in errors}
    blamed = _by_layer(errors, culprits)
    layers: Sequence[LayerError | LayerFigures] = errors or timed
    rows = []
    for depth, layer in enumerate(layers, start=1):
        time, error, culprit = times.get(layer.name), measured.get(layer.name), blamed.get(layer.name)
        row: list[Cell] = [
            str(depth),
            Text(layer.name, "name", hint=", ".join(layer.nodes)),
            layer.kind,
            Text(layer.precision, "badge", layer.precision, hint=(time and time.reason) or ""),
            Text(time.tactic if time and not errors else "", "name"),
            figure(time.time_ms) if time and time.time_ms is not None else "",
        ]
        if error:
            row += map(error_text, (error.own, error.worst_channel, error.inherited, error.effect))
        if culprit:
            row.append(Text(culprit.code, "badge culprit", "bad", culprit.evidence))
            row.append(partial(charts.histogram, culprit.histogram, small=True) if culprit.histogram else "")
        rows.append(row)
    headers = [">#", "Layer", "Kind", "Type", "Tactic", ">ms", ">Own", ">Worst channel", ">Inherited", ">Effect"]
    if rows:
        table = Table("", [*headers, "Cause", "Values and clip points"], rows)
        yield Section(f"Layers of {name}", [table], "Click a heading to sort.", only="html")


def _by_layer(layers: Sequence[LayerError], culprits: Sequence[Culprit]) -> dict[str, Culprit]:
    """Each culprit goes with the layer that writes its tensor, or else the first that holds one of its nodes."""
    found: dict[str, Culprit] = {}
    for culprit in culprits:
        writers = [layer for layer in layers if culprit.tensor and layer.tensor == culprit.tensor]
        holders = writers or [layer for layer in layers if set(culprit.nodes).intersection(layer.nodes)][:1]
        if holders:
            found.setdefault(max(holders, key=lambda layer: layer.effect or 0).name, culprit)
    return found
