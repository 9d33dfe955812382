"""Thirty ways in which tile compilers fail their users, and the tests that rule each one out."""

from pathlib import Path

import pytest

KINDS = {
    "sizes that are no power of two": ["language/test_fragments vectors_of_any_size"],
    "layout conflicts": [
        "language/test_fragments one_fragment_is_reduced a_group_index loops_of_unequal",
        "language/test_reported_faults a_gemm_operand a_reducer_counts",
    ],
    "elements that other threads hold": ["language/test_fragments an_iteration_reads a_serial_walk"],
    "collectives over odd thread counts": [
        "language/test_reductions every_element_counts scans_include",
        "language/test_reported_faults a_warp_reduction a_block_of_less",
    ],
    "tile operations on sub-regions": [
        "language/test_copies sub_regions views_share_storage",
        "language/test_reductions slices_reduce_and_scan",
    ],
    "gemm tiles that miss the instruction": ["lowering/test_gemm tiles_that_miss"],
    "tails under wide copies": ["language/test_copies the_tail_arrives"],
    "wide copies at unaligned addresses": ["language/test_copies unaligned_tiles"],
    "out-of-range accesses": [
        "language/test_copies reads_outside loaded_indices regions_that_do_not_fit",
        "cpu/test_checks an_index_outside",
    ],
    "offsets past 32 bits": ["language/test_copies offsets_beyond_32_bits"],
    "missing barriers": ["lowering/test_barriers threads_that_meet deleting_any_barrier"],
    "barriers under divergence": ["lowering/test_barriers threads_that_meet"],
    "short or dynamic trip counts": [
        "lowering/test_pipelines trip_counts_loaded constant_trip a_pipeline_in"
    ],
    "dependences that a pipeline breaks": [
        "lowering/test_pipelines a_copy_index_carried a_trip_reads",
        "language/test_reported_faults a_pipeline_reads",
    ],
    "staged buffers used elsewhere": ["lowering/test_pipelines a_staged_tile"],
    "too much shared memory": [
        "lowering/test_pipelines too_much_shared",
        "autotuner/test_tuning a_candidate_that_needs_too_much",
    ],
    "signed division": [
        "language/test_numbers division_rounds division_folds",
        "language/test_control serial_loops_count",
    ],
    "integer width and sign": [
        "language/test_reductions integer_reductions",
        "language/test_numbers packed_fields",
        "language/test_reported_faults constants_fold a_shift_wraps",
    ],
    "NaN and infinity in reductions": ["language/test_reductions the_nan_rule"],
    "narrow float casts": ["language/test_numbers every_fp8_code narrowing_rounds"],
    "gaps by dtype": ["language/test_numbers scalar_functions_take an_odd_count an_operation_that_a_dtype"],
    "degenerate quantisation groups": ["kernels/test_quantisation finite_data nan_in_padding packed_scales"],
    "Python names against IR values": ["language/test_names a_name_that_would_lose variables_are_copied"],
    "impossible launches": ["language/test_functions impossible_thread_counts"],
    "strided or misaligned arguments": ["runtime/test_arguments misaligned declared_strides a_transposed"],
    "empty or mismatched arguments": ["runtime/test_arguments no_rows a_mismatch tensors_on_two"],
    "streams, graphs and devices": ["runtime/test_launches a_launch_joins a_captured one_kernel_follows"],
    "wrong cache keys": ["runtime/test_cache whatever_changes an_equal_program"],
    "damaged or contended caches": [
        "runtime/test_cache a_damaged_entry processes_that_race",
        "runtime/test_cache_disks a_read_only a_disk_that_fills",
    ],
    "autotuner side effects": ["autotuner/test_tuning the_caller_sees a_candidate_that_fails"],
}
"""Each entry is a file, followed by the beginnings of its tests' names."""


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_of_fault_keeps_its_tests(kind):
    for file, *beginnings in map(str.split, KINDS[kind]):
        source = (Path(__file__).parent / f"{file}.py").read_text()
        assert [name for name in beginnings if f"def test_{name}" not in source] == [], file
