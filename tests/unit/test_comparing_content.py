"""`compare` finds values equal only by their content, whatever their reprs say."""

import datetime
import enum
import functools
import io
import random
import threading
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from rankdbg.job.integrations.ndarrays import NumpyViewer
from rankdbg.job.values import rendering, viewers
from rankdbg.job.values.array import PIECE
from support.comparisons import compare, differences


@pytest.fixture(autouse=True)
def _with_numpy(monkeypatch):
    monkeypatch.setattr(viewers, "viewers", [NumpyViewer()])


def discreet(base=object, **members):
    return type("Discreet", (base,), {"__repr__": lambda self: "<hidden>", **members})


def having(value, **attributes):
    for name, each in attributes.items():
        setattr(value, name, each)
    return value


def one_hot(number, size=2000):
    array = np.zeros(size)
    array[size // 2] = number
    return array


def with_array(array):
    return discreet(__array__=lambda self: array)()


def with_dlpack(array):
    return discreet(
        __dlpack__=lambda self, **options: array.__dlpack__(**options),
        __dlpack_device__=lambda self: array.__dlpack_device__(),
    )()


@dataclass(frozen=True)
class Key:
    secret: int = field(repr=False)


class Private:
    __slots__ = ("__number",)

    def __init__(self, number):
        self.__number = number


Pair = namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "RED BLUE")

READ = {
    "attributes": lambda n: having(discreet()(), number=n),
    "private slot": Private,
    "str subclass": lambda n: discreet(str)(n),
    "int subclass": lambda n: discreet(int)(n),
    "list with attributes": lambda n: having(discreet(list)([1]), number=n),
    "dict with attributes": lambda n: having(UserDict(a=1), number=n),
    "namespace": lambda n: SimpleNamespace(pair=Pair(n, []), empty=object(), kind=int, function=len),
    "exception": ValueError,
    "standard values": lambda n: [Path(f"/{n}"), Decimal(n), datetime.timedelta(n), slice(n), np.dtype("f")],
    "keys": lambda n: {(Colour.RED, Path("/"), n): {Colour.BLUE}},
    "generator": random.Random,
    "numpy's generator": np.random.default_rng,
    "mask": lambda n: np.ma.array([1, 2], mask=[n, 0]),
    "ragged array": lambda n: np.array([one_hot(n), np.zeros(2)], dtype=object),
    "array subclass": lambda n: having(np.zeros(2).view(discreet(np.ndarray)), unit=n),
    "class attribute": lambda n: discreet(discreet(secret=n))(),
    "class": lambda n: discreet(inner=discreet(rate=[n])),
    "order": lambda n: OrderedDict.fromkeys([n, 1 - n]),
    "long order": lambda n: OrderedDict.fromkeys([n, 1 - n, *range(5000)]),
}
CONVERTED = {
    "private number": lambda n: having(with_array(one_hot(0)), _scale=n),
    "__array__": lambda n: with_array(one_hot(n)),
    "beside __array__": lambda n: having(with_array(one_hot(0)), _weights=one_hot(n)),
    "texts behind __array__": lambda n: with_array(np.array(["a"] * 2000 + [str(n)], dtype=object)),
    "DLPack": lambda n: with_dlpack(one_hot(n)),
}
UNREAD = {
    "repr alone": lambda n: discreet(method=lambda self: n)(),
    "conversion": lambda n: with_array(np.array([2**60 + n], "float64")),
    "native": lambda n: io.BytesIO(bytes([n])),
    "native with attributes": lambda n: having(functools.partial(discreet(io.StringIO), str(n))(), name="a"),
    "lock": lambda n: threading.Lock(),
    "iterator": lambda n: iter([n]),
    "closure": lambda n: lambda: n,
    "bound method": lambda n: [n].append,
    "key": lambda n: {Key(n): 1},
    "key in a tuple": lambda n: {(1, Key(n)): 1},
    "item of a set": lambda n: {Key(n)},
    "key of a long dict": lambda n: {Key(n): 1, **dict.fromkeys(range(5000))},
    "attribute of a text": lambda n: having(discreet(str)("a"), number=n),
    "failing __array__": lambda n: discreet(__array__=lambda self: 1 / 0)(),
    "objects behind __array__": lambda n: with_array(np.array([Key(n)])),
}


