"""Tests that are slow although they have no `slow` marker. A new test takes the marker, and is not listed."""

NAMED = {
    # Each starts several new Pythons, and each of those imports torch.
    "test_a_command_is_explained",
    "test_a_cuda_only_command_that_spawns_its_own_ranks",
    "test_a_host_name_that_does_not_resolve",
    "test_eight_kernels_at_once_and_one_of_them_killed",
    "test_the_spawn_path_starts_ranks_ahead_and_survives_the_same_faults",
    # torchrun
    "test_a_shell_script_with_torchrun_a_sitecustomize_and_ctrl_c",
    # Frameworks
    "test_a_bert_can_be_concatenated",
    "test_the_edit_is_in_the_framework_that_makes_the_wrapper",
}


def is_slow(item):
    return bool(item.get_closest_marker("browser")) or item.originalname in NAMED
