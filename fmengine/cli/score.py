from typing import Annotated

from typer import Argument, Option

import fmengine
from fmengine.cli.options import AsJson, IgnoreProfiles, say_result


def score(
    samples: Annotated[str, Argument(help="An .npz or a folder of images.")],
    reference: Annotated[str, Argument(help="Real images, or an .npz of Inception statistics.")],
    features: Annotated[str, Option(help="inception, dinov2, dinov2-small, or a DINOv2 id or folder.")] = "inception",
    ignore_profiles: IgnoreProfiles = False,
    as_json: AsJson = False,
) -> None:
    """Measure FID, IS, KID, precision and recall."""
    scores = fmengine.score(samples, reference, features=features, ignore_profiles=ignore_profiles)
    if "fid" in scores:
        text = f"FID {scores['fid']:.2f}, IS {scores['inception_score']:.2f} ± {scores['inception_score_std']:.2f}"
    else:
        text = f"Fréchet distance {scores['frechet_distance']:.2f} on {scores['features']}"
    against = f"{scores['n_reference']:,} images" if scores["n_reference"] else "stored statistics"
    text += f" ({scores['n_samples']:,} samples against {against})"
    if "precision" in scores:
        kernel = f"KID {scores['kid']:.5f}" if "kid" in scores else f"Kernel distance {scores['kernel_distance']:.4g}"
        text += f"\n{kernel}, precision {scores['precision']:.3f}, recall {scores['recall']:.3f}"
    say_result(scores, text, as_json)
