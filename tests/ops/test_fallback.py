"""A failure or a wrong result of a compiled back end never aborts a run or corrupts its counts."""

import ast
import datetime
import errno
import importlib.util
import itertools
import os
import pickle
import sys
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import run_ranks
from own_families import ShortExons
from subjects import CONFIG, PREDS, TARGET, build_subject, make_subject_batch, make_updated_subject
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from gtbench_torch import LabelConfig, evaluate
from gtbench_torch._cli import main
from gtbench_torch._labels import build_codes_by_id
from gtbench_torch._ops import backends, kernel_check, numba_cache
from gtbench_torch._ops.backends import Backend, choose_backend, load_backend
from gtbench_torch._ops.encode.probes import make_probe_batches
from gtbench_torch._ops.encode.types import Batch, Codebook
from gtbench_torch.metrics._pipeline import Arguments
from gtbench_torch.metrics._sync import sum_states

NAME = "GeneStructureMetrics"
NO_COMPILER = RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")
#: Each operation, and options with which a metric calls it.
OPERATIONS = [("update", {}), ("encode", {"details": True}), ("count", {"details": True})]

pytestmark = pytest.mark.filterwarnings("error:the .* back end cannot run")


@pytest.fixture(autouse=True)
def reset_backend_state(monkeypatch):
    for cache_name in ("_chosen_backends", "_fallback_reasons", "_failed_programs"):
        monkeypatch.setattr(backends, cache_name, {})
    monkeypatch.setattr(kernel_check, "_passed_checks", set())
    monkeypatch.setattr(backends, "_import_backend", backends._import_backend.__wrapped__)


@pytest.fixture
def fake_backend(monkeypatch):
    """Return a function that installs torch's operations, some of them wrapped, as the CPU's compiled back end."""

    def install(name, **wrappers):
        pytest.importorskip(name)
        reference = load_backend("torch")
        wrapped = {op: lambda *args, op=op: wrappers[op](getattr(reference, op), *args) for op in wrappers}
        backends_by_name = {"torch": reference, name: reference._replace(name=name, **wrapped)}
        monkeypatch.setattr(backends, "_import_backend", backends_by_name.get)
        monkeypatch.setattr(Backend, "runs_on", lambda *_: True)
        monkeypatch.setitem(backends.COMPILED_BACKENDS, "cpu", name)

    return install


def make_raising_wrapper(error, calls=range(1000)):
    """Return a wrapper of an operation that raises `error` at the call indices in `calls`."""
    call_indices = itertools.count()

    def wrapper(operation, *args):
        if next(call_indices) in calls:
            raise error
        return operation(*args)

    return wrapper


def get_report_dict(metric):
    return metric.report().to_dict()


def compute_torch_report(stop=21, **options):
    return get_report_dict(make_updated_subject(NAME, 0, stop, backend="torch", **options))


def assert_falls_back(message, **options):
    """Assert that "auto" falls back with one warning that matches `message`, and that each row is counted once."""
    with pytest.warns(UserWarning, match=message) as caught:
        metric = make_updated_subject(NAME, 0, 7, **options)
        other = make_updated_subject(NAME, **options)
        metric.update(**make_subject_batch(NAME, 7))
    assert len(caught) == 1
    assert get_report_dict(metric) == get_report_dict(other) == compute_torch_report(**options)
    assert choose_backend("auto", "cpu").name == "torch"


@pytest.mark.parametrize(("op", "options"), OPERATIONS)
@pytest.mark.parametrize(
    ("name", "error", "calls", "message"),
    [
        ("triton", NO_COMPILER, [0], "Failed to find C compiler.*Install a C compiler"),
        ("triton", RuntimeError("too many resources requested for launch"), [2], "too many resources.*upgrade triton"),
        ("numba", EOFError("Ran out of input"), [2], "EOFError.*NUMBA_CACHE_DIR"),
    ],
)
def test_auto_falls_back_with_one_warning(fake_backend, op, options, name, error, calls, message):
    fake_backend(name, **{op: make_raising_wrapper(error, calls)})
    assert_falls_back(message, **options)


