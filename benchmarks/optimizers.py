"""Each optimizer's step on the one-hot workload, as a multiple of Adagrad's."""

from ours import Oarlock
from timing import Timed, median_ms
from workloads import LEARNING_RATE, WORKLOADS

from oarlock import optim

CASES = {
    "SGD": {"optimizer": optim.SGD(LEARNING_RATE)},
    "Momentum": {"optimizer": optim.Momentum(LEARNING_RATE)},
    "RowwiseAdagrad": {"optimizer": optim.RowwiseAdagrad(LEARNING_RATE)},
    "AdagradMomentum": {"optimizer": optim.AdagradMomentum(LEARNING_RATE, momentum=0.9)},
    "AdagradMomentum, exponent 3": {"optimizer": optim.AdagradMomentum(LEARNING_RATE, exponent=3)},
    "Adadelta": {"optimizer": optim.Adadelta()},
    "Adam": {"optimizer": optim.Adam()},
    "RMSProp": {"optimizer": optim.RMSProp()},
    "RMSProp, centered": {"optimizer": optim.RMSProp(centered=True)},
    "FTRL": {"optimizer": optim.FTRL(LEARNING_RATE)},
    "FTRL, power -0.3": {"optimizer": optim.FTRL(LEARNING_RATE, learning_rate_power=-0.3)},
    "Adagrad, l2": {"optimizer": optim.Adagrad(LEARNING_RATE, l2=1e-4)},
    "Adagrad, bfloat16": {"dtype": "bfloat16"},
    "Adagrad, float16": {"dtype": "float16"},
}

if __name__ == "__main__":
    workload = WORKLOADS["one-hot"]
    adagrad = Timed(Oarlock(workload), workload)
    for name, options in CASES.items():
        # In pairs, because all of them together would not fit in memory.
        ms = median_ms({"Adagrad": adagrad, name: Timed(Oarlock(workload, **options), workload)})
        print(f"{name:30} {ms[name]:6.1f} ms {ms[name] / ms['Adagrad']:5.2f}x", flush=True)
