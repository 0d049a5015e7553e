"""What `rankwise compare` and `same_as` find."""

from rankwise.records.codes.code import Code

PART = "Comparison"
CODES = (
    Code(
        "diverges",
        "The run computes something else than its reference, by more than rounding explains.",
        "The finding names the first tensor that differs: an initial value, a module's input or output, a "
        "gradient or an update. The usual causes are a loss or gradient with the wrong scale, a partial "
        "gradient that is never summed, state lost at initialisation, and labels or positions made after "
        "sharding.",
        "Read the code between the tensor that still agreed and this one. Where random draws differ by "
        "design, compare with `--same-weights` and `--no-dropout`.",
    ),
    Code(
        "not-compared",
        "The comparison could not look at something that a pass needs.",
        "The program called no module and stepped no optimizer, a parameter is not a copy or slice of the "
        "reference's, every gradient and update is lost in the noise, or the reference has NaN or does not "
        "repeat itself. It is only a warning when there was no room for later inputs and outputs, when the "
        "run leaves out an evaluation, and when a last output agrees only as a sum over the ranks.",
        "Give both runs the same model and the same global batch, and seed what they draw from.",
    ),
)