@pytest.mark.parametrize(("op", "options"), OPERATIONS)
def test_a_named_back_end_raises_and_keeps_its_totals(fake_backend, op, options):
    fake_backend("numba", **{op: make_raising_wrapper(OSError(errno.ENOSPC, "No space left on device"), [1])})
    metric = make_updated_subject(NAME, 0, 7, backend="numba", **options)
    with pytest.raises(ValueError, match="backend='numba' cannot run.*No space left.*NUMBA_CACHE_DIR"):
        metric.update(**make_subject_batch(NAME, 7))
    assert get_report_dict(metric) == compute_torch_report(7, **options)
    metric.update(**make_subject_batch(NAME, 7))
    assert get_report_dict(metric) == compute_torch_report(**options)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ImportError("Numba needs NumPy 2.1 or less. Got NumPy 2.4."), "Got NumPy 2.4. Upgrade numba"),
        (OSError("libllvmlite.so cannot be loaded"), "libllvmlite"),
        (SystemError("initialization of _internal failed"), "initialization of _internal"),
    ],
)
def test_an_import_error_raises_for_a_named_back_end_and_falls_back_for_auto(monkeypatch, error, message):
    def find_spec(name, *_):
        if name == "gtbench_torch._ops.encode.numba":
            raise error

    monkeypatch.delitem(sys.modules, "gtbench_torch._ops.encode.numba", raising=False)
    monkeypatch.setattr(sys, "meta_path", [types.SimpleNamespace(find_spec=find_spec), *sys.meta_path])
    with pytest.raises(ValueError, match=f"backend='numba' cannot run.*{message}"):
        build_subject(NAME, backend="numba")
    assert_falls_back(message)


def test_missing_triton_falls_back_without_a_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setitem(backends.COMPILED_BACKENDS, "cpu", "triton")
    assert get_report_dict(make_updated_subject(NAME)) == compute_torch_report()
    assert choose_backend("auto", "cpu").name == "torch"


def test_missing_numba_falls_back_with_a_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.delitem(sys.modules, "gtbench_torch._ops.encode.numba", raising=False)
    assert_falls_back("Install numba, or pass")


def test_an_old_triton_is_rejected(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", "3.2.0")
    monkeypatch.setitem(backends.COMPILED_BACKENDS, "cpu", "triton")
    message = "Triton 3.2.0 is older than 3.3. Upgrade torch"
    with pytest.raises(ValueError, match=message):
        build_subject(NAME, backend="triton")
    assert_falls_back(message)


@pytest.mark.parametrize("backend", ["auto", "numba"])
@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), MemoryError(), torch.cuda.OutOfMemoryError(), RuntimeError("CUDA: out of memory")]
)
def test_a_transient_error_is_raised_without_fallback(fake_backend, backend, error):
    fake_backend("numba", update=make_raising_wrapper(error, [0]))
    metric = build_subject(NAME, backend=backend)
    with pytest.raises(type(error)):
        metric.update(**make_subject_batch(NAME))
    metric.update(**make_subject_batch(NAME))
    assert (get_report_dict(metric), choose_backend(backend, "cpu").name) == (compute_torch_report(), "numba")


def test_invalid_input_causes_no_fallback():
    metric = build_subject(NAME)
    with pytest.raises(ValueError, match="preds holds 9"):
        metric.update(PREDS * 0 + 9, TARGET)
    with pytest.raises(RuntimeError):  # a tensor without storage, which no back end can read
        torch.vmap(lambda preds: (metric.update(preds, TARGET), preds)[1])(PREDS[None])
    assert (metric.report().n_sequences, choose_backend("auto", "cpu").name) == (0, "numba")


