"""Which cases to run: every pair of an operator's choices, then odd sizes and scales, then the pairs that fuse."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations, cycle, product
from random import Random
from typing import Any

from nndump.analysis.conform import varying
from nndump.analysis.conform.facts import Facts, subject
from nndump.analysis.conform.lab import NOT_TAKEN, Trial
from nndump.analysis.conform.recipes import (
    FUSED,
    GENERAL,
    MOST_ELEMENTS,
    NEIGHBOURS,
    Invalid,
    Recipe,
    built,
    cases_of,
    choices_of,
    function_choice,
    is_fusing,
    sketched,
)
from nndump.analysis.conform.sketching import MOST_WORK, sketch, work
from nndump.core import Graph, Layer
from nndump.ops import OPS, kind_of, traits

_Pair = tuple[tuple[str, Any], tuple[str, Any]]

_DTYPE = "dtype of the case"
_GENERAL_SHARE = 0.25  # Of the cases, in which a general choice is not its plainest.
# Cases of each unit beyond the pairwise ones, for each of its operator's listed values.
_MORE, _MORE_WITH_WINDOWS = 0.3, 0.85
_RARER_SHARE = 0.6
_MOST_VALUES = 8
_REFUSALS = 4  # Of a choice that no case was taken with, after which no more have it.
_DRAWS = 4  # For each of those, of which the one that is least like the others runs.


def plainest(kind: str, dtypes: Sequence[str]) -> list[Recipe]:
    """One for each function and type."""
    first, name = Recipe(kind, "float32"), function_choice(kind)
    by_function: dict[str, Recipe] = {}
    for recipe in [first.but(**{name: value}) for value in choices_of(kind)[name]] if name else [first]:
        with suppress(Invalid):
            case, own = sketched(recipe)
            by_function.setdefault(kind_of(case.graph[own]), recipe)
    return [recipe.of(dtype=dtype) for dtype in dtypes for recipe in by_function.values()]


def _comes_first(kind: str) -> bool:
    """Whether it is of the operators that drivers have the most kernels for, and fuse others into."""
    return bool(OPS[kind].traits.weight_axes) or OPS[kind].traits.windowed


class Planner:
    """For one operator. `plain` has a recipe for each function and type that is worth testing."""

    def __init__(self, plain: Sequence[Recipe], can_write: Callable[[Recipe], bool], seed: int) -> None:
        self.plain, self.kind, self._can_write = plain, plain[0].type, can_write
        self._random = Random(f"{seed} {self.kind}")
        self._triples: set[object] = set()  # Of choices, that some case has.
        self._function = function_choice(self.kind)
        self._units = set(map(self._unit, plain))
        listed = choices_of(self.kind)
        own = [*cases_of(self.kind).choices, *FUSED.keys() & listed.keys()]
        self._own = {name: [value for value in listed[name] if self._is_writable(name, value)] for name in own}
        self._general = {name: values for name, values in listed.items() if name not in (*own, *NEIGHBOURS)}

    def _unit(self, recipe: Recipe) -> tuple[str, str] | None:
        try:
            case, own = sketched(recipe)
            # Whether a format has a window's padding depends on all of the other choices.
            if traits(case.graph[own]).windowed and not self._can_write(recipe):
                return None
        except Invalid:
            return None
        return kind_of(case.graph[own]), recipe.dtype

    def _is_writable(self, name: str, value: Any) -> bool:
        """A value that the format lacks would spoil each case that has it, and all of that case's other pairs."""
        if name == self._function or value == choices_of(self.kind)[name][0]:
            return True
        try:
            return self._can_write(self.plain[0].but(**{name: value}))
        except Invalid:
            return True  # It needs some other choice.

    def alone(self, effort: float) -> list[Recipe]:
        found = list(self._pairwise())
        self._triples = {triple for recipe in found for triple in self._triples_of(recipe)}
        for recipe in self.plain:
            found += filter(None, (self._odd(recipe) for _ in range(round(effort * self._more(recipe)))))
        return list(dict.fromkeys(found))

    @property
    def breadth(self) -> float:
        """The cases beyond the pairwise ones, at the usual effort."""
        return sum(map(self._more, self.plain))

    def _more(self, plain: Recipe) -> float:
        spread = sum(len(values) - 1 for name, values in self._own.items() if name != self._function)
        more = (spread + 2) * (_MORE_WITH_WINDOWS if _comes_first(self.kind) else _MORE) * self._share(plain)
        # The functions of an operator that nothing fuses share most of their code.
        return more if is_fusing(self.kind) else more / math.sqrt(len({unit and unit[0] for unit in self._units}))

    def further(self, effort: float) -> list[Recipe]:
        """Each function and type gets threes of choices for itself, and every other case keeps to listed values."""
        found: list[Recipe | None] = []
        for recipe in self.plain:
            self._triples = set()
            found += (self._odd(recipe, turns=index % 2 == 1) for index in range(round(effort * self._more(recipe))))
        return list(filter(None, found))

    def in_pairs(self, effort: float) -> list[Recipe]:
        """Each neighbour in each type. Other operators than those that backends fuse get one at random."""
        pairs = [(name, value) for name, values in NEIGHBOURS.items() for value in values[1:]]
        found = []
        count = effort * (len(pairs) if _comes_first(self.kind) else len(pairs) / 4 if is_fusing(self.kind) else 0.5)
        for recipe in self.plain:
            for name, value in (self._random.sample(pairs, len(pairs)) * 9)[
                : int(count * self._share(recipe) + self._random.random())
            ]:
                paired = recipe.but(**{name: value})
                found.append(self._dressed(paired, self._own, 0.25) or paired)
        return found

    def _share(self, plain: Recipe) -> float:
        """Of the cases beyond the pairwise ones. Kernels of the rarer types are mostly those of int8."""
        has_int8 = any(each.dtype == "int8" for each in self.plain)
        return _RARER_SHARE if has_int8 and plain.dtype not in ("float32", "int8") else 1.0

    def _one_at_a_time(self) -> Iterator[Recipe]:
        """Most models make the plainest choices, and pairs seldom leave all but one so.

        In 8 bits if it has them. An operator that comes first gets them for each function, and in float32 too.
        """
        is_first, groups = _comes_first(self.kind), dict[object, list[Recipe]]()
        in_8_bits = [each for each in self.plain if each.dtype.endswith("int8")] or self.plain
        for plain in (*in_8_bits, *(each for each in self.plain if is_first and each.dtype == "float32")):
            groups.setdefault(is_first and (plain.changed, plain.dtype == "float32"), []).append(plain)
        names = [name for name in self._own if name != self._function and (is_first or name != "shape")]
        changes = [{name: each} for name in names for value in self._own[name][1:] for each in varying.both_ways(value)]
        for own in groups.values():
            yield from filter(self._unit, [one.but(**change) for one, change in zip(cycle(own), changes)])

    def _pairwise(self) -> Iterator[Recipe]:
        factors = {_DTYPE: list(dict.fromkeys(each.dtype for each in self.plain)), **self._own}
        items = [[(name, value) for value in values] for name, values in factors.items()]
        left = dict.fromkeys(pair for one, other in combinations(items, 2) for pair in product(one, other))
        if not is_fusing(self.kind):  # A long list of functions or broadcasts meets every other shape.
            for index, choice in (each for own in items if len(own) > _MOST_VALUES for each in enumerate(own)):
                for shape in factors.get("shape", [])[index % 2 :: 2]:
                    left.pop((("shape", shape), choice), None)
        for recipe in self._one_at_a_time():
            yield recipe
            for covered in combinations(((_DTYPE, recipe.dtype), *_chosen(recipe, self._own)), 2):
                left.pop(covered, None)
        while left:
            pair = self._random.choice(list(left))
            for row in self._rows(pair, items, left):
                recipe = Recipe(self.kind, row[_DTYPE], seed=self.plain[0].seed).but(**row)
                if self._unit(recipe) in self._units:
                    yield self._dressed(recipe, {}, 0) or recipe
                    for covered in combinations(((name, row[name]) for name in factors), 2):
                        left.pop(covered, None)
                    break
            left.pop(pair, None)

    def _rows(
        self, pair: _Pair, items: Sequence[Sequence[tuple[str, Any]]], left: dict[_Pair, None]
    ) -> Iterator[dict[str, Any]]:
        """With this pair and as many others as can be, and then ever plainer, for choices that do not go together."""
        for plain_share in (0, 0, 0.5, 0.5, 1):
            row = dict(pair)
            for own in self._random.sample(items, len(items)):
                if own[0][0] not in row:
                    shuffled = self._random.sample(own, len(own))
                    gains = [sum((a, b) in left or (b, a) in left for b in row.items()) for a in shuffled]
                    best = shuffled[gains.index(max(gains))]
                    is_plain = self._random.random() < (plain_share if max(gains) else max(plain_share, 0.5))
                    row.update([own[0] if is_plain else best])
            yield row

    def _dressed(self, recipe: Recipe, own: dict[str, list[Any]], share: float) -> Recipe | None:
        """With some general choices, and this share of its `own`, at random."""
        return next(filter(self._unit, (self._drawn(recipe, own, share) for _ in range(_DRAWS))), None)

    def _drawn(self, recipe: Recipe, own: dict[str, list[Any]], share: float) -> Recipe:
        random = self._random
        chosen = {name: random.choice(some) for name, some in own.items() if random.random() < share}
        chosen.pop(self._function or "", None)
        if random.random() > 2 * _GENERAL_SHARE:  # A clamp hides many faults.
            chosen.pop("fused", None)
        general = (each for each in self._general.items() if random.random() < _GENERAL_SHARE)
        return recipe.but(**chosen, **{name: random.choice(values[1:]) for name, values in general})

    def _triples_of(self, recipe: Recipe) -> set[object]:
        chosen = [(_DTYPE, recipe.dtype == "float32"), *((name, recipe[name]) for name in self._own)]
        return set(combinations(chosen, 3))

    def _odd(self, plain: Recipe, *, turns: bool = True) -> Recipe | None:
        """Choices of which many threes are new, and then sizes and parameters beyond the listed ones."""
        for _ in range(2 * _DRAWS):
            drawn = (self._drawn(plain, self._own, 0.8) for _ in range(_DRAWS))
            recipe = max(drawn, key=lambda each: len(self._triples_of(each) - self._triples))
            self._triples |= self._triples_of(recipe)  # Also if they do not go together, or they would be drawn again.
            recipe = recipe.but(**{name: self._random.choice(varying.both_ways(each)) for name, each in recipe.changed})
            listed = [knob for knob in varying.knobs(recipe) if knob[0] in self._own]
            sizes = [knob for knob in listed if varying.is_size(recipe, knob)]
            others = [knob for knob in listed if knob not in sizes]
            for some, count in ((sizes, self._random.choice((1, 1, 2))), (others, self._random.choice((0, 1, 1)))):
                for knob in self._random.sample(some, min(count * turns, len(some))):
                    recipe = varying.turned(recipe, knob, self._random, far=True)
            if self._unit(recipe) and all(work(each.facts) <= MOST_WORK for each in sketch(recipe).subjects[:1]):
                return recipe
        return None


