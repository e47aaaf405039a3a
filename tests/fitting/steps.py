"""Telling whether a fit's accelerated steps were the host's or the device's."""


def runs_on_the_host(monkeypatch, surface):
    """A list that gets the number of runs at each call of that module's `accelerate`."""
    counts, accelerate = [], surface.accelerate

    def noted(slopes, points, *rest):
        counts.append(len(points))
        return accelerate(slopes, points, *rest)

    monkeypatch.setattr(surface, "accelerate", noted)
    return counts
