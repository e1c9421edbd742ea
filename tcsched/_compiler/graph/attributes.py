"""What the importers note of a model's inputs, outputs and dynamic axes, as attributes that later passes read."""

INPUT_NAMES = "tcsched.inputs"
OUTPUT_NAMES = "tcsched.outputs"
# Relations between dynamic axes, each as the text of a size.
DERIVED_AXES = "tcsched.derived_axes"
NOT_NEGATIVE = "tcsched.not_negative"
CONDITIONS = "tcsched.conditions"
# Of a module that is compiled with its weights apart: their file's name, and the source model's tensors, as JSON.
WEIGHTS_APART = "tcsched.weights_apart"
# Of a module whose functions' parameters are set apart: the tuple of them all, and the functions that took it.
PARAMS_TYPE = "tcsched.params_type"
FUNCTIONS_WITH_PARAMS = "tcsched.functions_with_params"
TRANSFORM_PARAMS = "transform_params"  # the function that prepares them, as TVM's LiftTransformParams names it
# Of a function, by the name of each axis. These two are TVM's own.
LOWER_BOUNDS = "tir_var_lower_bound"
UPPER_BOUNDS = "tir_var_upper_bound"

AXIS_PREFIX = "axis_"  # of each axis's variable, whose name reaches CUDA source


def shown_axis(name: str) -> str:
    return name.removeprefix(AXIS_PREFIX)
