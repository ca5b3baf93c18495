"""Convert between an ensemble and one wide network that computes the same logits.

The export and a warm start need a single DNNClassifier, and run format 5 stores packed weights.
In the packed network, embeddings and hidden layers are concatenated by member. Kernels are block
diagonal, so each member's units read only that member's inputs. The logits layer averages.
"""

import numpy as np

from tabular.model.embedding import Embedding, InputSegment, Weights
from tabular.model.ensemble import Ensemble
from tabular.model.hyperparameters import Hyperparameters
from tabular.model.network import (
    GATE_NAME,
    LOGITS_BIAS_NAME,
    LOGITS_KERNEL_NAME,
    Network,
    get_hidden_variable_name,
)

WIDTH_FIELDS = ("numeric_width", "category_width", "word_width", "frequency_count")
FIRST_KERNEL_NAME = get_hidden_variable_name(0, "kernel")
BLOCK_DIAGONAL_SUFFIXES = ("/kernel", "/waves")


def _widen_hyperparameters(hyperparameters: Hyperparameters, member_count: int) -> Hyperparameters:
    widths = {name: member_count * getattr(hyperparameters, name) for name in WIDTH_FIELDS}
    hidden_units = tuple(member_count * units for units in hyperparameters.hidden_units)
    return hyperparameters.model_copy(update=widths | {"hidden_units": hidden_units})


def _build_block_diagonal(blocks: list[np.ndarray]) -> np.ndarray:
    """Lay `blocks`, which have one shape, along the diagonal of their last two axes."""
    zeros = np.zeros_like(blocks[0])
    indices = range(len(blocks))
    return np.block(
        [[blocks[row] if row == column else zeros for column in indices] for row in indices]
    )


def _get_diagonal_blocks(array: np.ndarray, block_count: int) -> list[np.ndarray]:
    """Invert `_build_block_diagonal`."""
    return [
        np.split(block_row, block_count, -1)[index]
        for index, block_row in enumerate(np.split(array, block_count, -2))
    ]


def _split_first_kernel(kernel: np.ndarray, segments: list[InputSegment]) -> list[np.ndarray]:
    """Return each segment's rows of `kernel`, with shape [vector, channel, unit]."""
    ends = np.cumsum([segment.size for segment in segments])
    return [
        rows.reshape(segment.vector_count, segment.width, kernel.shape[1])
        for rows, segment in zip(np.split(kernel, ends[:-1]), segments, strict=True)
    ]


def _join_first_kernel(blocks: list[np.ndarray]) -> np.ndarray:
    """Invert `_split_first_kernel`."""
    return np.concatenate([block.reshape(-1, block.shape[-1]) for block in blocks])


def _pack_first_kernel(kernels: list[np.ndarray], segments: list[InputSegment]) -> np.ndarray:
    """Connect each member to its own channels of a learned vector, and to all other inputs."""
    blocks_by_member = [_split_first_kernel(kernel, segments) for kernel in kernels]
    packed_blocks = []
    for segment, *blocks in zip(segments, *blocks_by_member, strict=True):
        if segment.is_learned:
            packed_blocks.append(_build_block_diagonal(blocks))
        else:
            packed_blocks.append(np.concatenate(blocks, -1))
    return _join_first_kernel(packed_blocks)


def _unpack_first_kernel(
    kernel: np.ndarray, segments: list[InputSegment], member_count: int
) -> list[np.ndarray]:
    """Invert `_pack_first_kernel`. `segments` are those of one member."""
    packed_segments = [
        segment._replace(width=member_count * segment.width) if segment.is_learned else segment
        for segment in segments
    ]
    blocks_by_segment = []
    for segment, block in zip(segments, _split_first_kernel(kernel, packed_segments), strict=True):
        if segment.is_learned:
            blocks_by_segment.append(_get_diagonal_blocks(block, member_count))
        else:
            blocks_by_segment.append(np.split(block, member_count, -1))
    return [_join_first_kernel(list(blocks)) for blocks in zip(*blocks_by_segment, strict=True)]


def pack_ensemble(ensemble: Ensemble) -> Network:
    """Return one network with the same logits as `ensemble`."""
    members = ensemble.members
    if len(members) == 1:
        return members[0]
    # The packed network has only one gate for each input, so each member's are folded away.
    member_weights = [member.fold_gates() for member in members]
    fractions = ensemble.normalized_weights
    packed = {}
    for name in member_weights[0]:
        arrays = [weights[name] for weights in member_weights]
        if name == LOGITS_KERNEL_NAME:
            packed[name] = np.concatenate(
                [kernel * fraction for kernel, fraction in zip(arrays, fractions, strict=True)]
            )
        elif name == LOGITS_BIAS_NAME:
            packed[name] = fractions @ arrays
        elif name == GATE_NAME:
            packed[name] = arrays[0]
        elif name == FIRST_KERNEL_NAME:
            packed[name] = _pack_first_kernel(arrays, members[0].embedding.segments)
        elif name.endswith(BLOCK_DIAGONAL_SUFFIXES):
            packed[name] = _build_block_diagonal(arrays)
        else:
            packed[name] = np.concatenate(arrays, -1)
    hyperparameters = _widen_hyperparameters(ensemble.hyperparameters, len(members))
    return Network(ensemble.schema, ensemble.scaling, hyperparameters, packed)


def unpack_weights(packed: Weights, embedding: Embedding) -> list[Weights]:
    """Return the weights of members whose unweighted mean has the logits of `packed`.

    `embedding` is that of one member. Packing merges the averaging weights into the logits layer,
    so only the mean of the members' logits is recovered, not each member's own.
    """
    packed_unit_count = packed[FIRST_KERNEL_NAME].shape[1]
    member_count = packed_unit_count // embedding.hyperparameters.hidden_units[0]
    if member_count == 1:
        return [packed]
    members: list[Weights] = [{} for _ in range(member_count)]
    for name, array in packed.items():
        if name == LOGITS_KERNEL_NAME:
            arrays = np.split(member_count * array, member_count)
        elif name in (LOGITS_BIAS_NAME, GATE_NAME):
            arrays = [array] * member_count
        elif name == FIRST_KERNEL_NAME:
            arrays = _unpack_first_kernel(array, embedding.segments, member_count)
        elif name.endswith(BLOCK_DIAGONAL_SUFFIXES):
            arrays = _get_diagonal_blocks(array, member_count)
        else:
            arrays = np.split(array, member_count, -1)
        for weights, member_array in zip(members, arrays, strict=True):
            weights[name] = np.ascontiguousarray(member_array)  # strided arrays are slow to read
    return members