@pytest.mark.parametrize(("op", "options"), OPERATIONS)
def test_a_fallback_warning_raised_as_an_error_leaves_the_totals_unchanged(fake_backend, op, options):
    fake_backend("numba", **{op: make_raising_wrapper(EOFError(), [1])})
    metric = make_updated_subject(NAME, 0, 7, **options)
    with warnings.catch_warnings(action="error"):
        with pytest.raises(UserWarning, match="EOFError"):
            metric.update(**make_subject_batch(NAME, 7))
        metric.update(**make_subject_batch(NAME, 7))
    assert get_report_dict(metric) == compute_torch_report(**options)


def test_evaluate_raises_a_back_end_error_without_a_row_prefix(fake_backend):
    fake_backend("numba", encode=make_raising_wrapper(EOFError()))
    with pytest.raises(ValueError, match=r"^backend='numba' cannot run"):
        evaluate(PREDS, TARGET, CONFIG, backend="numba")


def test_the_command_names_the_back_end_that_ran(fake_backend, tmp_path, capsys):
    fake_backend("numba", encode=make_raising_wrapper(EOFError()))
    np.save(path := tmp_path / "labels.npy", TARGET.numpy())
    main(["score", f"--target={path}", f"--pred={path}", "--labels=background=0,exon=1,intron=2"])
    out, err = capsys.readouterr()
    assert out.endswith("Back end: torch on cpu\n")
    assert err.count("the numba back end cannot run") == 1


def run_rank(rank, directory):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/store", datetime.timedelta(seconds=120), 2, rank)
    if rank:
        load_backend("numba")
        sys.modules["gtbench_torch._ops.count.numba"].assemble_program = make_raising_wrapper(EOFError())
    with warnings.catch_warnings(record=True, action="always") as caught:
        metric = make_updated_subject(NAME, *[(0, 7), (7, 21)][rank], details=True)
    outcome = choose_backend("auto", "cpu").name, len(caught), get_report_dict(metric)
    (directory / f"{rank}.pickle").write_bytes(pickle.dumps(outcome))
    dist.barrier()
    dist.destroy_process_group()


def test_ranks_on_different_back_ends_agree(tmp_path):
    run_ranks(run_rank, 2, tmp_path)
    outcome = [pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(2)]
    assert outcome == [
        ("numba", 0, compute_torch_report(details=True)),
        ("torch", 1, compute_torch_report(details=True)),
    ]


# Numba's cache


