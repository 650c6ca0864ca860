"""The arguments of PyPTO's compressor, and its results token by token."""

import torch

from tests.core.harness import POISON, filled, ints, moved
from tests.reference import compressor, rows
from tests.reference.bounds import UNIT, Bounds
from tests.reference.compare import expect_same, expect_within

BF16 = torch.bfloat16


def _dyadic(*shape, most, step):
    return torch.randint(-most, most + 1, shape) * step


class Blocks:
    """Inputs and weights are small dyadic numbers, so the projection is exact in any order of summation.

    Each request's table goes round `ring` blocks of its own. Rows that no window will read are NaN.
    """

    def __init__(self, device, ratio, rotate, starts, tokens, hidden=72, ring=2):
        self.device, self.ratio, self.rotate = device, ratio, rotate
        self.width = width = 128 if rotate else 512
        batch, fields = len(starts), width * (2 if ratio == 4 else 1)
        self.x_shape, self.rows = (batch, tokens, hidden), min(batch * tokens, batch * tokens // ratio + batch)
        tables = [torch.randperm(batch * ring).view(batch, ring).repeat(1, 4).int() for _ in range(2)]
        states = [filled((batch * ring + 1, 128, fields), torch.float32, POISON) for _ in range(2)]
        for state, table in zip(states, tables, strict=True):
            for b, start in enumerate(starts):
                earlier = torch.arange(max(start // ratio * ratio - (4 if ratio == 4 else 0), 0), max(start, 0))
                state[table[b, earlier // 128], earlier % 128] = torch.randn(len(earlier), fields)
        self.host = {
            "x": _dyadic(*self.x_shape, most=4, step=0.25).to(BF16),
            "kv_state": states[0],
            "score_state": states[1],
            "kv_block_table": tables[0],
            "score_block_table": tables[1],
            "sin": torch.rand(self.rows, 64).to(BF16),
            "cos": torch.rand(self.rows, 64).to(BF16),
            "wkv": _dyadic(fields, hidden, most=4, step=1 / 16).to(BF16),
            "wgate": _dyadic(fields, hidden, most=4, step=1 / 16).to(BF16),
            "ape": torch.randn(ratio, fields),
            "weight": (torch.rand(width) + 0.5).to(BF16),
            "hadamard": (torch.randn(width, width) / 11).to(BF16),
            "start_pos": ints(starts),
        }
        self.upload()

    def upload(self):
        self.arguments = moved({name: tensor.clone() for name, tensor in self.host.items()}, self.device)
        self.arguments.update(ratio=self.ratio, rope_head_dim=64, rotate=self.rotate)

    def advance(self):
        """To the next step, in place."""
        self.host["start_pos"] += self.x_shape[1]
        self.host["x"] = _dyadic(*self.x_shape, most=4, step=0.25).to(BF16)
        for name in ("start_pos", "x"):
            self.arguments[name].copy_(self.host[name])

    def expect_step(self, out):
        """Takes the step on the host, and compares the result and both states."""
        __tracebackhide__ = True
        host = self.host
        values, scores = ((host["x"].double() @ host[name].double().T).float() for name in ("wkv", "wgate"))
        wanted = Bounds.around(torch.zeros(self.rows, self.width))
        for b, start in enumerate(host["start_pos"].tolist()):
            for j in range(self.x_shape[1] if start >= 0 else 0):
                t = start + j
                self._row("kv", b, t)[:] = values[b, j]
                self._row("score", b, t)[:] = scores[b, j] + host["ape"][t % self.ratio]
                if (t + 1) % self.ratio == 0:
                    wanted.low[b], wanted.high[b] = (end[0] for end in self._entry(b, t))
        assert out.dtype == BF16
        expect_within(out, wanted, "entries")
        for name in ("kv_state", "score_state"):
            expect_same(self.arguments[name], host[name], name)

    def _row(self, kind, b, t):
        return self.host[f"{kind}_state"][self.host[f"{kind}_block_table"][b, t // 128], t % 128]

    def _entry(self, b, t):
        width, host = self.width, self.host
        window = range(max(t + 1 - (8 if self.ratio == 4 else 128), 0), t + 1)
        terms = [
            torch.stack([self._row(kind, b, p).view(-1, width)[0 if p <= t - 4 else -1] for p in window])
            for kind in ("kv", "score")
        ]
        pooled = compressor.pool(*(each.double()[None] for each in terms)).mean.rounded(BF16)
        normed = rows.normalize(pooled, host["weight"], 1e-6).rounded(BF16)
        turn, pairs = torch.eye(width).double(), torch.arange(width - 64, width)
        turn[pairs, pairs] = host["cos"][b].double()
        turn[pairs ^ 1, pairs] = host["sin"][b].double() * (pairs % 2 * 2 - 1)
        entry = _times(normed, turn, 2).rounded(BF16)
        return _times(entry, host["hadamard"].double(), width).rounded(BF16) if self.rotate else entry


def _times(row, matrix, terms):
    return Bounds.around(row.middle @ matrix, (row.radius + terms * UNIT * row.magnitude().high) @ matrix.abs())
