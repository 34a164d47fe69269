"""Finds the condition on the config, and on a layer's number, that explains what was seen."""

import re
from functools import cache
from itertools import filterfalse

from ray_reshard.model.formulas import Values

UNKNOWN = "?"
_MOST_TERMS = 4
_ARITHMETIC = re.compile(r"\bi [^in]").search
_NEGATIONS = {" == ": " != ", " >= ": " < ", " not in ": " in ", " != ": " == "}


def explain(examples, count, also=()):
    """`examples` says for each observation and layer whether something is there.

    Returns None if it always is. Only keys that were seen to matter are considered, so that a
    coincidence in a tiny config is not taken for a rule. `count` is the key for the layers,
    and `also` are further keys to consider.
    """
    if all(examples.values()):
        return None
    everything = (1 << len(examples)) - 1
    present = sum(1 << at for at, there in enumerate(examples.values()) if there)
    truths = {}
    decisive, effective = _suspects(examples)
    effective.update(also)
    own, further = _terms(examples, decisive, count), _terms(examples, effective, count)
    # Arithmetic on a layer's number fits much by chance, so it comes last, and with few keys.
    for candidates in (filterfalse(_ARITHMETIC, own), filterfalse(_ARITHMETIC, further), own):
        for term in candidates:
            if term not in truths:
                results = [_values(seen).holds(term, layer) for seen, layer in examples]
                truths[term] = sum(1 << at for at, result in enumerate(results) if result)
        if terms := _conjunction(truths, present, everything):
            return " and ".join(terms)
        if terms := _conjunction(truths, everything & ~present, everything):
            return f"not ({' and '.join(terms)})"
    return UNKNOWN


def _suspects(examples):
    """Yield the keys that changed this outcome, and then those that changed any tensor."""
    decisive = {
        seen
        for (seen, layer), there in examples.items()
        if seen.parent and examples.get((seen.parent, layer), there) != there
    }
    probes = {seen for seen, _ in examples if seen.parent}
    effective = {seen for seen in probes if seen.shapes.keys() != seen.parent.shapes.keys()}
    for observations in (decisive, effective):
        yield {
            key
            for seen in observations
            for key in seen.changed
            if not any(key.startswith(f"{outer}.") for outer in seen.changed)
        }


@cache
def _values(seen):
    return Values(seen.given, defaults=dict.fromkeys(seen.trace.read))


def forget():
    _values.cache_clear()


def _conjunction(truths, wanted, everything):
    candidates = {term: truth for term, truth in truths.items() if truth & wanted == wanted}
    terms, allowed = [], everything
    while allowed != wanted and candidates and len(terms) < _MOST_TERMS:
        term = min(candidates, key=lambda term: (candidates[term] & allowed).bit_count())
        terms.append(term)
        allowed &= candidates.pop(term)
    return terms if allowed == wanted else None


def _terms(examples, keys, count):
    """The simplest come first, and win where several fit."""
    observations = list(dict.fromkeys(seen for seen, _ in examples))
    in_layers = any(layer is not None for _, layer in examples)
    terms = []
    for key in sorted(keys):
        terms += _about(key, [seen.values.get(key) for seen in observations], in_layers, count)
    equalities = {text for seen in observations for text in seen.trace.equalities}
    terms += sorted(text for text in equalities if keys & set(text.split()))
    if in_layers:
        if count and keys <= {count}:
            terms += ["i == 0", f"i == {count} - 1"]
        numbers = [key for key in sorted(keys) if type(observations[0].values.get(key)) is int]
        periods = [key for key in numbers if "period" in key]
        terms += [f"i % {period} == {key}" for period in periods for key in numbers]
    return [either for term in terms for either in (term, _negated(term))]


def _about(key, values, in_layers, count):
    terms = [f"{key} == {word!r}" for word in sorted({v for v in values if isinstance(v, str)})]
    lists = [value for value in values if isinstance(value, list)]
    entries = [entry for value in lists for entry in value]
    words = sorted({entry for entry in entries if isinstance(entry, str)})
    if not terms and not words:
        terms += [key, f"{key} != None"]
    if any(type(value) is int for value in values):
        terms.append(f"{key} >= 2")
        if in_layers and key != count:
            terms += [f"i >= {key}", f"i % {key} == 0", f"(i + 1) % {key} == 0"]
            terms += [f"i >= {count} - {key}"] if count else []
    if in_layers and words:
        terms += [f"{key}[i] == {word!r}" for word in words]
    elif in_layers and lists:
        terms += [f"i not in {key}", f"i + 1 not in {key}", f"{key}[i]"]
        terms += [f"not ({key} and i in {key})"] if None in values else []
    return terms + [f"{word!r} not in {key}" for word in words]


def _negated(term):
    if term.startswith("not ("):
        return term.removeprefix("not ")
    for symbol, opposite in _NEGATIONS.items():
        if symbol in term:
            return term.replace(symbol, opposite)
    return f"not {term}"
