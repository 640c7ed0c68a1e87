"""The plain way to train and adapt this model, for speed.py to compare with. It shares no arithmetic with ours.

Competent PyTorch with every fair advantage: compiled wherever ours is, with the best attention kernel that we have from
a library or in torch, and library optimizers. Its TTT is the published entry's, which runs the whole window for every
chunk, except that it runs the head on the chunk alone and drops finished documents from a batch, as ours does.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import common  # noqa: F401  (puts the checkout on the path)
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import train_gpt as tg

Weights = Mapping[str, Tensor]
Lora = Mapping[str, tuple[Tensor, Tensor]]


def norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=2**-23)


class PlainModel:
    def __init__(self, model: tg.GPT, settings: tg.Settings, compiled: bool, dynamic: bool = False) -> None:
        self.shape, self.dtype = model.config, model.dtype
        exponents = torch.arange(0, self.shape.rope_dims, 2).double() / self.shape.rope_dims
        angles = torch.outer(torch.arange(tg.MAX_CONTEXT).double(), self.shape.rope_base**-exponents)
        self.rotary = torch.cat([angles.cos(), angles.sin()], 1).to(model.rotary)  # ours is laid out for our kernels
        self.attention = model.kernels.attention
        self.weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
        self.layers = [
            {name: self.weights[f"layers.{n}.{name}"] for name, _ in layer.named_parameters()}
            | {"depth": layer.depth_scale}
            for n, layer in enumerate(model.layers)
        ]
        self.lora_scale = settings.score.ttt_lora_alpha / settings.score.ttt_lora_rank
        self.run: list[Callable[..., Any]] = [self.branches, self.losses]
        if compiled:
            self.run = [torch.compile(part, dynamic=dynamic) for part in self.run]

    def linear(self, x: Tensor, w: Weights, name: str, lora: Lora, source: Tensor) -> Tensor:
        return self.adapted(F.linear(x, w[name].to(x.dtype)), name, lora, source)

    def adapted(self, y: Tensor, name: str, lora: Lora, source: Tensor) -> Tensor:
        if name not in lora:
            return y
        a, b = (factor.to(y.dtype) for factor in lora[name])
        return y + source @ a.mT * self.lora_scale @ b.mT

    def branches(
        self,
        x: Tensor,
        lane: Tensor | None,
        x0: Tensor,
        turn: Tensor,
        layout: tg.AttentionLayout,
        w: Weights,
        lora: Lora,
    ) -> tuple[Tensor, Tensor]:
        """The attention's and the MLP's results with a second lane, or else the layer's output twice."""
        shape, dtype, (cos, sin) = self.shape, x.dtype, turn.chunk(2, -1)

        def rotated(heads: Tensor) -> Tensor:
            p, q, rest = norm(heads).tensor_split([shape.rope_dims // 2, shape.rope_dims], -1)
            return torch.cat([p * cos + q * sin, q * cos - p * sin, rest], -1)

        u = w["input_mix"][0].to(dtype) * x + w["input_mix"][1].to(dtype) * x0
        a = norm(u) * w["depth"]
        q, k, v = (self.linear(a, w, name, lora, a).unflatten(2, (-1, shape.head_dim)) for name in tg.JOINT_MATRICES)
        heads = self.attention(rotated(q) * w["query_gain"].to(dtype)[:, None], rotated(k), v, layout)
        grouped, own = heads.unflatten(2, (shape.num_kv_heads, -1)), F.normalize(v, dim=-1)[:, :, :, None]
        heads = (grouped - (grouped * own).sum(-1, keepdim=True) * own).flatten(2, 3)
        gate = torch.sigmoid(
            shape.sparse_attn_gate_scale * F.linear(a[..., : shape.gate_window], w["head_gate"].to(dtype))
        )
        attended = w["attn_scale"].to(dtype) * self.linear((heads * gate[..., None]).flatten(2), w, "attn_out", lora, a)
        y = u + attended if lane is None else lane
        z = norm(y) * w["depth"]
        hidden = F.leaky_relu(F.linear(z, w["mlp_up"].to(dtype)), 0.5).square()
        fed = F.linear(hidden, w["mlp_down"].to(dtype))
        if shape.mlp_gate_enabled:
            logit = F.linear(y[..., : shape.gate_window], w["mlp_gate"][None].to(dtype), w["mlp_gate_bias"].to(dtype))
            fed, z = fed * torch.sigmoid(logit), z * torch.sigmoid(logit).sqrt()  # as our adapter reads it
        fed = w["mlp_scale"].to(dtype) * self.adapted(fed, "mlp_down", lora, z)
        return (y + fed, y) if lane is None else (attended, fed)

    def losses(self, x: Tensor, targets: Tensor, lora: Lora) -> Tensor:
        state, cap = norm(x), self.shape.logit_softcap
        logits = cap * torch.tanh(self.linear(state, self.weights, "embedding", lora, state).float() / cap)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)

    def __call__(self, row: tg.Row, visits: Sequence[int], loras: Sequence[Lora] = ()) -> Tensor:
        w, loras = self.weights, loras or [{}] * (len(visits) + 1)
        e = F.embedding(row.ids, w["embedding"]).to(self.dtype)
        gate = torch.sigmoid(e[..., : self.shape.gate_window] @ w["smear_gate"].to(e.dtype)) * (row.ids != tg.BOS)
        x = x0 = norm(e + (w["smear_strength"] * gate).to(e.dtype)[..., None] * F.pad(e[:, :-1], (0, 0, 1, 0)))
        turn, half, lane = self.rotary[row.layout.positions].unsqueeze(2), len(visits) // 2, None
        skips: list[Tensor] = []
        for visit, n in enumerate(visits):
            if lane is None and n >= self.shape.parallel_start_layer:
                lane = x
            if visit >= half and skips:
                skipped = w["skip_scale"][visit - half].to(x.dtype) * skips.pop()
                x = torch.lerp(skipped, x, torch.sigmoid(w["skip_gate"][visit - half]).to(x.dtype))
            first, second = self.run[0](x, lane, x0, turn, row.layout, self.layers[n], loras[visit])
            if lane is None:
                x = first
            else:
                carry, write = w["lane_carry"][n], w["lane_write"][n]
                x, lane = (carry[i] * y + write[0, i] * first + write[1, i] * second for i, y in enumerate((x, lane)))
            if visit < half:
                skips.append(x)
        state = x if lane is None else (x + lane) / 2
        return self.run[1](state[:, -row.targets.size(1) :], row.targets, loras[-1])


class PlainTrainer:
    def __init__(self, model: PlainModel, train: tg.TrainSettings) -> None:
        self.model, self.train = model, train
        self.weights = [weight.requires_grad_() for weight in model.weights.values()]
        self.averages = [weight.detach().clone() for weight in self.weights]
        matrices = [w for name, w in model.weights.items() if tg.weight_rule(name).optimizer == "muon"]
        self.momenta = {w: torch.zeros_like(w) for w in matrices}
        small = [w for name, w in model.weights.items() if w not in self.momenta and name != "embedding"]
        groups = [
            {"params": [model.weights["embedding"]], "lr": train.tied_embed_lr, "weight_decay": train.embed_wd},
            {"params": small, "lr": train.scalar_lr, "weight_decay": train.adam_wd},
        ]
        self.adam = torch.optim.AdamW(groups, betas=(train.beta1, train.beta2), fused=True)

    def step(self, micro_batches: Sequence[Sequence[tg.Row]], visits: Sequence[int]) -> Tensor:
        train, losses = self.train, []
        totals = [torch.zeros_like(weight) for weight in self.weights]
        for rows in micro_batches:
            losses.append(torch.cat([self.model(row, visits) for row in rows], 1).mean())
            grads = torch.autograd.grad(losses[-1], self.weights, materialize_grads=True)
            clip = (train.grad_clip_norm / (torch.nn.utils.get_total_norm(grads) + 1e-6)).clamp(max=1)
            torch._foreach_add_(totals, torch._foreach_mul(grads, clip / len(micro_batches)))
        with torch.no_grad():
            for weight, total in zip(self.weights, totals, strict=True):
                weight.grad = total
                if weight in self.momenta:
                    self.muon(weight, total)
            self.adam.step()
            torch._foreach_lerp_(self.averages, self.weights, 1 - train.ema_decay)
        return torch.stack(losses).detach().mean()

    def muon(self, weight: Tensor, grad: Tensor) -> None:
        train, tall = self.train, len(weight) > weight.size(1)
        momentum = self.momenta[weight].mul_(train.muon_momentum).add_(grad)
        x = F.normalize(grad.add(momentum, alpha=train.muon_momentum), eps=1e-7).to(self.model.dtype)
        x = (x.T if tall else x) / (x.norm() + 1e-7)
        for a, b, c in tg.POLAR_EXPRESS:
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        rate = train.matrix_lr * max(1, len(weight) / weight.size(1)) ** 0.5
        weight.mul_(1 - train.matrix_lr * train.muon_wd).sub_(x.T if tall else x, alpha=rate)


def whole_window_ttt(model: PlainModel, visits: Sequence[int], split: tg.Split, adapters: tg.Adapters) -> np.ndarray:
    """Each target's loss. `adapters` gives only the settings, the shapes and the start values."""
    score, device, count = adapters.score, model.rotary.device, len(adapters.sites)
    tokens, nats = torch.from_numpy(split.tokens.astype(np.int64)).to(device), np.zeros(len(split.target_bytes))
    by_length = np.argsort(-split.lengths, kind="stable")
    for documents in np.split(by_length, range(score.ttt_batch_size, len(by_length), score.ttt_batch_size)):
        starts, lengths = split.starts[documents, None], split.lengths[documents, None]
        a = torch.stack([adapters.initial_a(document) for document in documents])
        a = a.unflatten(1, (count, score.ttt_lora_rank, -1))
        loras: list[dict[str, tuple[Tensor, Tensor]]] = [{} for _ in range(len(visits) + 1)]
        for n, (visit, name, outputs) in enumerate(adapters.sites):
            b = torch.zeros(len(documents), outputs, score.ttt_lora_rank, device=device)
            loras[visit][name] = a[:, n].clone().requires_grad_(), b.requires_grad_()
        factors = [factor for lora in loras for pair in lora.values() for factor in pair]
        rule = score.ttt_lora_lr, (0.0, score.ttt_beta2), 1e-10, score.ttt_weight_decay
        optimizer = torch.optim.AdamW(factors, *rule, fused=True)
        for begin in range(0, lengths.max(), score.ttt_chunk_size):
            end = begin + score.ttt_chunk_size
            positions = np.arange(max(0, end - score.ttt_eval_seq_len), end)
            starts, lengths = starts[lengths[:, 0] > begin], lengths[lengths[:, 0] > begin]
            live = [{name: (a[: len(starts)], b[: len(starts)]) for name, (a, b) in lora.items()} for lora in loras]
            at = torch.from_numpy(starts + np.minimum(positions, lengths - 1)).to(device)
            layout = tg.AttentionLayout(torch.arange(len(positions), device=device)[None])
            losses = model(tg.Row(tokens[at], tokens[at[:, begin - end :] + 1], layout), visits, live)
            real = np.arange(begin, end) < lengths
            nats[(starts + np.arange(begin, end))[real]] = losses.detach().cpu().numpy()[real]
            if end < lengths.max():
                losses.mean(1).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    return nats