def inside(value):
    return {"a": [SimpleNamespace(value=value)]}


@pytest.mark.parametrize("kind", READ)
@pytest.mark.parametrize("hold", [lambda value: value, inside], ids=["alone", "inside"])
def test_content_decides(kind, hold):
    compared = compare(*(hold(READ[kind](number)) for number in (0, 1, 0)))
    assert [len(group["members"]) for group in compared["groups"]] == [2, 1]
    assert compared["groups"][1]["paths"]
    assert not compared["skipped"]


@pytest.mark.parametrize("kind", CONVERTED)
def test_an_unknown_array_may_differ_but_is_never_identical(kind):
    compared = compare(*(CONVERTED[kind](number) for number in (0, 1, 0)))
    assert [len(group["members"]) for group in compared["groups"]] == [2, 1]
    assert compared["skipped"] == ["what this Discreet holds beyond the array that it converts to"]


def test_summaries_that_disagree_rule_out_identical():
    def reading(text):
        return having(discreet(__repr__=lambda self: text)(), number=0)

    assert compare(reading("on"), reading("off"))["skipped"] == ["what makes it read off against on"]
    twins = reading("<at 0x7f001234 cuda:0 {1, 2}>"), reading("<at 0x7f005678 cuda:1 {2, 1}>")
    assert not compare(*twins)["skipped"]


def test_large_integers_differ_by_their_exact_difference():
    assert "difference 3 at [1]" in differences(np.array([2**60] * 2), np.array([2**60 - 1, 2**60 + 3]))[""]


@pytest.mark.parametrize(
    ("one", "other", "told"),
    [
        (np.float32(1), np.float32(1 + 2**-23), "1.00000012 against 1.0"),
        (np.float32(0.1), np.float32(0.3), "0.3 against 0.1"),
        (np.complex128(1j), np.complex128(1j + 2**-52 * 1j), "0+1.0000000000000002j against 0+1j"),
    ],
)
def test_elements_that_differ_have_the_digits_to_show_it(one, other, told):
    assert differences(np.array([one]), np.array([other]))[""].endswith(f": {told}")


@pytest.mark.parametrize("kind", UNREAD)
def test_what_only_reads_alike_is_not_compared(kind):
    assert compare(UNREAD[kind](0), UNREAD[kind](1))["skipped"]
    (skipped,) = compare(inside(UNREAD[kind](0)), inside(UNREAD[kind](1)))["skipped"]
    assert "['a'][0].value" in skipped


@pytest.mark.parametrize("wrap", [with_array, with_dlpack])
def test_the_element_that_differs_in_any_array_is_named(wrap):
    assert differences(wrap(one_hot(0)), wrap(one_hot(3))) == {
        "": "1 of 2,000 elements differs; largest difference 3 at [1000]: 3.0 against 0.0"
    }


def test_a_large_lazy_array_is_read_in_slices():
    sizes = []

    def lazy(array):
        def convert(self):
            sizes.append(array.size)
            return array

        return discreet(shape=array.shape, __array__=convert, __getitem__=lambda self, at: lazy(array[at]))()

    one, other = (lazy(one_hot(number, 3 * PIECE).reshape(2, -1)) for number in (0, 1))
    assert "at [1, 0]" in differences(one, other)[""]
    assert max(sizes) <= PIECE


@pytest.mark.parametrize(
    ("value", "is_complete"),
    [({"a": [1, 2.5, None]}, True), (list(range(500)), False), ([Key(1)], False), (np.zeros(3), False)],
)
def test_an_answer_knows_whether_its_text_is_all_there_is(value, is_complete):
    assert rendering.is_complete(value, rendering.render(value)) is is_complete
