"""A made-up click log."""

import numpy as np


def write_clicks(path, rows, seed):
    """Clicks that depend on the site, and on how the ad and the hour go together."""
    rng = np.random.default_rng(seed)
    site, ad, hour = rng.integers(0, 8, rows), rng.integers(0, 2, rows), rng.integers(0, 24, rows)
    logits = (site - 4) * 0.4 + np.where((hour < 12) == ad, 1.5, -1.5)
    clicked = rng.random(rows) < 1 / (1 + np.exp(-logits))
    columns = zip(clicked, site, ad, hour, rng.random(rows), strict=True)
    lines = [f"{c:d},s{s},ad{a},{h},{noise:.3f}\n" for c, s, a, h, noise in columns]
    path.write_text("clicked,site,ad,hour,[red]noise\n" + "".join(lines))
    return clicked, logits
