"""The `fast` recipe on half the images against the paper's, and two questions that the paper leaves open."""

from study import Study, print_table

LEARNING_RATES = (2.5e-3, 5e-3, 1e-2)
CLOSE_CALL_SAMPLES = 1536
QUALITY = ["bpd", "Feature distance", "NFE"]


def fast_against_paper(study: Study) -> None:
    losses = {rate: study.images("tiny", f"train.learning_rate={rate}").held_out_loss for rate in LEARNING_RATES}
    print_table(["Learning rate", "Held-out loss"], ([f"{rate:g}", f"{loss:.4f}"] for rate, loss in losses.items()))
    best = min(losses, key=losses.__getitem__)
    rows = []
    for name, recipe in {"paper": ["tiny", f"train.learning_rate={best}"], "fast": ["tiny-fast"]}.items():
        for seed in (0, 1):
            run = study.images(*recipe, f"seed={seed}")
            rows.append(
                [
                    name,
                    str(seed),
                    f"{run.rows[-1]['step']:.0f}",
                    f"{run.held_out_loss:.4f}",
                    *run.quality(CLOSE_CALL_SAMPLES),
                ]
            )
    print_table(["Recipe", "Seed", "Steps", "Held-out loss", *QUALITY], rows)


def open_questions(study: Study) -> None:
    uniform, logit_normal = "flow.time_distribution=uniform", ["flow.logit_mean=0", "flow.logit_std=1"]
    variants = {
        "OT, the recipe's t": [],
        "OT, uniform t": [uniform],
        "VP, uniform t": ["flow.method=fm-diffusion", uniform],
        "OT, standard logit-normal t": logit_normal,
        "VP, standard logit-normal t": ["flow.method=fm-diffusion", *logit_normal],
        "OT, uniform t, σ_min = 0": ["flow.sigma_min=0", uniform],
        "OT, uniform t, σ_min = 0.02": ["flow.sigma_min=0.02", uniform],
    }
    runs = {name: study.images("tiny-fast", *settings) for name, settings in variants.items()}
    print_table(
        ["Variant", "Held-out loss", *QUALITY],
        ([name, f"{run.held_out_loss:.4f}", *run.quality()] for name, run in runs.items()),
    )


if __name__ == "__main__":
    chosen = Study.from_command_line(__doc__, needs_data=True)
    fast_against_paper(chosen)
    open_questions(chosen)
