"""Prepared sets of a VAE's latents: reading one, making its rows on every rank, and seeing it as pictures.

A row is [H, W, 4C]: the picture's means and standard deviations, then those of its mirror image. The latents of a
mirror image are not the mirrored latents, so both are stored.
"""

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, suppress

import numpy as np
import torch
from torch import Tensor

from fmengine.config import Encoder
from fmengine.data.batches import Batch, read_batches
from fmengine.data.dataset import Dataset, Reader, ReadRequest, Rows
from fmengine.data.labels import Labels
from fmengine.errors import FmengineError
from fmengine.ranks import Ranks
from fmengine.resize import fit
from fmengine.vae import Vae, pictures_at_once


class LatentDataset(Dataset):
    """`sample_shape` is one latent's, and batches hold whole rows."""

    encoder: Encoder

    def __init__(self, rows: Dataset, encoder: Encoder, request: ReadRequest, source: object) -> None:
        channels, height, width = rows.sample_shape
        labels = Labels(rows.labels, rows.class_names, rows.why_unlabelled)
        super().__init__((channels // 4, height, width), labels, rows.dtype)
        self._rows, self.encoder, self.threads, self.left_out = rows, encoder, rows.threads, rows.left_out
        self.picture_shape = encoder.picture_shape(height, width)
        if request.deep is False:
            raise FmengineError(f"{source} holds a VAE's latents, where pictures are needed. Give the pictures.")
        if request.for_deep_data().sides not in (None, (height, width), self.picture_shape[1:]):
            raise FmengineError(
                f"{source} holds {height}×{width} latents of {'×'.join(map(str, self.picture_shape[1:]))} px pictures, "
                "and latents cannot be resized. Prepare the pictures again at the size that is needed."
            )

    def __len__(self) -> int:
        return len(self._rows)

    def reader(self, device: torch.device) -> Reader:
        return self._rows.reader(device)

    def mirrored(self, x: Tensor) -> Tensor:
        return x.roll(x.shape[-1] // 2, -1)

    def typical(self, x: Tensor) -> Tensor:
        mean, std = x.chunk(4, -1)[:2]
        return torch.cat([mean - std, mean + std])

    def source_files(self) -> Iterable[str]:
        return self._rows.source_files()

    def _content(self) -> Iterator[bytes]:
        yield f"{self._rows.fingerprint} {self.encoder.checksum}".encode()


class Reconstructions(Dataset):
    """What a set of latents' means decode to."""

    costly = True

    def __init__(self, latents: Dataset, shape: tuple[int, ...] | None = None) -> None:
        assert isinstance(latents, LatentDataset)
        super().__init__(shape or latents.picture_shape)
        self._latents, self._vae = latents, Vae.of(latents.encoder)

    def __len__(self) -> int:
        return len(self._latents)

    def reader(self, device: torch.device) -> Reader:
        read = self._latents.reader(device)

        def decode(positions: np.ndarray) -> Rows:
            rows = read(positions)
            pictures = self._vae.pictures(rows.x.chunk(4, -1)[0])
            if self.sample_shape != self._latents.picture_shape:
                pictures = torch.from_numpy(fit(pictures.cpu().numpy(), self.sample_shape)).to(device)
            return rows._replace(x=pictures)

        return decode

    def source_files(self) -> Iterable[str]:
        return self._latents.source_files()

    def _content(self) -> Iterator[bytes]:
        yield self._latents.fingerprint.encode()


class Encoding:
    """Turns pictures into rows, in rounds of one batch a rank. The first rank leads and gets them all."""

    def __init__(self, dataset: Dataset, vae: Vae, ranks: Ranks) -> None:
        self._dataset, self._vae, self._ranks, self.encoder = dataset, vae, ranks, vae.encoder
        (_, height, width), factor = dataset.sample_shape, self.encoder.factor
        if height % factor or width % factor:
            raise FmengineError(
                f"The VAE shrinks each side by {factor}, which does not divide {height}×{width} px. "
                f"Give a --size such as {math.ceil(min(height, width) / factor) * factor}."
            )
        self.row_shape = (height // factor, width // factor, 4 * vae.latent_channels)
        self._batch_size = pictures_at_once(2 * height * width, ranks.device)
        self._reading = ExitStack()

    def batches(self, positions: np.ndarray) -> Generator[Batch]:
        """For the first rank: as `read_batches`. Any number of ranks makes the same batches."""
        rounds = math.ceil(len(positions) / (self._batch_size * self._ranks.world_size))
        for number in range(rounds):
            order = number, None if number else positions
            self._ranks.gather(order)
            yield from self._round(*order)

    def follow(self) -> None:
        """For the other ranks: work until the first one dismisses them. It reports their errors."""
        with self._reading:
            while order := self._ranks.gather(None)[0]:
                with suppress(FmengineError):
                    self._round(*order)

    def close(self) -> None:
        """For the first rank: dismiss the others."""
        self._reading.close()
        self._ranks.gather(None)

    def _round(self, number: int, positions: np.ndarray | None) -> list[Batch]:
        ranks, dataset = self._ranks, self._dataset
        if positions is not None:
            mine = positions[np.arange(len(positions)) // self._batch_size % ranks.world_size == ranks.rank]
            self._pictures = self._reading.enter_context(read_batches(dataset, mine, self._batch_size, ranks.device))
            self._ahead: Batch | None = None
        results = ranks.gather((ranks.on_every_rank(lambda: self._encode(number)), dict(dataset.skipped)))
        for _, skipped in results if ranks.is_first else ():
            for name, reason in skipped.items():
                dataset.skip(name, reason)
        return [batch for batch, _ in results if batch is not None]

    def _encode(self, number: int) -> Batch | None:
        """None where this rank has run out, or every file of its batch is unreadable."""
        self._ahead = batch = self._ahead or next(self._pictures, None)
        if batch is None or batch.step != number:
            return None
        self._ahead = None
        rows = torch.cat(self._vae.moments(torch.cat([batch.x, batch.x.flip(2)])).chunk(2), -1).cpu()
        if not rows.isfinite().all():
            raise FmengineError(f"The VAE {self.encoder.name} gives latents that are not finite. Use another.")
        self._dataset.release(int(batch.indices[-1]) + 1)
        return Batch(rows.contiguous(), None, batch.indices.cpu(), number)
