"""An embedding that decodes only the rows that it is asked for."""

import torch
from torch import Tensor, nn

from ..ops import codebook_embedding
from .codebook import CodebookLayer


class CodebookEmbedding(CodebookLayer):
    """Takes the arguments of `torch.nn.Embedding`, and `block` and `centroids` by keyword.

    `max_norm` shortens the outputs, and not the weight. Gradients are never sparse.
    """

    dense_type = nn.Embedding
    option_names = (
        "num_embeddings",
        "embedding_dim",
        "padding_idx",
        "max_norm",
        "norm_type",
        "scale_grad_by_freq",
        "sparse",
    )
    optional_bias = False

    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.scales.fill_(1.75)  # about the root of 3, for a variance of 1
        if self.padding_idx is not None:
            self.scales[self.padding_idx] = 0

    def forward(self, input: Tensor) -> Tensor:
        codes, codebook, scales, _ = self._operands()
        rows = codebook_embedding(input, codes, codebook, scales, self.columns)
        if self.max_norm is not None:
            norms = rows.detach().norm(self.norm_type, -1, keepdim=True)
            rows = rows * torch.where(norms > self.max_norm, self.max_norm / (norms + 1e-7), 1)
        if rows.requires_grad and self.scale_grad_by_freq:
            tokens = input.flatten()
            uses = tokens.new_zeros(self.rows).index_add(0, tokens, torch.ones_like(tokens))
            rows = rows.detach() + (rows - rows.detach()) / uses[input, None]
        if rows.requires_grad and self.padding_idx is not None:
            rows = torch.where(input[..., None] == self.padding_idx, rows.detach(), rows)
        return rows
