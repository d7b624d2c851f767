"""Under any SessionOptions, glufuse.InferenceSession gives what ONNX Runtime's gives."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from families.activation import gates
from families.attention.attention import GroupQuery
from support import ROOT, files, models

import glufuse
from glufuse.files import writing

FEEDS = {"x": files.BLOCK.rows(3)}
DATA_FOLDER = "session.model_external_initializers_file_folder_path"
OTHER = ort.OrtValue.ortvalue_from_numpy(files.BLOCK.constants["b_weight"])
SQUARE = ort.OrtValue.ortvalue_from_numpy(np.eye(32, dtype=np.float32))
in_memory = pytest.mark.skipif(
    not hasattr(ort.SessionOptions, "add_external_initializers_from_files_in_memory"),
    reason="this ONNX Runtime takes data neither from memory nor from another folder",
)

# Every method and setting, so that a new one is looked at.
SETTINGS = {
    "enable_cpu_mem_arena": False,
    "enable_mem_pattern": False,
    "enable_mem_reuse": False,
    "execution_mode": ort.ExecutionMode.ORT_PARALLEL,
    "execution_order": ort.ExecutionOrder.PRIORITY_BASED,
    "graph_optimization_level": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "inter_op_num_threads": 2,
    "intra_op_num_threads": 3,
    "log_severity_level": 3,
    "log_verbosity_level": 1,
    "logid": "mine",
    "use_deterministic_compute": True,
    "use_per_session_threads": True,
}
CALLS = {
    "add_free_dimension_override_by_denotation": ("DATA_BATCH", 3),
    "add_free_dimension_override_by_name": ("N", 3),
    "add_initializer": ("of another model", OTHER),
    "add_session_config_entry": ("session.intra_op.allow_spinning", "0"),
    "clear_ep_context_data_read_func": (),
    "register_custom_ops_library": (glufuse.library_path(),),
    "set_load_cancellation_flag": (False,),
}
TESTED_APART = {"add_external_initializers", "add_external_initializers_from_files_in_memory"}
TESTED_APART |= {"enable_profiling", "optimized_model_filepath", "profile_file_prefix"}
# The session asks ONNX Runtime which providers these lead to.
PROVIDERS = {"add_provider", "add_provider_for_devices", "set_ep_context_data_read_func"}
PROVIDERS |= {"set_provider_selection_policy", "set_provider_selection_policy_delegate"}
GETTERS = {"get_session_config_entry", "has_providers"}


def configured(*calls, **settings):
    options = ort.SessionOptions()
    for name, *arguments in calls:
        getattr(options, name)(*arguments)
    for name, value in settings.items():
        setattr(options, name, value)
    return options


def compare(source, make_options, warning=None, feeds=FEEDS, **keywords):
    """Returns our session."""
    expected = ort.InferenceSession(source, make_options(), **keywords).run(None, feeds)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session = glufuse.InferenceSession(source, make_options(), **keywords)
    models.assert_close(session.run(None, feeds), expected, 1e-5)
    assert [warning in str(entry.message) for entry in caught] == ([True] if warning else [])
    assert (session.report is None) == bool(warning)
    return session


def test_no_member_of_the_options_is_forgotten():
    members = {name for name in dir(ort.SessionOptions) if not name.startswith("_")}
    assert members <= {*SETTINGS, *CALLS, *TESTED_APART, *PROVIDERS, *GETTERS}


@pytest.mark.parametrize("name", sorted({*SETTINGS, *CALLS} & set(dir(ort.SessionOptions))))
def test_ordinary_options_fuse_and_stay_as_they_were(name, tmp_path):
    def make():
        return (
            configured((name, *CALLS[name]))
            if name in CALLS
            else configured(**{name: SETTINGS[name]})
        )

    assert compare(files.save(tmp_path), make).report.counts == {"MLP": 1}
    options = make()
    glufuse.InferenceSession(tmp_path / "in.onnx", options)
    kept = [key for key in [*SETTINGS, "enable_profiling"] if hasattr(options, key)]
    assert [getattr(options, key) for key in kept] == [getattr(make(), key) for key in kept]


@pytest.mark.skipif(
    not hasattr(ort, "set_global_thread_pool_sizes"), reason="this ONNX Runtime has no global pool"
)
def test_a_program_with_a_global_thread_pool_fuses(tmp_path):
    program = """import sys
