import logging
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import apitensor as xp
from apitensor import nn, slices
from apitensor._compat import HAS_KERNELS
from tests.ragged.reference import match
from tests.support import ON_GPU, kernels_in, lower_for_cuda

X = jnp.ones((3, 2))


def total(x, **options):
    return match(x, jnp.ones((2, 1, 2), x.dtype), x, [0, 3], [0, 3], **options).values.sum()


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match=r"name is 'cuda'; it must be one of .*'pallas'"):
        xp.implementation("cuda")


@pytest.mark.kernels
def test_the_choice_is_part_of_the_cache_key():
    compiled = jax.jit(total)
    assert kernels_in(lower_for_cuda(compiled, X))
    with xp.implementation("xla"):
        assert not kernels_in(lower_for_cuda(compiled, X))


@pytest.mark.kernels
def test_a_choice_inside_a_jitted_function_holds_for_its_gradient_too():
    @jax.jit
    def through_xla(x):
        with xp.implementation("xla"):
            return total(x)

    assert not kernels_in(lower_for_cuda(jax.value_and_grad(through_xla), X))


@pytest.mark.skipif(ON_GPU, reason="there is a GPU")
def test_pallas_says_why_it_cannot_run():
    with xp.implementation("pallas"), pytest.raises(NotImplementedError, match="need an NVIDIA GPU"):
        total(X)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("dtype", "capability", "reason"),
    [("float64", (9, 0), "not float64"), ("float32", (7, 5), "this GPU has 7.5")],
)
def test_auto_logs_why_it_chose_xla_where_pallas_raises(caplog, dtype, capability, reason):
    from apitensor.pallas.gpu.devices import pretend

    x = jax.ShapeDtypeStruct(X.shape, dtype)
    with pretend(capability), jax.enable_x64(True), caplog.at_level(logging.DEBUG, "apitensor"):
        assert not kernels_in(lower_for_cuda(total, x))
        with xp.implementation("pallas"), pytest.raises(NotImplementedError, match=reason):
            lower_for_cuda(total, x)
    assert reason in caplog.text


@pytest.mark.kernels
@pytest.mark.parametrize(("capabilities", "launches"), [(("9.0", "9.0"), 2), (("9.0", "10.0"), 0), (("8.0", "8.9"), 0)])
def test_a_process_with_two_different_gpus_takes_xla(monkeypatch, capabilities, launches):
    from apitensor.pallas.gpu import devices

    gpus = [SimpleNamespace(compute_capability=capability, core_count=100) for capability in capabilities]
    monkeypatch.setattr(devices, "_gpus", lambda: gpus)
    jax.clear_caches()
    assert len(kernels_in(lower_for_cuda(total, X))) == launches
    jax.clear_caches()


@pytest.mark.kernels
def test_an_export_for_cuda_keeps_the_kernels_and_any_other_takes_xla():
    def exported(function, x, *platforms):
        return kernels_in(jax.export.export(jax.jit(function), platforms=platforms)(x).mlir_module())

    assert exported(total, X, "cuda") == ["schedule", "match_matrix"]
    assert not exported(total, X, "cpu", "cuda")
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 4096"), "bfloat16")
    assert not exported(jax.grad(lambda x: nn.swiglu(x).sum()), rows, "cuda")


@pytest.mark.gpu
@pytest.mark.kernels
def test_an_exported_program_runs_after_it_is_read_back():
    def program(x):
        return total(nn.squared_relu(slices.add(slices.view(x)[1:], 1, out=slices.view(x)[1:])))

    with xp.implementation("pallas"):
        exported = jax.export.export(jax.jit(program))(X)
    assert kernels_in(exported.mlir_module()) == ["slices_apply", "squared_relu", "schedule", "match_matrix"]
    assert jax.export.deserialize(exported.serialize()).call(X) == (2 * (1 + 4 + 4)) ** 2


@pytest.mark.skipif(HAS_KERNELS or ON_GPU, reason="this JAX has the kernels, or has warned already")
def test_a_gpu_user_on_a_jax_without_kernels_is_warned_once():
    with pytest.warns(RuntimeWarning, match="need JAX 0.11.2 or later") as warned:
        for precision in ("default", "highest"):
            jax.jit(total, static_argnames="precision").trace(X, precision=precision).lower(
                lowering_platforms=("cuda",)
            )
    assert len(warned) == 1
