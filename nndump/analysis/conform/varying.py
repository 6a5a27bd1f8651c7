"""Recipes near a given one. Every number in a choice is a knob that can be turned, whatever it means."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import Any

from nndump.analysis.conform.recipes import GENERAL, NEIGHBOURS, SCALES, Recipe, choices_of, function_choice

Knob = tuple[str, tuple[int, ...]]  # A choice, and the indices of a number inside its value.

# Around the widths of vectors, tiles and work groups.
_SIZES = (
    1,
    1,
    1,
    1,
    2,
    2,
    3,
    3,
    4,
    4,
    8,
    11,
    12,
    13,
    16,
    17,
    20,
    24,
    31,
    32,
    33,
    36,
    48,
    64,
    70,
    96,
    128,
    131,
    256,
    259,
    520,
    1030,
)
_A_SIZE = 7  # A choice that lists a number of at least this is of sizes. Others are strides, axes and the like.
_MOST_ELEMENTS = 40_000


def knobs(recipe: Recipe) -> list[Knob]:
    listed = choices_of(recipe.type)
    names = (name for name in listed if len(listed[name]) > 1 and recipe.but(**{name: object()}) != recipe)
    return [(name, place) for name in names for place in _places(recipe[name])]


def _places(value: Any) -> Iterator[tuple[int, ...]]:
    if isinstance(value, tuple):
        yield from ((index, *inner) for index, each in enumerate(value) for inner in _places(each))
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield ()


def _at(value: Any, place: Sequence[int]) -> Any:
    return _at(value[place[0]], place[1:]) if place else value


def _put(value: Any, place: Sequence[int], number: float) -> Any:
    if not place:
        return number
    return tuple(_put(each, place[1:], number) if index == place[0] else each for index, each in enumerate(value))


def _numbers(value: Any) -> list[Any]:
    return [_at(value, place) for place in _places(value)]


def is_size(recipe: Recipe, knob: Knob) -> bool:
    listed = _numbers(tuple(choices_of(recipe.type)[knob[0]]))
    is_whole = all(isinstance(each, int) for each in listed)
    return knob[0] not in GENERAL and is_whole and max(listed, default=0) >= _A_SIZE


def turned(recipe: Recipe, knob: Knob, random: Random, *, far: bool) -> Recipe:
    name, place = knob
    old = _at(recipe[name], place)
    listed = _numbers((*choices_of(recipe.type)[name], old))
    if isinstance(old, float):
        new: float = round(random.uniform(min(listed), max(listed)), 2)
        if min(listed) > 0:
            new = float(f"{math.exp(random.uniform(math.log(min(listed)), math.log(max(listed)))):.2g}")
    elif far and is_size(recipe, knob):
        others = math.prod(map(abs, _numbers(recipe[name]))) // max(abs(old), 1)
        is_batch = place == (0,) and len(recipe[name]) > 3
        most = 9 if is_batch else _MOST_ELEMENTS // max(others, 100 if not place else 1)
        new = random.choice([size for size in _SIZES if size <= max(most, 4)])
    elif far:
        new = random.randint(int(min(listed)), int(max(listed)) + 2)
    else:
        new = max(old + random.choice((-2, -1, -1, 1, 1, 2)), min(int(min(listed)), 1))
    return recipe.but(**{name: _put(recipe[name], place, new)})


def both_ways(value: Any) -> list[Any]:
    """A pair of numbers is mostly of the height and the width, which a kernel may treat differently."""
    is_pair = isinstance(value, tuple) and len(value) == 2 == len(_numbers(value))
    return list(dict.fromkeys((value, value[::-1]))) if is_pair else [value]


def one_change(recipe: Recipe, random: Random) -> list[Recipe]:
    """Every other listed value of each choice, each pair reversed, and each knob turned a little, a lot and back."""
    listed = choices_of(recipe.type)
    others = {name: values for name, values in listed.items() if name not in NEIGHBOURS or recipe[name] != "none"}
    found = [recipe.but(**{name: value}) for name, values in others.items() for value in values]
    found += [recipe.but(**{name: random.choice(listed[name])}) for name in NEIGHBOURS]
    found += [turned(recipe, knob, random, far=far) for knob in knobs(recipe) for far in (False, True)]
    for name, value in (each for each in recipe.changed if isinstance(each[1], tuple)):
        plain = listed[name][0]
        if isinstance(plain, tuple) and len(plain) == len(value):
            found += [recipe.but(**{name: _put(value, (index,), each)}) for index, each in enumerate(plain)]
            found += [recipe.but(**{name: each}) for each in both_ways(value)]
    return [each for each in dict.fromkeys(found) if each != recipe]


def mutated(recipe: Recipe, random: Random) -> Recipe:
    """With a few changes, and fresh values."""
    listed = choices_of(recipe.type)
    for _ in range(random.randint(1, 4)):
        own = [knob for knob in knobs(recipe) if knob[0] not in SCALES or random.random() < 0.5]
        if own and random.random() < 0.55:
            recipe = turned(recipe, random.choice(own), random, far=random.random() < 0.5)
        elif (name := random.choice(list(listed))) != function_choice(recipe.type):
            recipe = recipe.but(**{name: random.choice(listed[name])})
    return replace(recipe, seed=random.randrange(1, 1000))


def focused(recipe: Recipe, names: Sequence[str], random: Random) -> Recipe:
    """With other numbers in these choices alone, and fresh values."""
    for _ in range(random.randint(1, 3)):
        if own := [knob for knob in knobs(recipe) if knob[0] in names]:
            name, place = knob = random.choice(own)
            old = _at(recipe[name], place)
            if isinstance(old, int) and random.random() < 0.6:
                recipe = recipe.but(**{name: _put(recipe[name], place, max(old + random.randint(-4, 6), min(old, 1)))})
            else:
                recipe = turned(recipe, knob, random, far=random.random() < 0.5)
    return replace(recipe, seed=random.randrange(1, 1000))


def crossed(one: Recipe, other: Recipe, random: Random) -> Recipe:
    """`one` with some of the other's choices, and fresh values."""
    names = sorted({name for name, _ in (*one.changed, *other.changed)} - {function_choice(one.type) or ""})
    taken = {name: other[name] for name in names if name in choices_of(other.type) and random.random() < 0.4}
    return replace(one.but(**taken), seed=random.randrange(1, 1000))