@pytest.fixture
def load_kernel(tmp_path, monkeypatch):
    """Return a function that loads the same kernel afresh at each call, as a new process would."""
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user_cache"))
    path = tmp_path / "doubling.py"
    path.write_text("from gtbench_torch._ops.numba_compile import kernel\n@kernel\ndef double(x): return 2 * x")

    def load():
        spec = importlib.util.spec_from_file_location("doubling", path)
        monkeypatch.setitem(sys.modules, "doubling", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module.double

    return load


@pytest.mark.filterwarnings("error")
def test_compiling_prints_one_notice_and_a_cache_hit_prints_none(load_kernel, monkeypatch, capsys):
    def capture_stderr_lines(*arguments):
        monkeypatch.setattr("gtbench_torch._ops.numba_compile._has_printed_notice", False)
        double = load_kernel()
        assert [double(argument) for argument in arguments] == [2 * argument for argument in arguments]
        out, err = capsys.readouterr()
        assert not out
        return err.splitlines()

    (line,) = capture_stderr_lines(1, 1.5)
    assert "Numba is compiling" in line
    assert capture_stderr_lines(1, 1.5) == []
    assert capture_stderr_lines(1, 1j) == [line]


def test_compiling_needs_no_stderr(load_kernel, monkeypatch):
    monkeypatch.setattr("gtbench_torch._ops.numba_compile._has_printed_notice", False)
    monkeypatch.setattr(sys, "stderr", None)
    assert load_kernel()(21) == 42


def call_and_count_hits(kernel, argument=21):
    assert kernel(argument) == 2 * argument
    return kernel.stats.cache_hits.total()


@pytest.mark.parametrize(
    "corrupt",
    [lambda content: b"", lambda content: content[:40], lambda content: content.replace(b"double", b"DOUBLE")],
    ids=["empty", "truncated", "altered"],
)
def test_a_corrupt_cache_file_is_rewritten(load_kernel, tmp_path, corrupt):
    load_kernel()(1)
    (path,) = tmp_path.rglob("*.nbc")
    path.write_bytes(corrupt(path.read_bytes()))
    assert [call_and_count_hits(load_kernel()) for _ in range(2)] == [0, 1]


def test_machine_code_of_another_signature_is_not_loaded(load_kernel, tmp_path):
    assert [load_kernel()(argument) for argument in (1, 1.5)] == [2, 3.0]
    first_path, second_path = tmp_path.rglob("*.nbc")
    first_content = first_path.read_bytes()
    first_path.write_bytes(second_path.read_bytes())
    second_path.write_bytes(first_content)
    assert [call_and_count_hits(load_kernel(), argument) for argument in (1, 1.5, 1, 1.5)] == [0, 0, 1, 1]


def test_interleaved_saves_keep_both_signatures(load_kernel, monkeypatch):
    """A second rank compiles and saves another signature just before the first rank's rename."""
    original_replace = os.replace

    def replace_after_second_rank(source, destination):
        monkeypatch.setattr(os, "replace", original_replace)
        load_kernel()(1.5)
        original_replace(source, destination)

    first_rank_kernel = load_kernel()
    monkeypatch.setattr(os, "replace", replace_after_second_rank)
    first_rank_kernel(1)
    assert [call_and_count_hits(load_kernel(), argument) for argument in (1, 1.5)] == [1, 1]


def test_a_change_in_an_imported_module_invalidates_the_cache(load_kernel, tmp_path, monkeypatch):
    (tmp_path / "doubling.py").write_text(
        "from gtbench_torch._ops.numba_compile import kernel\nfrom factors import FACTOR\n"
        "@kernel\ndef double(x): return FACTOR * x"
    )
    (dependency_path := tmp_path / "subpackage/factors.py").parent.mkdir()
    for factor, expected_hit_count in [(2, 0), (2, 1), (3, 0), (3, 1)]:
        dependency_path.write_text(f"FACTOR = {factor}")
        monkeypatch.setitem(sys.modules, "factors", types.SimpleNamespace(FACTOR=factor))
        monkeypatch.setattr(numba_cache, "_SOURCE_DIGEST", numba_cache.hash_sources(tmp_path))
        kernel = load_kernel()
        assert (kernel(1), kernel.stats.cache_hits.total()) == (factor, expected_hit_count)
    assert len(list(tmp_path.rglob("*.nbc"))) == 1


def test_kernels_import_nothing_from_outside_the_hashed_sources():
    ops_directory = Path(numba_cache.__file__).parent
    assert numba_cache.hash_sources(ops_directory) == numba_cache._SOURCE_DIGEST
    external_modules = {
        node.module
        for path in ops_directory.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.level > len(path.relative_to(ops_directory).parts)
    }
    assert external_modules <= {"_errors", "_files", "_limits", "_version", "_warning_categories"}


def test_a_read_only_cache_is_loaded(load_kernel, monkeypatch):
    load_kernel()(1)
    for function_name in ("os.open", "os.mkdir"):  # permissions do not restrict root
        monkeypatch.setattr(function_name, make_raising_wrapper(OSError(errno.EROFS, "Read-only file system")))
    assert [call_and_count_hits(load_kernel(), argument) for argument in (1, 1.5, 1.5)] == [1, 0, 0]


def test_the_cache_beside_the_sources_is_loaded_under_another_cache_directory(load_kernel, tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    load_kernel()(1)
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))
    assert [call_and_count_hits(load_kernel(), argument) for argument in (1, 1.5, 1.5)] == [1, 0, 1]
    assert [len(list(tmp_path.glob(f"{directory}/**/*.nbc"))) for directory in ("__pycache__", "cache")] == [1, 1]


