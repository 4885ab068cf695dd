"""What is drawn and scored while a model trains."""

from pathlib import Path
from typing import Any

import torch

from fmengine.config import Config
from fmengine.data import Dataset
from fmengine.data.matching import open_pictures, reading_of
from fmengine.errors import FmengineError
from fmengine.evaluation.features import load_features
from fmengine.evaluation.outputs import write_samples
from fmengine.evaluation.sampler import Request, Sampler, Setting
from fmengine.evaluation.scores import Scoring, describe, require_pixels
from fmengine.evaluation.statistics import Mean
from fmengine.ode import solve
from fmengine.ranks import Ranks, joined
from fmengine.store import RunFolder, TrainedField


class Monitor:
    """Training's `on_evaluate`: a picture of samples, and on request the paper's Figs. 5 and 10."""

    def __init__(self, config: Config, dataset: Any = None) -> None:
        self._folder, self._dataset = RunFolder(Path(config.output_dir).absolute()), dataset
        self._setting = Setting.for_model(config, nfe=config.eval.sample_nfe)
        # Kept from the first evaluation, since to open a large folder is to list it.
        self._given: Dataset | None = None
        self._scoring: Scoring | None = None
        with joined(training=True) as ranks:  # the solver checks its kernels at its first use: not hours in
            backend = "reference" if config.kernels == "reference" else "auto"
            solve(lambda x, t: -x, torch.ones(2, 2, device=ranks.device), "euler", nfe=1, kernels=backend)
        if config.eval.score_images:
            if config.data.kind not in ("images", "latents") or config.eval.score_images < 2:
                raise FmengineError("eval.score_images needs 8-bit images, and at least 2 of them.")
            # Now, so that missing weights stop the job before it trains and not hours in.
            self._features = load_features(config.eval.score_features, ranks.device)

    def __call__(self, field: TrainedField, step: int) -> dict[str, float]:
        config = field.config  # as training has settled it
        scores: dict[str, float] = {}
        if not (config.eval.grid_images or config.eval.nfe_images or config.eval.score_images):
            return scores
        sampler = Sampler(field, self._request(field))
        self._given = sampler.given
        if count := sampler.available(config.eval.grid_images):
            chunks = list(sampler.draw(self._setting, count, label=None))
            if Ranks.connected().is_first and any(len(chunk.x) for chunk in chunks):
                write_samples(chunks, self._folder.path / "samples" / f"step-{step:08d}.png", sampler)
        if count := sampler.available(config.eval.nfe_images):
            nfe = Mean()
            for chunk in sampler.draw(Setting.choose(), count, label=None):
                nfe.add(chunk.nfe)
            scores |= {"adaptive_nfe": nfe.value} if nfe.count else {}
        if count := sampler.available(config.eval.score_images):
            self._scoring = self._scoring or self._against_training_data(field)
            measured = self._scoring.of_samples(sampler, self._setting, count)
            scores |= {name: measured[name] for name in (self._features.metric, "inception_score") if name in measured}
        return scores

    def draw_curves(self) -> None:
        """metrics.jsonl as a picture."""
        from fmengine.evaluation.plots import plot_training

        if Ranks.from_environment().is_first and (rows := self._folder.rows()):
            plot_training(rows, self._folder.path / "loss.png")

    def _request(self, field: TrainedField) -> Request:
        config, data = field.config, field.config.data
        if data.condition:
            return Request(config.seed, conditions=self._given or data.held_out_condition_path or data.condition_path)
        if field.condition.source:
            return Request(config.seed, originals=self._given or data.held_out_path or self._training_data(config))
        return Request(config.seed)

    def _against_training_data(self, field: TrainedField) -> Scoring:
        require_pixels(field)
        config, shape = field.config, field.space.decoded_shape
        reference = open_pictures(self._training_data(config), shape, axes=config.data.axes, **reading_of(config))
        return Scoring(self._features, describe(reference, self._features, config.data.colour_profiles))

    def _training_data(self, config: Config) -> Any:
        return config.data.path if self._dataset is None else self._dataset
