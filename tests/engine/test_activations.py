"""A chain of nodes becomes one of the engine's activations only if it is the same function."""

import numpy as np
import pytest

from tests.support.random_graphs import SPELLINGS, Builder, native_runtime, plain_outputs

pytestmark = pytest.mark.usefixtures("built_engine")

NOTCH = 1.0078125
SIZES = [1e-12, 1e-7, 1e-3, 0.5, NOTCH, 2.5, 7, 15, 25, 35, 50, 75, 1e3, 2e4, 1e9]
VALUES = np.float32([0, *SIZES, *(-size for size in SIZES)]).reshape(1, 1, 1, -1)


def logistic(g, x):
    """Written out, since ONNX Runtime's Sigmoid is only exact to 1e-7 of 1."""
    return g("Reciprocal", g("Add", g("Exp", g("Neg", x)), 1.0))


def notch(g, x):
    distance = g("Max", g("Sub", x, NOTCH), g("Sub", NOTCH, x))
    return g("Relu", g("Sub", 0.001, distance))


def both_results(function, **options):
    g = Builder(VALUES.shape)
    model = g.model(function(g, g("Conv", "x", np.ones((1, 1, 1, 1)))))
    return native_runtime(model, **options)(VALUES)[0], plain_outputs(model, VALUES)[0]


NEAR_MISSES = {
    "relu plus 1e-9": lambda g, x: g("Add", g("Relu", x), 1e-9),
    "its logarithm": lambda g, x: g("Log", g("Add", g("Relu", x), 1e-9)),
    "relu of x plus 1e-9": lambda g, x: g("Relu", g("Add", x, 1e-9)),
    "a floor of 1e-12": lambda g, x: g("Max", x, 1e-12),
    "relu6 with a floor": lambda g, x: g("Clip", x, 1e-8, 6.0),
    "a clip at 1e4": lambda g, x: g("Clip", x, 0.0, 1e4),
    "a sigmoid with a floor": lambda g, x: g("Clip", logistic(g, x), 1e-6, 1.0),
    "a sigmoid with a ceiling": lambda g, x: g("Sub", 1.0, g("Min", logistic(g, x), 0.999999)),
    "a sigmoid of a clip": lambda g, x: logistic(g, g("Clip", x, -16.0, 16.0)),
    "a tiny slope": lambda g, x: g("LeakyRelu", x, alpha=1e-9),
    "a tiny slope by max": lambda g, x: g("Max", x, g("Mul", x, 1e-9)),
    "a slope above 1 by max": lambda g, x: g("Max", x, g("Mul", x, 2.0)),
    "a notch": lambda g, x: g("Sub", g("Relu", x), notch(g, x)),
    "hard swish plus 1e-7": lambda g, x: g("Add", SPELLINGS["hard_swish"][1](g, x), 1e-7),
    "a gate with a floor": lambda g, x: g("Mul", x, g("Max", logistic(g, x), 1e-7)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_keeps_its_own_values(name):
    np.testing.assert_allclose(*both_results(NEAR_MISSES[name]), rtol=2e-5, atol=1e-27)


@pytest.mark.parametrize("name", ["logistic", "swish", "mish"])
def test_an_activation_is_exact_in_saturation(instruction_set, name):
    x = VALUES.astype(float)
    gate = np.tanh(np.logaddexp(0, x)) if name == "mish" else np.exp(-np.logaddexp(0, -x))
    found, _ = both_results(SPELLINGS[name][0], instruction_set=instruction_set)
    np.testing.assert_allclose(found, gate if name == "logistic" else x * gate, 2e-5, 1e-27)