@pytest.mark.parametrize("truncated", [False, True])
def test_a_full_cache_is_bypassed(load_kernel, tmp_path, monkeypatch, truncated):
    if truncated:
        load_kernel()(1)
        next(tmp_path.rglob("*.nbc")).write_bytes(b"")
    monkeypatch.setattr("os.replace", make_raising_wrapper(OSError(errno.ENOSPC, "No space left on device")))
    assert load_kernel()(21) == 42
    assert not any(path.stat().st_size for pattern in ("*.nbc", "*.tmp") for path in tmp_path.rglob(pattern))


# The check at first use


def corrupt_last_tile(operation, batch, *args):
    preds = batch.preds.clone()
    preds[:, 2048:] = preds[:, :1]
    return operation(batch._replace(preds=preds), *args)


def drop_one_run(operation, program, runs, totals):
    return operation(program, torch.cat([runs[:2], runs[3:]]), totals)


@pytest.mark.parametrize(("op", "options"), OPERATIONS)
def test_the_first_use_check_detects_wrong_counts(fake_backend, op, options):
    fake_backend("triton", **{op: drop_one_run if op == "count" else corrupt_last_tile})
    metric = build_subject(NAME, backend="triton", **options)
    with pytest.raises(ValueError, match="backend='triton' cannot run: its counts on a test batch differ"):
        metric.update(**make_subject_batch(NAME))
    assert metric.report().n_sequences == 0
    assert_falls_back("its counts on a test batch differ", **options)


@pytest.mark.parametrize(("op", "options"), [OPERATIONS[0], OPERATIONS[2]])
def test_a_mismatch_with_a_custom_family_falls_back_for_that_metric_only(fake_backend, op, options):
    correct_calls = []
    wrong_operation = drop_one_run if op == "count" else corrupt_last_tile

    def wrapper(operation, *args):
        if args[op == "update"].custom_family_names:
            return wrong_operation(operation, *args)
        correct_calls.append(op)
        return operation(*args)

    fake_backend("triton", **{op: wrapper})
    custom_options = {"metrics": [ShortExons], **options}
    with pytest.warns(UserWarning, match=r"cannot run this metric.*Family of your own \(SHORT_EXONS\)") as caught:
        metric = make_updated_subject(NAME, 0, 7, **custom_options)
        metric.update(**make_subject_batch(NAME, 7))
    assert (len(caught), get_report_dict(metric)) == (1, compute_torch_report(**custom_options))
    assert get_report_dict(make_updated_subject(NAME, **options)) == compute_torch_report(**options)
    assert correct_calls and choose_backend("auto", "cpu").name == "triton"
    with pytest.raises(ValueError, match="backend='triton' cannot run.*SHORT_EXONS"):
        make_updated_subject(NAME, backend="triton", **custom_options)


@pytest.mark.parametrize(
    "corrupt_batch",
    [
        lambda batch: batch._replace(mask=None),
        lambda batch: batch._replace(reverse=None),
        lambda batch: batch._replace(preds=2 - batch.preds.flip(2).argmax(2)),
        lambda batch: batch._replace(preds=batch.preds.abs()),
        lambda batch: batch._replace(preds=batch.preds.roll(int(batch.preds.stride(2) != 1), 1)),
        lambda batch: batch._replace(preds=batch.preds.roll(int(batch.preds.data_ptr() % 16 != 0), 1)),
    ],
    ids=["mask", "reverse", "ties", "signs", "class first", "unaligned"],
)
def test_the_probes_of_a_new_configuration_detect_typical_kernel_bugs(fake_backend, corrupt_batch):
    fake_backend(
        "triton",
        update=lambda update, batch, *args: update(corrupt_batch(batch) if batch.preds.dim() == 3 else batch, *args),
    )
    metric = make_updated_subject(NAME, backend="triton")
    with pytest.raises(ValueError, match="test batch differ"):
        metric.update(torch.eye(3)[PREDS], TARGET, mask=TARGET >= 0, reverse=True)


