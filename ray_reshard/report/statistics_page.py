"""One self-contained page that draws layers against steps, for `stats --html`. It has no script."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from string import Template

from ray_reshard.core.folding import layer_of
from ray_reshard.report.assets import asset, digest
from ray_reshard.report.statistics import Stats, TensorStats, joint_norm, labels_of
from ray_reshard.report.statistics_text import jump_rows, verdict

# A cell grows darker at each of these factors between a norm and the one before.
_SHADES = (1.001, 1.01, 1.1, 2, 10)
_MOST_CELLS = 200_000

_Cells = list[list[TensorStats]]
"""A layer's tensors at each step."""


def render(stats: Stats) -> str:
    labels = [*labels_of(stats.checkpoints).values()]
    layers = defaultdict[tuple[bool, str], _Cells](lambda: [[] for _ in labels])
    for place, checkpoint in enumerate(stats.checkpoints):
        for name, tensor in checkpoint.tensors.items():
            if tensor.is_trained or not tensor.is_finite:
                layers[tensor.optimizer, layer_of(name)][place].append(tensor)
    by_urgency = sorted(layers, key=lambda key: all(t.is_finite for c in layers[key] for t in c))
    shown = sorted(by_urgency[: max(1, _MOST_CELLS // len(labels))], key=_in_order)
    tables = (
        _table(title, labels, rows)
        for title, of_optimizer in (("Weights", False), ("Optimizer state", True))
        if (rows := [(key[1], layers[key]) for key in shown if key[0] == of_optimizer])
    )
    notes = verdict(stats)
    if hidden := len(layers) - len(shown):
        notes.append(f"{hidden:,} more layers are not drawn. Choose some with --include.")
    jumps = "".join(f"<tr>{_each('td', row)}</tr>" for row in jump_rows(stats))
    style = asset("page.css") + asset("statistics.css")
    return Template(asset("statistics.html")).substitute(
        style=style,
        style_hash=digest(style),
        notes=_each("p", notes),
        legend="".join(_legend()),
        tables="".join(tables),
        jumps=jumps or "<tr><td>None.</td></tr>",
    )


def _in_order(key: tuple[bool, str]) -> tuple[str, int, str]:
    """Layer 2 comes before layer 10."""
    stem = key[1].rstrip("0123456789")
    return stem, len(key[1]), key[1]


def _each(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _legend() -> Iterator[str]:
    for way, sign in (("down", "÷"), ("up", "\N{MULTIPLICATION SIGN}")):
        for shade, factor in sorted(enumerate(_SHADES, 1), reverse=way == "down"):
            yield f'<li><i class="{way}{shade}"></i>{sign}{factor}</li>'
    yield '<li><i class="bad"></i>NaN or infinity</li>'


def _table(title: str, labels: Sequence[str], rows: Sequence[tuple[str, _Cells]]) -> str:
    body = "".join(
        f"<tr>{_each('th', [layer])}{''.join(_cells(labels, cells))}</tr>" for layer, cells in rows
    )
    return (
        f'<section class="panel"><h2>{title}</h2><table class="steps-by-layer"><thead><tr><td></td>'
        f"{_each('th', labels)}</tr></thead><tbody>{body}</tbody></table></section>"
    )


def _cells(labels: Sequence[str], cells: _Cells) -> Iterator[str]:
    before = 0.0
    for label, tensors in zip(labels, cells, strict=True):
        norm, largest = joint_norm(tensors), max((each.max_abs for each in tensors), default=0)
        nan, inf = sum(each.nan for each in tensors), sum(each.inf for each in tensors)
        kind, text = "same", f"norm {norm:.6g}, largest {largest:.6g}"
        if not tensors:
            kind, text = "absent", "absent"
        elif nan or inf:
            kind, text = "bad", f"{nan:,} NaN, {inf:,} infinite"
        elif before and norm != before:
            factor = max(norm / before, before / norm if norm else math.inf)
            kind = f"{'up' if norm > before else 'down'}{bisect_right(_SHADES, factor)}"
        before = 0.0 if nan or inf else norm
        yield f'<td class="{kind}" title="{escape(label)}: {text}"></td>'
