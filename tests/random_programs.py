"""Seeded random NumPy programs, as source text.

Each line is tried in NumPy before it is kept. Floats stay small whole numbers, so that a sum is exact in any order
and every comparison can be for equality.
"""

import contextlib
import math
import random
import warnings
from dataclasses import dataclass

import numpy as np

from tests.sources import run_source

DTYPES = ("float32", "float32", "float64", "int32", "int64", "int16", "uint8")
LARGEST_VALUE, LARGEST_SIZE = 2000, 8000  # their product is exact in float32
DATA_SETS = 2


@dataclass(frozen=True)
class Program:
    """`arguments` are expressions over `bases`, so that they can be strided and can overlap."""

    seed: int
    bases: tuple[tuple[tuple[int, ...], str], ...]
    arguments: tuple[str, ...]
    lines: tuple[str, ...]
    results: tuple[str, ...]

    def data(self, data_set):
        rng = np.random.default_rng([self.seed, data_set])

        def whole(shape, dtype):
            return rng.integers(0 if dtype == "uint8" else -9, 10, shape).astype(dtype)

        return [whole(*base) + 1j * whole(*base) if "complex" in base[1] else whole(*base) for base in self.bases]

    def arguments_over(self, bases):
        return [eval(argument, {"bases": bases}) for argument in self.arguments]

    def source(self, impure=False):
        parameters = ", ".join(f"v{n}" for n in range(len(self.arguments)))
        body = [*["calls.append(None)"] * impure, *self.lines, f"return [{', '.join(self.results)}]"]
        return "\n    ".join([f"def program({parameters}):", *body])

    def function(self, impure=False):
        namespace = {"np": np, "calls": [], "__name__": "random_program"}
        run_source(self.source(impure), namespace)
        return namespace["program"]

    def __str__(self):
        return f"seed {self.seed}: {self.arguments} over {self.bases}\n{self.source()}"


def random_program(seed, length, is_complex=False):
    writer = _ComplexWriter(seed) if is_complex else _Writer(seed)
    while len(writer.lines) < length:
        writer.try_line()
    names = list(writer.values)
    results = dict.fromkeys([*names[-2:], *writer.rng.sample(names, 2)])
    return Program(seed, writer.start.bases, writer.start.arguments, tuple(writer.lines), tuple(results))


