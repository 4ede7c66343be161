"""Tables and a chart for the manual, from the file that ``python -m benchmarks --json`` wrote."""

import argparse
import itertools
import json
import operator
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

OURS = "apitensor"  # Every variant of ours starts with it.
_NOT_PEERS = {"JAX's dispatch alone"}  # a floor, and no way to write the program
# The manual's chart: for each family in turn, how the names of its bars read. A variant's name follows a colon.
_CHARTED = {
    "compiled": r"\d+ steps of [^:]*",
    "attention": r"[^:]*",
    "norms": r"layer_norm with a residual, (131072 × 768|held out).*|(rms_norm|normalize), 131072 × 768, forward",
    "losses": r"[^:]*",
    "match": r"[^:]*(forward|gradient)",
    "maxsim": r"[^:]*",
    "segments": r"(?!mean)[^:]*forward",
    "editing": r"\w+, forward",
    "slices": r"accumulate, (odd offsets, bfloat16|held out)|\d+ appends to a cache, bfloat16",
    "nn": r"(bias \+ gelu|lstm_gates), (bfloat16|held out).*",
    "optim": r"[^:,]*, adamw( in 8 bits)?, loop of \d+|resnet50, adamw, call.*|training 12 layers.*",
}


class Comparison(NamedTuple):
    family: str
    case: str
    ours: dict[str, Any]
    peer: dict[str, Any] | None  # the fastest that was right

    @property
    def speed_up(self) -> float | None:
        return self.peer and self.peer["seconds"] / self.ours["seconds"]


def compare(rows: list[dict[str, Any]]) -> Iterator[Comparison]:
    """The rows of a case may lie apart, as when several runs are joined."""
    cases: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in rows:
        if row["contender"] not in _NOT_PEERS:
            cases.setdefault((row["family"], row["case"]), []).append(row)
    for (family, case), contenders in cases.items():
        peers = [row for row in contenders if row["right"] and not row["contender"].startswith(OURS)]
        fastest = min(peers, key=operator.itemgetter("seconds"), default=None)
        for row in contenders:
            if row["contender"].startswith(OURS):
                if not row["right"]:
                    raise ValueError(f"{family}: {case}: the result of {row['contender']} was wrong")
                variant = row["contender"].removeprefix(OURS).strip(", ")
                yield Comparison(family, f"{case}: {variant}" if variant else case, row, fastest)


def tables(comparisons: list[Comparison]) -> Iterator[str]:
    for family, group in itertools.groupby(comparisons, operator.attrgetter("family")):
        yield f"\n### {family}\n\n| case | µs | of the ceiling | fastest peer | its µs | speed-up |\n{'|---' * 6}|"
        for x in group:
            share = f"{x.ours['share_of_ceiling']:.0%}" if x.ours["rate"] else ""
            peer = [x.peer["contender"], _microseconds(x.peer), f"{x.speed_up:.2f}×"] if x.peer else [""] * 3
            yield f"| {' | '.join([x.case, _microseconds(x.ours), share, *peer])} |"


def _microseconds(row: dict[str, Any]) -> str:
    return f"{row['seconds'] * 1e6:,.0f}"


def charted(comparisons: list[Comparison]) -> list[Comparison]:
    """Those that the manual's chart shows. A run that has none of them is shown whole."""
    with_peers = [x for x in comparisons if x.peer]
    chosen = [
        x for family, bars in _CHARTED.items() for x in with_peers if x.family == family and re.fullmatch(bars, x.case)
    ]
    return chosen or with_peers


def draw(comparisons: list[Comparison], title: str, path: Path) -> None:
    """One bar for each case that has a peer, from 1× to its speed-up, so that a loss points the other way."""
    import matplotlib
    from matplotlib.figure import Figure

    ratios = {f"{x.family}: {x.case}": x.speed_up for x in comparisons if x.speed_up}
    figure = Figure(figsize=(9, 1 + 0.2 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}×" for ratio in ratios.values()], padding=2, fontsize=8)
    axes.set(xscale="log", xlim=(min(1, *ratios.values()) / 2, max(1, *ratios.values()) * 2.5), title=title)
    axes.set(xlabel="speed-up over the fastest peer", ylim=(len(ratios), -1))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.tick_params(axis="y", labelsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(path, metadata={"Date": None})


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.page", description=__doc__)
    parser.add_argument("json", type=Path, metavar="FILE")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="also draw the speed-ups")
    arguments = parser.parse_args(argv)
    record = json.loads(arguments.json.read_text("utf-8"))
    comparisons = list(compare(record["rows"]))
    print(*tables(comparisons), sep="\n")
    if arguments.chart:
        draw(charted(comparisons), f"{record['device']}, JAX {record['jax']}", arguments.chart)


if __name__ == "__main__":
    main()
