"""Draws a sweep's latency against its throughput, as SVG."""

import math
from typing import Any

_WIDTH, _HEIGHT = 720, 440
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 690, 64, 380
_SERIES = (("median", "median", "#0b7268", "none"), ("max", "worst", "#b45309", "6 4"))


def sweep_svg(reports: list[dict[str, Any]]) -> str:
    """One point for each report: of the speech if there is any, else of the text."""
    if all(report["first_audio_s"] for report in reports):
        rate, latency = "audio_s_per_s", "first_audio_s"
        x_title, y_title = "Throughput (audio seconds/s)", "Time to first audio (s)"
    else:
        rate, latency = "tokens_per_s", "first_text_s"
        x_title, y_title = "Throughput (tokens/s)", "Time to first text (s)"
    reports = sorted((r for r in reports if r[latency]), key=lambda report: report["concurrency"])
    x_ticks = _ticks(max((report[rate] for report in reports), default=0))
    y_ticks = _ticks(max((report[latency]["max"] for report in reports), default=0))

    def x_of(value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * value / x_ticks[-1], 1)

    def y_of(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / y_ticks[-1], 1)

    parts = [
        f"<title>{y_title} against {x_title.lower()}</title>",
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="#fff"/>',
        _text(_LEFT, 24, "Latency against throughput", 'font-size="16" font-weight="bold"'),
        _text(_LEFT, 43, "Each point is marked with its requests in flight.", 'fill="#566460"'),
        _text((_LEFT + _RIGHT) / 2, _BOTTOM + 44, x_title, 'text-anchor="middle"'),
        _text(-(_TOP + _BOTTOM) / 2, 22, y_title, 'text-anchor="middle" transform="rotate(-90)"'),
    ]
    for tick in x_ticks:
        parts.append(f'<path d="M{x_of(tick)} {_TOP}V{_BOTTOM}" stroke="#e2e7e5"/>')
        parts.append(_text(x_of(tick), _BOTTOM + 20, f"{tick:g}", 'text-anchor="middle"'))
    for tick in y_ticks:
        parts.append(f'<path d="M{_LEFT} {y_of(tick)}H{_RIGHT}" stroke="#e2e7e5"/>')
        parts.append(_text(_LEFT - 8, y_of(tick) + 4, f"{tick:g}", 'text-anchor="end"'))
    for position, (key, name, colour, dashes) in enumerate(_SERIES):
        pen = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
        points = [(x_of(report[rate]), y_of(report[latency][key])) for report in reports]
        legend_x = _RIGHT - 175 + 100 * position
        parts += [f'<path d="M{legend_x} 39h28" {pen}/>', _text(legend_x + 34, 43, name)]
        parts.append(f'<polyline points="{" ".join(f"{x},{y}" for x, y in points)}" {pen}/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="3.5" fill="{colour}"/>' for x, y in points]
    halo = 'font-weight="bold" stroke="#fff" stroke-width="3" paint-order="stroke"'
    for report in reports:
        x, y = x_of(report[rate]), y_of(report[latency]["median"])
        parts.append(_text(x + 6, min(y + 14, _BOTTOM - 3), str(report["concurrency"]), halo))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'width="{_WIDTH}" font-family="sans-serif" font-size="13" fill="#18211f">\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _ticks(highest: float) -> list[float]:
    """Round numbers from 0 to `highest` or beyond, in at most six steps."""
    highest = highest or 1
    unit = 10 ** math.floor(math.log10(highest / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 6 >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{words}</text>'