class _Writer:
    dtypes = DTYPES

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        shape = [rng.choice((1, 2, 3, 3, 4, 5, 6, 8)) for _ in range(rng.choice((1, 2, 2, 3)))]
        shape[rng.randrange(len(shape))] = rng.choice((4, 6, 12, 17, 32, 70))
        bases = tuple((tuple(shape), rng.choice(self.dtypes)) for _ in range(2))
        looks = ("", "", "", ".T", "[::-1]", "[..., ::2]", "[..., ::-1]")
        arguments = tuple(f"bases[{n}]{rng.choice(looks)}" for n in (0, 1, rng.randrange(2))[: rng.choice((2, 2, 3))])
        self.start = Program(seed, bases, arguments, (), ())
        self.lines = []
        self.values = self.run(self.lines, 0)

    def run(self, lines, data_set):
        values = {f"v{n}": each for n, each in enumerate(self.start.arguments_over(self.start.data(data_set)))}
        with np.errstate(all="raise"):
            exec("\n".join(lines), {"np": np}, values)
        return values

    def try_line(self):
        makers = (self.view, self.arithmetic, self.join, self.gather, self.reduction, self.creation, self.write)
        maker = self.rng.choices((*makers, self.scan, self.selection), (5, 4, 2, 1, 3, 1, 6, 2, 2))[0]
        line = maker(self.pick())
        line = line if maker == self.write else f"v{len(self.values)} = {line}"
        try:
            outcomes = [self.run([*self.lines, line], n) for n in range(DATA_SETS)]
        except (ValueError, TypeError, IndexError, OverflowError, FloatingPointError):
            return
        if all(_is_tame(value) for outcome in outcomes for value in outcome.values()):
            self.lines.append(line)
            self.values = outcomes[0]

    def pick(self):
        names = [name for name, value in self.values.items() if value.ndim]
        return self.rng.choice(names + names[-3:] * 2)

    def shape(self, name):
        return eval(name, {"np": np}, self.values).shape

    def axis(self, name):
        rank = len(self.shape(name))
        return self.rng.randrange(-rank, rank)

    def span(self, extent, count):
        """A slice of `count` elements."""
        step = self.rng.choice([step for step in (1, 1, 1, 2, 3) if (count - 1) * step < extent])
        first = self.rng.randrange(extent - (count - 1) * step)
        last = first + (count - 1) * step
        if self.rng.random() < 0.2:
            return f"{last}:{first - 1 if first else ''}:{-step}"
        return f"{first}:{last + 1}:{step}"

    def index(self, name):
        items = []
        for extent in self.shape(name):
            count = self.rng.choice((self.rng.randint(1, extent), max(1, extent - 1)))
            span = self.span(extent, count)
            items.append(self.rng.choice((":", ":", span, span, span, str(self.rng.randrange(-extent, extent)))))
        if self.rng.random() < 0.15:
            items.insert(self.rng.randrange(len(items) + 1), "None")
        return ", ".join(items)

    def fitting(self, shape, exactly=False):
        """An expression that broadcasts to `shape`."""
        for _ in range(20):
            name = self.rng.choice(list(self.values))
            name += ".T" * (self.rng.random() < 0.2)
            own = self.shape(name)
            if len(own) > len(shape):
                name, own = f"{name}[{'-1, ' * (len(own) - len(shape))}...]", own[len(own) - len(shape) :]
            pairs = list(zip(own, shape[len(shape) - len(own) :], strict=True))
            if exactly and (len(own) < len(shape) or any(have < want for have, want in pairs)):
                continue
            if any(have not in (1, want) for have, want in pairs):
                name += f"[{', '.join(self.span(have, want if have >= want else 1) for have, want in pairs)}]"
            return name
        return f"np.ones({shape}, 'int16')"

    def operand(self, shape):
        return self.fitting(shape) if self.rng.random() < 0.8 else self.rng.choice(("1", "2", "3", "2.0"))

    def mask(self, shape):
        return f"({self.fitting(shape, exactly=True)} > {self.rng.randrange(4)})"

    def view(self, a):
        rng, shape, axis = self.rng, self.shape(a), self.axis(a)
        size = math.prod(shape)
        factor = rng.choice([n for n in range(1, 13) if size % n == 0])
        return rng.choice(
            (
                *[f"{a}[{self.index(a)}]"] * 5,
                f"{a}.T",
                f"{a}.transpose({rng.sample(range(len(shape)), len(shape))})",
                f"{a}.reshape({factor}, -1)",
                f"np.reshape({a}, (-1, {factor}), order={rng.choice('CCF')!r})",
                f"{a}.{rng.choice(('ravel', 'flatten'))}({rng.choice('CCF')!r})",
                f"np.swapaxes({a}, {axis}, {self.axis(a)})",
                f"np.moveaxis({a}, {axis}, {self.axis(a)})",
                f"np.expand_dims({a}, {axis})",
                f"np.squeeze({a})",
                f"np.broadcast_to({a}, {(2, *(3 if extent == 1 else extent for extent in shape))})",
                f"np.flip({a}, {rng.choice((axis, None))})",
                f"np.array_split({a}, 2, {axis})[{rng.randrange(2)}]",
                f"np.lib.stride_tricks.sliding_window_view({a}, {rng.randint(2, 3)}, {axis})",
            )
        )

    def arithmetic(self, a):
        rng, shape = self.rng, self.shape(a)
        b = self.operand(shape)
        return rng.choice(
            (
                *[f"{a} {rng.choice('+-*')} {b}"] * 4,
                f"{b} - {a}",
                f"{a} // 3",
                f"{a} > {b}",
                f"np.maximum({a}, {b})",
                f"np.where({self.mask(shape)}, {a}, {b})",
                f"np.subtract.outer({a}, {self.pick()})",
                f"{a}.astype({rng.choice(DTYPES)!r})",
                f"{a}.copy({rng.choice('CFK')!r})",
            )
        )

    def join(self, a):
        rng, shape, axis = self.rng, self.shape(a), self.axis(a)
        b = self.fitting(shape, exactly=True)
        widths = [(rng.randrange(3), rng.randrange(3)) for _ in shape]
        return rng.choice(
            (
                f"np.concatenate([{a}, {b}], {axis})",
                f"np.concatenate([{b}, {a} * 2, {a}], {axis})",
                f"np.stack([{a}, {b}, {a} + {b}], {axis})",
                f"np.pad({a}, {widths}, {rng.choice(('constant', 'edge', 'reflect', 'symmetric', 'wrap'))!r})",
                f"np.roll({a}, {rng.randint(-3, 3)}, {rng.choice((axis, axis, None))})",
                f"np.roll({a}, 1, {axis}) + np.roll({a}, -1, {self.axis(a)})",
                f"np.diff({a}, axis={axis})",
                f"np.repeat({a}, 2, {axis})",
                f"np.tile({a}, 2).copy()",
            )
        )

    def gather(self, a):
        shape, axis = self.shape(a), self.axis(a)
        indices = f"{self.rng.choice(list(self.values))}.astype('int32')"
        known = [self.rng.randrange(-shape[axis], shape[axis]) for _ in range(3)]
        gathered = self.rng.choice(
            (
                f"{a}[{indices} % {shape[0]}]",
                f"{a}[..., {indices} % {shape[-1]} - {shape[-1]}]",
                f"{a}[{indices} % {shape[0]}, ..., {indices} % {shape[-1]}]",
                f"np.take({a}, {known}, {axis})",
                f"np.take({a}, {indices}, {axis}, mode={self.rng.choice(('wrap', 'clip'))!r})",
                f"np.take_along_axis({a}, np.argmax({a}, {axis}, keepdims=True), {axis})",
                f"np.searchsorted(np.maximum.accumulate({self.pick()}.ravel()), {a}, 'right')",
                f"np.digitize({a}, [4, 2, 2, -1])",
                f"np.interp({a}, [-4, 0, 1, 5], [0, 8, 7, 3])",
                f"np.convolve({a}.ravel().astype('int32'), {known}, {self.rng.choice(('full', 'same'))!r})",
            )
        )
        return f"{gathered}.copy()"  # NumPy leaves the order in memory of these unspecified

    def reduction(self, a):
        rng, shape, axis = self.rng, self.shape(a), self.axis(a)
        axes = rng.choice((axis, axis, None, tuple(rng.sample(range(len(shape)), rng.randint(1, len(shape))))))
        keep = f"keepdims={rng.random() < 0.4}"
        name = rng.choice(("sum", "sum", "max", "min"))
        return rng.choice(
            (
                *[f"{a}.{name}({axes}, {keep})"] * 3,
                *[f"{a} - {a}.{name}({axes}, keepdims=True)"] * 2,
                f"np.{rng.choice(('any', 'all', 'count_nonzero'))}({a} > 2, {axes}, {keep})",
                f"np.{rng.choice(('argmin', 'argmax'))}({a}, {rng.choice((axis, None))}, {keep})",
                f"np.sum({a}, {axes}, where={self.mask(shape)}, {keep}).copy()",
                f"{a}[{self.mask(shape)}].sum()",
                f"np.bincount({a}.astype('int32').ravel() % 6, {rng.choice((None, f'{a}.ravel()'))}, 6)",
                f"np.histogram({a}, 4, (-3, 5))[0]",
            )
        )

    def scan(self, a):
        rng, axis = self.rng, self.axis(a)
        ufunc = rng.choice(("maximum", "minimum", "fmax", "logical_xor"))
        return rng.choice(
            (
                *[f"{a}.cumsum({rng.choice((axis, axis, None))}, {a}.dtype)"] * 2,
                f"np.cumprod({a} % 2 * 2 - 1.0, {axis})",
                f"np.{ufunc}.accumulate({a}, {axis})",
                f"{a} - np.maximum.accumulate(np.cumsum({a}, {axis}), {axis})",
            )
        )

    def masked(self, a):
        """An index with a mask over some neighbouring axes."""
        shape = self.shape(a)
        first = self.rng.randrange(len(shape))
        return ":, " * first + self.mask(shape[first : self.rng.randint(first + 1, len(shape))])

    def selection(self, a):
        rng, index = self.rng, self.masked(a)
        return rng.choice(
            (
                *[f"{a}[{index}]"] * 2,
                f"{a}[{index}] * ({a} + 1)[{index}]",
                f"{a}[{index}].{rng.choice(('sum', 'max'))}({rng.choice((0, -1))}).copy()",
                f"np.nonzero({a} > 1)[{self.axis(a)}].copy()",
                f"{a}[np.where({self.mask(self.shape(a))})]",
            )
        )

    def creation(self, a):
        return self.rng.choice(
            (f"np.zeros_like({a})", f"np.full_like({a}, 3)", f"np.ones_like({a}, 'float32', order='F')")
        )

    def scatter(self, a):
        rng, shape, axis = self.rng, self.shape(a), self.axis(a)
        numbers = f"{rng.choice(list(self.values))}.astype('int32').ravel()"
        index = rng.choice(
            (
                f"{numbers} % {shape[0]}",
                f"..., {numbers} % {shape[-1]} - {shape[-1]}",
                f"{numbers} % {shape[0]}, ..., {numbers} // 2 % {shape[-1]}" if shape[1:] else "[0, -1, 0]",
            )
        )
        value = self.operand(self.shape(f"{a}[{index}]"))
        return rng.choice(
            (
                f"{a}[{index}] {rng.choice(('', '', '+'))}= {value}",
                f"np.{rng.choice(('add', 'maximum'))}.at({a}, np.s_[{index}], np.array({value}, {a}.dtype))",
                f"np.put_along_axis({a}, np.argmin({a}, {axis}, keepdims=True), {self.operand(())}, {axis})",
            )
        )

    def write(self, a):
        rng, whole = self.rng, self.shape(a)
        if rng.random() < 0.2:
            return self.scatter(a)
        target = f"{a}[{self.index(a)}, ...]" if rng.random() < 0.7 else a
        shape = self.shape(target)
        value, mask, rows = self.operand(shape), self.mask(whole), self.masked(a)
        return rng.choice(
            (
                *[f"{target}[...] = {value}"] * 2,
                *[f"{target} {rng.choice('+-*')}= {value}"] * 3,
                f"{a}[{self.index(a)}] = {self.operand(())}",
                f"{target}[...] = {value} + {self.fitting(shape)}",
                f"{a}[{mask}] = {rng.randrange(9)}",
                f"{a}[{mask}] += 1",
                f"{a}[{rows}] = {self.fitting(whole, exactly=True)}[{rows}]{rng.choice(('', '[::-1]'))}",
                f"np.add({self.fitting(shape)}, {value}, out={target})",
                f"np.subtract({target}, {value}, out={target}, where={self.mask(shape)})",
                f"np.copyto({target}, {value}, where={self.mask(shape)})",
            )
        )


class _ComplexWriter(_Writer):
    """With views as other dtypes too."""

    dtypes = ("complex64", "complex128", "complex128", "float32", "int16")

    def try_line(self):
        warning = np.exceptions.ComplexWarning
        with contextlib.suppress(warning), warnings.catch_warnings(action="error", category=warning):
            super().try_line()

    def view(self, a):
        others = {"complex64": ["float32"], "complex128": ["float64"], "float32": ["complex64"]}
        others |= {"float64": ["complex128"], "int16": ["int8"], "int64": ["int8", "int16"], "int8": ["int16", "uint8"]}
        retyped = [f"{a}.view({other!r})" for other in others.get(str(self.values[a].dtype), ())]
        return self.rng.choice((*[super().view(a)] * 3, f"{a}.real", f"{a}.imag", *retyped))

    def arithmetic(self, a):
        plain = super().arithmetic(a)
        return self.rng.choice((plain, plain, f"{a} * (1 - 2j)", f"np.conj({a})", f"{a} + 1j * {a}.real"))


def _is_tame(value):
    if not 0 < value.size <= LARGEST_SIZE or value.ndim > 5:
        return False
    return np.abs(value.astype(complex)).max() <= LARGEST_VALUE
