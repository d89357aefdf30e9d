"""The heads of the ready models, one for each task. `Head` has the interface.

A model of several labels has a `JointHead`, and `ModelHead` is what that and a `Head` share.

To add a task, write a frozen dataclass that derives from `Head`, list it in `HEADS`, and teach
`infer_head` to fit it.
"""

from oarlock.models.heads._binary import BinaryHead
from oarlock.models.heads._head import ClassValue, Head, ModelHead
from oarlock.models.heads._inference import infer_head
from oarlock.models.heads._joint import JOINT_LOSS, JointHead, metric_name
from oarlock.models.heads._multiclass import MulticlassHead
from oarlock.models.heads._registry import HEADS, StoredHead, Task
from oarlock.models.heads._regression import RegressionHead

__all__ = [
    "HEADS",
    "JOINT_LOSS",
    "BinaryHead",
    "ClassValue",
    "Head",
    "JointHead",
    "ModelHead",
    "MulticlassHead",
    "RegressionHead",
    "StoredHead",
    "Task",
    "infer_head",
    "metric_name",
]