def test_a_configuration_is_checked_once_and_draws_no_random_number(fake_backend):
    lengths = []
    fake_backend(
        "triton", update=lambda update, batch, *args: lengths.append(batch.target.shape[1]) or update(batch, *args)
    )
    seed = torch.get_rng_state()
    make_updated_subject(NAME)
    assert lengths == [2064, 2063, 60]
    build_subject(NAME, backend="triton").update(PREDS[:3, 1:], TARGET[:3, 1:])
    assert lengths[3:] == [59]
    build_subject(NAME).update(PREDS.int(), TARGET)
    assert lengths[4:] == [2064, 2063, 60]
    assert torch.equal(seed, torch.get_rng_state())


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.uint64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("classes", [(), (2,), (5,), (400,)])
@pytest.mark.parametrize(
    "config", [LabelConfig(background_label=0, exon_label=[1, 257], intron_label=[3, 65535]), "bend"]
)
def test_probes_are_valid_and_have_the_dtypes_of_the_template(dtype, classes, config):
    codebook = Codebook(build_codes_by_id(LabelConfig.preset(config) if config == "bend" else config), -100)
    labels = torch.zeros(1, 9, dtype=dtype)
    scores = torch.zeros(1, 9, *classes, dtype=torch.float16)
    for template in (Batch(scores, labels, None, None, codebook), Batch(labels, scores, labels, None, codebook)):
        probes = list(make_probe_batches(template))
        assert len(probes) == (3 if classes else 2)
        for probe in probes:
            signatures = [
                [None if tensor is None else (tensor.dtype, tensor.shape[2:]) for tensor in compared_batch[:4]]
                for compared_batch in (probe, template)
            ]
            assert signatures[0] == signatures[1]
            assert 20 < len(load_backend("torch").encode(probe, torch.zeros(1, dtype=torch.int64), 0)) < 500


@pytest.fixture
def gpu(monkeypatch):
    """Make Triton's real kernels, in the simulator, the compiled back end of the CPU."""
    pytest.importorskip("triton")
    from gpu_simulator import simulated_gpu

    monkeypatch.setitem(backends.COMPILED_BACKENDS, "cpu", "triton")
    with simulated_gpu() as simulator:
        yield simulator


def test_the_compiled_kernels_pass_their_check_and_defer_an_invalid_value(gpu):
    name = "RegionDiscovery"
    metric = make_updated_subject(name, 0, 3)
    first_launch_count = len(gpu.launches)
    metric.update(**make_subject_batch(name, 3, 6))
    assert first_launch_count == 3 * (len(gpu.launches) - first_launch_count) > 0
    assert get_report_dict(metric) == get_report_dict(make_updated_subject(name, 0, 6, backend="torch"))
    assert not any(metric(PREDS[:2] * 0 + 9, TARGET[:2]).values())
    with pytest.raises(ValueError, match="preds holds 9.*not counted"):
        metric.compute()


def test_triton_without_a_c_compiler_falls_back(gpu):
    gpu.get_current_device = lambda: make_raising_wrapper(NO_COMPILER)(
        None
    )  # Triton builds its driver when it first needs it
    assert_falls_back("Install a C compiler")


# Apple's MPS

#: What native_functions.yaml of torch 2.4 implements for MPS, or builds from such operations.
# fmt: off
ON_MPS = {
    "_to_copy", "_unsafe_view", "add", "add_", "alias", "amax", "amin", "bitwise_and", "bitwise_not", "bitwise_or",
    "bitwise_or_", "clone", "copy_", "detach", "empty", "eq", "exp_", "fill_", "flip", "gt", "index", "index_select",
    "isnan", "lt", "masked_fill_", "max", "maximum", "ne", "new_full", "new_zeros", "select", "slice", "stack", "sub",
    "sum", "transpose", "unsqueeze", "view", "where", "zeros_like", "permute", "_local_scalar_dense", "expand",
    "scalar_tensor", "lift_fresh", "all", "any", "frac", "ge", "le",
}
# fmt: on


