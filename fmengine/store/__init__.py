"""Everything that a run leaves on disk: its folder, its checkpoints and its exports."""

from fmengine.store.bundle import Bundle, DamagedError, ResumeState, StepRecord
from fmengine.store.exports import without_local_details
from fmengine.store.hub import locate
from fmengine.store.models import (
    StoredModel,
    TrainedField,
    build_field,
    load,
    read_model,
    stored_tensors,
)
from fmengine.store.run_folder import RunFolder

__all__ = [
    "Bundle",
    "DamagedError",
    "ResumeState",
    "RunFolder",
    "StepRecord",
    "StoredModel",
    "TrainedField",
    "build_field",
    "load",
    "locate",
    "read_model",
    "stored_tensors",
    "without_local_details",
]
