"""Random programs of views and writes, which run on NumPy and on apitensor alike.

A program is a list of statements on the list `v`, whose first entry is the base. `at` and `span` mark the integers and
slices that a run may trace, and `keep` takes an export.
"""

import math
import random

import numpy as np

from apitensor import slices

SHAPE = (4, 6, 6)
DATA = np.arange(math.prod(SHAPE), dtype="float32").reshape(SHAPE) % 17


def _slice(start, size, step):
    stop = start + size * step
    return slice(start, None if stop < 0 else stop, step)


def run(program, xp, base, zero=None, export=np.array):
    """Every array and every export, once the program has run. With `zero`, positions are added to it."""
    kept = []
    names = {"xp": xp, "np": np, "v": [base], "keep": lambda x: kept.append(export(x)), "at": int, "span": _slice}
    if zero is not None:
        names |= {"at": lambda position: zero + position, "span": lambda start, *rest: slices.span(zero + start, *rest)}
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
