import contextlib

from oarlock.data.sources import open_sources
from oarlock.fitting._preparation import prepare_job, read_hints
from oarlock.fitting.config import Config


@contextlib.contextmanager
def job_for(table, label, **settings):
    """The job that `fit` would train, without the training."""
    config = Config(label=label, **settings)
    with (
        open_sources(table, read_hints(config)) as sources,
        prepare_job(sources, [], config) as job,
    ):
        yield job
