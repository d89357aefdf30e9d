"""Models that pick a few items from a whole catalogue, and the parts that they are made of.

`softmax` and `metrics` serve any such model. `network` has the two ready ones, and `model` is a
trained one, which recommends from raw ids.
"""
