"""The loss curve, as SVG."""

from collections.abc import Sequence

import numpy as np

_WIDTH, _HEIGHT, _LEFT, _TOP, _MOST_POINTS = 640, 320, 64, 32, 600


def loss_plot(losses: Sequence[float]) -> str:
    """Loss against step. In a long run, each point is the mean of its steps."""
    runs = np.array_split(np.arange(len(losses)), min(len(losses), _MOST_POINTS))
    every = np.asarray(losses)
    steps, means = np.array([(run.mean() + 1, every[run].mean()) for run in runs]).T
    low, high, last = means.min(), max(means.max(), means.min() + 1e-3), max(len(losses), 2)

    def x(step: float) -> str:
        return f"{_LEFT + (step - 1) / (last - 1) * _WIDTH:.1f}"

    def y(loss: float) -> str:
        return f"{_TOP + (high - loss) / (high - low) * _HEIGHT:.1f}"

    marks = [f'<text x="{_LEFT}" y="{_TOP - 12}">Training loss by step</text>']
    for loss in np.linspace(low, high, 5):
        marks.append(f'<path d="M{_LEFT} {y(loss)}h{_WIDTH}" stroke="#ddd"/>')
        marks.append(f'<text x="{_LEFT - 8}" y="{y(loss)}" text-anchor="end">{loss:.3f}</text>')
    for step in np.unique(np.linspace(1, last, 5).round()):
        below = _TOP + _HEIGHT + 20
        marks.append(f'<text x="{x(step)}" y="{below}" text-anchor="middle">{step:.0f}</text>')
    points = " ".join(f"{x(step)},{y(loss)}" for step, loss in zip(steps, means, strict=True))
    marks.append(f'<polyline points="{points}" fill="none" stroke="#1a5fb4" stroke-width="1.5"/>')
    size = f'width="{_WIDTH + _LEFT + 32}" height="{_HEIGHT + 2 * _TOP}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="#fff"/>', *marks, "</svg>"])
