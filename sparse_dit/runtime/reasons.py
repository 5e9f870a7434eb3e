"""Why a call runs dense. The stats count calls under these texts."""

NO_SPARSITY = "sparsity is 0"
DENSE_STEP = "dense step"
DENSE_LAYER = "dense layer"
NOTHING_SKIPPED = "the pins and the budget cover every block"
OVER_MAX_ERROR = "no sparsity keeps the layer's error under max_error"
UNKNOWN_STEP = "the step is unknown"
UNKNOWN_LAYER_COUNT = "dense_layers counts from the end, and the number of layers is not known yet"
GRADIENTS = "the call needs gradients"
NOT_PLAIN = "the call is causal or has dropout"
UNKNOWN_KEYWORD = "the call has a keyword that sparse attention does not know"
NO_FORWARD = "the transformer's hooks did not run"
BYPASSED = "the model's processor made no plain self-attention call"
NOT_CALLED = "the attached layer was not called"
UNKNOWN_LAYOUT = "the sequence is not the model's usual token layout"
UNSUPPORTED_MASK = "the attention mask is not plain padding"
BLOCK_MASK = "the model passes a block mask of its own"
TOO_SHORT = "fewer than min_tokens"
"""The start of a reason that goes on to give the length."""

ADVICE = {
    UNKNOWN_STEP: "Call set_step(index, total) before each step of your loop.",
    UNKNOWN_LAYER_COUNT: "Pass layer_count with each call, or count dense_layers from 0.",
    GRADIENTS: "For inference, run under torch.no_grad().",
    NO_FORWARD: "Call transformer(...), not its forward() or one of its blocks.",
    BYPASSED: "If another tool wraps the processor, use the native attention back end, and do not compile.",
    NOT_PLAIN: "",
    UNKNOWN_KEYWORD: "",
    UNKNOWN_LAYOUT: "",
    UNSUPPORTED_MASK: "",
    BLOCK_MASK: "",
}
"""The reasons that no setting asks for, which therefore get a warning at once."""


def too_short(least: int | str) -> str:
    return f"{TOO_SHORT} ({least}) tokens"
