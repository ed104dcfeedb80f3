"""Figures as Markdown and SVG."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from statistics import median

from .process import Cost

COST_HEADINGS = ["Wall, s", "CPU, s", "Peak, MiB"]
COLOURS = ["#d9480f", "#5c7cfa", "#868e96"]


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def spread(values: Iterable[float]) -> str:
    """The median, then the least and the greatest."""
    ordered = sorted(values)
    ends = f" ({figure(ordered[0])} to {figure(ordered[-1])})" if len(ordered) > 1 else ""
    return figure(median(ordered)) + ends


def median_of(costs: Sequence[Cost]) -> Cost:
    return Cost(median(c.wall_s for c in costs), median(c.cpu_s for c in costs), median(c.peak_mib for c in costs))


def cost_cells(costs: Sequence[Cost]) -> list[str]:
    return [spread(c.wall_s for c in costs), spread(c.cpu_s for c in costs), spread(c.peak_mib for c in costs)]


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])


def bar_chart(title: str, groups: Mapping[str, Mapping[str, float]]) -> str:
    """Horizontal bars on one scale: for each group, a bar for each of up to three programs."""
    left, longest_bar, pitch = 150, 420, 16
    programs = list(dict.fromkeys(program for bars in groups.values() for program in bars))
    greatest = max(value for bars in groups.values() for value in bars.values())
    parts, y = [f'<text x="12" y="24" font-size="15" font-weight="bold">{escape(title)}</text>'], 44
    for group, bars in groups.items():
        parts.append(f'<text x="{left - 8}" y="{y + 11}" text-anchor="end">{escape(group)}</text>')
        for program, value in bars.items():
            width, colour = max(1, round(longest_bar * value / greatest)), COLOURS[programs.index(program)]
            parts.append(f'<rect x="{left}" y="{y}" width="{width}" height="{pitch - 2}" fill="{colour}"/>')
            parts.append(f'<text x="{left + width + 6}" y="{y + 11}">{figure(value)} {escape(program)}</text>')
            y += pitch
        y += pitch // 2
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {y}" font-family="sans-serif" font-size="12">'
    return "\n".join([svg, f'<rect width="720" height="{y}" fill="white"/>', *parts, "</svg>\n"])