def within_support(recipe: Recipe, tried: Sequence[Trial]) -> Recipe:
    """A case that is declined tests nothing. So each choice that always was gives way to one that was taken.

    `tried` are the cases of its operator so far.
    """
    listed = [name for name in choices_of(recipe.type) if name not in (function_choice(recipe.type), *NEIGHBOURS)]
    refused = [
        _chosen(each.recipe, listed) for each in tried if each.status in NOT_TAKEN and not each.recipe.has_neighbour
    ]
    if len(refused) < _REFUSALS:
        return recipe
    taken = [each.recipe for each in tried if each.status not in NOT_TAKEN]
    cleared = {choice for each in taken for choice in _chosen(each, listed)}
    # Each refusal is laid to one choice only, the commonest, or the others would be blamed for its company.
    while taken and (counts := Counter(each for case in refused for each in case if each not in cleared)):
        (name, value), count = counts.most_common(1)[0]
        if count < _REFUSALS:
            break
        refused = [case for case in refused if (name, value) not in case]
        if recipe[name] == value:
            recipe = recipe.but(**{name: Random(str(recipe)).choice(taken)[name]})
    return recipe


def _chosen(recipe: Recipe, names: Iterable[str]) -> list[tuple[str, Any]]:
    return [(name, recipe[name]) for name in names]


