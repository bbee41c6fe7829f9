"""The tensors that a GGUF model runs on. One that joins several matrices is listed as those matrices."""

import re
from dataclasses import replace

from sameseed.core.checkpoint.gguf.architectures import Architecture
from sameseed.core.checkpoint.gguf.header import DENSE_TYPES, Header, StoredTensor
from sameseed.core.checkpoint.gguf.keys import Keys

Tensors = dict[str, StoredTensor]

_IN_A_BLOCK = re.compile(r"blk\.(\d{1,9})\.(\w+)(.*)", re.DOTALL)


def separate_tensors(header: Header, architecture: Architecture, keys: Keys) -> Tensors:
    """Those of the blocks that only predict drafts are left out."""
    found: Tensors = {}
    for name, tensor in header.tensors.items():
        if not (match := _IN_A_BLOCK.fullmatch(name)):
            found[name] = tensor
            continue
        block, kind, suffix = match.groups()
        if keys.layers <= int(block) < keys.blocks:
            continue
        out = header.tensors.get(f"blk.{block}.attn_output.weight")
        queries = out.shape[-1] * (1 + architecture.gated_queries) if out else 0
        rows = {} if architecture.transposed else _parts(kind, tensor.shape[0], queries, keys.delta_values)
        parts = {f"blk.{block}.{part}{suffix}": size for part, size in rows.items()}
        found |= _cut(tensor, parts) if _can_cut(tensor, parts, header) else {name: tensor}
    return found


def _parts(kind: str, rows: int, queries: int, delta_values: int) -> dict[str, int]:
    """The rows of each matrix in a joined one. `queries` is 0 in a layer of Gated DeltaNet."""
    if kind == "attn_qkv":
        keys = (rows - queries) // 2
        return {"attn_q": queries, "attn_k": keys, "attn_v": rows - queries - keys}
    if kind == "attn_qkv_gate":
        return {"attn_qkv": rows - delta_values, "attn_gate": delta_values}
    if kind == "ssm_beta_alpha":
        return {"ssm_beta": rows // 2, "ssm_alpha": rows - rows // 2}
    return {}


def _can_cut(tensor: StoredTensor, parts: dict[str, int], header: Header) -> bool:
    has_rows = len(tensor.shape) > 1 or tensor.type in DENSE_TYPES
    return has_rows and min(parts.values(), default=0) > 0 and not parts.keys() & header.tensors.keys()


def _cut(tensor: StoredTensor, parts: dict[str, int]) -> Tensors:
    found, start = {}, tensor.start
    for name, rows in parts.items():
        found[name] = replace(tensor, shape=(rows, *tensor.shape[1:]), start=start)
        start += found[name].size
    return found