def towards(one: Recipe, other: Recipe) -> Iterator[Recipe]:
    """`one` with each of the other's choices in turn."""
    names = sorted({name for name, _ in (*one.changed, *other.changed)} - {function_choice(one.type) or ""})
    found = (one.but(**{name: other[name]}) for name in names if name in choices_of(other.type))
    return (each for each in found if each != one)


def aimed(recipe: Recipe, now: float, wanted: float) -> Iterator[Recipe]:
    """Each knob turned so that a fact which follows it, by a factor or by an offset, goes from `now` to `wanted`."""
    factors = (wanted / now, now / wanted) if now * wanted > 0 else ()
    for name, place in sorted(knobs(recipe), key=lambda knob: _at(recipe[knob[0]], knob[1]) != now):
        old = _at(recipe[name], place)
        for number in (*(old * each for each in factors), old + wanted - now):
            new = float(f"{number:.3g}") if isinstance(old, float) else round(number)
            if new != old and (new * old > 0 or old == now):
                yield recipe.but(**{name: _put(recipe[name], place, new)})


def between(one: Recipe, other: Recipe, share: float) -> Iterator[Recipe]:
    """`one` with its knobs turned this far towards the other's: all at once, and then each alone."""
    every, each = one, []
    for knob in sorted(set(knobs(one)) & set(knobs(other))):
        name, place = knob
        start, end = _at(one[name], place), _at(other[name], place)
        if start != end:
            number = start + (end - start) * share
            number = float(f"{number:.3g}") if isinstance(start, float) else round(number)
            every = every.but(**{name: _put(every[name], place, number)})
            each.append(one.but(**{name: _put(one[name], place, number)}))
    yield from (*each, every)
