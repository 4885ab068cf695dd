"""A transformer on patches, after JiT (Li and He, arXiv 2511.13720). A table's columns are patches of one number."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import fmkernels
from fmengine.config import ModelConfig
from fmengine.errors import FmengineError
from fmengine.flow import Condition
from fmengine.models.layers import sinusoid

_EPSILON = 1e-6
_MODULATIONS = 6  # a shift, a scale and a gate, for attention and for the MLP
_MOST_COMPILATIONS = 64  # of each function: two token counts, three dtypes, with and without gradients, and so on


def modulated(h: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """RMSNorm, whose gain is the scale."""
    return torch.addcmul(shift, F.rms_norm(h, h.shape[-1:], eps=_EPSILON), 1 + scale)


def rotated(x: Tensor, gain: Tensor, turns: Tensor) -> Tensor:
    """q or k [N, L, heads, D], RMS-normalised, then channels i and i + D/2 turned by the token's i-th angle."""
    x = F.rms_norm(x, x.shape[-1:], gain, _EPSILON)
    return torch.addcmul(x * turns[0], x.unflatten(-1, (2, -1)).flip(-2).flatten(-2), turns[1])


def block(
    h: Tensor, modulation: Tensor, turns: Tensor, weights: dict[str, Tensor], dropout: float, backend: str
) -> Tensor:
    """Attention, then a SwiGLU, each gated into h [N, L, width]. Being a function, it compiles once for all blocks."""

    def linear(name: str, x: Tensor) -> Tensor:
        return F.linear(x, weights[f"{name}_weight"], weights[f"{name}_bias"])

    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation[:, None].chunk(_MODULATIONS, dim=2)
    q, k, v = linear("qkv", modulated(h, shift, scale)).unflatten(2, (3, -1, turns.shape[-1])).unbind(2)
    q, k = rotated(q, weights["query_gain"], turns), rotated(k, weights["key_gain"], turns)
    mixed = fmkernels.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), backend)
    h = torch.addcmul(h, gate, linear("mix", mixed.transpose(1, 2).flatten(2)))
    switch, value = linear("up", modulated(h, mlp_shift, mlp_scale)).chunk(2, dim=2)
    hidden = F.silu(switch) * value
    return torch.addcmul(h, mlp_gate, linear("down", F.dropout(hidden, dropout) if dropout else hidden))


