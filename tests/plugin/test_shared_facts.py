"""The pass and the library state some facts twice. Here the two are held together."""

from support.driver import describe

from glufuse.families import FAMILIES, cumsum, norm
from glufuse.families.activation import table
from glufuse.families.attention import dot_product, group_query
from glufuse.families.attention import plan as attention
from glufuse.families.convolution import causal, conv, group_norm, pieces, windows
from glufuse.families.convolution import plan as convolution
from glufuse.families.experts import plan as routing
from glufuse.families.experts import site as experts
from glufuse.families.legacy.family import LegacyFamily
from glufuse.families.linear_attention import site as recurrence
from glufuse.families.projection import embedding, linear, mlp
from glufuse.families.projection import plan as projection
from glufuse.graph import ops
from glufuse.weights import codes, int16, layout
from glufuse.workspace import plan


def test_ops():
    library = describe()
    assert set(library["ops"]) == FAMILIES.ops.keys()
    assert set(library["legacy_ops"]) == LegacyFamily.ops.keys()
    modules = linear, mlp, embedding, dot_product, group_query, conv, group_norm, causal
    pools = [module.POOL for module in (*modules, experts, recurrence, norm)]
    assert library["pools"] == {pool.base: pool.size for pool in pools}


def test_activations():
    rows = {row["name"]: row for row in describe()["activations"]}
    assert rows.keys() == {table.NO_ACTIVATION, *(row.name for row in table.ACTIVATIONS)}
    for ours in table.ACTIVATIONS:
        theirs = rows[ours.name]
        assert (theirs["glu"], set(theirs["parameters"])) == (ours.glu, set(ours.parameters))
        assert theirs["needs_value"] == (ours.value_formula is not None)
        assert not ours.glu or theirs["scratch_per_element"] == 2 * ours.live_buffers


def test_constants():
    equal = {
        "max_tile": plan.MAX_TILE,
        "max_workspace": plan.MAX_WORKSPACE,
        "panel_columns": layout.PANEL,
        "k_step": layout.K_STEP,
        "chunk_k": layout.CHUNK,
        "group_size": layout.GROUP,
        "max_matrix_size": layout.MAX_SIDE,
        "fine_group_size": min(codes.BLOCK_SIZES),
        "min_block_size": min(codes.BLOCK_SIZES),
        "max_block_size": max(codes.BLOCK_SIZES),
        "integer_accuracy_level": ops.INTEGER_ACCURACY_LEVEL,
        "int16_k_step": 2 * layout.K_STEP,
        "int16_max_norm": int16._MAX_NORM,
        "int16_max_value": int16._MAX_CODE,
        "float_chunk_bytes": projection._FLOAT_CHUNK_BYTES,
        "int8_chunk_bytes": projection._INT8_CHUNK_BYTES,
        "decoded_chunk_bytes": projection._DECODED_BYTES,
        "min_worker_bytes_per_row": projection.MIN_WORKSPACE,
        "max_projections": linear.MAX_PROJECTIONS,
        "attention_key_tile": attention._KEYS,
        "attention_step": attention.STEP,
        "attention_max_queries": attention.MAX_QUERIES,
        "attention_max_partials": attention._MAX_PARTIALS,
        "attention_staged_tokens": attention._STAGED_TOKENS,
        "attention_max_normalized_head_dim": group_query.MAX_NORMALIZED_HEAD_DIM,
        "linear_attention_chunk": recurrence.CHUNK_TOKENS,
        "max_experts": routing.MAX_EXPERTS,
        "routed_tokens": routing._ROUTED_TOKENS,
        "conv_max_causal_state": causal.MAX_STATE_LENGTH,
        "conv_max_images": conv.MAX_PIECES,
        "conv_line_floats": convolution._LINE,
        "cache_line_bytes": 4 * convolution._LINE,
        "winograd_tile_pixels": convolution.TILE_PIXELS,
        "winograd_points": convolution._POINTS,
        "winograd_taps": convolution._TAPS,
        "winograd_max_tap_groups": max(convolution.LINE_TAPS) // 3,
        "winograd_max_shared_bytes": convolution.MAX_SHARED_FILTER_BYTES,
        "conv_max_norm_bands": convolution.MAX_NORM_BANDS,
        "scan_rows": cumsum._TILE_ROWS,
    }
    # The pass stays within these limits of the kernels.
    at_most = {
        "max_row_block": projection._MAX_ROWS,
        "conv_max_upsampling": pieces._MAX_UPSAMPLING,
        "conv_max_window_side": max(windows.MAX_SIDES.values()),
        "winograd_max_tiles": convolution.MAX_TILES,
    }
    constants = describe()["constants"]
    assert {name: x for name, x in constants.items() if name not in at_most} == equal
    assert [name for name, ours in at_most.items() if ours > constants[name]] == []
