"""A student in a sweep: its settings, and the teacher that its error is measured against."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from fmengine.config import Config
from fmengine.errors import FmengineError
from fmengine.evaluation.runtime import device_of
from fmengine.evaluation.sampler import Sampler, Setting
from fmengine.store import RunFolder, StoredModel, read_model
from fmengine.store.guides import open_guide
from fmengine.store.models import checked_field


def student_settings(config: Config, nfes: Sequence[int]) -> list[Setting]:
    """Each power of two that it can spend, and whichever of `nfes` it can."""
    most = config.distill.most_nfe
    counts = {*(2**level for level in range(most.bit_length())), *(nfe for nfe in nfes if nfe <= most)}
    return [Setting.for_model(config, nfe=nfe) for nfe in sorted(counts)]


def find_teacher(student: StoredModel, others: Sequence[StoredModel]) -> StoredModel:
    """By its weights: among the models given, or where it was at the time, even if it has been trained further."""
    settings = student.config.distill
    if found := next((other for other in others if other.checksum == settings.teacher_checksum), None):
        return found
    folders = [other.folder for other in others] + ([Path(settings.teacher)] if settings.teacher else [])
    for folder in folders:
        run = RunFolder(folder)
        for place in [*map(run.checkpoint, run.checkpoint_steps())] or [folder]:
            try:
                if (model := read_model(place)).checksum == settings.teacher_checksum:
                    return model
            except FmengineError:
                continue
    raise FmengineError(
        f"{student.folder} is a student, so its error is its distance from its teacher's samples, and the teacher's "
        "weights were not found. Sweep both: fmengine sweep TEACHER STUDENT."
    )


def teacher_sampler(student: Sampler, teacher: StoredModel, network: nn.Module | None) -> Sampler:
    """The same noise and conditions, under the guidance that the student was taught."""
    settings, like = student.config.distill, student.field
    field = checked_field(teacher, device_of(like), like.precision, network, like.kernels)
    if settings.guide_checksum and settings.guide is None:
        raise FmengineError(f"{like.folder} was taught with a guide, which an export does not name. Sweep its run.")
    guide = open_guide(settings.guide, field, True, network)
    if guide and guide.checksum != settings.guide_checksum:
        raise FmengineError(f"{settings.guide} no longer holds the guide that {like.folder} was taught with.")
    guidance = {"guidance": settings.guidance, "guidance_interval": settings.guidance_interval, "guide": guide}
    return Sampler(field, replace(student.request, **guidance), student.batch_size)  # type: ignore[arg-type]
