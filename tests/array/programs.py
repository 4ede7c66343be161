"""Random programs of views and writes, which run on NumPy and on apitensor alike.

A program is a list of statements on the list `v`, whose first entry is the base. `at` and `span` mark the integers and
slices that a run may trace, and `keep` takes an export. A nested program also has calls of `jit`, loops and branches,
each with a list `v` of its own; for NumPy those are plain Python.
"""

import contextlib
import itertools
import math
import random
import textwrap
import types

import numpy as np

from apitensor import slices

SHAPE = (4, 6, 6)
DATA = np.arange(math.prod(SHAPE), dtype="float32").reshape(SHAPE) % 17


def _slice(start, size, step):
    stop = start + size * step
    return slice(start, None if stop < 0 else stop, step)


def _positions(xp, zero):
    if zero is None or xp is np:
        return int, _slice
    return lambda position: zero + position, lambda start, *rest: slices.span(zero + start, *rest)


def _loop_while(condition):
    def run(body):
        while condition():
            body()

    return run


PYTHON = types.SimpleNamespace(
    jit=lambda function: function,
    loop=lambda *bounds: lambda body: [body(i) for i in range(*bounds)],
    loop_while=_loop_while,
    when=lambda condition: lambda body: condition and body(),
)


@contextlib.contextmanager
def _failing(xp, arrays):
    """What fails in here must have changed nothing, which NumPy cannot promise."""
    before = [x.copy() for x in arrays] if xp is np else None
    with contextlib.suppress(ZeroDivisionError):
        yield
    for x, old in zip(arrays, before or (), strict=False):
        x[...] = old


def run(program, xp, base, zero=None, export=np.array):
    """Every array and every export, once the program has run. With `zero`, positions are added to it."""
    kept = []
    names = {"xp": xp, "np": np, "v": [base], "keep": lambda x: kept.append(export(x)), "itertools": itertools}
    names |= {"flow": PYTHON if xp is np else xp, "positions": _positions, "failing": _failing}
    names["at"], names["span"] = _positions(xp, zero)
    for statement in program:
        exec(statement, names)
    return names["v"] + kept


def _key(generator, shape, *, arrays=False):
    entries = []
    for side in shape:
        step = generator.choice([1, 1, 1, -1, 2, -2])
        start = generator.randrange(side)
        size = generator.randint(1, len(range(side)[start::step]))
        position = generator.randrange(-side, side)
        choices = [":", ":", f"::{step}", f"{start}::{step}", f"span({start}, {size}, {step})", f"at({position})"]
        if arrays and generator.random() < 0.4:
            arrays = False  # A second one could name an element twice.
            mask = [generator.random() < 0.6 for _ in range(side)]
            choices = [str(generator.sample(range(-side, 0), generator.randint(1, side))), f"np.array({mask})"]
        entries += [generator.choice(choices)] + ["None"] * (generator.random() < 0.1)
    return ", ".join(entries) or "..."


def _shape_of_size(generator, size):
    shape = []
    for _ in range(generator.randrange(3)):
        shape.append(generator.choice([side for side in range(1, size + 1) if size % side == 0]))
        size //= shape[-1]
    return (*shape, size)


def _view(generator, name, x):
    axes = generator.sample(range(x.ndim), x.ndim)
    choices = [f"{name}[{_key(generator, x.shape)}, ...]".replace("..., ...", "...")] * 4
    choices += [f"xp.reshape({name}, {_shape_of_size(generator, x.size)})"] * 4
    choices += [
        f"xp.permute_dims({name}, {tuple(axes)})",
        f"xp.expand_dims({name}, axis={generator.randint(0, x.ndim)})",
    ]
    if x.ndim:
        choices += [f"xp.flip({name}, axis={axes[0]})", f"xp.moveaxis({name}, {axes[0]}, {axes[-1]})"]
    if x.ndim > 1:
        choices += [f"{name}.mT", f"list({name})[-1]", f"xp.unstack({name}, axis={axes[0]})[0]"]
    if 1 in x.shape:
        choices.append(f"xp.squeeze({name}, axis={x.shape.index(1)})")
    return generator.choice(choices)


def _source(generator, arrays, shape):
    """An expression that broadcasts to `shape`, more often than not a view that may overlap the target."""
    for _ in range(generator.choice([0, 30, 30, 30])):
        number = generator.randrange(len(arrays))
        other = arrays[number]
        if other.ndim >= len(shape) and all(map(int.__ge__, other.shape[::-1], shape[::-1])):
            spare = other.ndim - len(shape)
            entries = [f"at({generator.randrange(side)})" for side in other.shape[:spare]]
            for side, size in zip(other.shape[spare:], shape, strict=True):
                start = generator.randint(0, side - size)
                entries.append(generator.choice([f"{start}:{start + size}", f"span({start + size - 1}, {size}, -1)"]))
            return f"v[{number}][{', '.join([*entries, '...'])}]"
    return generator.choice(
        [str(generator.randrange(9)), f"np.arange({math.prod(shape[-1:])}, dtype='float32')[{'...' if shape else 0}]"]
    )