class FakeDeviceTensor(torch.Tensor):
    """A wrapper of a CPU tensor that reports a device other than the CPU or CUDA."""

    def __new__(cls, cpu_tensor):
        wrapper = cls._make_wrapper_subclass(
            cls, cpu_tensor.shape, cpu_tensor.stride(), dtype=cpu_tensor.dtype, device="meta"
        )
        wrapper.cpu_tensor = cpu_tensor
        return wrapper

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("used outside of FakeDeviceMode")


class FakeDeviceMode(TorchDispatchMode):
    """Run `FakeDeviceTensor` tensors on the CPU, and record each device's operations and the fake one's dtypes."""

    def __init__(self):
        super().__init__()
        self.device_operations = set()
        self.host_operations = set()
        self.dtypes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        with self:
            decomposed = func.decompose(*args, **kwargs)
        if decomposed is not NotImplemented:
            return decomposed
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        device_flags = {
            isinstance(tensor, FakeDeviceTensor)
            for tensor in tensors
            if tensor.dim() or isinstance(tensor, FakeDeviceTensor)
        }
        assert len(device_flags) < 2 or name == "copy_", f"{name} mixes devices"
        is_on_device = kwargs["device"].type == "meta" if kwargs.get("device") else True in device_flags
        (self.device_operations if is_on_device or True in device_flags else self.host_operations).add(name)
        args, kwargs = tree_map(lambda leaf: getattr(leaf, "cpu_tensor", leaf), (args, kwargs))
        result = func(*args, **(kwargs | {"device": torch.device("cpu")} if kwargs.get("device") else kwargs))
        return tree_map(self._wrap_tensor, result) if is_on_device else result

    def _wrap_tensor(self, leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        self.dtypes.add(leaf.dtype)
        with torch.inference_mode(False):
            return FakeDeviceTensor(leaf)


@pytest.mark.parametrize("options", [{}, {"details": True, "infer_introns": True}, {"merge_roles": "logits"}])
def test_the_torch_back_end_uses_only_operations_that_mps_supports(options):
    scores = torch.eye(3)[PREDS]
    batches = [
        (PREDS, TARGET, None, None),
        (PREDS[:, 1:], TARGET[:, 1:].half(), TARGET[:, 1:] > 0, None),
        (scores, torch.eye(3)[TARGET], None, torch.arange(21) % 2 == 1),
    ]
    pipeline = build_subject(NAME, class_dim=-1, ignore_index=-100, **options)._pipeline
    states = []
    with FakeDeviceMode() as trace:
        for device in ("cpu", "meta"):
            state = pipeline.empty_state(device)
            for inputs in batches:
                *tracks, reverse = (None if tensor is None else tensor.to(device) for tensor in inputs)
                batch = pipeline.check_batch(state, Arguments(*tracks, reverse=reverse), may_synchronize=False)
                pipeline.update(state, batch, defer_errors=True)
            state = sum_states([state, state])
            hits = pipeline.layout.tiers(pipeline.layout.counts(state)).values()
            states.append(
                torch.cat(
                    [state.cpu(), torch.stack([torch.stack(list(tier_hits)) for tier_hits in hits]).cpu().view(-1)]
                )
            )
    assert torch.equal(*states)
    assert {"ne", "index_select", "add_"} <= trace.device_operations <= ON_MPS, trace.device_operations - ON_MPS
    assert not trace.dtypes & {torch.float64, torch.uint16, torch.uint32, torch.uint64}
    assert "take" not in trace.host_operations
