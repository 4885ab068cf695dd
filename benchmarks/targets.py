"""The speed that this project aims for on one H100, as tests of a report's headline figures."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Target:
    label: str
    goal: float
    figure: str
    divided_by: str | None = None
    at_most: bool = False

    def value(self, headline: dict[str, Any]) -> float | None:
        figure, divisor = headline.get(self.figure), headline.get(self.divided_by) if self.divided_by else 1
        return figure / divisor if figure is not None and divisor else None

    def row(self, headline: dict[str, Any], gpu: str | None) -> dict[str, Any]:
        value = self.value(headline) if gpu else None
        if value is None:
            verdict = "not measured"
        elif "H100" not in str(gpu):
            verdict = "not an H100"
        else:
            verdict = "met" if (value <= self.goal if self.at_most else value >= self.goal) else "missed"
        goal = f"{'≤' if self.at_most else '≥'} {self.goal:g}"
        return {"H100 target": self.label, "goal": goal, "measured": value, "verdict": verdict}


def _training(preset: str) -> list[Target]:
    rate = f"{preset}_train_img_s"
    return [
        Target(f"{preset} training, times {baseline} torchcfm", goal, f"{rate}_ours", f"{rate}_{baseline}")
        for baseline, goal in (("stock", 2), ("tuned", 1.3))
    ]


def _solving(preset: str) -> list[Target]:
    per_evaluation = [
        Target(f"{preset} {task} evaluation, times {baseline} torchcfm", goal, f"{preset}_{task}_speedup_{baseline}")
        for task in ("sample", "likelihood")
        for baseline, goal in (("eager", 2), ("compiled", 1.3))
    ]
    return [
        *per_evaluation,
        Target(f"{preset} sampling at equal error, times the best baseline", 2, f"{preset}_sample_img_s_speedup"),
    ]


TARGETS = [
    Target("in128 training, img/s", 220, "in128_train_img_s_ours"),
    *_training("in128"),
    Target("in128 FP8 training, img/s", 255, "in128_train_img_s_fp8"),
    Target("in128 FP8 training, times our bf16", 1.15, "in128_train_img_s_fp8", "in128_train_img_s_ours"),
    Target("in128 warm start, seconds", 30, "in128_start_up_s", at_most=True),
    Target("in256-transformer training, img/s", 2700, "in256_transformer_train_img_s_ours"),
    *_solving("in128"),
    *_solving("in32"),
    Target("a one-step student at equal error, times flow_matching", 5, "student_1_nfe_equal_error_speedup"),
    Target("GroupNorm, time over a copy of its bytes", 1.15, "group_norm_time_over_copy", at_most=True),
    Target("GroupNorm, times torch.compile", 1.5, "group_norm_speedup_compiled"),
    Target("attention at 64 tokens, times the best SDPA", 1.5, "attention_64_speedup"),
    Target("attention at 256 tokens, times the best SDPA", 1.5, "attention_256_speedup"),
    Target("attention at 1,024 tokens, times the best SDPA", 1, "attention_1024_speedup"),
    *_training("in64"),
    *_training("in32"),
    *_training("cifar10"),
    Target("input, times a DataLoader", 1, "input_img_s_ours", "input_img_s_dataloader"),
]
