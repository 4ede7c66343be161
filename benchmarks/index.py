"""The life of an 8-bit `ragged.Index`: building, saving, loading, searching and changing it, in eager code.

Times are the host's, until the results are Python lists. The peer is `maxsim_topk` on one `Quantized` of the same
documents. A peak is the device's, or on a CPU the growth of the process, and covers all the steps so far.
"""

import argparse
import functools
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import apitensor as xp
from apitensor import ragged
from apitensor.ragged import Ragged
from benchmarks.inputs import workloads
from benchmarks.measuring.harness import relative_error, to_float64
from benchmarks.measuring.timing import ON_GPU, time_host, time_jax

_DTYPE = jnp.dtype("bfloat16" if ON_GPU else "float32")
_BATCH, _K, _QUERY_TOKENS, _MANY_QUERIES = 1000, 10, 32, 64 if ON_GPU else 4
_START = time.perf_counter()
_wrong: set[str] = set()


def _say(text: str) -> None:
    print(f"[{time.perf_counter() - _START:5.1f} s] {text}", flush=True)


def _check(what: str, is_right: Any) -> None:
    if not is_right:
        _wrong.add(what)


def _peak_bytes() -> int:
    if ON_GPU:
        return jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


class _Corpus:
    """Batches that are drawn on the device. Each has the same lengths, in an order of its own."""

    def __init__(self, count: int, width: int, shorter_by: int) -> None:
        self.rng, self.count, self.width = np.random.default_rng(0), count // _BATCH * _BATCH, width
        usual = -(-workloads.retrieval("scan")[1][:_BATCH] // shorter_by)
        self.lengths = np.stack([self.rng.permutation(usual) for _ in range(count // _BATCH)])
        shape = (usual.sum(), width)
        self._draw = jax.jit(lambda seed: jax.random.normal(jax.random.key(seed, impl="rbg"), shape, _DTYPE))

    def batch(self, number: int) -> Ragged:
        return Ragged.from_lengths(self._draw(number), self.lengths[number])

    def whole(self) -> Ragged:
        return Ragged.from_lengths(jnp.concatenate([*map(self._draw, range(len(self.lengths)))]), self.lengths.ravel())

    def sequences(self, *lengths: int) -> Ragged:
        rows = self.rng.standard_normal((sum(lengths), self.width), np.float32)
        return Ragged.from_lengths(rows.astype(_DTYPE), lengths)


def _build_save_and_load(corpus: _Corpus) -> ragged.Index:
    jax.block_until_ready(corpus.batch(0))
    before, index, start = 0 if ON_GPU else _peak_bytes(), ragged.Index(corpus.width), time.perf_counter()

    def report(step: str, seconds: float) -> None:
        _say(f"{step}: {seconds:.2f} s, peak {(_peak_bytes() - before) / index.nbytes:.2f}× the index")

    for number in range(len(corpus.lengths)):
        index.add(corpus.batch(number), range(number * _BATCH, (number + 1) * _BATCH))
    last = np.asarray(index[corpus.count - 1])
    _say(f"{len(index):,} documents, {corpus.lengths.sum():,} rows, {index.nbytes / 1e9:.2f} GB")
    report(f"building in batches of {_BATCH}", time.perf_counter() - start)
    with tempfile.TemporaryDirectory() as folder:
        report("saving", _timed(functools.partial(xp.save, Path(folder, "index"), index))[1])
        del index
        index, seconds = _timed(lambda: xp.load(Path(folder, "index")))
        report("loading", seconds)
    _check("the loaded index", len(index) == corpus.count and np.array_equal(index[corpus.count - 1], last))
    return index


def _search(index: ragged.Index, corpus: _Corpus) -> None:
    documents = corpus.whole()
    quantized, query = ragged.quantize(documents), corpus.sequences(_QUERY_TOKENS)
    for queries in (query, corpus.sequences(*[_QUERY_TOKENS] * _MANY_QUERIES)):

        def peer(queries: Ragged = queries) -> list[Any]:
            return [x.tolist() for x in jax.device_get(ragged.maxsim_topk(queries, quantized, _K))]

        ours = functools.partial(index.search, queries, _K)
        (scores, ids), (expected, expected_ids) = ours(), peer()
        _check("a search", np.allclose(scores, expected, rtol=1e-4) and np.equal(ids, expected_ids).mean() > 0.95)
        own, other = (1e3 * time_host(call).seconds for call in (ours, peer))
        _say(f"{len(queries)} queries: {own:.3f} ms; eager maxsim_topk {other:.3f} ms; {own / other:.2f} of its time")
    if ON_GPU:
        kernels = time_jax(jax.jit(functools.partial(ragged.maxsim_topk, k=_K)), [[query, quantized]], donate=0)
        _say(f"1 query, the device's time for a compiled maxsim_topk: {1e3 * kernels.seconds:.3f} ms")

    allowed = corpus.rng.choice(corpus.count, corpus.count // 100, replace=False)
    ours, offsets = functools.partial(index.search, query, _K, allowed=allowed.tolist()), np.asarray(documents.offsets)
    rows = to_float64(documents.values[np.concatenate([np.arange(*offsets[i : i + 2]) for i in allowed])])
    starts = np.cumsum([0, *np.diff(offsets)[allowed]])[:-1]
    expected = -np.sort(-np.maximum.reduceat(to_float64(query.values) @ rows.T, starts, axis=1).sum(0))[:_K]
    (scores,), (ids,) = ours()
    _check("allowed", relative_error(scores, expected) < 1e-2 and np.isin(ids, allowed).all())
    _say(f"1 query, with 1% allowed: {1e3 * time_host(ours).seconds:.3f} ms")


def _change(index: ragged.Index, corpus: _Corpus, count: int, searches_every: int) -> None:
    """Add, replace and delete in turn. One that is searched for holds the query's rows, scaled up to be the best."""
    compiled, before, times = [], index.nbytes, {"add": [], "replace": [], "delete": []}
    query, old = corpus.sequences(_QUERY_TOKENS), iter(corpus.rng.permutation(corpus.count).tolist())
    tokens, best, most = np.asarray(query.values).astype(np.float32), None, before
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append(event) if event.endswith("backend_compile_duration") else None
    )
    for step in range(count):
        kind, is_searched = list(times)[step % 3], step % searches_every == 0
        name = corpus.count + step if kind == "add" else next(old)
        rows = np.asarray(corpus.sequences(corpus.rng.choice(corpus.lengths[0])).values)
        if is_searched and kind != "delete":
            rows, best = np.concatenate([rows, (tokens * 3 * 1.03 ** (step // searches_every)).astype(_DTYPE)]), name
        document = jax.block_until_ready(Ragged.from_list([rows]))
        start = time.perf_counter()
        index.delete([name]) if kind == "delete" else index.add(document, [name])
        if is_searched:
            (ids,) = index.search(query, _K)[1]
            times[kind].append(1e3 * (time.perf_counter() - start))
            _check("a search after a change", ids[0] == best and (kind != "delete" or name not in ids))
        most = max(most, index.nbytes)
    for kind, taken in times.items():
        _say(f"{kind} one, and search: median {statistics.median(taken):.2f} ms, slowest {max(taken):.2f} ms")
    _say(f"{count:,} changes: {len(compiled)} compilations, at most {most / before:.2f}× the memory")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.index", description=__doc__)
    parser.add_argument("--documents", type=int, default=100_000, metavar="N", help="default: %(default)s")
    parser.add_argument("--width", type=int, default=128, metavar="N", help="default: %(default)s")
    parser.add_argument("--shorter-by", type=int, default=1, metavar="N", help="divides the documents' lengths")
    parser.add_argument("--changes", type=int, default=10_000, metavar="N", help="default: %(default)s")
    parser.add_argument("--searches", type=int, default=200, metavar="N", help="among the changes; default: 200")
    arguments = parser.parse_args()
    _say(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    corpus = _Corpus(arguments.documents, arguments.width, arguments.shorter_by)
    index = _build_save_and_load(corpus)
    if arguments.searches:
        _search(index, corpus)
        _change(index, corpus, arguments.changes, arguments.changes // arguments.searches // 3 * 3 + 1)
    if _wrong:
        raise SystemExit(f"Wrong results: {', '.join(sorted(_wrong))}")
    _say("All results were right.")


if __name__ == "__main__":
    main()
