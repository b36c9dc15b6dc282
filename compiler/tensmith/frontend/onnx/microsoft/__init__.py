"""The ops that ONNX Runtime adds to ONNX, which its optimizers and quantizers write."""

from tensmith.frontend.onnx.node import MICROSOFT

from . import (  # noqa: F401  # each fills DECLARED
    activations,
    attention,
    blocks,
    experts,
    grouped,
    layers,
    norms,
    plain,
    qlinear,
    retired,
    rotary,
    states,
)

_SEARCHES = ("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch")


def reason_against(op: str, domain: str) -> str | None:
    """For an op of ONNX Runtime's domains that has no importer."""
    if domain == f"{MICROSOFT}.nchwc":
        return (
            "its layout is for the machine that optimized the model: "
            "save the model at ONNX Runtime's extended level or below"
        )
    if domain != MICROSOFT:
        return None
    if op in _SEARCHES:
        return (
            "it generates whole texts: compile the decoder inside it, and call that for each token"
        )
    return f"this op of the domain '{domain}' is not supported"