def _statement(generator, arrays, affine):
    number = generator.choice([0, *range(len(arrays))[-4:], len(arrays) - 1])
    name, x, kind = f"v[{number}]", arrays[number], generator.randrange(12)
    if kind < 5:
        return f"v.append({_view(generator, name, x)})"
    if kind == 5:
        return f"keep({name})"
    if kind == 6:
        return f"{name} *= -1" if affine else f"{name}[{name} > {generator.randrange(17)}] = {generator.randrange(9)}"
    key = _key(generator, x.shape, arrays=kind > 9)
    shape = np.shape(run([f"keep(v[0][{key}])"], np, x)[1])
    if 0 in shape:
        return f"{name}[{key}] = 1"
    # NumPy's assignment, unlike its operators, can overwrite a source that it has yet to read.
    operator, source = generator.choice(["=", "+=", "-="]), _source(generator, arrays, shape)
    return f"{name}[{key}] {operator} {f'np.copy({source}) if xp is np else ' * (operator == '=')}{source}"


def random_program(seed, length, *, affine=False):
    generator, program = random.Random(seed), []
    while len(program) < length:
        arrays = run([statement for statement in program if statement.startswith("v.")], np, DATA.copy())
        program.append(_statement(generator, arrays, affine))
    return program


def _masked(generator, arrays, affine):
    """A statement under a mask, which is traced wherever positions are. Only an affine one ignores the data."""
    number = generator.randrange(len(arrays))
    name, shape = f"v[{number}]", arrays[number].shape
    first = generator.randint(0, len(shape))
    covered = shape[first : generator.randint(first, len(shape))] if generator.random() < 0.5 else shape[first:]
    pattern = f"xp.reshape(xp.arange({math.prod(covered)}) + at(0), {covered}) % 3 != 1"
    key = ":, " * first + pattern if affine or generator.random() < 0.5 else f"{name} > {generator.randrange(17)}"
    other = f"xp.broadcast_to(xp.asarray({_source(generator, arrays, shape)}, dtype='float32'), {shape})"
    statements = [f"{name}[{key}] -= {other}[{key}]", f"{name}[{key}] = 1 - {name}[{key}] + {other}[{key}]"]
    return generator.choice([*statements, f"{name}[...] -= xp.sum({other}[{key}]) {'* 0.5' if affine else '% 5'}"])


def _arithmetic(generator, arrays, affine):
    """A result of windows that is stored at once, or only after another write."""
    number = generator.randrange(len(arrays))
    key = _key(generator, arrays[number].shape)
    shape = np.shape(run([f"keep(v[0][{key}])"], np, arrays[number])[1])
    first, second = (_source(generator, arrays, shape) for _ in range(2))
    between = f"v[{generator.randrange(len(arrays))}][...] += 1; " * (generator.random() < 0.3)
    return f"t = 1 - {first} + {second}; {between}v[{number}][{key}] {generator.choice(['=', '-='])} t"


def _block(generator, arrays, depth, affine):
    """A call, a loop or a branch, on some of the arrays, which may overlap or be the same."""
    chosen = [0, *(generator.randrange(len(arrays)) for _ in range(3))]
    given = "[" + ", ".join(f"v[{number}]" for number in chosen) + "]"
    lines = _nested(generator, [arrays[number] for number in chosen], generator.randint(2, 4), depth - 1, affine)
    kind = generator.choice(["jit", "jit", "loop", "loop", "when", *["while"] * (not affine)])
    fails = kind in ("jit", "loop") and generator.random() < 0.2
    body = textwrap.indent("\n".join([*lines, *["1 / 0"] * fails]), "    ")
    trace = "    at, span = positions(xp, 0 * i)\n" * generator.randrange(2)
    if kind == "jit":
        code = f"@flow.jit\ndef f(v, i):\n{trace}{body}\n    return v[-1]\nv.append(f({given}, 0))"
    else:
        # No search finds what an iterator holds.
        source = generator.choice([f"lambda w={given}: w", f"itertools.repeat({given}).__next__"])
        opening = {
            "loop": f"@flow.loop({generator.choice(['2' if affine else 'at(2)', '2'])}, -1, -2)\ndef _(i, ",
            "when": f"@flow.when(xp.asarray(at({generator.choice([0, 1, 1])})) > 0)\ndef _(i=xp.asarray(0), ",
            "while": "n = xp.asarray(0)\n@flow.loop_while(lambda n=n: n < 2)\ndef _(i=n, ",
        }[kind]
        code = f"{opening}get={source}):\n    v = list(get())\n{trace}{body}" + "\n    i += 1" * (kind == "while")
    return f"with failing(xp, v):\n{textwrap.indent(code, '    ')}" if fails else code


def _nested(generator, arrays, length, depth, affine, *, exports=False):
    program = []
    while len(program) < length:
        kind = generator.random()
        if depth and kind < 0.3:
            statement = _block(generator, arrays, depth, affine)
        else:
            statement = (_masked if kind > 0.87 else _arithmetic if kind > 0.75 else _statement)(
                generator, arrays, affine
            )
        if exports or not statement.startswith("keep"):
            program.append(statement)
            if not statement.startswith("keep"):
                arrays = run(["v = list(v[0])", statement], np, arrays)
    return program


def nested_program(seed, length, *, affine=False):
    return _nested(random.Random(seed), [DATA.copy()], length, 2, affine, exports=True)
