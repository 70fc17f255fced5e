"""The model that runs a `Use` of a weight, in each framework.

A `Net` has a `bias` and one child, `layer`, which holds the `kernel`. `Net.__call__(x, is_used)` runs the use only if
the static `is_used` is set, and the method `other(x)` always does. Each module here has these functions:

build(use, kernel, bias)   the function that calls the model, as `function(weights, x, is_used)`, and the weights
trace(function, weights, x, is_used)
other(mox, weights, x)     the method `other`, through the Mox where the weights do not carry the edits
kernel_of(weights), params_of(weights)   as a loss would read them
"""

import importlib


def models_of(framework):
    """Imported on demand, as the kits are."""
    return importlib.import_module(f"{__name__}.{framework}")