def nearest(graph: Graph, layer: Layer, dtype: str) -> Recipe:
    """The recipe whose facts are most like those of a model's layer. Its choices may take the layer's own numbers."""
    wanted = subject(graph, layer).facts
    shape = _affordable(graph.info(layer.inputs[0]).known_shape or ()) if layer.inputs else ()
    if layer.params.get("layout") == "NCHW" and len(shape) == 4:
        shape = (shape[0], *shape[2:], shape[1])
    best = Recipe(layer.type, dtype).but(**({"shape": shape} if shape else {}))
    name = function_choice(layer.type)
    best = best.but(**({name: layer.params[name]} if name else {}))
    names = [name for name in choices_of(layer.type) if name not in NEIGHBOURS and (name != "shape" or not shape)]
    own = [name for name in names if name not in GENERAL]
    # One choice may stand in the way of two better ones, so its own are also tried from the last.
    found = (_approached(best, order, layer, wanted) for order in (names * 2, own[::-1] + names))
    return min(found, key=lambda recipe: _distance(recipe, wanted))


def _approached(best: Recipe, names: Sequence[str], layer: Layer, wanted: Facts) -> Recipe:
    distance = _distance(best, wanted)
    for name in names:
        listed = choices_of(layer.type)[name]
        values = (*_own_values(name, listed[0], layer, wanted), *listed)
        for recipe in dict.fromkeys(best.but(**{name: value}) for value in values):
            if recipe != best and (found := _distance(recipe, wanted)) < distance:
                best, distance = recipe, found
    return best


