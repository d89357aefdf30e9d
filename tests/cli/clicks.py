"""Made-up click logs."""

import numpy as np
import pyarrow.csv

USER_PULLS, ITEM_PULLS = np.random.default_rng(0).normal(size=(2, 500))


def dated_clicks(rows, days, users=range(400), items=range(100), seed=0):
    """A table in which each user and each item has a pull of its own."""
    rng = np.random.default_rng([seed, days[0]])
    user, item = rng.choice(users, rows), rng.choice(items, rows)
    columns = {
        "clicked": USER_PULLS[user] + ITEM_PULLS[item] > rng.logistic(size=rows),
        "day": np.datetime64("2024-01-01") + rng.choice(days, rows).astype("m8[D]"),
        "user": [f"u{n}" for n in user],
        "item": [f"i{n}" for n in item],
    }
    return pyarrow.table(columns)


def logits_of(chances):
    return np.log(chances / (1 - chances))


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


def write_visits(path, rows):
    """A column of every kind, and a cross. `run-v2` was trained on 400 of these rows."""
    lines = ["clicked,site,ad,hour,price,day,tags,town\n"]
    for i in range(rows):
        site, ad, day = i % 5, i // 23 % 2, f"2024-01-{1 + i % 9:02}"
        clicked, tags = site % 2 == ad or i % 7 == 0, f"t{i % 3}|u{i % 4}"
        lines.append(f"{clicked:d},s{site},ad{ad},{i % 11},{i % 13 / 8},{day},{tags},w{i % 6}\n")
    path.write_text("".join(lines))


def write_criteo(path, rows, seed, with_interactions=False):
    """Tabs and no header: a label, 13 integers with gaps, and 26 long-tailed hex strings.

    With interactions, eight pairs of columns add the dot product of their values' hidden vectors,
    and three pairs of integers add their product.
    """
    rng, effects = np.random.default_rng(seed), np.random.default_rng(0).normal(0, 0.35, 2**16)
    hidden_vectors = np.random.default_rng(1).normal(0, 0.45, (2**16, 4))
    digits = np.frombuffer(b"0123456789abcdef", "u1")[np.arange(256)[:, None] >> [4, 0] & 15]
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with open(path, "wb") as file:
        for size in np.diff([*range(0, rows, 500_000), rows]):
            columns, logits = [], np.full(size, -1.3)
            levels, vectors = [], []
            for i in range(13):
                counts = rng.lognormal(i % 5, 1.5, size).astype(int)
                columns.append(pyarrow.array(counts, mask=rng.random(size) < i % 4 * 0.15))
                levels.append((np.log1p(counts) - i % 5) / 2)
                logits += effects[i] * levels[-1]
            for i, most in enumerate(np.geomspace(4, 1e7, 26)):
                # Each rank's chance is about its inverse.
                ids = ((most ** rng.random(size)).astype("u4") * 26 + i) * np.uint32(2654435761)
                text = digits[ids.view("u1")].reshape(-1).view("S8")
                columns.append(pyarrow.array(text, mask=rng.random(size) < (i % 6 == 0) * 0.3))
                logits += effects[ids >> 16]
                vectors.append(hidden_vectors[ids >> 16])
            if with_interactions:
                logits += sum((vectors[i] * vectors[2 * i + 3]).sum(1) for i in range(8))
                logits += sum(0.5 * levels[i] * levels[i + 4] for i in (0, 1, 4))
            labels = (rng.random(size) < 1 / (1 + np.exp(-logits))).astype(int)
            table = pyarrow.table([labels, *columns], names=list(map(str, range(40))))
            pyarrow.csv.write_csv(table, file, options)
