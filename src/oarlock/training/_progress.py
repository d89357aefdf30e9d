"""How far a run has come. It lives on the host, and is stored in each checkpoint's manifest."""

from dataclasses import dataclass, field

from oarlock._base.types import Json, JsonObject

#: The fields of `Progress` that belong to one data set.
_POSITION_FIELDS = ("epoch", "batch", "waited", "iterator_states")
#: A run that gets new data every day remembers its position in this many.
_MOST_DATA_SETS = 1000


@dataclass
class Progress:
    """The fields' names are part of the checkpoint format.

    A field is replaced and never changed in place, so a shallow copy stays as it was.
    """

    step: int = 0
    #: The whole epochs so far in the current data.
    epoch: int = 0
    #: The batches so far in the current epoch.
    batch: int = 0
    #: What batches are padded to. A step's last bits depend on it, so a resumed run keeps it.
    batch_size: int = 0
    validation_is_due: bool = False
    #: The record of the best validation.
    best: JsonObject | None = None
    #: The number of validations since the best.
    waited: int = 0
    #: A checksum of the validation data on which the best was measured.
    validation_data: int | None = None
    #: What the current data is known by.
    data: str | None = None
    #: By process, the state of the current data's iterator, if that has one.
    iterator_states: list[Json] = field(default_factory=list)
    #: The positions in the data of earlier calls, by what each is known by.
    other_data: dict[str, JsonObject] = field(default_factory=dict)
    #: Whether a call of `train` had not ended, so that the next one must go on with its data.
    is_within_a_call: bool = False

    def turn_to(self, data: str) -> None:
        """Take up the position in that data, and keep the present one for later."""
        if data == self.data:
            return
        present = {name: getattr(self, name) for name in _POSITION_FIELDS}
        positions = self.other_data | {self.data or "": present}
        wanted = positions.pop(data, vars(Progress()))
        for name in _POSITION_FIELDS:
            setattr(self, name, wanted[name])
        self.data = data
        self.other_data = dict(list(positions.items())[-_MOST_DATA_SETS:])

    def validate_on(self, checksum: int) -> None:
        """Forget the best if it was measured on other rows, since losses would not compare."""
        if self.validation_data not in (None, checksum):
            self.best = None
            self.waited = 0
        self.validation_data = checksum
