"""What is drawn and scored while a model trains."""

import json
from functools import cached_property
from pathlib import Path

from fmengine.config import Config
from fmengine.data import open_dataset, open_training_set
from fmengine.errors import FmengineError
from fmengine.evaluation.features import load_features
from fmengine.evaluation.outputs import grid_columns, write_samples
from fmengine.evaluation.sampling import Request, Sampler, Solver
from fmengine.evaluation.scores import describe, score_model
from fmengine.evaluation.statistics import Mean
from fmengine.ranks import Ranks
from fmengine.store import RunFolder, TrainedField


class Monitor:
    """Training's `on_evaluate`: a sample grid, and on request the paper's Figs. 5 and 10."""

    def __init__(self, config: Config) -> None:
        self._config, self._folder = config, RunFolder(Path(config.output_dir))
        self._solver = Solver.choose(nfe=config.eval.sample_nfe)
        if config.eval.score_images:
            if config.data.kind != "images" or config.eval.score_images < 2:
                raise FmengineError("eval.score_images needs image data, and at least 2 images.")
            # Now, so that missing weights stop the job before it trains and not hours in.
            self._features = load_features(config.eval.score_features, Ranks.from_environment().device)

    def __call__(self, field: TrainedField, step: int) -> dict[str, float]:
        config = field.config  # as training has resolved it
        scores: dict[str, float] = {}
        sampler = Sampler(field, self._request)
        if count := sampler.available(config.eval.grid_images):
            chunks = list(sampler.draw(self._solver, count, label=None))
            if Ranks.connected().is_first and any(len(chunk.x) for chunk in chunks):
                write_samples(
                    chunks, self._folder.path / "samples" / f"step-{step:08d}.png", columns=grid_columns(config, count)
                )
        if count := sampler.available(config.eval.nfe_images):
            nfe = Mean()
            for chunk in sampler.draw(Solver(), count, label=None):
                nfe.add(chunk.nfe)
            scores |= {"adaptive_nfe": nfe.value} if nfe.count else {}
        if count := sampler.available(config.eval.score_images):
            target = describe(open_training_set(config.data), self._features)
            measured = score_model(sampler, self._solver, count, self._features, target)
            scores |= {name: measured[name] for name in (self._features.metric, "inception_score") if name in measured}
        return scores

    def draw_curves(self) -> None:
        """metrics.jsonl as a picture."""
        from fmengine.evaluation.plots import plot_training

        if Ranks.from_environment().is_first:
            rows = [json.loads(line) for line in self._folder.metrics.read_bytes().splitlines()]
            plot_training(rows, self._folder.path / "loss.png")

    @cached_property
    def _request(self) -> Request:
        data = self._config.data
        if not self._config.model.low_resolution_size:
            return Request(self._config.seed)
        if not data.held_out_path:
            return Request(self._config.seed, images=open_training_set(data))
        return Request(
            self._config.seed, images=open_dataset(data.held_out_path, data.image_size, data.channels, held_out=True)
        )
