"""The package has no global side effects, and imports only what it needs. Most tests start a new interpreter."""

import subprocess
import sys

import pytest
import torch

import gtbench_torch


def run_in_new_interpreter(code):
    """Run `code` in a new interpreter, and return the names of the modules that it imported."""
    process = subprocess.run(
        [sys.executable, "-c", f"import sys\n{code}\nprint(*sys.modules)"], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return set(process.stdout.splitlines()[-1].split())


_SIDE_EFFECT_PROGRAM = """
import gc, numba, pyarrow, torch, torchmetrics

def get_settings():
    return list(sys.meta_path), gc.isenabled(), gc.get_threshold(), pyarrow.default_memory_pool().backend_name

before, started = get_settings(), []
spawning = "subprocess.Popen", "os.fork", "os.posix_spawn", "os.exec", "os.system"
sys.addaudithook(lambda event, arguments: event in spawning and started.append(arguments))
import gtbench_torch as g
assert get_settings() == before
config = g.LabelConfig.preset("helixer")
g.Annotation.from_labels([0, 2, 2, 2, 0], config).write(path)
metric = g.Stitched(g.GeneMatch(config, decoder=g.Decoder(config, min_cds=0)), reference=path)
metric.update(9 * torch.eye(4)[None, [0, 2, 2, 2, 0]], ids="sequence", starts=[0], dna="CATGC", flipped=False)
metric.compute()
assert (get_settings(), started) == (before, [])
"""


def test_package_starts_no_process_and_changes_no_global_setting(tmp_path):
    run_in_new_interpreter(f"path = {str(tmp_path / 'genes.gtf')!r}{_SIDE_EFFECT_PROGRAM}")


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="evalute"):
        gtbench_torch.evalute  # noqa: B018


def test_a_bare_import_is_enough_to_load_hyperparameters(tmp_path):
    options = {"labels": gtbench_torch.LabelConfig.preset("bend")}
    options["tuning"] = gtbench_torch.Tuning(gtbench_torch.Decoder(options["labels"]), "locus_f1", 0.5, {})
    if hasattr(torch.serialization, "safe_globals"):
        options["metrics"] = [gtbench_torch.EvalMetrics.INDEL]
    torch.save(options, tmp_path / "model.pt")
    run_in_new_interpreter(
        "import gtbench_torch, torch\n"
        f"loaded = torch.load({str(tmp_path / 'model.pt')!r}, weights_only=True)\n"
        f"assert repr(loaded) == {repr(options)!r}"
    )


def test_evaluate_and_saved_reports_need_no_torchmetrics(tmp_path):
    imported = run_in_new_interpreter(
        "import gtbench_torch as g\n"
        "g.evaluate([[0, 1, 0]], [[0, 1, 0]], g.LabelConfig.preset('helixer'), backend='torch')"
        f".save({str(tmp_path / 'report.json')!r})\n"
        f"assert g.Report.load({str(tmp_path / 'report.json')!r}).n_sequences == 1"
    )
    assert "torchmetrics" not in imported


def test_the_command_line_starts_without_its_slowest_imports():
    assert not {"torchmetrics", "matplotlib"} & run_in_new_interpreter("import gtbench_torch._cli")


_LOCK_ORDER_PROGRAM = """
import importlib._bootstrap as machinery, sys
import torch, torchmetrics, gtbench_torch

load, loading = machinery._find_and_load, []

def load_and_check(name, *rest):
    assert name not in loading or name in sys.modules, f"{name} is locked before the package that imports it"
    loading.append(name)
    try:
        return load(name, *rest)
    finally:
        loading.pop()

for name in gtbench_torch.__all__:
    for module in [module for module in sys.modules if module.startswith("gtbench_torch")]:
        del sys.modules[module]
    package = __import__("gtbench_torch")
    machinery._find_and_load = load_and_check
    getattr(package, name)
    machinery._find_and_load = load
"""


def test_lazy_imports_acquire_import_locks_in_consistent_order():
    """Otherwise Python resolves the deadlock of two threads by returning a partially initialized module to one."""
    process = subprocess.run([sys.executable, "-c", _LOCK_ORDER_PROGRAM], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