import numpy as np, onnxruntime as ort, glufuse
ort.set_global_thread_pool_sizes(2, 1)
options = ort.SessionOptions()
options.use_per_session_threads = False
session = glufuse.InferenceSession(sys.argv[1], options)
assert session.report.counts == {"MLP": 1} and not session.report.warnings
assert glufuse.library.threads_used(1) == 2
np.save(sys.argv[3], session.run(None, {"x": np.load(sys.argv[2])})[0])
"""
    paths = [files.save(tmp_path), tmp_path / "x.npy", tmp_path / "y.npy"]
    np.save(paths[1], FEEDS["x"])
    done = subprocess.run([sys.executable, "-c", program, *paths], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    expected = ort.InferenceSession(paths[0]).run(None, FEEDS)
    models.assert_close([np.load(paths[2])], expected, 1e-5)


@pytest.mark.skipif(not hasattr(ort, "get_ep_devices"), reason="this ONNX Runtime has no policies")
def test_a_policy_that_picks_the_cpu_fuses(tmp_path):
    policy = ort.OrtExecutionProviderDevicePolicy.PREFER_CPU
    session = compare(
        files.save(tmp_path), lambda: configured(("set_provider_selection_policy", policy))
    )
    assert session.report.counts == {"MLP": 1}


@pytest.mark.parametrize(("name", "value"), [("a_weight", OTHER), ("last", SQUARE)])
def test_a_replaced_weight(name, value):
    model = files.original().SerializeToString()
    compare(model, lambda: configured(("add_initializer", name, value)), f"the weight '{name}'")


def test_external_initializers(tmp_path):
    call = ("add_external_initializers", ["a_weight"], [OTHER])
    compare(files.save(tmp_path), lambda: configured(call), "weights from elsewhere")


@in_memory
@pytest.mark.parametrize("on_disk", ["none", "beside", "in the data folder"])
def test_data_in_memory(on_disk, tmp_path):
    path = files.save(tmp_path / "model")
    data = np.fromfile(files.save(tmp_path / "other", seed=1).with_name("in.data"), np.uint8)
    calls = [("add_external_initializers_from_files_in_memory", ["in.data"], [data], [data.size])]
    if on_disk == "none":
        path.with_name("in.data").unlink()
    if on_disk == "in the data folder":
        calls.append(("add_session_config_entry", DATA_FOLDER, str(path.parent)))
    compare(path, lambda: configured(*calls), "left the model as it is")


@in_memory
@pytest.mark.parametrize("as_bytes", [False, True])
def test_the_data_folder(as_bytes, tmp_path, monkeypatch):
    path, other = files.save(tmp_path / "model"), files.save(tmp_path / "other", seed=1)
    source = path.read_bytes() if as_bytes else path

    def make():
        return configured(("add_session_config_entry", DATA_FOLDER, str(other.parent)))

    assert compare(source, make).report.counts == {"MLP": 1}
    monkeypatch.setattr(writing, "_MAX_INLINE_BYTES", 10_000)
    compare(source, make, "exceed 2 GB")


@pytest.mark.parametrize("is_optimized", [False, True])
def test_the_model_that_onnx_runtime_saves_runs_anywhere(is_optimized, tmp_path):
    path, saved = files.save(tmp_path), tmp_path / "saved.onnx"
    if is_optimized:
        glufuse.optimize(path, path)
    compare(
        path, lambda: configured(optimized_model_filepath=str(saved)), "without their functions"
    )
    files.assert_runs(saved)
    assert not models.fused_nodes(onnx.load(saved))


def test_options_without_constant_folding_still_fuse(tmp_path):
    entry = (
        "add_session_config_entry",
        "optimization.disable_specified_optimizers",
        "ConstantFolding",
    )
    assert compare(files.save(tmp_path), lambda: configured(entry)).report.sites


def test_the_library_is_registered_only_for_fused_nodes():
    options = ort.SessionOptions()
    model = models.parse("(T[N] x) => (T[N] y)", "y = Neg(x)")
    glufuse.InferenceSession(model.SerializeToString(), options)
    with pytest.raises(RuntimeError, match=r"glufuse\.registered"):
        options.get_session_config_entry("glufuse.registered")


def test_approximated_gelu_is_left_to_onnx_runtime():
    model = gates.glu_model("GeGLU")
    entry = ("add_session_config_entry", "optimization.enable_gelu_approximation", "1")
    session = compare(
        model.SerializeToString(), lambda: configured(entry), feeds=models.draw(model)
    )
    assert not session.report.sites


@pytest.mark.parametrize("layout", ["BNSH", "BNHS"])
def test_a_transposed_cache_is_left_to_onnx_runtime(layout):
    model, feeds = GroupQuery().model(), GroupQuery().feeds(1, [16], 16)
    entry = ("add_session_config_entry", "session.gqa_value_layout", layout)
    session = compare(model.SerializeToString(), lambda: configured(entry), feeds=feeds)
    assert bool(session.report.sites) == (layout == "BNSH")


def test_threads_may_share_options():
    path, options = ROOT / "models/exports/llama.dynamo.onnx", ort.SessionOptions()
    with ThreadPoolExecutor(3) as pool:
        sessions = list(pool.map(lambda _: glufuse.InferenceSession(path, options), range(6)))
    assert all(session.report.sites for session in sessions)
    assert not options.optimized_model_filepath
