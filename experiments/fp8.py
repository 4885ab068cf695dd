"""What FP8 convolutions cost in held-out loss. On a CPU they are emulated."""

from study import Study, print_table

if __name__ == "__main__":
    study = Study.from_command_line(__doc__, needs_data=True)
    losses = {precision: study.images("tiny", f"precision={precision}").held_out_loss for precision in ("auto", "fp8")}
    print_table(
        ["Precision", "Held-out loss", "Change"],
        ([precision, f"{loss:.4f}", f"{loss / losses['auto'] - 1:+.2%}"] for precision, loss in losses.items()),
    )