def _affordable(shape: tuple[int, ...]) -> tuple[int, ...]:
    sizes = list(shape)
    while len(sizes) > 1 and math.prod(sizes) > MOST_ELEMENTS // 16 and max(sizes[:-1]) > 1:
        longest = max(sizes[:-1])
        sizes = [*((size + 1) // 2 if 2 * size > longest else size for size in sizes[:-1]), sizes[-1]]
    return tuple(sizes)


def _own_values(name: str, plain: Any, layer: Layer, facts: Facts) -> Iterator[Any]:
    if name in layer.params and type(layer.params[name]) is type(plain) and name != "padding":
        yield layer.params[name]
    if isinstance(plain, tuple) and f"{name} height" in facts:
        yield facts[f"{name} height"], facts[f"{name} width"]
    if type(plain) is int:
        yield from (facts[each] for each in (name, f"output {name}") if type(facts.get(each)) is int)
    if name == function_choice(layer.type) and {"a", "b"} <= layer.params.keys():
        yield layer.params[name], layer.params["a"], layer.params["b"]


def _distance(recipe: Recipe, wanted: Facts) -> float:
    try:
        case, own = built(recipe)
    except Invalid:
        return float("inf")
    facts = subject(case.graph, case.graph[own]).facts
    total = 0.0
    for name, value in wanted.items():
        given = facts.get(name)
        if given is None or isinstance(value, bool | str) or isinstance(given, str):
            total += given != value
        elif given != value:
            total += abs(given - value) / (abs(given) + abs(value)) * (0.2 if isinstance(value, float) else 1) + 0.05
    return total