def token_counts(model: ModelConfig, shape: tuple[int, ...]) -> list[int]:
    """In each block."""
    patches = math.prod(-(-side // model.patch_size) for side in shape[1:]) if shape[1:] else shape[0]
    return [patches + model.class_tokens * (index >= model.blocks // 3) for index in range(model.blocks)]


def fused_bytes(model: ModelConfig, shape: tuple[int, ...], itemsize: int) -> int:
    """What the blocks move outside matmuls for one image of a training step, with all between two matmuls fused.

    In passes over h, forward and backward: each gate with the next norm 4 + 6, and q and k 4 + 8. SwiGLU makes 3 + 5
    over its hidden units.
    """
    return itemsize * sum(token_counts(model, shape)) * (32 * model.channels + 8 * _hidden_width(model.channels))


def compiles(asked: bool | None, backend: str, on_gpu: bool) -> bool:
    return backend != "reference" and (on_gpu if asked is None else asked)


def _hidden_width(width: int) -> int:
    """8/3 of the width, in whole 16-byte words."""
    return -(-width // 3) * 8


@cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=False)


class Block(nn.Module):
    """The weights of one `block`. They are its own, not its children's, so ZeRO 3 gathers them before it runs."""

    def __init__(self, width: int, head_channels: int) -> None:
        super().__init__()
        hidden = _hidden_width(width)
        shapes = {"qkv": (3 * width, width), "mix": (width, width), "up": (2 * hidden, width), "down": (width, hidden)}
        for name, shape in shapes.items():
            self.register_parameter(f"{name}_weight", nn.Parameter(nn.init.xavier_uniform_(torch.empty(shape))))
            self.register_parameter(f"{name}_bias", nn.Parameter(torch.zeros(shape[0])))
        self.query_gain = nn.Parameter(torch.ones(head_channels))
        self.key_gain = nn.Parameter(torch.ones(head_channels))

    def forward(
        self, h: Tensor, modulation: Tensor, turns: Tensor, run: Callable[..., Tensor], *settings: Any
    ) -> Tensor:
        return run(block, h, modulation, turns, dict(self._parameters), *settings)


class Transformer(nn.Module):
    """Called as `network(x, t, cond=None)` with x [N, C, H, W], or [N, D] for a table, and t [N].

    `cond` is as its `Condition` says; for classes, None means no label. An image is padded with zeros to whole patches.
    """

    bias_beside_labels = "time.2.bias"

    def __init__(
        self, model: ModelConfig, shape: tuple[int, ...], condition: Condition, backend: str, compile: bool | None
    ) -> None:
        super().__init__()
        self.model, self.shape, self.condition = model, shape, condition
        self.backend, self.asked_to_compile = backend, compile
        width, (channels, self.patch) = model.channels, (shape[0], model.patch_size) if shape[1:] else (1, 1)
        self.time = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        self.labels = condition.embedding(width)
        # One matmul gives every block's modulations, and the last norm's.
        self.modulation_widths = [_MODULATIONS * width] * model.blocks + [width, width]
        self.modulation = nn.Linear(width, sum(self.modulation_widths))
        inputs = (channels + condition.image_channels) * self.patch**2
        narrow = [nn.Linear(inputs, model.bottleneck, bias=False)] if model.bottleneck else []
        self.stem = nn.Sequential(*narrow, nn.Linear(model.bottleneck or inputs, width))
        # Flat, since these are no matrix for Muon or for weight decay.
        self.class_tokens = nn.Parameter(torch.empty(model.class_tokens * width)) if model.class_tokens else None
        self.blocks = nn.ModuleList(Block(width, model.head_channels) for _ in range(model.blocks))
        self.head = nn.Linear(width, channels * self.patch**2)
        self.gains = nn.Linear(width, 3 * self.head.out_features) if model.patch_gains else None
        self._initialise()

    def forward(self, x: Tensor, t: Tensor, cond: Tensor | None = None) -> Tensor:
        self._check(x, t, cond)
        image = x if self.shape[1:] else x[:, None, None]
        patch, (channels, height, width) = self.patch, image.shape[1:]
        rows, columns = -(-height // patch), -(-width // patch)
        embedding = self._embed(t, cond)
        patches, beside = self._patches(image.to(embedding.dtype)), []
        if cond is not None and self.condition.image_channels:
            cond = cond if cond.shape[2:] == x.shape[2:] else F.interpolate(cond, x.shape[2:], mode="bilinear")
            beside = [self._patches(cond.to(embedding.dtype))]

        def transform(patches: Tensor) -> Tensor:
            return self._transform(torch.cat([patches, *beside], dim=2) if beside else patches, embedding, rows, x)

        if self.gains is None:
            out = transform(patches)
        else:
            # Most of the field is a filter that changes with t, and this makes each frequency's part one number.
            basis = reduce(torch.kron, (_cosines(size, x) for size in (channels, patch, patch))).to(patches.dtype)
            into, out_of, past = self.gains(F.silu(embedding))[:, None].chunk(3, dim=2)
            spectra = patches @ basis
            out = torch.addcmul(past * spectra, 1 + out_of, transform((1 + into) * spectra)) @ basis.T
        out = out.view(len(x), rows, columns, channels, patch, patch).permute(0, 3, 1, 4, 2, 5)
        out = out.to(torch.promote_types(out.dtype, torch.float32), memory_format=torch.contiguous_format)
        return out.flatten(4).flatten(2, 3)[..., :height, :width].contiguous().view(x.shape)

    def _transform(self, patches: Tensor, embedding: Tensor, rows: int, x: Tensor) -> Tensor:
        h = self.stem(patches)
        positions, turns = _positions(rows, h.shape[1] // rows, self.model, h)
        h, extra = h + positions, self.model.class_tokens
        *modulations, shift, scale = self.modulation(F.silu(embedding)).split(self.modulation_widths, dim=1)
        settings = (self.model.dropout if self.training else 0.0, self.backend)
        with self._running(x) as run:
            seen = turns[:, extra:].contiguous()
            for index, (layer, modulation) in enumerate(zip(self.blocks, modulations, strict=True)):
                if self.class_tokens is not None and index == len(self.blocks) // 3:
                    h, seen = torch.cat([embedding[:, None] + self.class_tokens.view(extra, -1), h], dim=1), turns
                if self.model.activation_checkpointing and torch.is_grad_enabled():
                    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": self.model.dropout > 0}
                    h = checkpoint(layer, h, modulation, seen, run, *settings, **options)
                else:
                    h = layer(h, modulation, seen, run, *settings)
            h = run(modulated, h[:, extra:], shift[:, None], scale[:, None])
        return self.head(h)

    def _embed(self, t: Tensor, cond: Tensor | None) -> Tensor:
        waves = sinusoid(t * self.model.time_scale, self.model.channels)
        embedding = self.time(waves.to(next(self.parameters()).dtype))
        if self.labels is not None:
            embedding = embedding + self.labels(self.condition.embedded(cond, t, embedding.dtype))
        return embedding

    def _patches(self, image: Tensor) -> Tensor:
        """[N, tokens, channels · patch²]."""
        patch, sides = self.patch, image.shape[2:]
        if any(padding := (0, -sides[1] % patch, 0, -sides[0] % patch)):
            image = F.pad(image, padding)
        cut = image.unflatten(3, (-1, patch)).unflatten(2, (-1, patch))
        return cut.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)

    @contextmanager
    def _running(self, x: Tensor) -> Iterator[Callable[..., Tensor]]:
        """Gives `run(function, *arguments)`."""
        # A derivative in x may be taken many times of one graph, and a compiled backward pass overwrites what it saved.
        eager = x.requires_grad or x.is_meta or torch.compiler.is_compiling()
        if eager or not compiles(self.asked_to_compile, self.backend, x.is_cuda):
            yield lambda function, *arguments: function(*arguments)
            return

        def run(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
            for batch in () if self.training else arguments:  # a solver's batch shrinks as its samples finish
                if isinstance(batch, Tensor) and batch.dim() < 4:
                    torch._dynamo.maybe_mark_dynamic(batch, 0)
            return _compiled(function)(*arguments)

        with torch._dynamo.config.patch(recompile_limit=_MOST_COMPILATIONS):
            yield run

    def _initialise(self) -> None:
        """As JiT's. The output starts as zero, and by default every block as the identity."""
        for layer in self.stem:
            nn.init.xavier_uniform_(layer.weight)  # type: ignore[arg-type]
        small = [self.time[0].weight, self.time[2].weight, self.class_tokens, self.labels and self.labels.weight]
        for weight in filter(torch.is_tensor, small):
            nn.init.normal_(weight, std=0.02)
        for name, parameter in self.named_parameters():
            if name.endswith(".bias") or name.startswith(("modulation", "head", "gains")):
                nn.init.zeros_(parameter)
        self.modulation.bias.detach().view(-1, self.model.channels)[2::3] = self.model.initial_gate

    def _check(self, x: Tensor, t: Tensor, cond: Tensor | None) -> None:
        """Shapes only: reading a value would stall the device."""
        if x.dim() != 1 + len(self.shape) or x.shape[1] != self.shape[0]:
            raise FmengineError(
                f"x must be [N, {self.shape[0]}{', H, W' * bool(self.shape[1:])}], not {list(x.shape)}."
            )
        if t.shape != x.shape[:1]:
            raise FmengineError(f"t must hold one time a sample, shape [{len(x)}], not {list(t.shape)}.")
        self.condition.check(x, cond)


def _positions(rows: int, columns: int, model: ModelConfig, like: Tensor) -> tuple[Tensor, Tensor]:
    """Sines to add, [tokens, width], and the factors of `rotated`, [2, class tokens + tokens, 1, head channels].

    Half of each tells the row and half the column. Class tokens are not turned.
    """
    exact = torch.promote_types(like.dtype, torch.float32)
    places = torch.cartesian_prod(*(torch.arange(count, dtype=exact, device=like.device) for count in (rows, columns)))
    added = sinusoid(places.flatten(), model.channels // 2).view(len(places), -1)
    pairs = model.head_channels // 4
    rates = model.rotary_base ** (torch.arange(pairs, dtype=exact, device=like.device) / -pairs)
    angles = (F.pad(places, (0, 0, model.class_tokens, 0))[..., None] * rates).flatten(1)[:, None]
    cos, sin = angles.cos(), angles.sin()
    turns = torch.stack([torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)])
    return added.to(like.dtype), turns.to(like.dtype)


def _cosines(size: int, like: Tensor) -> Tensor:
    """The orthonormal cosine transform, a frequency in each column."""
    steps = torch.arange(size, dtype=torch.promote_types(like.dtype, torch.float32), device=like.device)
    return F.normalize(torch.cos(torch.outer(steps + 0.5, steps) * (math.pi / size)), dim=0)
