"""A run's results as an SVG bar chart: a panel for each workload, each on its own scale."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any
from xml.sax.saxutils import escape

from .ratios import LEFT_OUT, Outcome, fastest_peer, median_rate, ratio
from .roster import CONTENDERS, STOKER, STOKER_AUTO

_PANEL_WIDTH, _NAME_WIDTH, _BAR_WIDTH = 420, 118, 220
_ROW_HEIGHT, _HEADING_HEIGHT, _TITLE_HEIGHT, _MARGIN = 19, 44, 34, 16
_STOKER_COLOUR, _PEER_COLOUR = "#d9480f", "#9aa4af"


def draw(results: Mapping[str, Any]) -> str:
    machine = results["machine"]
    races = {
        workload: {name: outcome for name, outcome in outcomes.items() if outcome["status"] not in LEFT_OUT}
        for workload, outcomes in results["races"].items()
    }
    panel_height = _HEADING_HEIGHT + _ROW_HEIGHT * max(map(len, races.values()), default=0)
    width, height = 2 * _PANEL_WIDTH + _MARGIN, _TITLE_HEIGHT + panel_height * math.ceil(len(races) / 2) + _MARGIN
    title = f"Images per second on {machine['cores']} cores of {machine['processor']}"
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="#1f2328" role="img">',
        f"<title>{escape(title)}</title>",
        f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',  # Keeps the text legible on a dark page.
        _text(_MARGIN, 26, title, 'font-size="15" font-weight="bold"'),
    ]
    for number, (workload, outcomes) in enumerate(races.items()):
        left, top = _MARGIN + number % 2 * _PANEL_WIDTH, _TITLE_HEIGHT + number // 2 * panel_height
        lines += [f'<g transform="translate({left} {top})">', *_panel(workload, outcomes), "</g>"]
    return "\n".join([*lines, "</svg>", ""])


def _panel(workload: str, outcomes: Mapping[str, Outcome]) -> Iterator[str]:
    peer = fastest_peer(outcomes)
    lead = ratio(outcomes[STOKER], outcomes[peer]) if peer else None
    heading = f"{workload}: {lead.median:.1f}× the fastest peer" if lead else workload
    yield _text(0, _HEADING_HEIGHT - 16, heading, 'font-size="13" font-weight="bold"')
    rates = {name: median_rate(outcome) for name, outcome in outcomes.items()}
    for row, name in enumerate(sorted(rates, key=lambda name: -rates[name])):
        top = _HEADING_HEIGHT - 8 + row * _ROW_HEIGHT
        length = _BAR_WIDTH * rates[name] / (max(rates.values()) or 1)
        colour = _STOKER_COLOUR if name in (STOKER, STOKER_AUTO) else _PEER_COLOUR
        yield _text(_NAME_WIDTH - 6, top + 11, _title(name, outcomes[name]), 'text-anchor="end"')
        yield f'<rect x="{_NAME_WIDTH}" y="{top}" width="{length:.1f}" height="14" fill="{colour}"/>'
        yield _text(
            _NAME_WIDTH + length + 5, top + 11, f"{rates[name]:,.0f}" if rates[name] else outcomes[name]["status"]
        )


def _title(name: str, outcome: Outcome) -> str:
    return CONTENDERS[name].title + ", raw pixels" * ("store" in outcome.get("settings", ()))


def _text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(content)}</text>'
