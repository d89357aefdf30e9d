"""The server of `oarlock serve`.

A request passes `_connection` and `_app`. `_tensorflow` or `_open_inference` turns its body into
columns, a `Servable` checks those, and `_batcher` joins them with those of other requests. Each
kind of `Predictor` has its `Servable`, and `_versions` keeps the newest one loaded.
"""

from oarlock.serving.http._limits import Limits
from oarlock.serving.http._server import serve

__all__ = ["Limits", "serve"]
